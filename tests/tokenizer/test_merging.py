"""Our byte-pair encoding against that of `tokenizers`, on small vocabularies full of ties."""

import random

import numpy as np
import pytest
from tokenizers import Tokenizer as Reference
from tokenizers import models, pre_tokenizers

import llamacy

LETTERS = "abc"


def random_vocabulary(rng, tokens):
    tokens, merges = list(tokens), []
    mergeable = list(LETTERS)
    for _ in range(40):
        left, right = rng.choice(mergeable), rng.choice(mergeable)
        if len(left + right) <= 6:
            merges.append((left, right))
            if left + right not in mergeable:
                mergeable.append(left + right)
    rng.shuffle(merges)
    return tokens + mergeable, merges


def texts(rng, alphabet):
    return ["".join(rng.choices(alphabet, k=rng.choice((1, 3, 8, 200)))) for _ in range(60)]


def ours(family, tokens, **settings):
    given = {"model": family, "tokens": tokens, "add_space_prefix": False, **settings}
    return llamacy.Tokenizer({f"tokenizer.ggml.{key}": value for key, value in given.items()})


def numbered(tokens):
    return {token: index for index, token in enumerate(tokens)}


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("name", "whole_words"), [("gpt-2", False), ("llama-bpe", True)])
def test_listed_merges(seed, name, whole_words):
    rng = random.Random(seed)
    tokens, merges = random_vocabulary(rng, [])
    reference = Reference(models.BPE(numbered(tokens), merges, ignore_merges=whole_words))
    reference.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = ours("gpt2", tokens, pre=name, merges=[" ".join(pair) for pair in merges])
    for text in texts(rng, LETTERS * 9 + "z") * 2:
        assert tokenizer.encode(text).tolist() == reference.encode(text).ids, text


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("n_bytes", [0, 256])
def test_merges_by_score_with_bytes_or_an_unknown_token(seed, n_bytes):
    rng = random.Random(seed)
    tokens, _ = random_vocabulary(rng, ["<unk>", *(f"<0x{byte:02X}>" for byte in range(n_bytes))])
    pieces = tokens[1 + n_bytes :]
    scores = {token: float(rng.randrange(5)) for token in tokens}
    pairs = [(a, b) for piece in pieces for a in pieces for b in pieces if a + b == piece]
    pairs.sort(
        key=lambda p: (-scores["".join(p)], -len("".join(p)), pieces.index("".join(p)), -len(p[0]))
    )
    reference = Reference(
        models.BPE(numbered(tokens), pairs, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    tokenizer = ours(
        "llama",
        tokens,
        scores=np.array(list(scores.values()), np.float32),
        token_type=np.array([2] + [6] * n_bytes + [1] * len(pieces), np.int32),
    )
    for text in texts(rng, LETTERS * 3 + "é語"):
        assert tokenizer.encode(text).tolist() == reference.encode(text).ids, text


def test_no_merge_makes_a_special_token():
    kinds = np.array([1, 1, 3], np.int32)
    tokenizer = ours("gpt2", ["a", "b", "ab"], pre="gpt-2", merges=["a b"], token_type=kinds)
    assert tokenizer.encode("ab").tolist() == [0, 1]
    assert tokenizer.encode("ab", parse_special=True).tolist() == [2]


def test_a_merge_that_makes_no_token_is_blamed_on_the_file():
    with pytest.raises(llamacy.ModelFileError, match="a merge makes 'ab'"):
        ours("gpt2", ["a", "b"], pre="gpt-2", merges=["a b"]).encode("ab")


def test_tokens_may_be_numpy_strings():
    tokenizer = ours("gpt2", list(np.array(["a", "b", "ab"])), pre="gpt-2", merges=["a b"])
    assert tokenizer.encode(np.str_("aba")).tolist() == [2, 0]
