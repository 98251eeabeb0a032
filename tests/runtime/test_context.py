import numpy as np
import pytest

import llamacy
from llamacy import Batch, Context, Model

from reference import llama, tiny
from support import all_logits, assert_close, assert_same_bits, snapshot, some_tokens


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_head": 3, "n_kv_head": 3, "head_size": 80},
        {"n_head": 2, "n_kv_head": 1, "head_size": 170},
        {"n_head": 7, "n_kv_head": 1, "head_size": 2},
        {"metadata": {"llama.attention.sliding_window": 1}},
        {"metadata": {"llama.attention.sliding_window": 133}},
        {"metadata": {"llama.rope.dimension_count": 8, "llama.rope.freq_base": 500.0}},
        {"tensors": {"output.weight": None, "blk.1.attn_k.bias": tiny.floats("bias", 40)}},
    ],
)
def test_logits_are_those_of_numpy(tmp_path, options):
    path, tokens = tiny.write_llama(tmp_path / "m.gguf", **options), some_tokens(300)
    expected = llama.Llama(path).logits(tokens)
    assert_close(all_logits(Model(path), tokens, kv_type="f32"), expected, 2e-5)
    assert_close(all_logits(Model(path), tokens, kv_type="f16"), expected, 3e-3)


def test_a_model_of_every_type_is_close_to_its_dequantised_self(mixed_path):
    tokens = some_tokens(64)
    expected = llama.Llama(mixed_path).logits(tokens)
    assert llama.kl_divergence(expected, all_logits(Model(mixed_path), tokens)) < 1e-3


def test_given_positions_rotate_and_mask(tmp_path):
    path = tiny.write_llama(tmp_path / "m.gguf", metadata={"llama.attention.sliding_window": 50})
    tokens, positions = some_tokens(60), np.cumsum(1 + some_tokens(60, 5))
    context = Context(Model(path), kv_type="f32")
    logits = context.decode(Batch(tokens, pos=positions, output="all")).logits
    assert_close(logits, llama.Llama(path).logits(tokens, positions), 2e-5)
    context.decode([1])
    assert context.memory.positions(0).tolist() == [*positions, positions[-1] + 1]


def test_outputs_follow_the_batch(model):
    sequences = [[1, 2, 3], [4], [5, 6]]
    out = Context(model).decode(Batch.from_sequences(sequences))
    assert out.indices.tolist() == [2, 3, 5]
    assert_same_bits(out.logits, np.stack([all_logits(model, ids)[-1] for ids in sequences]))
    assert_same_bits(out.logits_at(3), out.logits[1])
    assert_same_bits(out.logits_at(-4), out.logits[0])
    for index in (0, 6, -7):
        with pytest.raises(IndexError):
            out.logits_at(index)
    assert Context(model).decode(Batch([1, 2], output="none")).logits.shape == (0, model.n_vocab)


def test_an_output_outlives_later_calls_and_its_context(model):
    with Context(model) as context:
        out = context.decode([1, 2])
        before = out.logits.copy()
        context.decode([3])
    assert_same_bits(out.logits, before)


@pytest.mark.parametrize(
    "tokens",
    [
        (1, 2, 3),
        range(1, 4),
        np.array([1, 2, 3], "u1"),
        np.array([1, 2, 3], ">i8"),
        np.array([1, 0, 2, 0, 3])[::2],
    ],
    ids=repr,
)
def test_ids_come_in_any_integer_form(model, tokens):
    assert_same_bits(all_logits(model, tokens), all_logits(model, [1, 2, 3]))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: [1, 261], ValueError, "261 at index 1"),
        (lambda: [1, -1], ValueError, "index 1 is -1"),
        (lambda: [2**32 + 1], ValueError, "4294967297"),
        (lambda: [2**70], ValueError, "index 0"),
        (lambda: [1.0], TypeError, "integers"),
        (lambda: [True], TypeError, "integers"),
        (lambda: [1, None], TypeError, "integers"),
        (lambda: "text", TypeError, "tokenizer"),
        (lambda: 5, TypeError, "sequence"),
        (list, ValueError, "no tokens"),
        (lambda: [[1, 2]], ValueError, "one dimension"),
        (lambda: [1] * 61, ValueError, "n_batch"),
        (lambda: Batch([1], seq_id=-1), ValueError, "seq_id"),
        (lambda: Batch([1], seq_id=8), ValueError, "n_seq_max"),
        (lambda: Batch([1, 2], seq_id=[0]), ValueError, "1 entries for 2"),
        (lambda: Batch([1, 2], output=[True]), ValueError, "mask"),
        (lambda: Batch([1, 2], output=[0, 1]), TypeError, "booleans"),
        (lambda: Batch([1], output="first"), ValueError, "last, all, none"),
        (
            lambda: Batch([1, 2, 3], seq_id=[1, 0, 0], pos=[0, 31, 31]),
            ValueError,
            "goes on from 32",
        ),
        (lambda: Batch([1], pos=[30]), ValueError, "does not continue"),
        (lambda: Batch.from_sequences([[1], []]), ValueError, "sequence 1"),
        (lambda: [1] * 50, llamacy.ContextFullError, "50 tokens needed, 49 free"),
    ],
)
def test_a_failed_call_changes_nothing(model, make, error, message):
    context, tokens = Context(model, n_ctx=80, n_batch=60, n_seq_max=8), some_tokens(34)
    context.decode(tokens[:31])
    before = snapshot(context)
    with pytest.raises(error, match=message):
        context.decode(make())
    assert snapshot(context) == before
    assert_same_bits(context.decode(tokens[31:]).logits[0], all_logits(model, tokens)[-1])


def test_the_quota_counts_tokens_and_not_pages(model):
    context = Context(model, n_ctx=10)
    context.decode(Batch.from_sequences([[1]] * 10))
    with pytest.raises(llamacy.ContextFullError) as caught:
        context.decode([1, 2])
    assert (caught.value.needed, caught.value.free) == (2, 0)


def test_options_read_back(model):
    options = {
        "n_ctx": 9,
        "n_batch": 8,
        "n_ubatch": 7,
        "n_seq_max": 6,
        "n_threads": 3,
        "n_threads_batch": 4,
        "kv_type": "f32",
    }
    context = Context(model, **options)
    assert {name: getattr(context, name) for name in options} == options
    assert Context(model).n_ctx == Context(model).n_ctx_per_seq == model.n_ctx_train == 1024


@pytest.mark.parametrize(
    "options",
    [
        {"n_ctx": 0},
        {"n_ctx": 1.5},
        {"n_ubatch": 0},
        {"n_threads": 0},
        {"n_threads": 10**6},
        {"kv_type": "f8"},
        {"nctx": 5},
    ],
    ids=str,
)
def test_bad_options_are_named(model, options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        Context(model, **options)
