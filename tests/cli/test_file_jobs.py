"""`llamacy run` and `llamacy embed` over files of inputs."""

import json
import os
import signal

import numpy as np
import pytest

import llamacy
from llamacy.cli import main

from support import assert_same_bits, posix_only, run_python

TEXTS = ["plain", 'a, b; "c"', "two\nlines", "é =1+1"]
CSV = 'id,text\n1,plain\n2,"a, b; ""c"""\n3,"two\nlines"\n4,é =1+1\n'
JSONL = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
FILES = {
    "clean.csv": CSV.encode(),
    "excel.CSV": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac.csv": CSV.replace("\n", "\r").encode(),
    "unicode.tsv": 'id\tText \n1\tplain\n2\t"a, b; ""c"""\n3\t"two\nlines"\n4\té =1+1'.encode(
        "utf-16"
    ),
    "semicolons.csv": b'sep=;\n;;\nid;text;\n1;plain;\n2;"a, b; ""c""";\n3;"two\nlines";\n'
    + "4;é =1+1;\n;;\n\n".encode(),
    "titled.csv": f"My survey,,\nMade on Monday\n\n{CSV}".encode(),
    "one column.csv": 'review\nplain\na, b; "c"\n"two\nlines"\né =1+1\n'.encode(),
    "typed.csv": 'id, text\n1, plain\n2, "a, b; ""c"""\n3, "two\nlines"\n4, é =1+1\n'.encode(),
    "clean.jsonl": JSONL.encode(),
    "windows.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("utf-16"),
    "strings.jsonl": "\n".join(map(json.dumps, TEXTS)).encode(),
}


def command(*arguments):
    return main(list(map(str, arguments)))


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("name", FILES)
def test_files_as_they_are_really_saved(bert_path, tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert command("embed", "-m", bert_path, "-i", tmp_path / name, "-o", tmp_path / "out.npy") == 0
    assert_same_bits(np.load(tmp_path / "out.npy"), llamacy.embed(llamacy.Model(bert_path), TEXTS))
    assert len(list(tmp_path.iterdir())) == 2


def test_lines_of_text_and_texts_as_arguments(bert_path, tmp_path, capsys):
    (tmp_path / "in.txt").write_text("a, b\n\n  \nc\u2028d\n", "utf-8")
    assert command("embed", "-m", bert_path, "-i", tmp_path / "in.txt", "-o", tmp_path / "out") == 0
    first, second = records(tmp_path / "out")
    assert (second["row"], second["input"]) == (4, "c\u2028d")
    assert command("embed", "-m", bert_path, "a, b") == 0
    assert json.loads(capsys.readouterr().out) == first


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b'id,text\n1,"x\ny"\n2,\n', "row 3 has nothing"),
        ("a.csv", b"id,text\n1,a, b\n", "row 2 has 3 cells"),
        ("a.csv", b'id,text\n1,a\n2,"b\n', "row 3 is malformed"),
        ("a.csv", b"id,body\n1,a\n", "'id', 'body'; choose one with --column"),
        ("a.csv", b"My survey,,\nid,body,n\n1,a,2\n", "under a title needs --column"),
        ("a.tsv", b'id\ttext\n1\t"a\n2\tb"\n', "--format unquoted"),
        ("a.jsonl", b'{"text": [1, 2]}\n', "line 1: expected text"),
        ("a.csv", b"text,text\na,b\n", "more than one"),
        ("a.csv", b"text\n\na\n" + b"b" * 65, "row 4: it has 65 tokens"),
        ("a.csv", "text\ncafé\n".encode("cp1252"), "not UTF-8 text (line 2)"),
        ("a.csv", "text\ncafe\n".encode("utf-16-le"), "UTF-16"),
        ("a.csv", b"PK\3\4", "workbook"),
        ("a.jsonl", b'"a"\n{"text": \n', "line 2 is not"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": null}\n', "line 3: expected text"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}\n', "line 2: the columns are 'body'"),
        ("a.jsonl", b'{"text": 5}\n', "line 1: "),
        ("a.jsonl", b'{"id": "a"}\n{"id": "b", "text": "c"}\n', "line 1: the columns are 'id'"),
        ("a.jsonl", b'{"id": "a"}\n{"id": "b", "body": "c"}\n', "choose one with --column"),
        ("a.json", b'[\n  {"text": 5}\n]\n', "expected text"),
        ("a.txt", b"\n", "no inputs"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_written(
    bert_path, tmp_path, capsys, name, content, message
):
    (tmp_path / name).write_bytes(content)
    assert command("embed", "-m", bert_path, "-i", tmp_path / name, "-o", tmp_path / "out.npy") == 1
    assert message in capsys.readouterr().err
    assert len(list(tmp_path.iterdir())) == 1


def test_spaces_in_a_cell_are_kept_unless_the_header_has_them_too(bert_path, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("id,text\n1, a \n")
    assert command("embed", "-m", bert_path, "-i", tmp_path / "a.csv") == 0
    assert json.loads(capsys.readouterr().out)["input"] == " a "


def test_unquoted_cells_and_skipped_rows(bert_path, tmp_path):
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"a\n\t\n2\t"b" c\n')
    with pytest.warns(UserWarning, match="first 3"):
        command(
            "embed",
            "-m",
            bert_path,
            "-i",
            tmp_path / "a.tsv",
            "--format",
            "unquoted",
            "-o",
            tmp_path / "o.npy",
        )
    assert_same_bits(
        np.load(tmp_path / "o.npy"), llamacy.embed(llamacy.Model(bert_path), ['"a', '"b" c'])
    )


@posix_only
def test_an_output_that_cannot_be_what_its_name_says(bert_path, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name in ("pipe", "", "out.csv", "missing/out.npy"):
        assert command("embed", "-m", bert_path, "a", "-o", tmp_path / name) == 1
    assert [path.is_fifo() for path in tmp_path.iterdir()] == [True]


@posix_only
def test_a_killed_job_does_only_the_rest(model, tiny_path, tmp_path, capsys):
    prompts = [f"row {n}" for n in range(100)]
    (tmp_path / "in.txt").write_text("\n".join(prompts))
    job = ["run", "-m", tiny_path, "-i", tmp_path / "in.txt", "-o", tmp_path / "out.jsonl", "-n", 5]
    job += ["--system", "Be brief.", "--temperature", 1, "--seed", 3]
    code = """
        import os, signal, sys
        from llamacy.cli import journal, main
        add = journal.Journal.add
        def add_until_killed(self, index, result):
            add(self, index, result)
            if len(self) == 30:
                os.kill(os.getpid(), signal.SIGKILL)
        journal.Journal.add = add_until_killed
        main(sys.argv[1:])
    """
    assert run_python(code, *job).returncode == -signal.SIGKILL
    (journal,) = tmp_path.glob("out.jsonl*")
    journal.write_bytes(journal.read_bytes()[:-7])
    assert command(*job, "-n", 1) == 0
    assert capsys.readouterr().err == ""

    assert command(*job) == 0
    assert "71 of 100 rows left" in capsys.readouterr().err
    talks = [
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": p}]
        for p in prompts
    ]
    expected = llamacy.chat(
        model, talks, max_tokens=5, sampling=llamacy.Sampling(temperature=1, seed=3)
    )
    found = [(each["row"], each["input"], each["text"]) for each in records(tmp_path / "out.jsonl")]
    assert found == [(i + 1, prompts[i], reply.text) for i, reply in enumerate(expected)]
    assert not journal.exists()


BAD_ROWS = {
    "in.jsonl": '"a"\n{broken\n"LONG"\n7\n"b"\n',
    "in.csv": "id,text\n1,a\n2,\n3,LONG\n4,x,y\n5,b\n",
}


@pytest.mark.parametrize("task", [["embed"], ["run", "--raw", "-n", "3"]], ids=str)
@pytest.mark.parametrize("name", BAD_ROWS)
def test_skip_errors_records_each_bad_row_and_goes_on(tiny_path, tmp_path, capsys, task, name):
    (tmp_path / name).write_text(BAD_ROWS[name].replace("LONG", "x" * 2000))
    (tmp_path / "good.txt").write_text("a\nb\n")
    job = [*task, "-m", tiny_path, "-o", tmp_path / "out", "-i"]
    assert command(*job, tmp_path / name) != 0
    assert command(*job, tmp_path / "good.txt") == 0
    expected = [record | {"row": 0} for record in records(tmp_path / "out")]
    capsys.readouterr()
    assert command(*job, tmp_path / name, "--skip-errors") == 0
    assert "3 of 5 rows failed" in capsys.readouterr().err
    first, *bad, last = records(tmp_path / "out")
    assert [record | {"row": 0} for record in (first, last)] == expected
    assert [set(record) for record in bad] == [{"row", "input", "error"}] * 3
    assert "2000 tokens" in bad[1]["error"]


def test_a_skipped_row_is_nan_in_an_array(bert_path, tmp_path):
    out = tmp_path / "out.npy"
    assert command("embed", "-m", bert_path, "a", "x" * 99, "b", "--skip-errors", "-o", out) == 0
    assert np.isnan(np.load(out)).all(1).tolist() == [False, True, False]


def test_rows_are_printed_in_order_as_they_finish(tiny_path, tmp_path, capsys, monkeypatch):
    from llamacy.runtime.executor import Executor

    (tmp_path / "in.txt").write_text("".join(f"{999 - i}\n" for i in range(300)))
    printed, run = [], Executor.run

    def watching(executor, step):
        printed.extend(capsys.readouterr().out.splitlines())
        return run(executor, step)

    monkeypatch.setattr(Executor, "run", watching)
    assert command("run", "--raw", "-n", "3", "-m", tiny_path, "-i", tmp_path / "in.txt") == 0
    assert len(printed) > 200
    printed += capsys.readouterr().out.splitlines()
    assert [json.loads(line)["row"] for line in printed] == list(range(1, 301))
