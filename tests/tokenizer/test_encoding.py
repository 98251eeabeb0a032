import numpy as np
import pytest

import llamacy
from llamacy import Tokenizer

from reference import tiny
from support import shared, vocabulary_file

VOCABULARIES = (
    "bert-bge",
    "deepseek-coder",
    "falcon",
    "gpt-2",
    "llama-spm",
    "phi-3",
    "starcoder",
    "llama-bpe",
    "qwen2",
    "refact",
    "qwen35",
    "gemma-4",
)


@pytest.mark.parametrize("name", VOCABULARIES)
def test_the_public_vectors(name):
    path = vocabulary_file(name)
    separator = "\n__ggml_vocab_test__\n"
    texts = (
        path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(separator).split(separator)
    )
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    tokenizer = Tokenizer.from_gguf(path)
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        ids = tokenizer.encode(text, add_special=False)
        assert (text, ids.tolist()) == (text, [int(word) for word in line.split()])
        if name != "bert-bge":
            assert tokenizer.decode(ids) == text


def test_sentencepiece_adds_bos_and_keeps_special_spellings_as_text():
    tokenizer = Tokenizer.from_gguf(shared("vocab/ggml-vocab-llama-spm.gguf"))
    assert tokenizer.encode("Hello").tolist() == [1, 15043]
    assert tokenizer.encode("").tolist() == [1]
    assert not {0, 1, 2} & set(tokenizer.encode("<s></s><unk>", add_special=False).tolist())
    assert tokenizer.encode("</s>Hello", parse_special=True).tolist() == [1, 2, 15043]
    assert tokenizer.decode([1, 15043, 2], skip_special=True) == "Hello"
    assert tokenizer.decode(tokenizer.encode("<0x41>\0", add_special=False)) == "<0x41>\0"


def make(tmp_path, metadata, pieces=()):
    return Tokenizer.from_gguf(
        tiny.write(tmp_path / "v.gguf", tiny.vocabulary(pieces) | metadata, {})
    )


def test_special_tokens(tmp_path):
    tokenizer = make(tmp_path, {})
    assert tokenizer.bos_id == tiny.BOS
    assert tokenizer.eos_ids == {tiny.IM_END, tiny.END_OF_TEXT, tiny.EOT}
    assert tokenizer.encode("a<|im_end|>").tolist() == list(b"a<|im_end|>")
    assert tokenizer.encode("a<|im_end|>", parse_special=True).tolist() == [97, tiny.IM_END]
    assert tokenizer.decode([97, tiny.IM_END]) == "a<|im_end|>"
    assert tokenizer.decode([97, tiny.IM_END], skip_special=True) == "a"


def test_every_byte_and_a_long_token(tmp_path):
    tokenizer = make(tmp_path, {}, [b"\xff " * 100])
    assert b"".join(map(tokenizer.token_bytes, range(256))) == bytes(range(256))
    assert tokenizer.token_bytes(261) == b"\xff " * 100
    assert tokenizer.decode([0xE6, 0x97]) == "\N{REPLACEMENT CHARACTER}"
    assert tokenizer.encode("").dtype == np.int32


def test_bad_arguments(tmp_path):
    tokenizer = make(tmp_path, {})
    for call in (lambda: tokenizer.decode([261]), lambda: tokenizer.token_bytes(-1)):
        with pytest.raises(ValueError, match="from 0 to 260"):
            call()
    with pytest.raises(TypeError, match="bytes"):
        tokenizer.encode(b"a")
    with pytest.raises(ValueError, match="surrogate at index 1"):
        tokenizer.encode("a\ud800")


@pytest.mark.parametrize(
    ("metadata", "error", "message"),
    [
        ({"tokenizer.ggml.pre": "klingon"}, llamacy.UnsupportedError, "klingon.*smollm"),
        ({"tokenizer.ggml.model": "rwkv"}, llamacy.UnsupportedError, "rwkv.*WordPiece"),
        ({"tokenizer.ggml.bos_token_id": 999}, llamacy.ModelFileError, "bos_token_id"),
        ({"tokenizer.ggml.token_type": [1]}, llamacy.ModelFileError, "token_type"),
    ],
)
def test_a_vocabulary_that_we_cannot_follow_is_refused(tmp_path, metadata, error, message):
    with pytest.raises(error, match=message):
        make(tmp_path, metadata).encode("a")


@pytest.mark.parametrize(("name", "adds"), [("tekken", True), ("pixtral", True), ("olmo", False)])
def test_a_file_that_does_not_say_adds_bos_as_llama_cpp_does(tmp_path, name, adds):
    tokenizer = make(tmp_path, {"tokenizer.ggml.pre": name, "tokenizer.ggml.add_bos_token": None})
    assert tokenizer.encode("a").tolist() == [tiny.BOS] * adds + [97]
