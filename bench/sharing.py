"""Measure `Model(mmap=True)`: its start, its generation, and the memory of several processes."""

import argparse
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from programs import program_path, time_and_peak
from report import OURS, Result, interleave, save, table

import llamacy

N_PROCESSES, N_NEW = 4, 32
_FIRST_TOKEN = """
import sys, llamacy
model = llamacy.Model(sys.argv[1], mmap=sys.argv[2] == "True")
context = llamacy.Context(model, n_threads=int(sys.argv[3]))
print(llamacy.generate(context, "Hello", max_tokens=1).tokens, flush=True)
"""


def our_command(options: argparse.Namespace, mmap: bool, then: str = "") -> list[str]:
    arguments = map(str, (options.model, mmap, options.threads))
    return [sys.executable, "-c", _FIRST_TOKEN + then, *arguments]


def megabytes_of(command: list[str], n_processes: int) -> float:
    """Returns what the processes take together, by Linux, with a shared page counted once."""
    with ExitStack() as stack:
        start = partial(subprocess.Popen, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        processes = [stack.enter_context(start()) for _ in range(n_processes)]
        for process in processes:
            assert process.stdout and process.stdout.readline()  # noqa: PT018
        usage = "".join(Path(f"/proc/{each.pid}/smaps_rollup").read_text() for each in processes)
    return sum(map(int, re.findall(r"^Pss: +(\d+)", usage, re.MULTILINE))) * 1024 / 1e6


def generation_rate(options: argparse.Namespace, model: llamacy.Model) -> float:
    with llamacy.Context(model, n_threads=options.threads) as context:
        context.decode([0])
        started = time.perf_counter()
        for token in range(N_NEW):
            context.decode([token])
        return N_NEW / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("--llama-completion", type=program_path)
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    line = partial(Result, options.model.stem, n_threads=options.threads)

    with llamacy.Model(options.model, mmap=True) as mapped, llamacy.Model(options.model) as loaded:
        models = {OURS: mapped, "without mmap": loaded}
        rates = {name: partial(generation_rate, options, model) for name, model in models.items()}
        results = [interleave(line(test=f"tg{N_NEW}"), rates, options.rounds)]

    commands: dict[str, list[object]] = {OURS: [*our_command(options, True)]}
    commands["without mmap"] = [*our_command(options, False)]
    if options.llama_completion:
        peer = [options.llama_completion, "-m", options.model, "-t", options.threads, "-c", 512]
        peer += ["-p", "Hello", "-n", 1, "-no-cnv", "--no-warmup"]
        commands |= {"llama.cpp": peer, "llama.cpp --no-repack": [*peer, "--no-repack"]}
    starts = {
        name: partial(lambda c: 1000 * time_and_peak(c)[0], c) for name, c in commands.items()
    }
    start = line(test="first token, ms", less_is_better=True)
    results.append(interleave(start, starts, options.rounds))

    waiting = our_command(options, True, then="sys.stdin.read()")
    counts = {OURS: N_PROCESSES, "one process": 1}
    sizes = {name: partial(megabytes_of, waiting, count) for name, count in counts.items()}
    results.append(
        interleave(line(test=f"{N_PROCESSES} processes, MB", less_is_better=True), sizes, 1)
    )
    save(results, options.out)
    print(table(results), end="")


if __name__ == "__main__":
    main()
