"""Measure an Engine: many callers beside one list call, and streams beside a long prompt."""

import argparse
import asyncio
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from report import OURS, Result, interleave, save, table

import llamacy

N_CALLERS, N_PROMPT, N_NEW, N_LONG = 32, 24, 64, 4000


class Workload:
    """Random prompts with replies of a fixed length. Each measurement has an empty cache."""

    def __init__(self, model: llamacy.Model, threads: int) -> None:
        self.model, self._threads = model, threads
        self._random = np.random.default_rng(0)
        never_end = dict.fromkeys(model.tokenizer.eos_ids, -np.inf)
        self.options: dict[str, Any] = {
            "max_tokens": N_NEW,
            "sampling": llamacy.Sampling(logit_bias=never_end),
        }

    def prompt(self, length: int = N_PROMPT) -> list[int]:
        return list(map(int, self._random.integers(self.model.n_vocab, size=length)))

    def engine(self) -> llamacy.Engine:
        return llamacy.Engine(self.model, n_threads=self._threads)

    def milliseconds(self, run: Callable[[llamacy.Engine, list[list[int]]], object]) -> float:
        prompts = [self.prompt() for _ in range(N_CALLERS)]
        with self.engine() as engine:
            started = time.perf_counter()
            run(engine, prompts)
            return 1000 * (time.perf_counter() - started)

    def one_list(self, engine: llamacy.Engine, prompts: list[list[int]]) -> object:
        return llamacy.generate(engine, prompts, **self.options)

    def threads(self, m: llamacy.Engine | llamacy.Model, prompts: list[list[int]]) -> object:
        with ThreadPoolExecutor(N_CALLERS) as pool:
            return list(pool.map(partial(llamacy.generate, m, **self.options), prompts))

    def coroutines(self, engine: llamacy.Engine, prompts: list[list[int]]) -> object:
        async def ask_all() -> object:
            return await asyncio.gather(*(engine.generate(p, **self.options) for p in prompts))

        return asyncio.run(ask_all())

    def async_streams(self, engine: llamacy.Engine, prompts: list[list[int]]) -> object:
        async def read(prompt: list[int]) -> list[str]:
            stream = llamacy.generate(engine, prompt, stream=True, **self.options)
            return [piece async for piece in stream]

        async def read_all() -> object:
            return await asyncio.gather(*map(read, prompts))

        return asyncio.run(read_all())

    def gaps(self, n_streams: int) -> tuple[float, float, float]:
        """Returns a stream's median gap, its longest beside a long prompt, and that prompt's time.

        They are in milliseconds, and are taken where the streams are read.
        """
        options: dict[str, Any] = {**self.options, "max_tokens": None}
        arrivals: list[list[float]] = [[] for _ in range(n_streams)]

        def note(times: list[float], done: int, total: int) -> None:
            times.append(1000 * time.perf_counter())

        with ThreadPoolExecutor(n_streams) as pool, self.engine() as engine:
            streams = [
                llamacy.generate(
                    engine, self.prompt(), stream=True, progress=partial(note, times), **options
                )
                for times in arrivals
            ]
            for stream in streams:
                pool.submit(list, stream)
            while min(map(len, arrivals)) < N_NEW:
                time.sleep(0.05)
            started = 1000 * time.perf_counter()
            llamacy.generate(engine, self.prompt(N_LONG), max_tokens=1)
            ended = 1000 * time.perf_counter()
            time.sleep(0.1)
            for stream in streams:
                stream.close()
        pairs = [pair for times in arrivals for pair in pairwise(times)]
        usual = statistics.median(b - a for a, b in pairs if b < started)
        return usual, max(b - a for a, b in pairs if b > started and a < ended), ended - started

    def long_prompt_alone(self) -> float:
        return self.milliseconds(
            lambda engine, _: llamacy.generate(engine, self.prompt(N_LONG), max_tokens=1)
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    work = Workload(llamacy.Model(options.model), options.threads)
    timed = partial(Result, options.model.stem, n_threads=options.threads, less_is_better=True)
    ways: dict[str, Callable[[llamacy.Engine, list[list[int]]], object]] = {
        "threads": work.threads,
        "coroutines": work.coroutines,
        "async streams": work.async_streams,
        "threads on a Model": lambda _, prompts: work.threads(work.model, prompts),
    }
    results = []
    for name, run in ways.items():
        both = {
            OURS: partial(work.milliseconds, run),
            "baseline": partial(work.milliseconds, work.one_list),
        }
        results.append(interleave(timed(f"{N_CALLERS} {name}, ms"), both, options.rounds))
    for n_streams in (1, 8):
        rounds = [(*work.gaps(n_streams), work.long_prompt_alone()) for _ in range(options.rounds)]
        usual, longest, beside, alone = map(list, zip(*rounds, strict=True))
        for test, ours, baseline in (
            (f"longest gap of {n_streams} streaming, ms", longest, usual),
            (f"{N_LONG} tokens beside {n_streams} streaming, ms", beside, alone),
        ):
            results.append(timed(test, values={OURS: ours, "baseline": baseline}))
    save(results, options.out)
    print(table(results), end="")


if __name__ == "__main__":
    main()
