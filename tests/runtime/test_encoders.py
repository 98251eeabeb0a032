"""`encode`, and the encoder output that a sequence keeps. tests/oracles checks the numbers."""

import hashlib

import numpy as np
import pytest

import llamacy
from llamacy import Batch, Context, Model

from reference import tiny
from support import TESTS, assert_same_bits, some_tokens

SOURCE, OTHER, REPLY = some_tokens(150), some_tokens(41, seed=1), some_tokens(9, seed=2)


@pytest.fixture
def t5(t5_path):
    return Model(t5_path)


def reply_logits(context, seq_id=0, tokens=REPLY):
    return context.decode(Batch(tokens, seq_id=seq_id, output="all")).logits


def alone(model, source, **options):
    context = Context(model, **options)
    context.encode(source)
    return reply_logits(context)


def test_an_encoder_caches_nothing_and_gives_no_logits(bert_path):
    context = Context(Model(bert_path), pooling="mean", n_ubatch=3)
    first = context.encode(OTHER, capture="layer.*.out")
    assert_same_bits(first.activations["layer.0.out"], first.embeddings)
    both = context.decode(Batch.from_sequences([REPLY, OTHER], output="all"))
    assert_same_bits(both.embeddings[9:], first.embeddings)
    assert_same_bits(both.pooled[1], first.pooled[0])
    assert context.memory.n_used == context.memory_usage()["cache"]["cpu"] == 0
    with pytest.raises(ValueError, match="no logits"):
        first.logits_at(0)
    with pytest.raises(llamacy.UnsupportedError, match="embed"):
        llamacy.generate(context, "text")
    with pytest.raises(ValueError, match="only 64 positions"):
        context.encode(SOURCE)
    with pytest.raises(ValueError, match="token_types"):
        context.encode(Batch([1], token_types=[2]))


def test_a_decoder_has_no_encoder(model):
    assert model.decoder_start_id is None
    with pytest.raises(llamacy.UnsupportedError, match="no encoder"):
        Context(model).encode([1])


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_each_sequence_attends_to_its_own_source(t5, isa, kv_type):
    context = Context(t5, kv_type=kv_type, n_threads=3, n_ubatch=8)
    context.warmup()
    context.encode(Batch.from_sequences([SOURCE, OTHER]))
    steps = [context.decode(Batch([token] * 2, seq_id=[1, 0])).logits for token in REPLY]
    assert_same_bits(np.stack(steps)[:, 1], alone(t5, SOURCE, kv_type=kv_type, n_threads=1))
    assert_same_bits(np.stack(steps)[:, 0], alone(t5, OTHER, kv_type=kv_type, n_threads=1))
    assert context.memory.n_used == 2 * len(REPLY)


def test_the_source_goes_where_its_sequence_goes(t5):
    context, expected = Context(t5), alone(t5, SOURCE)
    context.encode(SOURCE)
    reply_logits(context, tokens=REPLY[:4])
    context.memory.copy(0, 5)
    context.encode(OTHER)
    assert context.memory.tokens(0).size == 0
    assert_same_bits(reply_logits(context), alone(t5, OTHER))
    context.memory.keep(5)
    assert_same_bits(reply_logits(context, 5, REPLY[4:]), expected[4:])
    context.memory.remove(5, 0, 99)
    assert_same_bits(reply_logits(context, 5), expected)
    context.memory.remove(5)
    assert context.memory_usage()["cache"]["cpu"] == 0
    for seq_id in (0, 5):
        with pytest.raises(ValueError, match="no encoder output"):
            reply_logits(context, seq_id)


def test_a_failed_encode_loses_nothing(t5):
    context = Context(t5, n_ctx=160)
    context.encode(SOURCE)
    reply_logits(context)
    before = context.get_state()
    with pytest.raises(llamacy.ContextFullError) as error:
        context.encode(Batch(OTHER, seq_id=1))
    assert (error.value.needed, error.value.free) == (41, 10)
    context.set_abort_callback(lambda: True)
    with pytest.raises(llamacy.AbortedError):
        context.encode(OTHER)
    assert context.get_state() == before


def golden_context(t5):
    context = Context(t5)
    context.encode(Batch.from_sequences([OTHER[:5], OTHER[5:8]]))
    reply_logits(context, tokens=REPLY[:2])
    context.memory.copy(0, 3)
    return context


def test_state_holds_the_encoders_output(t5):
    saved, context = golden_context(t5), Context(t5)
    golden = (TESTS / "golden" / "state-1-source.bin").read_bytes()
    context.set_state(golden)
    assert context.get_state() == saved.get_state()
    assert saved.state_size() == len(saved.get_state())
    context.set_state(saved.get_state(1), 7)
    assert_same_bits(reply_logits(context, 3, REPLY[2:]), alone(t5, OTHER[:5])[2:])
    assert_same_bits(reply_logits(context, 7), alone(t5, OTHER[5:8]))

    before, small = context.get_state(), Context(t5, n_ctx=7)
    with pytest.raises(llamacy.ContextFullError):
        small.set_state(golden)
    assert small.memory.n_used == 0
    for whole in (golden, before):
        for cut in range(52, len(whole) - 32):
            with pytest.raises(llamacy.StateError):
                context.set_state(whole[:cut] + hashlib.sha256(whole[:cut]).digest())
    assert context.get_state() == before


def test_a_lora_reaches_the_encoder_and_tasks_notice(t5, tmp_path):
    factors = tiny.lora_factors({"enc.blk.0.attn_q.weight": (20, 24)})
    path = tiny.write_lora(tmp_path / "a.gguf", factors, metadata={"general.architecture": "t5"})
    used, fresh = Context(t5), Context(t5)
    plain = llamacy.score(used, OTHER, [REPLY])
    for context in (used, fresh):
        context.set_lora(llamacy.LoRA.load(t5, path))
    assert llamacy.score(used, OTHER, [REPLY]) == llamacy.score(fresh, OTHER, [REPLY]) != plain


def test_an_adapter_that_would_be_ignored_is_refused(bert_path, tmp_path):
    factors = tiny.lora_factors({"position_embd.weight": (64, 24)})
    path = tiny.write_lora(tmp_path / "a.gguf", factors, metadata={"general.architecture": "bert"})
    with pytest.raises(llamacy.UnsupportedError, match="position_embd"):
        llamacy.LoRA.load(Model(bert_path), path)
