"""Embeddings in and out, capture and patch."""

import numpy as np
import pytest

import llamacy
from llamacy import Batch, Context, Model

from reference import llama, tiny
from support import all_logits, assert_close, assert_same_bits, snapshot, some_tokens

TOKENS = some_tokens(30)


def test_captures_add_up_and_change_nothing(mixed_path):
    model = Model(mixed_path)
    out = Context(model, n_ubatch=7).decode(TOKENS, capture="*")
    got, logits = out.activations, all_logits(model, TOKENS)
    assert list(got)[:5] == ["embed", "layer.0.attn", "layer.0.ffn", "layer.0.out", "layer.1.attn"]
    assert_same_bits(out.logits, logits[-1:])
    assert_same_bits(got["embed"], model.tensor("token_embd.weight")[TOKENS])
    assert_same_bits(
        got["layer.1.out"], got["layer.0.out"] + got["layer.1.attn"] + got["layer.1.ffn"]
    )
    assert_same_bits(model.unembed(got["layer.1.out"]), logits)
    assert_same_bits(model.unembed(got["layer.1.out"][3]), logits[3])
    for name, rows in got.items():
        assert_same_bits(Context(model).decode(TOKENS, capture=[name]).activations[name], rows)


def test_patching_an_embedding_is_changing_the_token(model):
    other = TOKENS.copy()
    other[[4, -1]] = 200, 201
    table = model.tensor("token_embd.weight")
    patch = {"embed": {4: table[200], -1: table[201]}}
    out = Context(model, n_ubatch=3).decode(
        Batch(TOKENS, output="all"), patch=patch, capture="embed"
    )
    assert_same_bits(out.logits, all_logits(model, other))
    assert_same_bits(out.activations["embed"], table[other])


def test_embeddings_may_stand_for_tokens(model):
    context = Context(model, n_ubatch=8)
    context.decode(Batch(embeddings=model.tensor("token_embd.weight")[TOKENS[:20]]))
    assert_same_bits(context.decode(TOKENS[20:]).logits[0], all_logits(model, TOKENS)[-1])
    assert context.memory.tokens(0).tolist() == [-1] * 20 + TOKENS[20:].tolist()


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("pooling", ["none", "mean", "cls", "last"])
def test_pooling(tmp_path, pooling, causal):
    # With this head, the reference's logits are its embeddings.
    head = {"output.weight": np.eye(261, 72, dtype="f4")}
    path = tiny.write_llama(
        tmp_path / "m.gguf", tensors=head, metadata={"llama.attention.sliding_window": 140}
    )
    options = {
        "output_embeddings": True,
        "pooling": pooling,
        "causal_attn": causal,
        "kv_type": "f32",
    }
    seq_ids = np.array([5] * 3 + [2, 7] * 20 + [2] * 250)
    tokens, model = some_tokens(len(seq_ids)), Model(path)
    out = Context(model, n_ubatch=16, **options).decode(Batch(tokens, seq_id=seq_ids))
    assert set(out.pooled) == (set() if pooling == "none" else {2, 5, 7})
    for seq_id in (2, 5, 7):
        expected = llama.Llama(path).logits(tokens[seq_ids == seq_id], causal=causal)[:, :72]
        assert_close(out.embeddings_at(np.flatnonzero(seq_ids == seq_id)[-1]), expected[-1], 2e-5)
        if pooling != "none":
            pooled = {"mean": expected.mean(0), "cls": expected[0], "last": expected[-1]}[pooling]
            assert_close(out.pooled[seq_id], pooled, 2e-5)
            alone = Context(model, n_threads=3, **options).decode(tokens[seq_ids == seq_id])
            assert_same_bits(alone.pooled[0], out.pooled[seq_id])


def test_embeddings_and_causality_can_be_switched(model):
    context = Context(model)
    out = context.decode(TOKENS)
    assert (out.embeddings, out.pooled, out.activations) == (None, {}, {})
    with pytest.raises(ValueError, match="output_embeddings"):
        out.embeddings_at(-1)
    context.output_embeddings, context.causal_attn = True, False
    assert context.decode(Batch(TOKENS, seq_id=1, output="all")).embeddings.shape == (30, 72)
    with pytest.raises(ValueError, match="one call"):
        context.decode([1])
    with pytest.raises(ValueError, match="causal_attn"):
        llamacy.generate(context, "a")
    with pytest.raises(llamacy.UnsupportedError, match="classifier"):
        Context(model, pooling="rank")


@pytest.mark.parametrize(
    ("batch", "options", "error"),
    [
        ({"tokens": [1]}, {"capture": ["layer.2.out"]}, ValueError),
        ({"tokens": [1]}, {"capture": [3]}, TypeError),
        ({"tokens": [1]}, {"patch": {"layer.2.out": {0: np.ones(72)}}}, ValueError),
        ({"tokens": [1]}, {"patch": {"embed": {1: np.ones(72)}}}, IndexError),
        ({"tokens": [1]}, {"patch": {"embed": {0: np.ones(71)}}}, ValueError),
        ({"tokens": [1]}, {"patch": {"embed": np.ones(72)}}, TypeError),
        ({"tokens": [1], "token_types": [1]}, {}, llamacy.UnsupportedError),
        ({"tokens": [1], "embeddings": np.ones((1, 72))}, {}, TypeError),
        ({"embeddings": np.ones((1, 71))}, {}, ValueError),
        ({"embeddings": np.full((1, 72), np.nan)}, {}, ValueError),
        ({}, {}, TypeError),
    ],
)
def test_bad_requests_change_nothing(model, batch, options, error):
    context = Context(model)
    with pytest.raises(error):
        context.decode(Batch(**batch), **options)
    assert snapshot(context) == snapshot(Context(model))
