"""A result depends on the model and the tokens, and on nothing else."""

import ctypes
import ctypes.util
import hashlib
import platform

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import llamacy
from llamacy import Batch, Context, Model

from reference import families, tiny
from reference.mixed_layers import RECURRENT
from support import ISAS, all_logits, assert_same_bits, some_tokens

TOKENS = tiny.noise("tokens", 300).astype(np.int32)

# These pin the formulas themselves. Any machine and kernel set must give them.
HASHES = {
    "f32": "27249a9bf87d7e6ca44ec771ebeaa8222b3988cb627de2a6b29ea067a5b5113c",
    "f16": "c90720914266038ea2677e44550821fbd92dd36ef6876c4d95c7b41b48fd002c",
    "q8_0": "978026191f1cbbc11e2ba7f592bbcf99d1359f28f20996e50a7a367953b033c7",
}
# Gemma 4 skips its last layers for the rows with no output, and gpt-oss has sinks.
FAMILIES = (*RECURRENT, "gemma4", "gpt-oss")
SAMPLED = [105, 46, 253, 216, 67, 96, 107, 186, 176, 14, 249, 70]


@pytest.fixture(scope="module")
def models(mixed_path, tmp_path_factory):
    """The test models loaded with each kernel set, by (name, kernel set)."""
    windowed = tmp_path_factory.mktemp("windowed") / "model.gguf"
    tiny.write_llama(windowed, metadata={"llama.attention.sliding_window": 150})
    folder, loaded = tmp_path_factory.mktemp("families"), {}
    paths = {name: families.write_family(folder / name, name, "MXFP4") for name in FAMILIES}
    with pytest.MonkeyPatch.context() as patch:
        for isa in ISAS:
            patch.setenv("LLAMACY_ISA", isa)
            loaded["mixed", isa], loaded["windowed", isa] = Model(mixed_path), Model(windowed)
            loaded |= {(name, isa): Model(path) for name, path in paths.items()}
    return loaded


@pytest.fixture(scope="module")
def expected(models):
    return {
        (name, kv_type): all_logits(models[name, "scalar"], TOKENS, kv_type=kv_type, n_threads=1)
        for name in ("mixed", "windowed", *FAMILIES)
        for kv_type in HASHES
    }


@pytest.mark.parametrize("kv_type", HASHES)
def test_the_stored_hash(isa, mixed_path, kv_type):
    logits = all_logits(Model(mixed_path), TOKENS, kv_type=kv_type)
    assert hashlib.sha256(logits.tobytes()).hexdigest() == HASHES[kv_type]


def test_the_stored_sample(isa, mixed_path):
    sampling = llamacy.Sampling(temperature=0.9, top_k=100, top_p=0.95, repeat_penalty=1.2, seed=7)
    reply = llamacy.generate(Model(mixed_path), TOKENS[:9], max_tokens=12, sampling=sampling)
    assert reply.tokens.tolist() == SAMPLED


@pytest.mark.parametrize("name", ["mixed", "windowed", *FAMILIES])
@settings(max_examples=30)
@given(
    isa=st.sampled_from(ISAS[::-1]),
    kv_type=st.sampled_from(list(HASHES)),
    n_ubatch=st.sampled_from([1, 2, 3, 7, 33, 140, 512]),
    n_threads=st.integers(1, 4),
    n_neighbours=st.integers(0, 3),
    interleave=st.booleans(),
    seed=st.integers(0, 2**32 - 1),
)
def test_nothing_but_the_tokens_matters(
    models, expected, name, isa, kv_type, n_ubatch, n_threads, n_neighbours, interleave, seed
):
    random = np.random.RandomState(seed)
    context = Context(
        models[name, isa], n_ctx=9999, kv_type=kv_type, n_ubatch=n_ubatch, n_threads=n_threads
    )
    at = 0
    while at < len(TOKENS):
        count = min(random.choice([1, 1, 2, 5, 13, 31, 64, 170]), len(TOKENS) - at)
        seq_ids = np.repeat(
            [2, 0, 1, 9][: 1 + n_neighbours], [count, *random.randint(4, size=n_neighbours)]
        )
        seq_ids = random.permutation(seq_ids) if interleave else np.sort(seq_ids)
        ours, wanted = seq_ids == 2, random.rand(len(seq_ids)) < 0.6
        tokens = random.randint(256, size=len(seq_ids))
        tokens[ours] = TOKENS[at : at + count]
        logits = context.decode(Batch(tokens, seq_id=seq_ids, output=wanted)).logits
        assert_same_bits(
            logits[ours[wanted]], expected[name, kv_type][at : at + count][wanted[ours]]
        )
        at += count
        if random.rand() < 0.1:
            at -= random.randint(min(at, 40))
            context.memory.remove(2, at)


@pytest.mark.parametrize("n_threads", [5, 16, 33, 64])
def test_many_threads(models, expected, n_threads):
    """There are more threads than some ops have items, and than this machine has cores."""
    for name in ("mixed", "windowed", *FAMILIES):
        context = Context(models[name, ISAS[-1]], n_threads=n_threads)
        parts = np.split(TOKENS, [290, 297, 298, 299])
        logits = [context.decode(Batch(part, output="all")).logits for part in parts]
        assert_same_bits(np.concatenate(logits), expected[name, "f16"])


def test_fusion_changes_nothing(mixed_path, expected, monkeypatch):
    separate = {"add", "mul", "silu", "rope"}
    assert not separate & set(Context(Model(mixed_path)).graph.ops)
    monkeypatch.setenv("LLAMACY_FUSION", "0")
    with (context := Context(Model(mixed_path))).profile() as ran:
        context.decode(TOKENS[:1])
    assert separate <= ran.keys()
    assert_same_bits(all_logits(Model(mixed_path), TOKENS), expected["mixed", "f16"])


def test_a_later_token_that_overflows_does_not_reach_earlier_ones(isa, tmp_path):
    table = tiny.floats("table", 261, 72)
    table[260] = np.inf
    model = Model(tiny.write_llama(tmp_path / "m.gguf", tensors={"token_embd.weight": table}))
    tokens = some_tokens(45)
    spoiled = all_logits(model, [*tokens, 260])
    assert np.isnan(spoiled[-1]).all()
    assert_same_bits(spoiled[:-1], all_logits(model, tokens))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the constant is x86's")
def test_the_callers_rounding_mode_is_ignored_and_kept(models, expected):
    libm, upward = ctypes.CDLL(ctypes.util.find_library("m")), 0x800
    libm.fesetround(upward)
    try:
        logits = all_logits(models["mixed", llamacy.cpu_info().isa], TOKENS)
        assert libm.fegetround() == upward
    finally:
        libm.fesetround(0)
    assert_same_bits(logits, expected["mixed", "f16"])


def test_a_real_model(smol):
    tokens = some_tokens(150, smol.n_vocab)
    whole = all_logits(smol, tokens, n_threads=2)
    with Context(smol, n_threads=3) as context:
        context.decode(Batch(tokens[:140], output="none"))
        for index in range(140, 150):
            assert_same_bits(context.decode(tokens[index : index + 1]).logits[0], whole[index])
