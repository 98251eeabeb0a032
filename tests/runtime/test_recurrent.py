"""Recurrent state: checkpoints, going back, what is refused, and its memory."""

import numpy as np
import pytest

import llamacy
from llamacy import Batch, Context, Engine, Model, Sampling, chat, generate
from llamacy._support.resource import handle_of
from llamacy.engine import running

from fuzz.requests import bits, random_lora
from reference import families, tiny
from reference.mixed_layers import RECURRENT
from support import all_logits, assert_same_bits, snapshot, some_tokens

TOKENS = some_tokens(200)
LETTERS = Sampling(logit_bias=dict.fromkeys(range(97, 123), 1e3), temperature=1, seed=0)


@pytest.fixture(scope="module", params=RECURRENT)
def hybrid(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("hybrid") / "m.gguf"
    return Model(families.write_family(path, request.param, untied=True))


def n_snapshots(context):
    executor = handle_of(context)
    executor.native.commit()
    return executor.native.used()["recurrent_bytes"] / executor.recurrent_bytes


def decodes_again(context, call):
    """The abort callback is asked only while tokens are decoded."""
    asked = []
    context.set_abort_callback(lambda: asked.append(True))
    call()
    context.set_abort_callback(None)
    return bool(asked)


def test_going_back_to_the_end_of_a_prompt_or_a_fork_decodes_nothing(hybrid):
    context, expected = Context(hybrid), all_logits(hybrid, TOKENS)
    context.decode(TOKENS[:50])
    for at in range(50, 60):
        context.decode(TOKENS[at : at + 1])
    context.memory.copy(0, 1)
    context.decode(Batch([1], seq_id=1))
    for seq_id, length, again in ((1, 60, False), (0, 55, True), (0, 50, False), (1, 20, True)):
        assert decodes_again(context, lambda: context.memory.remove(seq_id, length)) == again  # noqa: B023
        logits = context.decode(Batch(TOKENS[length : length + 1], seq_id=seq_id)).logits
        assert_same_bits(logits[0], expected[length])


def test_forks_share_their_state_and_checkpoints_are_few(hybrid):
    context = Context(hybrid)
    context.decode(TOKENS[:9])
    one = len(context.get_state())
    for seq_id in range(1, 100):
        context.memory.copy(0, seq_id)
    assert n_snapshots(context) == 1
    assert len(context.get_state()) < one + 99 * 100
    context.set_state(context.get_state())
    assert n_snapshots(context) == 1
    for _ in range(30):
        context.decode(TOKENS[:3])
    assert n_snapshots(context) == 1 + 8
    context.memory.clear()
    assert context.memory_usage()["cache"]["cpu"] == 0


def test_what_recurrent_state_cannot_do_is_refused_and_changes_nothing(hybrid):
    context = Context(hybrid)
    context.decode(TOKENS[:40], patch={"embed": {3: np.ones(hybrid.n_embd)}})
    before, memory = context.get_state(), context.memory
    for edit, reason in (
        (lambda: memory.remove(0, 5, 10), "only lose its end"),
        (lambda: memory.remove(0, 0, 10), "only lose its end"),
        (lambda: memory.shift(0, 0, None, 5), "only lose its end|rotary"),
        (lambda: memory.divide(0, 0, None, 2), "only lose its end|rotary"),
        (lambda: memory.remove(0, 30), "patched"),
    ):
        with pytest.raises(llamacy.UnsupportedError, match=reason):
            edit()
        assert context.get_state() == before
    with pytest.raises(llamacy.UnsupportedError, match="causal_attn"):
        Context(hybrid, causal_attn=False).decode(TOKENS[:3])


def test_tokens_of_other_adapters_are_not_decoded_again(hybrid):
    context = Context(hybrid)
    context.decode(TOKENS[:40])
    context.set_lora(random_lora(hybrid, 0))
    before = snapshot(context)
    with pytest.raises(llamacy.UnsupportedError, match="other adapters"):
        context.memory.remove(0, 30)
    assert snapshot(context) == before


def test_a_failure_after_many_micro_batches_loses_nothing(hybrid):
    context = Context(hybrid, n_ubatch=8)
    context.decode(TOKENS[:20])
    before = context.get_state()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("llamacy.runtime.executor.Output", None)
        with pytest.raises(TypeError):
            context.decode(TOKENS[20:90])
    assert context.get_state() == before
    assert_same_bits(context.decode(TOKENS[20:]).logits[0], all_logits(hybrid, TOKENS)[-1])


def test_embedding_needs_no_cache_and_gives_the_decoders_states(hybrid):
    texts = [TOKENS[:70], TOKENS[70:75], TOKENS[75:]]
    context = Context(hybrid, pooling="last", output_embeddings=True, kv_type="f32")
    vectors = llamacy.embed(context, texts, normalize=False)
    for text, vector in zip(texts, vectors, strict=True):
        context.memory.clear()
        assert_same_bits(vector, context.decode(text).embeddings[-1])


# Like Qwen's, it opens a reply with a thought, and leaves the thoughts out of the history.
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}"
)


@pytest.mark.parametrize("kind", [Engine, Context])
def test_a_chat_that_drops_its_reasoning_decodes_only_the_last_reply_and_the_new_message(
    hybrid, kind, monkeypatch
):
    m, messages, n_history, counts, run = kind(hybrid), [], 0, [], running.PrefixCache.run
    monkeypatch.setattr(
        running.PrefixCache,
        "run",
        lambda cache, step: counts.append(len(step.batch.seq_ids)) or run(cache, step),
    )
    options = {"chat_template": THINKING, "max_tokens": 20, "sampling": LETTERS, "logprobs": 0}
    for turn in range(10):
        messages.append({"role": "user", "content": f"Question {turn}?"})
        counts.clear()
        reply = chat(m, messages, draft=None, **options)
        assert sum(counts) == reply.n_prompt_tokens - n_history + 19
        assert bits(reply) == bits(chat(hybrid, messages, **options))
        n_history = len(
            hybrid.tokenizer.encode_chat(
                messages, chat_template=THINKING, add_generation_prompt=False
            )
        )
        messages.append({"role": "assistant", "content": "</think>".join(reply.text.split("e", 1))})


def test_prompts_that_share_a_start_or_come_again_decode_it_once(hybrid):
    engine = Engine(hybrid)
    prompts = [[*TOKENS[:100], i, i] for i in range(10)]
    replies = generate(engine, prompts, max_tokens=3, logprobs=0)
    assert engine.stats.n_cached_tokens == 9 * 100
    assert bits(replies[7]) == bits(generate(hybrid, prompts[7], max_tokens=3, logprobs=0))
    generate(engine, prompts[4], max_tokens=3, n=3)
    assert engine.stats.n_cached_tokens == 9 * 100 + 3 * 101


def test_recurrent_state_has_a_limit_of_its_own_in_a_task(hybrid, monkeypatch):
    context = Context(hybrid, n_ctx=99_999)
    size = handle_of(context).recurrent_bytes
    monkeypatch.setattr(running, "available_memory", lambda: 4 * 12 * size)
    prompts, seen = [[i, 1, 2, 3] for i in range(50)], []
    replies = generate(
        context, prompts, max_tokens=5, progress=lambda *_: seen.append(n_snapshots(context))
    )
    assert 4 < max(seen) <= 12
    monkeypatch.undo()
    assert bits(replies) == bits(generate(hybrid, prompts, max_tokens=5))


def test_a_block_for_multi_token_prediction_is_kept_and_changes_no_logit(tmp_path):
    plain = Model(families.write_family(tmp_path / "plain.gguf", "qwen35"))
    extra = tiny.floats("mtp", 96, 192)
    with pytest.MonkeyPatch.context() as patch:
        write = tiny.write
        more = {"blk.3.nextn.eh_proj.weight": extra}
        patch.setattr(tiny, "write", lambda path, own, tensors: write(path, own, tensors | more))
        families.write_family(
            tmp_path / "mtp.gguf", "qwen35", block_count=4, nextn_predict_layers=1
        )
    Model(tmp_path / "mtp.gguf").save(tmp_path / "saved.gguf")
    saved = Model(tmp_path / "saved.gguf")
    assert saved.n_layer == 3
    assert_same_bits(saved.tensor("blk.3.nextn.eh_proj.weight"), extra)
    assert_same_bits(all_logits(saved, TOKENS), all_logits(plain, TOKENS))
