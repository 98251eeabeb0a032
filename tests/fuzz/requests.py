"""Random requests for a scheduler, each with a way to get its result alone."""

import math

import numpy as np

import llamacy
from llamacy import Context, LoRA, Sampling
from llamacy._support.resource import handle_of


def random_lora(model, seed, **options):
    lora = LoRA.new(model, rank=1 + seed % 3, seed=seed, **options)
    parameters = handle_of(lora).parameters()
    for name in parameters:
        if name.endswith("lora_b"):
            parameters[name][:] = np.random.RandomState(seed).randn(*parameters[name].shape) / 30
    return lora


def random_prompt(random, longest):
    """Prompts often share a start, since all are cut from a few long texts."""
    text = np.random.RandomState(random.randrange(3)).randint(256, size=longest).tolist()
    own = random.choices(range(256), k=random.choice([0, 1, 8]))
    return (text[: random.randrange(longest)] + own)[:longest] or [3]


def random_options(random, model, loras, regexes=()):
    never_end = dict.fromkeys(model.tokenizer.eos_ids, -math.inf)
    regex = random.choice([None] * 3 + list(regexes))
    sampling = Sampling(
        temperature=random.choice([0, 1.2]),
        top_k=random.choice([0, 20]),
        repeat_penalty=random.choice([1, 1.3]),
        frequency_penalty=random.choice([0, 0.7]),
        logit_bias=None if regex else never_end,
        seed=random.randrange(99),
    )
    return {
        "max_tokens": random.choice([0, 1, 6, 40]),
        "sampling": sampling,
        "logprobs": 1,
        "regex": regex,
        "lora": random.choice([None, *loras]),
    }


def bits(result):
    """Returns all of a task's result, as values that are equal only if the bits are."""
    if isinstance(result, list):
        return list(map(bits, result))
    if isinstance(result, llamacy.Completion):
        return [bits(value) for value in vars(result).values()]
    return result.tobytes() if isinstance(result, np.ndarray) else result


def alone(model, n_ctx, task, *arguments, lora=None, **options):
    """Runs a task in a fresh context with one thread and no drafts, with any adapter set on it."""
    with Context(model, n_ctx=n_ctx, n_threads=1) as context:
        if lora:
            context.set_lora(lora)
        if task is llamacy.generate:
            options["draft"] = None
        return task(context, *arguments, **options)
