import asyncio
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import llamacy
from llamacy import Context, Model, Sampling, chat, generate
from llamacy.tasks.reply_text import ReplyText

from reference import llama, tiny
from support import all_logits, snapshot, some_tokens

NEVER_END = dict.fromkeys((tiny.IM_END, tiny.END_OF_TEXT, tiny.EOT), -np.inf)
ENDLESS = Sampling(logit_bias=NEVER_END)


@pytest.fixture
def saying(tmp_path):
    return lambda *pieces, **options: Model(
        tiny.write_scripted(tmp_path / "m.gguf", pieces, **options)
    )


def test_greedy_tokens_and_log_probabilities_are_those_of_numpy(model, tiny_path):
    prompt = some_tokens(20)
    sampling = Sampling(temperature=0.5, top_k=1, logit_bias=NEVER_END)
    reply = generate(
        Context(model, kv_type="f32"), prompt, max_tokens=15, sampling=sampling, logprobs=3
    )
    expected = llama.log_softmax(llama.Llama(tiny_path).logits([*prompt, *reply.tokens])[19:-1])
    assert (reply.n_prompt_tokens, reply.finish_reason, reply.tokens.dtype) == (20, "length", "i4")
    assert reply.top_tokens.tolist() == np.argsort(-expected)[:, :3].tolist()
    np.testing.assert_allclose(reply.top_logprobs, np.sort(expected)[:, :-4:-1], atol=1e-4)
    np.testing.assert_allclose(reply.logprobs, expected[np.arange(15), reply.tokens], atol=1e-4)
    expected[:, list(NEVER_END)] = -np.inf
    assert reply.tokens.tolist() == expected.argmax(1).tolist()


@pytest.mark.parametrize(
    "settings", [{"temperature": 3}, {"temperature": 1, "top_p": 0.1, "repeat_penalty": 2}], ids=str
)
def test_sampled_log_probabilities_are_the_models_own(model, settings):
    sampling = Sampling(**settings, logit_bias=NEVER_END, seed=1)
    reply = generate(model, [1, 2], max_tokens=9, sampling=sampling, logprobs=0)
    expected = llama.log_softmax(all_logits(model, [1, 2, *reply.tokens])[1:-1])
    np.testing.assert_allclose(reply.logprobs, expected[np.arange(9), reply.tokens], atol=1e-5)


@pytest.mark.parametrize("end", NEVER_END)
def test_any_end_of_turn_ends_the_reply(saying, end):
    reply = chat(saying(b"one", b" two", end=end), "hi")
    assert (reply.text, reply.tokens.tolist(), reply.finish_reason) == (
        "one two",
        [261, 262],
        "stop",
    )


def test_a_character_that_spans_tokens_arrives_whole(saying):
    data = "a😀日本".encode()
    model = saying(data[:2], data[2:4], data[4:6], data[6:10], data[10:])
    stream = generate(model, "x", stream=True)
    assert list(stream) == ["a", "😀", "日", "本"]
    assert stream.result.text == "a😀日本"
    assert generate(model, "x", max_tokens=3).text == "a😀"


@pytest.mark.parametrize(
    ("stop", "pieces"),
    [
        ("o wor", ["Hell"]),
        (["ld!", "xyz"], ["Hello", " wo", "r"]),
        ("o word", ["Hell", "o world!"]),
        ("Hello", []),
        ("!?", ["Hello", " wo", "rld", "!"]),
    ],
)
def test_no_part_of_a_stop_string_is_yielded(saying, stop, pieces):
    stream = generate(saying(b"Hello", b" wo", b"rld!"), "x", stop=stop, stream=True)
    assert list(stream) == pieces
    assert (stream.result.text, stream.result.finish_reason) == ("".join(pieces), "stop")


@given(
    st.text("abé"), st.lists(st.text("abé", min_size=1, max_size=4), max_size=3), st.integers(1, 5)
)
def test_the_text_ends_at_a_stop_string_however_it_is_cut(text, stops, step):
    reply, data, shown = ReplyText(tuple(stops)), text.encode(), ""
    for at in range(0, len(data), step):
        shown += "" if reply.stopped else reply.add(data[at : at + step])
    shown += reply.finish()
    assert not any(stop in shown for stop in stops)
    assert (
        text.startswith(tuple(shown + stop for stop in stops)) if reply.stopped else shown == text
    )


def test_a_prompt_that_does_not_fit_raises_with_both_numbers(model):
    context = Context(model, n_ctx=10)
    context.decode([1, 2])
    before = snapshot(context)
    with pytest.raises(llamacy.ContextFullError, match=r"11 tokens.*10"):
        generate(context, "a" * 11, stream=True)
    assert snapshot(context) == before
    with pytest.raises(llamacy.ContextFullError, match=r"1025 tokens.*1024"):
        generate(model, "a" * 1025)
    for call in (
        lambda: chat(context, "a"),  # with its template
        lambda: generate(context, ["a", "a" * 20]),
        lambda: llamacy.score(context, "a" * 20, ["b"]),
    ):
        with pytest.raises(llamacy.ContextFullError, match=r"2[01] tokens.*10"):
            call()


def test_a_reply_stops_at_the_end_of_the_context(model):
    context = Context(model, n_ctx=10, n_batch=3)
    context.decode(llamacy.Batch([1, 2, 3], seq_id=4))
    reply = generate(context, "a" * 7, sampling=ENDLESS)
    assert (len(reply.tokens), reply.finish_reason) == (3, "length")
    assert reply.text == generate(model, "a" * 7, sampling=ENDLESS, max_tokens=3).text


def test_seeds(model):
    def reply(seed):
        return generate(
            model,
            "a",
            max_tokens=12,
            sampling=Sampling(temperature=1.5, logit_bias=NEVER_END, seed=seed),
        )

    first, second = reply(None), reply(None)
    assert first.tokens.tolist() != second.tokens.tolist()
    assert reply(first.seed).tokens.tolist() == first.tokens.tolist()


def test_a_cached_prefix_is_reused_with_the_same_bits(model):
    context, prompt = Context(model), some_tokens(50)
    first = generate(context, prompt, max_tokens=5, logprobs=0, sampling=ENDLESS)
    context.reset_perf()
    again = generate(context, prompt, max_tokens=5, logprobs=0, sampling=ENDLESS)
    assert (context.perf.n_p_eval, context.perf.n_eval) == (0, 5)
    assert again.logprobs.tobytes() == first.logprobs.tobytes()


def test_streams_that_share_a_context_do_not_disturb_each_other(model):
    context, options = Context(model), {"max_tokens": 20, "sampling": ENDLESS}
    streams = [generate(context, prompt, stream=True, **options) for prompt in ("abc", "abd")]
    list(itertools.zip_longest(*streams))
    for stream, prompt in zip(streams, ("abc", "abd"), strict=True):
        assert stream.result.tokens.tolist() == generate(model, prompt, **options).tokens.tolist()


def test_a_stream_is_also_async_and_can_be_closed(saying):
    model = saying(b"a", b"b", b"c")

    async def collect():
        return [piece async for piece in chat(model, "x", stream=True)]

    assert asyncio.run(collect()) == ["a", "b", "c"]
    before = llamacy.live_objects()
    stream = generate(model, "x", stream=True)
    assert next(stream) == "a"
    stream.close()
    assert (list(stream), stream.result, llamacy.live_objects()) == ([], None, before)


def test_a_special_spelling_in_a_prompt_warns(model):
    with pytest.warns(UserWarning, match="im_end"):
        assert generate(model, "<|im_end|>", max_tokens=0).n_prompt_tokens == 10
    assert generate(model, "<|im_end|>", max_tokens=0, parse_special=True).n_prompt_tokens == 1


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ("", {}),
        (None, {}),
        ([261], {}),
        ("a", {"max_tokens": -1}),
        ("a", {"stop": [""]}),
        ("a", {"stop": [1]}),
        ("a", {"sampling": 0.7}),
        ("a", {"logprobs": 999}),
        ("a", {"max_token": 1}),
    ],
    ids=str,
)
def test_bad_arguments_raise_before_a_stream_starts(model, prompt, options):
    with pytest.raises((TypeError, ValueError)):
        generate(model, prompt, stream=True, **options)


def test_a_real_model_answers_quietly(smol, capfd):
    assert "Paris" in chat(smol, "What is the capital of France?", max_tokens=12).text
    assert capfd.readouterr() == ("", "")


def test_cancelling_a_stream_stops_its_prompt_and_frees_the_context(model):
    context = Context(model, n_ctx=10**6)

    async def give_up():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(anext(generate(context, [1] * 10**5, stream=True)), 0.1)

    asyncio.run(give_up())
    assert context.memory.tokens(0).tolist() == [1] * context.memory.n_used != [1] * 10**5
    assert generate(context, "a", max_tokens=1).n_prompt_tokens == 1
