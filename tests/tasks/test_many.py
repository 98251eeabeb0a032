"""Many inputs in one call."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import llamacy
from llamacy import Context, Model, Sampling, chat, embed, generate, score

from reference import llama, tiny
from support import assert_same_bits, some_tokens

NEVER_END = dict.fromkeys((tiny.IM_END, tiny.END_OF_TEXT, tiny.EOT), -math.inf)


def family(count, longest=90, seed=0):
    """Prompts of mixed length, many of which start as another does or repeat it."""
    random, prompts = np.random.RandomState(seed), [[7]]
    while len(prompts) < count:
        start = prompts[random.randint(len(prompts))][: random.randint(longest)]
        prompts.append(
            (start + random.randint(256, size=random.choice([0, 1, 5, 40])).tolist())[:longest]
            or [3]
        )
    return prompts


def everything(reply):
    return (
        reply.text,
        reply.tokens.tolist(),
        reply.finish_reason,
        reply.logprobs.tobytes(),
        reply.top_tokens.tolist(),
    )


@pytest.mark.parametrize("temperature", [0, 1.3])
@pytest.mark.parametrize("path", ["tiny_path", "t5_path"])
def test_200_prompts_in_a_small_cache_have_their_solo_bits(path, temperature, request):
    model, prompts = Model(request.getfixturevalue(path)), family(200)
    options = {"max_tokens": 12, "logprobs": 2, "stop": "e"}
    sampling = Sampling(temperature=temperature, repeat_penalty=1.1, seed=np.arange(200))
    replies = generate(Context(model, n_ctx=300), prompts, sampling=sampling, **options)
    assert len({len(reply.tokens) for reply in replies}) > 1 or not temperature
    for seed, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
        solo = Sampling(temperature=temperature, repeat_penalty=1.1, seed=seed)
        assert everything(reply) == everything(generate(model, prompt, sampling=solo, **options))


@settings(max_examples=40)
@given(
    path=st.sampled_from(["tiny_path", "t5_path"]),
    n_ctx=st.sampled_from([40, 41, 90, 999]),
    n_seq_max=st.sampled_from([None, 1, 3]),
    n_batch=st.sampled_from([None, 30, 64]),
    seed=st.integers(0, 999),
)
def test_any_limits_and_any_earlier_use_of_the_context(
    request, path, n_ctx, n_seq_max, n_batch, seed
):
    model, prompts = Model(request.getfixturevalue(path)), family(14, 30, seed)
    context, options = (
        Context(model, n_ctx=n_ctx, n_seq_max=n_seq_max, n_batch=n_batch),
        family(4, 6, seed),
    )
    expected = [score(model, prompt, options) for prompt in prompts]
    for some in (prompts[::2], prompts):
        replies = generate(context, some, max_tokens=5, logprobs=1)
        assert list(map(everything, replies)) == [
            everything(generate(model, p, max_tokens=5, logprobs=1)) for p in some
        ]
        np.testing.assert_array_equal(score(context, prompts, options), expected)


def n_decoded(context):
    return context.perf.n_eval + context.perf.n_p_eval


def test_each_shared_start_is_decoded_once_even_between_calls(model):
    context, prompts = (
        Context(model, n_ctx=9999),
        [[*start, 44, i] for i, start in enumerate(family(40))],
    )
    generate(context, prompts, max_tokens=1)
    assert n_decoded(context) == len({tuple(p[: n + 1]) for p in prompts for n in range(len(p))})

    context, start = Context(model), some_tokens(200).tolist()
    generate(context, [[*start, i] for i in range(100)], max_tokens=1)
    generate(context, [[*start, i] for i in range(100, 105)], max_tokens=1)
    assert n_decoded(context) == 200 + 105
    context.reset_perf()
    score(context, [[*start, 201], [*start, 202]], [[1], [2], [3, 4, 5]])
    assert n_decoded(context) == 2 * (1 + 2)


def test_many_run_at_once_in_bounded_memory(model):
    context, held = Context(model, n_ctx=10**6), []
    context.set_abort_callback(lambda: held.append(1) and False)
    sampling = Sampling(logit_bias=NEVER_END)
    sizes = []
    generate(
        context,
        family(640),
        max_tokens=20,
        sampling=sampling,
        progress=lambda *_: sizes.append(context.memory.n_used),
    )
    assert len(held) < 640 * 20 / 40
    assert max(sizes) <= 64 * (90 + 20)


def test_score_is_the_sum_of_log_probabilities(tiny_path):
    context, reference = Context(Model(tiny_path), kv_type="f32"), llama.Llama(tiny_path)
    prompts, options = ["ab", "a longer one"], ["c", "cd", "x" * 300]
    ours = score(context, prompts, options)
    assert (ours.shape, ours.dtype) == ((2, 3), np.float64)
    for prompt, row in zip(prompts, ours, strict=True):
        for option, total in zip(options, row, strict=True):
            logits = reference.logits(list((prompt + option).encode()))[len(prompt) - 1 : -1]
            logprobs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
            assert total == pytest.approx(
                logprobs[np.arange(len(option)), list(option.encode())].sum(), rel=1e-5
            )
    np.testing.assert_array_equal(score(context, prompts[1], options), ours[1])
    np.testing.assert_array_equal(
        score(context, prompts, [["cd"], ["c"]]), [[ours[0, 1]], [ours[1, 0]]]
    )
    assert score(context, [], options).shape == (0, 3)


def test_a_continuation_has_the_tokens_that_it_has_in_running_text(sentencepiece_model):
    m = sentencepiece_model
    for text in (" cold", ".", " very cold."):
        ids = m.tokenizer.encode("Ice is" + text)[len(m.tokenizer.encode("Ice is")) :]
        assert score(m, "Ice is", [text]) == score(m, "Ice is", [ids])


def test_an_encoders_prompt_must_fit_one_call(t5_path):
    context = Context(Model(t5_path), n_batch=8)
    for task in (generate, lambda *both: score(*both, ["a"])):
        with pytest.raises(ValueError, match=r"index 1.*n_batch"):
            task(context, ["a", "b" * 9])


TASKS = {
    "generate": lambda m, inputs: [reply.text for reply in generate(m, inputs, max_tokens=3)],
    "chat": lambda m, inputs: [reply.text for reply in chat(m, inputs, max_tokens=3)],
    "score": lambda m, inputs: score(m, inputs, ["a", "bc"]).tolist(),
    "embed": lambda m, inputs: embed(m, inputs).tolist(),
}


@pytest.mark.parametrize("task", TASKS)
def test_columns_go_in_as_they_are(model, task):
    pd, pa = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    texts, run = ["b", "é😀", "abc"], TASKS[task]
    series = pd.Series(texts, index=[9, 0, 4])
    arrow = [pa.array(texts), pa.chunked_array([texts[:1], texts[1:]])]
    for column in (
        series,
        series.astype("category"),
        pd.Index(texts),
        *arrow,
        np.array(texts),
        iter(texts),
        tuple(texts),
    ):
        assert run(model, column) == run(model, texts)
    assert run(model, []) == []
    context = Context(model)
    for column in (
        ["a", None],
        ["a", math.nan],
        pd.Series(["a", pd.NA], dtype="string"),
        pa.array(["a", None]),
        ["a", 7],
        ["a", "b" * 1025],
    ):
        with pytest.raises((ValueError, TypeError, llamacy.ContextFullError), match="index 1"):
            run(context, column)
    for wrong in (pd.DataFrame({"text": texts}), set(texts), pd.Series([1, 2]), {"text": "a"}):
        with pytest.raises(TypeError):
            run(context, wrong)
    assert n_decoded(context) == 0


def test_replies_make_a_table(model):
    pd, done = pytest.importorskip("pandas"), []
    talks = [[{"role": "user", "content": "a"}], "a", [{"role": "system", "content": "b"}]]
    table = pd.DataFrame(chat(model, talks, max_tokens=4, progress=lambda *both: done.append(both)))
    assert table.text[0] == table.text[1] == chat(model, "a", max_tokens=4).text
    assert done == [(1, 3), (2, 3), (3, 3)]


def test_seeds(model):
    def texts(seed):
        sampling = Sampling(temperature=2, logit_bias=NEVER_END, seed=seed)
        return generate(model, ["a"] * 3, max_tokens=9, sampling=sampling)

    unseeded = texts(None)
    assert len({reply.text for reply in unseeded}) == 3
    assert [r.text for r in texts([r.seed for r in unseeded])] == [r.text for r in unseeded]
    alone = Sampling(temperature=2, logit_bias=NEVER_END, seed=5)
    assert {r.text for r in texts(5)} == {generate(model, "a", max_tokens=9, sampling=alone).text}
    assert generate(model, "a", max_tokens=1).seed == 0
    with pytest.raises(ValueError, match="2 seeds for 3"):
        texts([1, 2])
    with pytest.raises(ValueError, match="stream"):
        generate(model, ["a"], stream=True)


@pytest.mark.parametrize("path", ["tiny_path", "t5_path", "bert_path"])
def test_a_text_embeds_to_the_same_bits_in_any_company(path, request):
    model, texts = Model(request.getfixturevalue(path)), family(150, 60)
    together = embed(model, texts)
    np.testing.assert_allclose(np.linalg.norm(together, axis=1), 1, rtol=1e-6)
    assert_same_bits(together, np.stack([embed(model, text) for text in texts]))
    assert_same_bits(
        together, embed(Context(model, n_ctx=64, n_batch=70, n_seq_max=3, n_threads=3), texts)
    )


def test_a_text_too_long_to_embed(bert_path):
    model = Model(bert_path)
    with pytest.raises(ValueError, match=r"index 1.*65 tokens.*64"):
        embed(model, ["a", "b" * 65])
    assert_same_bits(embed(model, "b" * 65, truncate=True), embed(model, "b" * 64))
    with pytest.raises(llamacy.UnsupportedError, match="classifier"):
        llamacy.rerank(model, "a", ["b"])


@pytest.mark.parametrize("method", ["spawn", "loky"])
def test_workers_compute_the_same_bits(model, method):
    if method == "spawn":
        import multiprocessing

        with multiprocessing.get_context(method).Pool(1) as pool:
            theirs = pool.apply(score, (model, ["ab", "c"], ["d"]))
    else:
        joblib = pytest.importorskip("joblib")
        theirs = joblib.Parallel(2)(
            joblib.delayed(score)(model, text, ["d"]) for text in ("ab", "c")
        )
    np.testing.assert_array_equal(theirs, score(model, ["ab", "c"], ["d"]))
