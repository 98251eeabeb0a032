"""An Engine, and the sharing that a Context and a Model have too, as users see them."""

import asyncio
import itertools
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import llamacy
from llamacy import Context, Engine, Model, Sampling, chat, embed, generate, score
from llamacy._support.resource import handle_of
from llamacy.engine import loop, running
from llamacy.runtime.executor import Executor

from fuzz.requests import bits, random_lora
from reference import families, tiny
from support import assert_same_bits, some_tokens

NEVER_END = dict.fromkeys((tiny.IM_END, tiny.END_OF_TEXT, tiny.EOT), -math.inf)
ENDLESS = Sampling(logit_bias=NEVER_END)
# Every token is a letter, so each gives a stream a piece.
LETTERS = Sampling(logit_bias=dict.fromkeys(range(97, 123), 1e3), temperature=1, seed=0)
KINDS = {"Engine": Engine, "Context": Context, "Model": lambda model: model}


@pytest.fixture
def steps(monkeypatch):
    """The batch of each step that any context runs."""
    batches, run = [], Executor.run

    def recording(executor, step):
        batches.append(step.batch)
        return run(executor, step)

    monkeypatch.setattr(Executor, "run", recording)
    return batches


def n_decoded(steps):
    count = sum(len(batch.seq_ids) for batch in steps)
    steps.clear()
    return count


def widest(steps):
    count = max(len(set(batch.seq_ids.tolist())) for batch in steps)
    steps.clear()
    return count


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@contextmanager
def held_up(monkeypatch):
    """Keeps every step waiting until the block ends."""
    gate, run = threading.Event(), Executor.run
    monkeypatch.setattr(Executor, "run", lambda *both: gate.wait() and run(*both))
    try:
        yield
    finally:
        gate.set()


@pytest.mark.parametrize("kind", KINDS)
def test_200_threaded_calls_of_every_task_get_their_solo_bits(model, kind):
    def work(m, i):
        text = f"text {i % 7} " * (1 + i % 5)
        return [
            lambda: generate(m, text, max_tokens=9, logprobs=1, sampling=ENDLESS),
            lambda: list(chat(m, text, max_tokens=9, stream=True)),
            lambda: score(m, text, ["a", "bc"]),
            lambda: embed(m, [text, "b"]),
            lambda: llamacy.perplexity(m, text * 3, n_ctx=8),
        ][i % 5]()

    expected, m = [bits(work(model, i)) for i in range(35)], KINDS[kind](model)
    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(lambda i: bits(work(m, i)), range(200)))
    assert results == [expected[i % 35] for i in range(200)]


@pytest.mark.parametrize("kind", KINDS)
def test_threads_share_steps(model, kind, steps, monkeypatch):
    m = KINDS[kind](model)
    with ThreadPoolExecutor(8) as pool, held_up(monkeypatch):
        for i in range(8):
            pool.submit(generate, m, [i], max_tokens=5, sampling=ENDLESS)
        until(lambda: sum(len(each.callers) for each in tuple(loop._loops)) >= 8)
        time.sleep(0.1)
    assert widest(steps) == 8


def test_coroutines_share_steps_and_get_their_solo_bits(model, steps, monkeypatch):
    engine, texts = Engine(model), [chr(i) for i in range(40, 80)]
    options = {"max_tokens": 6, "logprobs": 1, "sampling": ENDLESS}

    async def main():
        with held_up(monkeypatch):
            replies = asyncio.gather(*(engine.generate(text, **options) for text in texts))
            while engine.stats.n_running + engine.stats.n_waiting < 40:
                await asyncio.sleep(0.001)
        replies = await replies
        assert widest(steps) == 40
        pieces = [piece async for piece in chat(engine, "a", stream=True, **options)]
        pairs = [pair async for pair in await engine.embed(texts, as_completed=True)]
        with pytest.raises(TypeError, match="max_token"):
            await engine.chat("a", max_token=1)
        return replies, pieces, await engine.chat("a", **options), await engine.embed("a"), pairs

    replies, pieces, answer, vector, pairs = asyncio.run(main())
    assert bits(replies) == bits(generate(model, texts, **options))
    assert bits(answer) == bits(chat(model, "a", **options))
    assert "".join(pieces) == answer.text
    assert_same_bits(vector, embed(model, "a"))
    assert_same_bits(np.stack([row for _, row in sorted(pairs)]), embed(model, texts))


def test_cancelling_a_coroutine_or_closing_a_stream_ends_that_request_alone(model, monkeypatch):
    engine, options = Engine(model), {"max_tokens": 300, "sampling": LETTERS}
    expected = generate(model, "c", **options).text

    async def main():
        with held_up(monkeypatch):
            stream = generate(engine, "b", stream=True, **options)
            tasks = [engine.generate("a", **options), anext(stream, None)]
            cancelled, reading, kept = map(
                asyncio.ensure_future, [*tasks, engine.generate("c", **options)]
            )
            while engine.stats.n_running + engine.stats.n_waiting < 3:
                await asyncio.sleep(0.001)
            cancelled.cancel()
            stream.close()
            assert await reading is None
            with pytest.raises(asyncio.CancelledError):
                await cancelled
        return await kept

    assert asyncio.run(main()).text == expected
    stats = engine.stats
    assert (stats.n_running, stats.n_waiting) == (0, 0)
    assert 300 <= stats.n_generated <= 302


@pytest.mark.parametrize("kind", [Engine, Context])
def test_two_interleaved_streams_decode_what_they_do_one_after_the_other(model, kind, steps):
    prompts = [some_tokens(200, seed=seed) for seed in (1, 2)]

    def streams():
        m = kind(model)
        options = {"max_tokens": 150, "sampling": LETTERS, "draft": None}
        return [generate(m, ids, stream=True, **options) for ids in prompts]

    expected, n_expected = list(map(list, streams())), n_decoded(steps)
    assert list(zip(*streams(), strict=True)) == list(zip(*expected, strict=True))
    assert n_decoded(steps) == n_expected == 2 * (200 + 149)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
@pytest.mark.parametrize(
    "make",
    [Engine, lambda m: Context(m, n_ctx=4000), lambda m: Context(m, n_ctx=4000, n_seq_max=2)],
    ids=["Engine", "Context", "Context of 2"],
)
def test_two_alternating_chats_decode_what_they_do_one_after_the_other(
    family, make, steps, tmp_path
):
    model = Model(families.write_family(tmp_path / "m.gguf", family, untied=True))

    def talk(order):
        m, histories = make(model), [[1], [2]]
        for which in order:
            history = histories[which]
            history += some_tokens(8, seed=len(history) + which).tolist()
            reply = generate(m, history, max_tokens=9, sampling=LETTERS, draft=None)
            # As a chat template may, this rewrites the end of the reply.
            history += [*reply.tokens[:-3], 10]
        return histories, n_decoded(steps)

    expected, n_expected = talk([0] * 40 + [1] * 40)
    assert talk([0, 1] * 40) == (expected, n_expected)
    assert n_expected == 2 * (1 + 40 * (8 + 8) + 39)


@pytest.mark.parametrize("kind", [Engine, Context])
def test_a_generous_max_tokens_runs_as_many_short_replies_at_once(kind, steps, tmp_path):
    model = Model(tiny.write_scripted(tmp_path / "m.gguf", [b"a", b"b", b"c"]))
    prompts, widths = [[i, 120] for i in range(100)], []
    for max_tokens in (8, 4096, None):
        replies = generate(kind(model, n_ctx=1000), prompts, max_tokens=max_tokens)
        assert {reply.text for reply in replies} == {"abc"}
        widths.append(widest(steps))
    assert widths == [64, 64, 64]


def test_a_long_prompt_arrives_in_pieces_while_a_stream_flows(model, steps):
    context = Context(model, n_ctx=9999)
    stream = generate(context, "a", max_tokens=999, sampling=LETTERS, stream=True)
    next(stream)
    steps.clear()
    generate(context, some_tokens(300), max_tokens=1)
    assert all(batch.seq_ids[0] == 0 for batch in steps[:20])
    assert len(steps) > 4
    # Later pieces are sized by the time that this one took.
    assert next(len(batch.seq_ids) for batch in steps if len(batch.seq_ids) > 1) == 1 + 4


def test_a_stream_that_nobody_reads_makes_way_in_a_context(model, steps):
    context, options = Context(model, n_seq_max=1), {"max_tokens": 900, "sampling": LETTERS}
    stream = generate(context, "a", stream=True, **options)
    first = next(stream)
    generate(context, "b", max_tokens=1)
    assert n_decoded(steps) < 40
    assert first + "".join(stream) == generate(model, "a", **options).text


def test_a_single_request_does_not_wait_for_a_long_list(model):
    context = Context(model, n_seq_max=2)
    results = generate(context, ([i] for i in range(200)), max_tokens=3, as_completed=True)
    next(results)
    before = context.perf.n_eval + context.perf.n_p_eval
    generate(context, "x", max_tokens=3)
    assert context.perf.n_eval + context.perf.n_p_eval - before < 20
    assert len(list(results)) == 199


def test_different_adapters_run_in_one_step_with_their_solo_bits(model, steps):
    targets = [None, "*", "output.weight", "token_embd.weight"] * 5
    loras = [None, *(random_lora(model, i, targets=each) for i, each in enumerate(targets))]
    context, options = Context(model), {"max_tokens": 9, "logprobs": 1, "sampling": LETTERS}
    shared, vector = random_lora(model, 99), np.ones((model.n_layer, model.n_embd))

    def with_adapters(context, *loras):
        context.set_control_vector(vector, strength=0.1)
        for lora in filter(None, loras):
            context.set_lora(lora, 0.5 if lora is shared else 1)
        return context

    with_adapters(context, shared)
    streams = [generate(context, "abc", lora=lora, stream=True, **options) for lora in loras]
    list(itertools.zip_longest(*streams))
    assert widest(steps) > 4
    for lora, stream in zip(loras, streams, strict=True):
        solo = with_adapters(Context(model), shared, lora)
        assert bits(stream.result) == bits(generate(solo, "abc", **options))
    assert len({stream.result.logprobs.tobytes() for stream in streams}) == len(loras)


def test_the_cache_lasts_between_calls_and_is_keyed_by_adapters(model, lora):
    engine, prompt = Engine(model), some_tokens(50)

    def n_cached(**options):
        before = engine.stats.n_cached_tokens
        generate(engine, prompt, max_tokens=2, sampling=ENDLESS, **options)
        return engine.stats.n_cached_tokens - before

    assert [n_cached(), n_cached(lora=lora), n_cached(), n_cached(lora=lora)] == [0, 0, 49, 49]
    assert vars(engine.stats) == {
        "n_running": 0,
        "n_waiting": 0,
        "n_prompt_tokens": 200,
        "n_cached_tokens": 98,
        "n_generated": 8,
        "n_drafted": 0,
        "n_accepted": 0,
    }


def test_a_windowed_model_learns_where_its_prompts_part(tmp_path):
    engine = Engine(Model(families.write_family(tmp_path / "m.gguf", "gemma3")))
    for seed in range(1, 6):
        generate(engine, [*some_tokens(200), seed, *some_tokens(300, seed=seed)], max_tokens=1)
    assert engine.stats.n_cached_tokens >= 3 * 200


def test_an_adapter_that_is_gone_does_not_keep_its_memory(model):
    engine, counts = Engine(model), []
    for seed in range(6):
        generate(engine, "a", max_tokens=1, lora=random_lora(model, 3 * seed))
        until(lambda: not handle_of(engine)._line)
        counts.append(llamacy.live_objects())
    assert counts[-1] == counts[1]


def test_the_latest_reply_of_a_context_is_in_sequence_0(model):
    context = Context(model)
    for i in range(50):
        reply = generate(context, [i, 1], max_tokens=3, sampling=ENDLESS)
        assert context.memory.tokens(0).tolist() == [i, 1, *reply.tokens[:2]]
        assert len(context.memory.tokens(1)) == 0


def test_what_tasks_set_aside_is_never_in_the_way_of_a_direct_call(model):
    context = Context(model, n_ctx=64)
    for letter in "ab":
        generate(context, letter * 25, max_tokens=3)
    assert context.memory.n_used > 50
    context.decode([1] * 30)
    assert context.memory.n_used == len(context.memory.tokens(0))


def test_a_coroutine_that_is_cancelled_while_it_prepares_leaves_nothing_running(model):
    engine, reading, may_go_on = Engine(model), threading.Event(), threading.Event()

    def prompts():
        reading.set()
        may_go_on.wait()
        yield from "ab"

    async def main():
        task = asyncio.create_task(engine.generate(prompts(), max_tokens=None, sampling=ENDLESS))
        await asyncio.to_thread(reading.wait)
        task.cancel()
        kept = await asyncio.gather(task, return_exceptions=True)
        may_go_on.set()
        return task, kept

    kept = asyncio.run(main())  # This waits for the thread that prepares.
    until(lambda: engine.stats.n_running + engine.stats.n_waiting == 0)
    assert engine.stats.n_generated < 500
    assert kept[0].cancelled()


def test_async_iteration_reads_its_inputs_off_the_event_loop(model):
    engine, readers = Engine(model), set()

    async def main():
        prompts = (readers.add(threading.get_ident()) or "a" for _ in range(600))
        async with generate(engine, prompts, max_tokens=1, as_completed=True) as results:
            assert len([index async for index, _ in results]) == 600
        with pytest.raises(TypeError, match=r"^got an unexpected keyword argument 'max_token'"):
            await engine.chat("a", max_token=1)

    asyncio.run(main())
    assert readers
    assert threading.get_ident() not in readers


def test_a_request_with_no_adapter_passes_one_whose_adapter_must_wait(model, monkeypatch):
    monkeypatch.setattr(running, "MAX_ADAPTERS", 1)
    engine, options = Engine(model), {"max_tokens": None, "sampling": LETTERS}
    first = generate(engine, "a", lora=random_lora(model, 0), stream=True, **options)
    next(first)
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(generate, engine, "a", lora=random_lora(model, 1), max_tokens=1)
        until(lambda: engine.stats.n_waiting or second.done())
        generate(engine, "b", max_tokens=1)
        assert not second.done()
        first.close()


def test_a_full_queue_refuses_new_calls(model, monkeypatch):
    monkeypatch.setattr(loop, "MAX_WAITING", 5)
    engine = Engine(model, n_seq_max=1)
    with ThreadPoolExecutor(1) as pool, held_up(monkeypatch):
        first = pool.submit(generate, engine, [[i] for i in range(9)], max_tokens=1)
        until(lambda: (engine.stats.n_running, engine.stats.n_waiting) == (1, 8))
        with pytest.raises(llamacy.BusyError, match="5 requests are waiting"):
            generate(engine, "a")
    assert len(first.result()) == 9


def test_a_step_that_fails_ends_its_calls_and_not_the_engine(model, monkeypatch):
    engine = Engine(model)

    def failing(executor, step):
        raise MemoryError("none left")

    with monkeypatch.context() as patch:
        patch.setattr(Executor, "run", failing)
        for task in (generate, embed):
            with pytest.raises(MemoryError, match="none left"):
                task(engine, ["a", "b"], errors="return")
    assert generate(engine, "a", max_tokens=5).text == generate(model, "a", max_tokens=5).text


def test_a_task_may_be_called_from_inside_another(model):
    engine, inner = Engine(model), []
    for m in (model, engine, Context(model)):
        prompts = (generate(m, [i], max_tokens=1, sampling=LETTERS).text for i in range(3))
        progress = lambda *_, m=m: inner.append(embed(m, "a"))  # noqa: E731
        assert (
            len(list(generate(m, prompts, max_tokens=1, as_completed=True, progress=progress))) == 3
        )
    assert len(inner) == 9


def test_an_engine_serves_encoders_too(bert_path, t5_path):
    for model in (Model(bert_path), Model(t5_path)):
        assert_same_bits(embed(Engine(model), ["a", "bc"]), embed(model, ["a", "bc"]))
    with pytest.raises(llamacy.UnsupportedError, match="no logits"):
        generate(Engine(Model(bert_path)), "a")


@pytest.mark.parametrize(
    "options", [{"n_ctx": 0}, {"n_seq_max": 0}, {"n_threads": 0}, {"kv_type": "q4"}, {"n_seq": 1}]
)
def test_bad_options_are_refused(model, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Engine(model, **options)


def test_n_ctx_bounds_a_prompt_and_a_reply(model):
    engine = Engine(model, n_ctx=20)
    with pytest.raises(llamacy.ContextFullError, match=r"21 tokens.*20"):
        generate(engine, "a" * 21)
    for m, n_tokens in ((engine, 20), (Engine(model), model.n_ctx_train)):
        reply = generate(m, "abc", max_tokens=None, sampling=ENDLESS)
        assert (len(reply.tokens), reply.finish_reason) == (n_tokens - 3, "length")
