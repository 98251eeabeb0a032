"""Opening GGUF files, good and bad."""

import os
import struct

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import llamacy
from llamacy import Model, ModelFileError, UnsupportedError
from llamacy.tensor import GGUFFile

from reference import tiny
from support import all_logits, assert_same_bits, posix_only


def test_metadata_and_tensors_are_those_that_gguf_reads(mixed_path):
    reader = gguf.GGUFReader(mixed_path)
    with Model(mixed_path) as model:
        assert (model.architecture, model.n_vocab, model.n_embd, model.n_layer) == (
            "llama",
            261,
            256,
            2,
        )
        for key, field in reader.fields.items():
            if not key.startswith("GGUF."):
                assert np.array_equal(model.metadata[key], field.contents())
        for tensor in reader.tensors:
            expected = gguf.dequantize(tensor.data, tensor.tensor_type).astype(np.float32)
            assert_same_bits(model.tensor(tensor.name), expected)


def header(n_tensors, n_keys, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, n_tensors, n_keys) + rest


def string(text):
    return struct.pack("<Q", len(text)) + text


def entry(name, length, offset, kind=0):
    return string(name) + struct.pack("<IQIQ", 1, length, kind, offset)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\n<!DOCTYPE html><html>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (struct.pack("<Q", 2) + b'{"', "safetensors"),
        (b"PK\x03\x04", "not a GGUF"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 9, 0, 0), "version 9"),
        (header(2**60, 0), "limit"),
        (header(0, 2**60), "limit"),
        (header(0, 1, struct.pack("<Q", 2**62)), "truncated"),
        (header(0, 1, string(b"k") + struct.pack("<IIQ", 9, 8, 2**40)), "limit"),
        (header(0, 1, string(b"k") + struct.pack("<IIQ", 9, 6, 2**62)), "truncated"),
        (
            header(0, 1, string(b"k") + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 99),
            "nested",
        ),
        (header(0, 1, string(b"k") + struct.pack("<I", 77)), "unknown type"),
        (header(0, 2, (string(b"k") + struct.pack("<IB", 0, 1)) * 2), "twice"),
        (header(0, 1, string(b"general.alignment") + struct.pack("<II", 4, 0)), "power of two"),
        (header(2, 0, entry(b"a", 16, 0) + entry(b"b", 16, 32) + bytes(200)), "overlaps"),
        (header(1, 0, entry(b"a", 2**62, 0)), "truncated"),
        (header(1, 0, entry(b"a", 33, 0, kind=2)), "cannot have shape"),
        (header(0, 0), "general.architecture"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_names_itself_and_the_cause(tmp_path, content, cause):
    (tmp_path / "bad.gguf").write_bytes(content)
    with pytest.raises(ModelFileError, match=rf"bad\.gguf.*{cause}"):
        Model(tmp_path / "bad.gguf")


def test_any_truncation_is_noticed(tiny_path, tmp_path):
    content = tiny_path.read_bytes()
    for size in [*range(4, 6000, 97), len(content) // 2, len(content) - 40]:
        (tmp_path / "cut.gguf").write_bytes(content[:size])
        with pytest.raises(ModelFileError, match="truncated"):
            Model(tmp_path / "cut.gguf")


def test_a_file_cut_during_loading_raises_and_one_cut_after_is_not_missed(tiny_path, tmp_path):
    path = tmp_path / "m.gguf"
    path.write_bytes(tiny_path.read_bytes())
    loaded = Model(path)
    with pytest.raises(ModelFileError, match="truncated"):
        Model(path, progress=lambda done, total: os.truncate(path, 9000))
    assert_same_bits(all_logits(loaded, [1, 2]), all_logits(Model(tiny_path), [1, 2]))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"metadata": {"general.architecture": "mamba"}}, UnsupportedError, "mamba.*llama"),
        ({"metadata": {"llama.expert_count": 8}}, ModelFileError, "expert_used_count"),
        (
            {"metadata": {"llama.attention.clamp_kqv": 8.0}},
            UnsupportedError,
            "not apply.*clamp_kqv",
        ),
        ({"metadata": {"llama.attention.max_alibi_bias": 8.0}}, UnsupportedError, "alibi"),
        ({"metadata": {"llama.final_logit_softcapping": 30.0}}, UnsupportedError, "softcapping"),
        ({"metadata": {"llama.rope.dimension_sections": [2, 4]}}, UnsupportedError, "sections"),
        ({"metadata": {"llama.rope.scaling.type": "dynamic"}}, UnsupportedError, "dynamic.*yarn"),
        ({"metadata": {"split.count": 3}}, ModelFileError, "shard"),
        ({"metadata": {"llama.block_count": None}}, ModelFileError, "block_count is missing"),
        ({"metadata": {"llama.block_count": "2"}}, ModelFileError, "block_count must be"),
        ({"metadata": {"llama.block_count": 3}}, ModelFileError, r"blk\.2\..* is missing"),
        ({"metadata": {"llama.block_count": 1}}, UnsupportedError, r"blk\.1\..*no place"),
        ({"metadata": {"llama.attention.head_count": 0}}, ModelFileError, "head_count"),
        ({"metadata": {"llama.attention.head_count_kv": 4}}, ModelFileError, "evenly"),
        ({"metadata": {"llama.feed_forward_length": 99}}, ModelFileError, "ffn_gate.*shape"),
        ({"metadata": {"llama.rope.dimension_count": 22}}, ModelFileError, "dimension_count"),
        ({"metadata": {"llama.rope.freq_base": float("nan")}}, ModelFileError, "freq_base"),
        ({"tensors": {"token_embd.weight": None}}, ModelFileError, "token_embd"),
        ({"tensors": {"rope_freqs.weight": np.ones(9, "f4")}}, ModelFileError, "rope_freqs.*shape"),
        (
            {"tensors": {"x": (np.zeros((1, 292), "u1"), "Q8_K")}},
            UnsupportedError,
            "Q8_K.*Q4_K",
        ),
    ],
)
def test_a_model_that_does_not_add_up_is_refused(tmp_path, change, error, message):
    with pytest.raises(error, match=message):
        Model(tiny.write_llama(tmp_path / "m.gguf", **change))


@settings(max_examples=300)
@given(seed=st.integers(0, 2**32 - 1))
def test_a_damaged_header_loads_or_raises_our_error(tiny_path, tmp_path, seed):
    with GGUFFile(tiny_path) as file:
        header_size = min(entry.offset for entry in file.tensors.values())
    content, random = bytearray(tiny_path.read_bytes()), np.random.RandomState(seed)
    # The vocabulary in the middle is most of the header, and the least telling part.
    for at in random.randint(-1900, 700, size=2):
        content[at % header_size] = random.choice([0, 1, 8, 9, 127, 255])
    (tmp_path / "m.gguf").write_bytes(content)
    try:
        reply = llamacy.generate(Model(tmp_path / "m.gguf"), "abc", max_tokens=1)
    except llamacy.LlamacyError:
        return
    except ValueError as error:
        assert "NaN" in str(error)  # noqa: PT017
    else:
        assert reply.n_prompt_tokens >= 1


def test_paths_of_every_kind(tiny_path, tmp_path, monkeypatch):
    folder = tmp_path / "mes modèles 模型"
    folder.mkdir()
    (folder / "a b.gguf").write_bytes(tiny_path.read_bytes())
    folder.chmod(0o555)
    monkeypatch.setenv("USERPROFILE" if os.name == "nt" else "HOME", str(tmp_path))
    assert Model("~/mes modèles 模型/a b.gguf").n_layer == 2
    for missing in (tmp_path / "none.gguf", "models/none.gguf", "none"):
        with pytest.raises(FileNotFoundError, match="none"):
            Model(missing)
    with pytest.raises(ModelFileError, match="one GGUF file"):
        Model(folder)


@posix_only
def test_a_link_is_followed_and_a_pipe_refused(tiny_path, tmp_path):
    (tmp_path / "link.gguf").symlink_to(tiny_path)
    assert Model(tmp_path / "link.gguf").n_layer == 2
    os.mkfifo(tmp_path / "pipe.gguf")
    with pytest.raises(ModelFileError, match="regular file"):
        Model(tmp_path / "pipe.gguf")
