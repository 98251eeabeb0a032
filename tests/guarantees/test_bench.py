"""The benchmark's bookkeeping, with scripted peers. Nothing here depends on a time."""

import json
import subprocess
import sys

import pytest

from support import TESTS

PEER = """#!{python}
import json, sys
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
better = "1" if flags.get("-p") == "8" else "0"
rate = 50.0 if flags["-fa"] == better else 20.0
if "-npl" in flags:
    print(f"| 16 | 4 | 3 | 60 | 1.0 | 9.0 | 1.0 | {{rate + 1}} | 2.0 | 7.0 |")
else:
    print(json.dumps([{{"avg_ts": rate}}], indent=2))
"""


def bench(script, *arguments):
    command = [sys.executable, TESTS.parent / "bench" / script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_each_line_is_compared_with_the_peers_best_flags(tiny_path, tmp_path):
    for name in ("llama-bench", "llama-batched-bench"):
        (tmp_path / name).write_text(PEER.format(python=sys.executable))
        (tmp_path / name).chmod(0o755)
    flags = ["--llama-bench", tmp_path / "llama-bench", "--rounds", "2", "--no-limits"]
    table = bench(
        "compare.py", tiny_path, *flags, "--out", tmp_path, "--tests", "pp8", "tg4@9", "tg4x3"
    )
    lines = json.loads((tmp_path / "run.json").read_text())["lines"]
    assert [(line["flags"]["llama.cpp"], line["values"]["llama.cpp"]) for line in lines] == [
        ("-fa 1", [50, 50]),
        ("-fa 0", [50, 50]),
        ("-fa 0", [51, 51]),
    ]
    assert f"to {max(lines[0]['values']['llamacy']) / 50:.2f})" in table


def test_reports_use_the_better_peer_and_know_when_less_is_better(tmp_path):
    def save(name, ours, **more):
        values = {"llamacy": [ours], "a": [20], "b": [40], **more}
        line = {"model": "m", "n_threads": 2, "values": values}
        lines = [
            {**line, "test": "rate", "limit": 50},
            {**line, "test": "ms", "less_is_better": True},
        ]
        (tmp_path / name).write_text(json.dumps({"about": name, "lines": lines}))
        return tmp_path / name

    assert bench("report.py", save("old", 10)).splitlines()[2:] == [
        "| m | rate | 2 | 10.0 | 20.0 | 40.0 | 0.25 | 20% |",
        "| m | ms | 2 | 10.0 | 20.0 | 40.0 | 2.00 |  |",
    ]
    assert bench("report.py", save("old", 10), save("new", 20, c=[99])).splitlines()[2:] == [
        "| m | rate | 2 | 10.0 | 20.0 | +100% | +100% |",
        "| m | ms | 2 | 10.0 | 20.0 | -50% | -50% |",
    ]


def test_a_recorded_line_replaces_only_its_own(tmp_path):
    def record(processor, **values):
        line = {"model": "m", "test": "tg8", "n_threads": 2, "values": values, "limit": 80}
        (tmp_path / "run.json").write_text(json.dumps({"about": "b/compare.py", "lines": [line]}))
        bench("record.py", processor, tmp_path, "--into", tmp_path / "all.csv")

    record("A", llamacy=[1], old=[2])
    record("B", llamacy=[8])
    record("A", llamacy=[10, 30], peer=[10, 10])
    assert (tmp_path / "all.csv").read_text().splitlines()[1:] == [
        "A,compare,m,tg8,2,llamacy,20.0,2.00,1.00,3.00,0.25",
        "A,compare,m,tg8,2,peer,10.0,,,,",
        "B,compare,m,tg8,2,llamacy,8.0,,,,0.10",
    ]


@pytest.mark.parametrize("script", ["in_python", "many_prompts"])
def test_what_a_peers_interpreter_runs_needs_no_llamacy(script):
    program = f"import sys; sys.modules['llamacy'] = None; import {script}"
    subprocess.run([sys.executable, "-c", program], cwd=TESTS.parent / "bench", check=True)


def test_two_revisions_are_paired_in_each_round(tiny_path, tmp_path):
    flags = ["--before", sys.executable, "--rounds", "7", "--out", tmp_path]
    assert "tg128" in bench("revisions.py", tiny_path, *flags, "--tests", "tg128")
    (line,) = json.loads((tmp_path / "run.json").read_text())["lines"]
    assert [len(line["values"][name]) for name in ("llamacy", "before")] == [7, 7]
