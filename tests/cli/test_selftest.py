import re

import pytest

import llamacy
from llamacy.cli import main
from llamacy.selftest import checks, outlines, speed

from support import ISAS, run_python


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def only(monkeypatch, *cases):
    monkeypatch.setattr("llamacy.cli.selftest.CASES", cases)


def test_every_kernel_set_gives_the_stored_hashes_with_no_test_packages(tmp_path):
    done = run_python("""
        import sys
        sys.modules |= dict.fromkeys(["pytest", "hypothesis", "torch", "huggingface_hub"])
        from llamacy.cli import main
        sys.exit(main(["selftest", "--device"]))
    """)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / "llamacy-selftest.txt").read_text() == done.stdout
    for isa in ISAS:
        assert re.search(rf"(?m)^{isa} +10 of 10 ok$", done.stdout)


def test_a_wrong_hash_fails_and_is_reported(tmp_path, monkeypatch, capsys):
    only(monkeypatch, checks.CASES[3]._replace(digest="0123"))
    assert main(["selftest", "-o", "report", "--device"]) == 1
    report = (tmp_path / "report").read_text()
    assert f"llama q8_0: the hash is {checks.CASES[3].digest}, and should be 0123" in report
    assert report.endswith("checks FAILED\n")
    assert "the self-test failed" in capsys.readouterr().err


def test_a_dash_prints_the_report_and_writes_no_file(tmp_path, monkeypatch, capsys):
    only(monkeypatch, checks.CASES[3])
    assert main(["selftest", "-o", "-", "--device"]) == 0
    assert capsys.readouterr().out.endswith("All is well.\n")
    assert not list(tmp_path.iterdir())


def test_a_missing_device_is_not_a_wrong_result(tmp_path, capsys):
    assert main(["selftest", "-o", "report", "--device", "vulkan:9"]) == 1
    assert "Stopped by BackendError" in (tmp_path / "report").read_text()
    assert "vulkan:9" in capsys.readouterr().err


def test_a_backend_with_no_device_is_named_with_the_reason(monkeypatch, capsys):
    only(monkeypatch, checks.CASES[3])
    monkeypatch.setattr(llamacy, "devices", lambda: ["cpu"])
    monkeypatch.setattr(llamacy._native, "platform_names", lambda: ["metal"])
    assert main(["selftest"]) == 0
    report = capsys.readouterr().out
    assert re.search(r"Built by (GCC|clang) \d+.*; GPU backends: metal\n", report)
    assert "metal:0 cannot be used: there is no device" in report
    assert report.endswith("but metal:0 could not be tried.\n")


def test_a_listed_device_that_will_not_open_fails_and_the_rest_is_checked(monkeypatch, capsys):
    only(monkeypatch, checks.CASES[3])
    monkeypatch.setattr(llamacy, "devices", lambda: ["cpu", "cuda:99"])
    monkeypatch.setattr(llamacy._native, "platform_names", list)
    assert main(["selftest"]) == 1
    report = capsys.readouterr().out
    assert re.search(r"(?s)cuda:99 cannot be used: .*scalar +1 of 1 ok.*1 check FAILED", report)


def test_a_crash_leaves_the_report_so_far(tmp_path):
    run_python("""
        import os
        from llamacy.cli import main, selftest
        selftest._wrong_hash = lambda *_: os._exit(1)
        main(["selftest", "-o", "report", "--device"])
    """)
    assert re.search(r"(?s)Processor: .*cut short here.\n$", (tmp_path / "report").read_text())


def test_the_table_of_thread_counts_and_devices(monkeypatch, capsys):
    only(monkeypatch, checks.CASES[3])
    monkeypatch.setattr(speed, "_OUTLINE", outlines.llama(256, 4, 2, 1, 320))
    # A software device is slow.
    for name, count in {"_N_PROMPT": 8, "_N_GENERATED": 2, "_N_ROUNDS": 1}.items():
        monkeypatch.setattr(speed, name, count)
    assert main(["selftest", "--speed"]) == 0
    checked, _, timed = capsys.readouterr().out.partition("\nSpeed on")
    rows = re.findall(r"(?m)^(\d+) threads? +[\d.]+ +[\d.]+ +\d+% +[\d.]+ +[\d.]+$", timed)
    assert list(map(int, rows)) == speed.thread_counts()
    for device in llamacy.devices()[1:]:
        assert f"{device}: {llamacy.tensor.Backend(device).description}" in checked
        assert re.search(f"{device} +1 of 1 ok", checked)
        assert f"\n{device} " in timed


def test_the_thread_counts_of_a_large_machine(monkeypatch):
    monkeypatch.setattr(speed, "allowed_cpus", lambda: set(range(20)))
    monkeypatch.setattr(speed, "count_cores", lambda: (14, 6, 1))
    monkeypatch.setattr(speed, "default_threads", lambda: 6)
    assert speed.thread_counts() == [1, 2, 4, 6, 8, 14, 16, 20]
