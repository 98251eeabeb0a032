"""`llamacy score`, `classify` and `rerank`."""

import json

import pytest

import llamacy
from llamacy.cli import main

from support import SMOL, hub_folder

TEXTS = ["A fine film, in Berlin.", "é =1+1 is dull"]
NO_TEMPLATE = "it has messages, and the model has no chat template"


@pytest.fixture
def records(tmp_path, capsys):
    (tmp_path / "in.csv").write_text(
        'id,text\n1,"A fine film, in Berlin."\n2,é =1+1 is dull\n', "utf-8-sig"
    )

    def run(*arguments):
        arguments = list(map(str, arguments))
        assert (
            main([*arguments, "-i", str(tmp_path / "in.csv"), "-o", str(tmp_path / "o.jsonl")]) == 0
        )
        return list(map(json.loads, (tmp_path / "o.jsonl").read_text().splitlines()))

    return run


def test_score(records, model, tiny_path):
    for record, ours in zip(
        records("score", "-m", tiny_path, "--tokens"),
        llamacy.token_logprobs(model, TEXTS),
        strict=True,
    ):
        assert record["logprobs"] == [None, *ours.logprobs[1:].tolist()]
        assert record["logprob"] == pytest.approx(ours.logprobs[1:].sum())
        assert record["words"][1] == ours.words()[1]._asdict()
    chats = [[{"role": "user", "content": text}] for text in TEXTS]
    for flags, prompts in (([], chats), (["--raw"], TEXTS)):
        rows = records("score", "-m", tiny_path, *flags, "--choices", "yes", "no")
        expected = llamacy.choose(model, prompts, ["yes", "no"])
        assert [list(row["probabilities"].values()) for row in rows] == expected.tolist()
    windows = records("score", "-m", tiny_path, "-c", 18, "--skip-errors")
    assert "--stride" in windows[0]["error"]
    assert windows[1]["n_scored"] > 10


def test_classify(records):
    folder = hub_folder("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    rows = records("classify", "-m", folder)
    assert [row["label"] for row in rows] == ["POSITIVE", "NEGATIVE"]
    expected = llamacy.classify(llamacy.Model(folder), TEXTS).tolist()
    assert [list(row["probabilities"].values()) for row in rows] == expected
    tokens = records("classify", "-m", hub_folder("dslim/bert-base-NER"))[0]["tokens"]
    assert [TEXTS[0][t["start"] : t["end"]] for t in tokens if t["label"] != "O"] == ["Berlin"]


def test_a_regression_and_labels_that_share_a_name(records, tmp_path):
    from reference.checkpoints import save_random_model, transformers

    labels = {0: "mood", 1: "mood", 2: "pace"}
    options = {"id2label": labels, "problem_type": "regression", "vocab_size": 49152}
    folder = save_random_model(tmp_path / "m", kind="ForSequenceClassification", **options)
    transformers.AutoTokenizer.from_pretrained(hub_folder(SMOL)).save_pretrained(folder)
    values = llamacy.classify(llamacy.Model(folder), TEXTS[0]).tolist()
    row = records("classify", "-m", folder)[0]
    assert row["scores"] == dict(zip(["mood (0)", "mood (1)", "pace"], values, strict=True))
    assert "label" not in row


def test_mistakes_get_advice_that_works(capsys):
    path = hub_folder("google/flan-t5-small")
    for arguments, advice in (
        (["--choices", "Yes", "No", "Is it?"], "give the texts first"),
        (["a cat"], "so give --choices"),
        (["a cat", "--system", "x", "--choices", "a", "b"], "--system needs a chat template"),
    ):
        assert main(["score", "-m", str(path), *arguments]) == 1
        assert advice in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "name", "reason"),
    [
        (["classify"], "distilbert/distilbert-base-uncased-finetuned-sst-2-english", NO_TEMPLATE),
        (
            ["classify"],
            "dslim/bert-base-NER",
            "a classifier of tokens takes texts, and not messages",
        ),
        (["embed"], "sentence-transformers/all-MiniLM-L6-v2", NO_TEMPLATE),
        (
            ["rerank", "Why?"],
            "cross-encoder/ms-marco-MiniLM-L6-v2",
            "a reranker takes texts, and not messages",
        ),
        (["score"], "openai-community/gpt2", NO_TEMPLATE),
        (["score", "--choices", "a", "b"], "openai-community/gpt2", NO_TEMPLATE),
    ],
)
def test_messages_that_a_model_cannot_read_are_a_bad_row(command, name, reason, tmp_path, capsys):
    path = tmp_path / "in.json"
    path.write_text(json.dumps(["Fine.", [{"role": "user", "content": "Hello"}], "Dull."]))
    arguments = [*command, "-m", str(hub_folder(name)), "-i", str(path)]
    assert main(arguments) == 1
    assert f" 2: {reason}" in capsys.readouterr().err
    assert main([*arguments, "--skip-errors"]) == 0
    rows = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert ["error" in row for row in rows] == [False, True, False]
    assert rows[1]["error"].startswith(reason)


def test_rerank(records, capsys):
    folder = hub_folder("cross-encoder/ms-marco-MiniLM-L6-v2")
    expected = llamacy.rerank(llamacy.Model(folder), "Which city?", TEXTS).tolist()
    assert [row["score"] for row in records("rerank", "Which city?", "-m", folder)] == expected
    assert main(["rerank", "Which city?", "-m", str(folder), *TEXTS]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[0])["score"] == expected[0]
