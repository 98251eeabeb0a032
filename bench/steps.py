"""Time steps of 1 to 16 tokens, beside the larger of one token's step and their prompt time."""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np

import llamacy

N_PROMPT, DEPTH = 512, 130


def seconds_of(context: llamacy.Context, n_tokens: int, output: str, depth: int) -> float:
    context.memory.remove(0, depth)
    batch = llamacy.Batch(np.arange(n_tokens) % context.model.n_vocab, output=output)
    started = time.perf_counter()
    context.decode(batch)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokens", nargs="+", type=int, default=list(range(2, 17)))
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    context = llamacy.Context(llamacy.Model(options.model), n_threads=options.threads)
    per_token: list[float] = []
    times: dict[int, list[float]] = {count: [] for count in (1, *options.tokens)}
    for _ in range(options.rounds):
        per_token.append(seconds_of(context, N_PROMPT, "last", 0) / N_PROMPT)
        for count in [*times] * 3:
            # Every token gets logits, as drafts do.
            times[count].append(seconds_of(context, count, "all", DEPTH))
    one, in_prompt = statistics.median(times[1]), statistics.median(per_token)
    print(f"One token takes {1000 * one:.1f} ms, and one of a prompt {1000 * in_prompt:.2f} ms.")
    print("tokens | over one token | over the larger of the two")
    for count in options.tokens:
        seconds = statistics.median(times[count])
        print(f"{count} | {seconds / one:.2f} | {seconds / max(one, count * in_prompt):.2f}")


if __name__ == "__main__":
    main()
