"""Timing a random model on each number of threads and on each device."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from llamacy._support.cpu import allowed_cpus, bandwidth, count_cores, default_threads
from llamacy._support.resource import handle_of
from llamacy.context import Context
from llamacy.model import Model
from llamacy.selftest import outlines
from llamacy.selftest.random_model import write_random_model

DESCRIPTION = "8 layers of SmolLM2-1.7B's shape, in q4_k_m"
_OUTLINE = outlines.llama(2048, 32, 32, 8, 8192)
_N_PROMPT, _N_GENERATED, _N_ROUNDS = 128, 16, 3


class Timing(NamedTuple):
    """The best of a few rounds."""

    prompt: float  # tokens a second
    generation: float  # tokens a second
    reading: float  # the bytes of weights a second, in generation
    waiting: float  # the share of generation that a thread spent waiting for the others
    bandwidth: float | None  # the bytes a second that these threads can read at most


def thread_counts() -> list[int]:
    """Returns the powers of two, the default, all the cores, and all their hardware threads."""
    most = len(allowed_cpus())
    powers = (1 << exponent for exponent in range(most.bit_length()))
    return sorted({*powers, default_threads(), min(count_cores()[0], most), most})


def _time(model: Model, n_threads: int | None) -> Timing:
    prompt = generation = 0.0
    with Context(model, n_threads=n_threads) as context:
        for _ in range(_N_ROUNDS):
            context.memory.clear()
            start = time.perf_counter()
            context.decode(np.arange(_N_PROMPT))
            middle = time.perf_counter()
            for token in range(_N_GENERATED):
                context.decode([token])
            prompt = max(prompt, _N_PROMPT / (middle - start))
            generation = max(generation, _N_GENERATED / (time.perf_counter() - middle))
        with context.profile() as profile:
            for token in range(_N_GENERATED):
                context.decode([token])
    n_bytes = sum(handle_of(model).weights.sizes.values())
    waiting = sum(profile.waiting.values()) / sum(profile.values())
    limit = bandwidth(n_threads) if n_threads else None
    return Timing(prompt, generation, n_bytes * generation, waiting, limit)


def timings(folder: Path, devices: list[str]) -> Iterator[tuple[str, Timing]]:
    """Yields what each is of, and the timing. Its model is written into `folder`."""
    path = write_random_model(folder / "speed.gguf", _OUTLINE, "q4_k_m")
    with Model(path, progress=False) as model:
        for count in thread_counts():
            yield f"{count} thread{'s' * (count > 1)}", _time(model, count)
    for device in devices:
        with Model(path, device=device, progress=False) as model:
            yield device, _time(model, None)
