"""The options `n`, `as_completed` and `errors`, and the penalties of OpenAI's API."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

import llamacy
from llamacy import Context, Engine, Sampling, chat, embed, generate, score

from fuzz.requests import bits
from reference import tiny
from support import all_logits, some_tokens

NEVER_END = dict.fromkeys((tiny.IM_END, tiny.END_OF_TEXT, tiny.EOT), -math.inf)
TASKS = {
    "generate": lambda m, texts, **options: generate(m, texts, max_tokens=3, **options),
    "chat": lambda m, texts, **options: chat(m, texts, max_tokens=3, n=2, **options),
    "score": lambda m, texts, **options: score(m, texts, ["a", "bc"], **options),
    "embed": embed,
}


@pytest.fixture(params=TASKS)
def task(request):
    return TASKS[request.param]


@pytest.mark.parametrize("seed", [None, 7, [0, 1]])
def test_each_of_n_replies_is_the_solo_run_with_its_seed(model, seed):
    sampling, context = Sampling(temperature=2, logit_bias=NEVER_END, seed=seed), Context(model)
    prompts, options = [some_tokens(50, seed=i) for i in (1, 2)], {"max_tokens": 6, "logprobs": 1}
    lists = generate(context, prompts, n=5, sampling=sampling, **options)
    assert context.perf.n_eval + context.perf.n_p_eval == 2 * (49 + 5 * 6)
    assert [len({reply.text for reply in replies}) for replies in lists] == [5, 5]
    if seed is not None:
        assert [replies[0].seed for replies in lists] == np.broadcast_to(seed, 2).tolist()
    for prompt, replies in zip(prompts, lists, strict=True):
        for reply in replies:
            solo = generate(model, prompt, sampling=replace(sampling, seed=reply.seed), **options)
            assert bits(reply) == bits(solo)
    assert len(generate(model, "a", n=1, max_tokens=1)) == 1


@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (0, 0.7), (-0.5, 1.5), (0.3, -0.2)])
def test_the_penalties_follow_openais_formula_and_ignore_the_prompt(model, presence, frequency):
    sampling = Sampling(
        presence_penalty=presence, frequency_penalty=frequency, logit_bias=NEVER_END
    )
    plain = generate(model, [1], max_tokens=60, sampling=Sampling(logit_bias=NEVER_END)).tokens
    prompt = [*plain, 1]
    tokens = generate(model, prompt, max_tokens=60, sampling=sampling).tokens
    logits, n_changed = all_logits(model, [*prompt, *tokens])[len(prompt) - 1 : -1], 0
    logits[:, list(NEVER_END)] = -np.inf
    for step, row in enumerate(logits):
        counts = np.bincount(tokens[:step], minlength=model.n_vocab)
        assert tokens[step] == (row - counts * frequency - (counts > 0) * presence).argmax()
        n_changed += tokens[step] != row.argmax()
    assert n_changed


def test_as_completed_gives_each_inputs_result_once(model, task):
    texts = [f"text {i}" * (1 + i % 4) for i in range(300)]
    expected = [bits(result) for result in task(model, texts)]
    for m in (model, Engine(model)):
        pairs = sorted(task(m, iter(texts), as_completed=True), key=lambda pair: pair[0])
        assert [(index, bits(result)) for index, result in pairs] == list(enumerate(expected))
    assert list(task(model, [], as_completed=True)) == []
    assert [index for index, _ in task(model, "a", as_completed=True)] == [0]


def test_as_completed_reads_lazily_and_can_be_closed(model, task):
    counter, before = itertools.count(), llamacy.live_objects().get("context")
    with task(model, (f"text {i}" for i in counter), as_completed=True) as results:
        assert next(counter) == 0
        next(results)
        assert next(counter) <= 1 + 256
    assert list(results) == []
    assert llamacy.live_objects().get("context") == before


@pytest.mark.parametrize("as_completed", [False, True])
def test_a_returned_error_stands_in_its_inputs_place(model, task, as_completed):
    results = task(
        model, ["a", None, "b" * 1025, "c", 7], errors="return", as_completed=as_completed
    )
    results = dict(results if as_completed else enumerate(results))
    assert [bits(results[i]) for i in (0, 3)] == [bits(task(model, text)) for text in "ac"]
    for index, kind in {1: ValueError, 2: llamacy.ContextFullError, 4: TypeError}.items():
        assert isinstance(results[index], kind)
        assert f"at index {index}" in str(results[index])
    assert isinstance(task(model, None, errors="return"), ValueError)


def test_the_inputs_before_a_bad_one_keep_their_results(model, task):
    def failing():
        yield from "abc"
        raise OSError("the disk is gone")

    for inputs, kind, message in (
        (iter(["a", "b", "c", None, "d"]), ValueError, "index 3"),
        (failing(), OSError, "disk"),
    ):
        results = task(model, inputs, as_completed=True)
        assert sorted(next(results)[0] for _ in range(3)) == [0, 1, 2]
        with pytest.raises(kind, match=message):
            next(results)


@pytest.mark.parametrize("kind", [Engine, Context])
def test_an_error_while_generating_belongs_to_its_request(kind, tmp_path):
    """One token's embedding is NaN, so a prompt that has it gets logits that allow no choice."""
    path = tiny.write_llama(tmp_path / "m.gguf")
    with llamacy.Model(path) as model:
        row = model.tensor("token_embd.weight")[ord("!")].tobytes()
    data = path.read_bytes()
    assert data.count(row) == 1
    path.write_bytes(data.replace(row, np.full(len(row) // 4, np.nan, "f4").tobytes()))
    m = kind(llamacy.Model(path))
    options = {"max_tokens": 4, "sampling": Sampling(logit_bias={ord("!"): -math.inf})}
    first, error, last = generate(m, ["a", "b!", "c"], errors="return", n=2, **options)
    assert "the prompt at index 1: cannot sample" in str(error)
    assert bits([first, last]) == bits(generate(m.model, ["a", "c"], n=2, **options))
    with pytest.raises(ValueError, match="the prompt at index 1: cannot sample"):
        generate(m, ["a", "b!", "c"], **options)
    with pytest.raises(ValueError, match=r"^cannot sample"):
        list(generate(m, "b!", stream=True, **options))


def test_seeds_and_continuations_must_match_lazy_inputs(model):
    sampling = Sampling(seed=[1, 2])
    with pytest.raises(ValueError, match="2 seeds for at least 3 prompts"):
        list(generate(model, iter("abc"), max_tokens=1, sampling=sampling, as_completed=True))
    with pytest.raises(ValueError, match="2 lists of continuations for 1 prompts"):
        list(score(model, iter("a"), [["a"], ["b"]], as_completed=True))


@pytest.mark.parametrize(
    "options",
    [
        {"n": 0},
        {"n": 2, "stream": True},
        {"as_completed": True, "stream": True},
        {"as_completed": "yes"},
        {"errors": "ignore"},
        {"errors": "return", "stream": True},
        {"lora": "adapter.gguf"},
        {"sampling": Sampling(logit_bias={999: 1}), "errors": "return"},
    ],
    ids=str,
)
def test_bad_options_raise_at_once(model, options):
    with pytest.raises((TypeError, ValueError)):
        generate(model, "a", **options)


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty"])
def test_a_penalty_has_openais_range(name):
    with pytest.raises(ValueError, match=name):
        Sampling(**{name: 2.1})
