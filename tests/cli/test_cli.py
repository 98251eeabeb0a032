import io
import json
import warnings
from unittest import mock

import pytest

import llamacy
from llamacy.cli import main

from reference import tiny
from support import run_python


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        assert main([str(argument) for argument in arguments]) == 0
        return capsys.readouterr().out

    return run


def test_run_streams_a_reply_or_holds_a_chat(cli, tmp_path, monkeypatch):
    path = tiny.write_scripted(tmp_path / "m.gguf", [b"Hello", b" there"])
    assert cli("run", "-m", path, "hi") == "Hello there\n"
    assert cli("run", "-m", path, "--raw", "--stop", "the", "hi") == "Hello \n"
    monkeypatch.setattr("sys.stdin", io.StringIO("one\n\ntwo\n"))
    assert cli("run", "-m", path, "-n", 1) == "Hello\nHello\n"


GRANITE, SMOL = "ibm-granite/granite-4.0-350m", "HuggingFaceTB/SmolLM2-360M-Instruct"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("run hi", GRANITE),
        ("serve --port 0", GRANITE),
        ("run hi --lora a.gguf", SMOL),
        ("run hi --draft a.gguf", SMOL),
        ("run --input t.csv --output out.jsonl", SMOL),
        ("serve --port 0 --lora a.gguf", SMOL),
        ("perplexity -f t.csv", SMOL),
        ("bench", SMOL),
    ],
)
def test_the_default_model(command, expected, tmp_path, monkeypatch, capsys):
    def refuse(source, quantize, **options):
        raise ValueError(f"opened {source} at {quantize}")

    if command.startswith("serve"):
        pytest.importorskip("uvicorn")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.csv").write_text("text\nb\n")
    (tmp_path / "a.gguf").touch()
    monkeypatch.setattr("llamacy.cli.options.Model", refuse)
    monkeypatch.setattr("sys.stdin", mock.Mock(isatty=lambda: True))
    assert main(command.split()) == 1
    assert f"opened {expected} at q8_0" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--lora", "--draft"])
def test_a_mistyped_file_is_found_before_the_model_is_opened(flag, monkeypatch, capsys):
    monkeypatch.setattr("llamacy.cli.options.Model", mock.Mock(side_effect=AssertionError))
    assert main(["run", "hi", flag, "mistyped"]) == 1
    assert "No such file or directory: 'mistyped'" in capsys.readouterr().err


def test_the_callers_format_of_warnings_is_put_back(cli, tiny_path):
    before = warnings.formatwarning
    cli("inspect", tiny_path)
    assert warnings.formatwarning is before


def test_pull_gets_both_defaults(cli, monkeypatch):
    resolve = mock.Mock(side_effect=lambda source, *rest: source)
    monkeypatch.setattr("llamacy.cli.pull.resolve", resolve)
    assert cli("pull") == f"{SMOL}\n"
    assert {call.args[::2] for call in resolve.mock_calls} == {(GRANITE, "q8_0"), (SMOL, "q8_0")}


def test_a_piped_chat_ignores_a_bom_and_crlf(cli, tiny_path, monkeypatch):
    def replies(data):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="\n"))
        return cli("run", "-m", tiny_path, "-n", 12)

    assert replies(b"\xef\xbb\xbfone\r\ntwo\r\n") == replies(b"one\ntwo\n") != replies(b"one\nto\n")


def test_a_chat_remembers_earlier_turns(cli, smol_folder, monkeypatch):
    monkeypatch.setattr(
        "sys.stdin", io.StringIO("My dog is called Biscuit.\nWhat is my dog called?\n")
    )
    assert "Biscuit" in cli("run", "-m", smol_folder, "-q", "q8_0", "-n", 20).splitlines()[-1]


def test_bench_prints_a_record_for_each_test(cli, tiny_path):
    flags = ("-p", "8,16", "-n", 4, "-d", "0,40", "-t", 2, "-r", 3)
    records = json.loads(cli("bench", "-m", tiny_path, *flags, "-o", "json"))
    tests = [(r["n_prompt"], r["n_gen"], r["n_depth"], r["n_threads"]) for r in records]
    assert tests == [(p, n, d, 2) for d in (0, 40) for p, n in ((8, 0), (16, 0), (0, 4))]
    assert all(r["avg_ts"] == pytest.approx(sum(r["samples_ts"]) / 3) for r in records)
    assert "tg4 @ d40" in cli("bench", "-m", tiny_path, *flags)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_perplexity_reads_text_however_it_was_saved(
    cli, model, tiny_path, tmp_path, encoding, newline
):
    text = "naïve words\n" * 9
    (tmp_path / "t.txt").write_text(text, encoding, newline=newline)
    expected = llamacy.perplexity(model, model.tokenizer.encode(text)[:64], n_ctx=32)
    shown = cli("perplexity", "-m", tiny_path, "-f", tmp_path / "t.txt", "-c", 32, "--chunks", 2)
    assert f"{expected.value:.4f} +/- {expected.stderr:.4f} over 30 tokens" in shown


def test_inspect_shows_even_a_file_that_cannot_run(cli, tmp_path):
    metadata = {"general.architecture": "mamba", "general.name": "\x1b[2J"}
    shown = cli("inspect", tiny.write_llama(tmp_path / "m.gguf", metadata=metadata), "--tensors")
    assert all(
        word in shown for word in ("mamba", "21 tensors", "blk.1.ffn_up.weight", "(100, 72)")
    )
    assert "\x1b" not in shown


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "-m", "missing.gguf", "hi"],
        ["run", "-m", __file__, "hi"],
        ["run", "-m", "{}", "-c", "3", "hi"],
        ["run", "-m", "{}", "--top-p", "2", "hi"],
        ["bench", "-m", "{}", "-p", "x"],
        ["perplexity", "-m", "{}", "-f", "{}"],
        ["run", "{}"],
        ["frobnicate"],
    ],
)
def test_an_error_is_one_line(tiny_path, arguments):
    code = "import runpy; runpy.run_module('llamacy', run_name='__main__')"
    done = run_python(code, *(argument.format(tiny_path) for argument in arguments))
    assert done.returncode != 0
    assert (done.stdout, len(done.stderr.splitlines())) == ("", 1)


def test_a_chat_goes_on_when_the_context_is_full(cli, tmp_path, monkeypatch):
    path = tiny.write_scripted(tmp_path / "m.gguf", [b"Hello"])
    monkeypatch.setattr("sys.stdin", io.StringIO("a turn\n" * 9))
    assert cli("run", "-m", path, "-c", 99, "--system", "hi") == "Hello\n" * 9
