"""Hugging Face folders and hub names, and the cache of converted files."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

import llamacy
from llamacy import Model, ModelFileError, UnsupportedError
from llamacy.formats import hf_tokenizer

from reference import tiny
from support import SMOL, all_logits, assert_same_bits, posix_only, run_python

CONFIG = {
    "model_type": "llama",
    "vocab_size": 50,
    "tie_word_embeddings": True,
    "hidden_size": 64,
    "intermediate_size": 40,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
}
SHAPES = {
    "model.embed_tokens": (50, 64),
    "model.layers.0.input_layernorm": (64,),
    **{f"model.layers.0.self_attn.{part}_proj": (64, 64) for part in "qkvo"},
    "model.layers.0.post_attention_layernorm": (64,),
    "model.layers.0.mlp.gate_proj": (40, 64),
    "model.layers.0.mlp.up_proj": (40, 64),
    "model.layers.0.mlp.down_proj": (64, 40),
    "model.norm": (64,),
}
WEIGHTS = {f"{name}.weight": tiny.floats(name, *shape) for name, shape in SHAPES.items()}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMACY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path, cache):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    save_file(WEIGHTS, folder / "model.safetensors")
    return folder


def files_in(cache):
    return [path for path in cache.iterdir() if path.suffix != ".lock"]


@pytest.mark.parametrize(
    ("quantize", "up", "down", "head"),
    [
        (None, "F32", "F32", "F32"),
        ("f16", "F16", "F16", "F16"),
        ("bf16", "BF16", "BF16", "BF16"),
        ("Q8_0", "Q8_0", "F16", "Q8_0"),
        ("q4_0", "Q4_0", "F16", "Q8_0"),
    ],
)
def test_each_tensor_gets_its_type(folder, cache, quantize, up, down, head):
    model = Model(folder, quantize=quantize)
    (path,) = files_in(cache)
    kinds = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    names = ("blk.0.ffn_up", "blk.0.ffn_down", "token_embd", "output_norm")
    assert [kinds[f"{name}.weight"] for name in names] == [up, down, head, "F32"]
    original, kind = WEIGHTS["model.layers.0.mlp.up_proj.weight"], gguf.GGMLQuantizationType[up]
    expected = gguf.dequantize(gguf.quantize(original, kind), kind).astype(np.float32)
    assert_same_bits(model.tensor("blk.0.ffn_up.weight"), expected)


def test_a_gguf_file_converts_too(mixed_path, cache):
    original, wide = Model(mixed_path), Model(mixed_path, quantize="f32")
    assert_same_bits(wide.tensor("blk.0.ffn_up.weight"), original.tensor("blk.0.ffn_up.weight"))
    assert wide.tokenizer.encode("é").tolist() == [0xC3, 0xA9]


def test_conversion_happens_once_until_the_source_changes(folder, cache):
    calls = []
    Model(folder, progress=lambda done, total: calls.append((done, total)))
    assert calls[-1][0] == calls[-1][1]
    (path,) = files_in(cache)
    made = path.stat().st_mtime_ns
    Model(folder)
    assert (files_in(cache), path.stat().st_mtime_ns) == ([path], made)
    save_file({**WEIGHTS, "model.norm.weight": np.ones(64, "f4")}, folder / "model.safetensors")
    assert (Model(folder).tensor("output_norm.weight") == 1).all()


@posix_only
def test_a_folder_at_any_path_is_converted_and_left_alone(folder, tmp_path, monkeypatch):
    expected = Model(folder).fingerprint
    moved = folder.rename(tmp_path / "mon modèle [模型]")
    (tmp_path / "a link").symlink_to(moved)
    moved.chmod(0o555)
    before = moved.stat().st_mtime_ns  # The mode does not stop root.
    monkeypatch.setenv("HOME", str(tmp_path))
    for path in (moved, "~/mon modèle [模型]", "~/a link"):
        assert Model(path).fingerprint == expected
    assert moved.stat().st_mtime_ns == before


def test_shards_are_joined_and_a_missing_one_is_named(folder):
    (folder / "model.safetensors").unlink()
    homes = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(WEIGHTS)}
    for shard in set(homes.values()):
        save_file({name: WEIGHTS[name] for name in homes if homes[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert_same_bits(Model(folder).tensor("output_norm.weight"), WEIGHTS["model.norm.weight"])
    (folder / "part-1.safetensors").unlink()
    with pytest.raises(ModelFileError, match="part-1"):
        Model(folder)


@posix_only
def test_a_killed_conversion_and_two_at_once_leave_one_good_file(folder, cache):
    load = "import llamacy, os, sys; llamacy.Model(sys.argv[1], progress={})"
    assert run_python(load.format("lambda *_: os.kill(os.getpid(), 9)"), folder).returncode == -9
    assert not list(cache.glob("*.gguf"))
    slowly = load.format("lambda *_: __import__('time').sleep(0.05)")
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: run_python(slowly, folder), range(2)))
    assert [(done.returncode, done.stderr) for done in results] == [(0, "")] * 2
    (path,) = files_in(cache)
    assert Model(path).n_vocab == 50


@pytest.mark.parametrize(
    ("name", "content", "error", "message"),
    [
        ("config.json", b"{", ModelFileError, "not valid JSON"),
        ("config.json", {"model_type": "rwkv"}, UnsupportedError, "rwkv.*mistral"),
        ("config.json", {"hidden_act": "gelu"}, UnsupportedError, "gelu"),
        ("config.json", {"tie_word_embeddings": False}, ModelFileError, "head"),
        ("config.json", {"num_hidden_layers": 2}, ModelFileError, r"conversion of .*model.*blk\.1"),
        ("config.json", {"hidden_size": None}, ModelFileError, "hidden_size"),
        ("config.json", {"quantization_config": {}}, UnsupportedError, "already quantised"),
        ("config.json", {"rope_scaling": {"type": "dynamic"}}, UnsupportedError, "dynamic"),
        ("model.safetensors", b"version https://git-lfs.github.com", ModelFileError, "Git LFS"),
        ("model.safetensors", bytes(9), ModelFileError, "truncated"),
        ("tokenizer.json", b"{}", ModelFileError, "not a valid tokenizer"),
    ],
)
def test_a_bad_folder_is_refused(folder, cache, name, content, error, message):
    (folder / name).write_bytes(
        content if isinstance(content, bytes) else json.dumps(CONFIG | content).encode()
    )
    with pytest.raises(error, match=message):
        Model(folder)
    assert files_in(cache) == []


def test_without_a_tokenizer_only_text_is_refused(folder):
    model = Model(folder)
    assert llamacy.Context(model).decode([1]).logits.shape == (1, 50)
    with pytest.raises(UnsupportedError, match="tokenizer"):
        llamacy.generate(model, "text")
    with pytest.raises(UnsupportedError, match=r"q8_0.*q3_x"):
        Model(folder, quantize="q3_x")


def test_a_cached_hub_model_needs_no_network(smol_folder, monkeypatch):
    def refuse(*arguments):
        raise AssertionError("the network was used")

    monkeypatch.setattr("socket.socket.connect", refuse)
    monkeypatch.setattr("socket.getaddrinfo", refuse)
    assert Model(SMOL, quantize="q8_0").n_layer == 30


def test_a_hub_model_is_downloaded_quietly_with_progress(smol_folder, tmp_path):
    code = """
        import llamacy, sys
        totals = set()
        model = llamacy.Model(sys.argv[1], progress=lambda done, total: totals.add(total))
        assert 269060552 in totals, totals  # the size of its safetensors file
        assert "Paris" in llamacy.chat(model, "What is the capital of France?", max_tokens=9).text
    """
    done = run_python(
        code, SMOL, HF_HUB_CACHE=str(tmp_path / "hub"), LLAMACY_CACHE=str(tmp_path / "hub")
    )
    shutil.rmtree(tmp_path / "hub", ignore_errors=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_a_name_that_cannot_be_fetched_is_a_missing_file():
    done = run_python("import llamacy; llamacy.Model('models/misspelt')", HF_HUB_OFFLINE="1")
    assert "FileNotFoundError: models/misspelt is not a local path" in done.stderr


def test_a_tied_head_under_either_name_or_both(folder):
    table, name = WEIGHTS["model.embed_tokens.weight"], "model.embed_tokens.weight"
    rest = {key: value for key, value in WEIGHTS.items() if key != name}
    plain = all_logits(Model(folder), [1, 2])
    for stored, factor in (
        ({"lm_head.weight": table}, 1),
        ({name: table, "lm_head.weight": table}, 1),
        ({name: table, "lm_head.weight": 2 * table}, 2),
    ):
        save_file(rest | stored, folder / "model.safetensors")
        assert_same_bits(all_logits(Model(folder), [1, 2]), factor * plain)


def test_a_weight_too_large_for_its_type_is_named(folder):
    save_file(
        WEIGHTS | {"model.layers.0.mlp.up_proj.weight": np.full((40, 64), 1e5, "f4")},
        folder / "model.safetensors",
    )
    with pytest.raises(ModelFileError, match=r"ffn_up.*too large for f16"):
        Model(folder, quantize="f16")


def test_a_padding_id_past_the_position_table_is_named(folder):
    roberta = CONFIG | {"model_type": "roberta", "pad_token_id": 9}
    (folder / "config.json").write_text(json.dumps(roberta))
    table = {"embeddings.position_embeddings.weight": np.ones((4, 64), "f4")}
    save_file(table, folder / "model.safetensors")
    with pytest.raises(ModelFileError, match="pad_token_id leaves none of the 4 positions"):
        Model(folder)


def test_a_damaged_conversion_is_made_again(folder, cache):
    Model(folder)
    files_in(cache)[0].write_bytes(b"GGUF")
    with pytest.raises(ModelFileError, match="removed"):
        Model(folder)
    assert Model(folder).n_vocab == 50


def test_a_hub_model_without_a_tokenizer_loads_offline(folder, tmp_path):
    repo = tmp_path / "hub" / "models--someone--tiny"
    shutil.copytree(folder, repo / "snapshots" / ("a" * 40))
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text("a" * 40)
    code = "import llamacy; print(llamacy.Model('someone/tiny').n_vocab)"
    done = run_python(code, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path / "hub"))
    assert (done.stdout, done.stderr) == ("50\n", "")


@pytest.mark.parametrize("epsilon", [1e300, pytest.param(10**400, id="10**400"), 1e-300])
def test_a_setting_that_float32_cannot_hold_is_named(folder, epsilon):
    (folder / "config.json").write_text(json.dumps(CONFIG | {"rms_norm_eps": epsilon}))
    with pytest.raises(ModelFileError, match=r"rms_norm_eps .* float32"):
        Model(folder)


def test_an_id_too_large_to_store_means_none(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.BPE({"a": 0}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(CONFIG | {"eos_token_id": 2**32 - 1}))
    assert Model(folder).tokenizer.eos_ids == set()


def test_a_merge_that_makes_no_token():
    """`tokenizers` lets one through if two tokens have the same id, and then keeps either."""
    with pytest.raises(ModelFileError, match="'ab', which is not a token"):
        hf_tokenizer._scores({"model": {"vocab": {"a": 0, "b": 1}, "merges": [["a", "b"]]}}, 2)


@pytest.mark.parametrize("name", ["a" * 5000, "a\0", "\ud800", ".."], ids=range(4))
def test_a_name_that_no_file_of_the_folder_could_have(folder, name):
    (folder / "modules.json").write_text(json.dumps([{"type": "Pooling", "path": name}]))
    with pytest.raises(ModelFileError, match="its own folder"):
        Model(folder)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": name}}))
    with pytest.raises(ModelFileError, match="its own folder"):
        Model(folder)
