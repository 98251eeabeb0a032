"""Each command gives the same result for a clean file as for other programs' variants of it."""

import json

import pytest

from llamacy.cli import main

TEXTS = ["A naïve first line.", "The second, 日本.", "And the third line."]
CLEAN = {
    "txt": "".join(f"{text}\n" for text in TEXTS),
    "jsonl": "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS),
    "csv": "id,text\n" + "".join(f'{n},"{text}"\n' for n, text in enumerate(TEXTS)),
}
COMMANDS = {
    "run": ["run", "-n", "3", "-o", "out", "-i"],
    "embed": ["embed", "-o", "out", "-i"],
    "finetune": ["finetune", "--rank", "1", "-o", "out"],
    "perplexity": ["perplexity", "-c", "16", "-f"],
}
READERS = [
    (name, kind) for name in COMMANDS for kind in CLEAN if name != "perplexity" or kind == "txt"
]


def variants(text, kind, has_rows):
    yield "BOM", text.encode("utf-8-sig")
    yield "CRLF", text.replace("\n", "\r\n").encode()
    yield "CR", text.replace("\n", "\r").encode()
    for encoding in ("utf-16-le", "utf-16-be"):
        yield encoding, ("\ufeff" + text.replace("\n", "\r\n")).encode(encoding)
    if has_rows:
        yield "blank rows", ("\n" + text.replace("\n", "\n\n \n")).encode()
    if kind == "csv":
        yield "empty cells", text.replace("\n", "\n,\n").encode()
        for separator in (";", "\t", "|", ", "):
            separated = text.replace(',"', f'{separator}"').replace("id,", f"id{separator}")
            yield repr(separator), separated.encode()


@pytest.fixture
def outcome(tiny_path, tmp_path, monkeypatch, capsys):
    """Runs a command, and returns its status, what it printed, and its rows less their numbers."""
    monkeypatch.chdir(tmp_path)

    def run(name, kind, content):
        (tmp_path / f"in.{kind}").write_bytes(content)
        (out := tmp_path / "out").write_bytes(b"")
        status = main([*COMMANDS[name], f"in.{kind}", "-m", str(tiny_path)])
        written = out.read_bytes()
        if name in ("run", "embed"):
            written = [json.loads(line) | {"row": None} for line in written.splitlines()]
        return status, *capsys.readouterr(), written

    return run


@pytest.mark.parametrize(("name", "kind"), READERS)
def test_the_result_is_the_clean_files(outcome, name, kind):
    expected = status, printed, _, written = outcome(name, kind, CLEAN[kind].encode())
    assert status == 0
    assert printed or written
    # These two commands read a text file as one text, in which blank lines count.
    has_rows = kind != "txt" or name not in ("finetune", "perplexity")
    for label, content in variants(CLEAN[kind], kind, has_rows):
        assert outcome(name, kind, content) == expected, label


@pytest.mark.parametrize(("name", "kind"), READERS)
def test_what_cannot_be_read_is_named(outcome, name, kind):
    text = CLEAN[kind]
    for content, cause in (
        (text.encode("cp1252", "replace"), "is not UTF-8"),
        (text.encode("utf-16-le"), "save it as UTF-8"),
        (text.encode("ascii", "replace").decode().encode("utf-16-be"), "no byte order mark"),
        (b"PK\3\4", "workbook"),
    ):
        status, printed, message, written = outcome(name, kind, content)
        assert (status, printed, len(written)) == (1, "", 0)
        assert message.startswith(f"llamacy: in.{kind} ")
        assert cause in message
