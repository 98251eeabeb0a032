"""Tables as pandas and spreadsheets write them, pipes, and the command's own words."""

import io
import json
import os
import sys

import numpy as np
import pytest

import llamacy
from llamacy.cli import journal, main, text_files
from llamacy.cli.embed import _to_json

from reference import tiny

pandas = pytest.importorskip("pandas")
TABLE = pandas.DataFrame({"id": [1, 2], "text": ["one, é", "2"]}, index=["a", "b"])
CHAT = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Nobody."}]


@pytest.fixture
def command(tiny_path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments, piped=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped.encode())))
        return main([name, "-m", str(tiny_path), *map(str, arguments)]), *capsys.readouterr()

    return run


@pytest.fixture
def inputs(command):
    def read(*arguments):
        status, printed, message = command("embed", "-i", *arguments)
        return message if status else [json.loads(line)["input"] for line in printed.splitlines()]

    return read


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.json", lambda path: TABLE.to_json(path, orient="records")),
        ("a.json", lambda path: TABLE.to_json(path, orient="records", indent=2)),
        ("a.json", lambda path: TABLE.text.to_json(path, orient="values")),
        ("a.parquet", TABLE.to_parquet),
        ("a.parquet", TABLE[["text"]].rename(columns={"text": "body"}).to_parquet),
        ("a.xlsx", TABLE.to_excel),
        ("a.xlsx", lambda path: TABLE.assign(text=["one, é", 2]).to_excel(path, startrow=2)),
    ],
    ids=range(7),
)
def test_what_pandas_writes(inputs, name, write):
    write(name)
    assert inputs(name) == TABLE.text.tolist()


def test_what_cannot_be_read_names_the_cause(inputs, tmp_path):
    TABLE.reset_index().to_json("a.json")
    assert 'orient="records"' in inputs("a.json")
    for name, cause in (("a.parquet", "not a Parquet file"), ("a.xlsx", "not a workbook")):
        (tmp_path / name).write_text("text\n")
        assert cause in inputs(name)
    assert "--delimiter is for csv" in inputs("a.json", "--delimiter", ";")


def test_the_other_sheets_of_a_workbook_are_named(inputs):
    with pandas.ExcelWriter("a.xlsx") as book:
        TABLE.to_excel(book, sheet_name="first")
        TABLE[:1].to_excel(book, sheet_name="second")
    with pytest.warns(UserWarning, match="not second; --sheet"):
        assert len(inputs("a.xlsx")) == 2
    assert len(inputs("a.xlsx", "--sheet", "second")) == 1
    assert "the sheets are first, second" in inputs("a.xlsx", "--sheet", "third")


def test_only_titles_are_skipped_and_that_is_said(inputs, tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("id,type,body\n1,image,hello\n2,text,world\n3,image,again\n")
    assert "choose one with --column" in inputs(path)
    assert inputs(path, "--column", "body") == ["hello", "world", "again"]
    for title in ("Survey\n", "Survey, of May\n", "Survey,\nMay,\n", "Made,today\n\n"):
        path.write_text(f"{title}id,text\n1,a\n")
        with pytest.warns(UserWarning, match="title above it is skipped"):
            assert inputs(path) == ["a"]


def test_a_file_with_no_header_or_another_separator(inputs, tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("first\nsecond\n")
    with pytest.warns(UserWarning, match="'first', is taken as the header; give --no-header"):
        assert inputs(path) == ["second"]
    assert inputs(path, "--no-header") == ["first", "second"]
    path.write_text("1:a, b\n2:text\n")
    assert inputs(path, "--no-header", "--delimiter", ":", "--column", "2") == ["a, b", "text"]


@pytest.mark.parametrize(
    ("name", "content", "first"),
    [
        ("a.csv", 'text\n""\nb\n', 2),
        ("a.csv", 'text\nb\n""\n', 3),
        ("a.txt", "\nb\n", 1),
        ("a.jsonl", '"b"\n\n', 2),
    ],
)
def test_a_blank_row_anywhere_is_reported_for_an_array(command, tmp_path, name, content, first):
    (tmp_path / name).write_text(content)
    with pytest.warns(UserWarning, match=f"blank rows, first {first},"):
        command("embed", "-i", name, "-o", "out.npy")


def test_a_job_that_the_first_release_began_keeps_its_size(tmp_path):
    path = tiny.write_llama(tmp_path / "m.gguf", metadata={"llamacy.embedding.dimensions": 8})
    model, output = llamacy.Model(path), tmp_path / "out.npy"
    whole = llamacy.embed(model, ["a", "b"], dimensions=model.n_embd)
    job = [["embed", model.fingerprint, "none", (True, False)], ["a", "b"]]
    with pytest.raises(KeyboardInterrupt), journal.journal_for(output, job) as begun:  # noqa: PT012
        begun.add(0, _to_json(whole[0]))
        raise KeyboardInterrupt
    for expected in (whole, llamacy.embed(model, ["a", "b"])):
        assert main(["embed", "a", "b", "-m", str(path), "-o", str(output)]) == 0
        np.testing.assert_array_equal(np.load(output), expected)
    assert expected.shape == (2, 8)


# ---- finetune ----


@pytest.mark.parametrize("suffix", ["csv", "json", "parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT},
        {
            "conversations": [
                {"from": "human", "value": "Who?"},
                {"from": "gpt", "value": "Nobody."},
            ]
        },
        {"instruction": "Who?", "input": "", "output": "Nobody."},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
    ],
    ids=lambda row: next(iter(row)),
)
def test_every_layout_of_a_chat_trains_the_same(command, model, tmp_path, row, suffix):
    if suffix == "csv":
        row = {key: x if isinstance(x, str) else json.dumps(x) for key, x in row.items()}
    options = {"orient": "records"} if suffix == "json" else {"index": False}
    getattr(pandas.DataFrame([row]), f"to_{suffix}")(f"a.{suffix}", **options)
    status, printed, _ = command("finetune", f"a.{suffix}", "-o", "out.gguf")
    assert (status, printed) == (
        0,
        f"epoch 1: loss {llamacy.Trainer(model).evaluate([CHAT]):.4f}\n",
    )


def test_a_row_of_text_teaches_its_end(command, model, tmp_path):
    trainer, end = llamacy.Trainer(model), tiny.END_OF_TEXT
    for row, tokens, labels in (
        ({"text": "abc"}, [*b"abc", end], [*b"abc", end]),
        ({"prompt": "ab", "completion": "c"}, [*b"abc", end], [-100, -100, *b"c", end]),
    ):
        expected = trainer.evaluate([(tokens, labels)])
        assert trainer.evaluate([row]) == expected
        (tmp_path / "a.jsonl").write_text(json.dumps(row | {"source": "a book"}))
        with pytest.warns(UserWarning, match="not learnt: source"):
            assert f"{expected:.4f}" in command("finetune", "a.jsonl", "-o", "out.gguf")[1]


def test_a_checkpoint_that_the_first_release_made_goes_on_with_no_end_tokens(
    command, model, tmp_path
):
    texts, optimizer = ["one", "two", "three"], llamacy.AdamW(2e-4, max_grad_norm=1)
    trainer = llamacy.Trainer(model, lora=llamacy.LoRA.new(model), optimizer=optimizer)
    trainer.epoch(texts, on_step=lambda n, _: n == 1 and trainer.save_checkpoint("out.checkpoint"))
    trainer.lora.save("unbroken")
    (tmp_path / "a.csv").write_text("\n".join(["text", *texts]))
    assert "going on from step 1" in command("finetune", "a.csv", "-o", "out")[2]
    assert (tmp_path / "out").read_bytes() == (tmp_path / "unbroken").read_bytes()


# ---- run ----


@pytest.fixture
def chats(monkeypatch):
    """Records the contents of each chat that the command replies to."""
    seen = []

    def chat(context, messages, **options):
        seen.append([message["content"] for message in messages])
        return llamacy.chat(context, messages, **options)

    for module in ("run", "conversation"):
        monkeypatch.setattr(f"llamacy.cli.{module}.chat", chat)
    return seen


def test_piped_text_joins_the_prompt(command, chats):
    for prompt, piped in (("Sum up:", "a\r\nb\n"), ("-", "a\nb\n"), ("Hi", "")):
        command("run", "-n", 1, prompt, piped=piped)
    assert chats == [["Sum up:\n\na\nb"], ["a\nb"], ["Hi"]]


def test_a_pipe_that_stays_silent_is_not_waited_for(monkeypatch):
    reading, writing = os.pipe()
    monkeypatch.setattr(text_files, "PIPE_SECONDS", 0.01)
    with open(reading) as stdin, open(writing, "w"):
        monkeypatch.setattr(sys, "stdin", stdin)
        with pytest.warns(UserWarning, match="nothing was piped in"):
            assert text_files.piped_text() == ""


def test_a_chat_takes_paragraphs_and_forgets_in_large_steps(command, chats):
    command("run", "-n", 0, piped='"""a\n\nb\n"""\n"""c"""\n/clear\nd\n')
    assert chats == [["a\n\nb"], ["a\n\nb", "", "c"], ["d"]]
    message = command("run", "-n", 0, "-c", 500, piped="a turn\n" * 40)[2]
    assert 2 <= message.count("forgotten") <= 7


def test_errors_name_flags(command):
    for arguments, expected in (
        (["embed", "a" * 9999], "; --truncate would cut it"),
        (["run", "-n", -1, "a"], "--max-tokens must be"),
        (["run", "--temperature", -1, "a"], "--temperature must be"),
        (["run", "-t", 0, "a"], "--threads must be"),
        (["run", "-i", "my n_ctx.csv"], "my n_ctx.csv"),
    ):
        assert expected in command(*arguments)[2]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.tsv", "Good, but slow\t5\n"),
        ("a.tsv", "Good, but slow\n"),
        ("a.csv", "Good, but slow;5\n"),
    ],
)
def test_a_comma_in_a_text_with_no_header(inputs, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert inputs(name, "--no-header", "--column", 1) == ["Good, but slow"]


def test_cells_that_have_no_value_are_named(inputs):
    pandas.DataFrame({"text": ["one", '=A2&"s"', "#N/A", "four"]}).to_excel("a.xlsx", index=False)
    with pytest.warns(UserWarning, match="rows 3, 4 are skipped"):
        assert inputs("a.xlsx") == ["one", "four"]


def test_records_that_have_a_role_are_not_one_chat(inputs, tmp_path):
    (tmp_path / "jobs.json").write_text('[{"role": "cook", "text": "a"}]')
    (tmp_path / "log.json").write_text(json.dumps(CHAT, indent=1))
    assert inputs("jobs.json") == ["a"]
    assert inputs("log.json", "--column", "content") == ["Who?", "Nobody."]


def test_the_tools_of_a_row_are_named(command, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": CHAT[:1], "tools": [{}]}))
    with pytest.warns(UserWarning, match="tools are not shown"):
        assert command("run", "-i", "a.jsonl", "-n", 1)[0] == 0
