"""The job journal and the cache of converted models, against files that their versions wrote.

Saved state is read in test_released_files.py, and checkpoints in training/test_trainer.py.
"""

import json
import shutil

import pytest
from safetensors.numpy import save_file

import llamacy
from llamacy.cli import journal, main
from llamacy.formats import sources

from reference import tiny
from support import TESTS

GOLDEN = TESTS / "golden"


@pytest.mark.parametrize(
    ("name", "path", "command"),
    [("run.jsonl", "tiny_path", ["run", "-n", "3"]), ("embed.npy", "bert_path", ["embed"])],
)
def test_a_golden_journal_is_resumed(name, path, command, request, tmp_path, capsys):
    """The journal has the first and the last of the three rows."""
    (tmp_path / "in.txt").write_text("one\ntwo é\nthree\n", "utf-8")
    job = [*command, "-m", str(request.getfixturevalue(path)), "-i", str(tmp_path / "in.txt")]
    assert main([*job, "-o", str(tmp_path / f"unbroken-{name}")]) == 0
    (golden,) = (GOLDEN / f"journal-{journal._VERSION}").glob(f"{name}.*.resume")
    shutil.copy(golden, tmp_path)
    assert main([*job, "-o", str(tmp_path / name)]) == 0
    assert "1 of 3 rows left" in capsys.readouterr().err
    assert (tmp_path / name).read_bytes() == (tmp_path / f"unbroken-{name}").read_bytes()


def test_a_journal_of_another_version_is_left_alone(tmp_path, monkeypatch):
    with journal.journal_for(tmp_path / "out", "job") as old:
        old.add(0, "result")
        monkeypatch.setattr(journal, "_VERSION", journal._VERSION + 1)
        with journal.journal_for(tmp_path / "out", "job") as new:
            assert len(new) == 0
        assert old[0] == "result"


def write_folder(folder):
    """A Hugging Face model with a tokenizer, as small as blocks of 32 weights allow."""
    config = {
        "model_type": "llama",
        "vocab_size": 4,
        "tie_word_embeddings": True,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 64,
        "eos_token_id": 3,
    }
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    tokenizer = {
        "added_tokens": [{"id": 3, "content": "</s>", "special": True, **plain}],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2, "</s>": 3}, "merges": ["a b"]},
    }
    parts = [*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]
    shapes = {f"layers.0.{part}_proj": (32, 32) for part in parts} | {
        "embed_tokens": (4, 32),
        "layers.0.input_layernorm": (32,),
        "layers.0.post_attention_layernorm": (32,),
        "norm": (32,),
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    weights = {f"model.{name}.weight": tiny.floats(name, *shape) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    return folder


def test_a_conversion_changes_only_with_the_converters_version(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMACY_CACHE", str(cache := tmp_path / "cache"))
    folder, version = write_folder(tmp_path / "model"), sources._CONVERTER_VERSION
    assert llamacy.Model(folder, quantize="q8_0").tokenizer.encode("ab").tolist() == [2]
    (made,) = cache.glob("*.gguf")
    golden = GOLDEN / f"conversion-{version}.gguf"
    assert golden.exists(), f"keep {made} as {golden}"
    assert made.read_bytes() == golden.read_bytes(), "raise _CONVERTER_VERSION"

    monkeypatch.setattr(sources, "_CONVERTER_VERSION", version + 1)
    llamacy.Model(folder, quantize="q8_0")
    assert len(list(cache.glob("*.gguf"))) == 2
