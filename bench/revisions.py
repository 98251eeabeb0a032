"""Compare this llamacy with an earlier one, in interleaved rounds on the same files.

The earlier one is installed under an interpreter of its own. Both should have compiled bytecode,
or compiling will count towards the time to the first token.
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from subprocess import PIPE, Popen

from programs import program_path, run
from report import OURS, Result, interleave, save, table

# This program forks a sequence many times, and prints the mean microseconds of one fork.
_FORKS = """
import sys, time, llamacy
context, count = llamacy.Context(llamacy.Model(sys.argv[1])), int(sys.argv[2])
context.decode([1, 2, 3])
started = time.perf_counter()
for seq_id in range(1, count + 1):
    context.memory.copy(0, seq_id)
print((time.perf_counter() - started) / count * 1e6)
"""


# For each line of its input, this program prints the tokens a second of prefill or of decode.
_RATES = """
import sys, time, llamacy, numpy
model, (threads, n_tokens, step) = llamacy.Model(sys.argv[1]), map(int, sys.argv[2:])
context = llamacy.Context(model, n_threads=threads, n_threads_batch=threads)
tokens = numpy.random.default_rng(0).integers(model.n_vocab, size=n_tokens)
context.decode(tokens[:step])
for _ in sys.stdin:
    context.memory.clear()
    started = time.perf_counter()
    for at in range(0, n_tokens, step):
        context.decode(tokens[at : at + step])
    print(n_tokens / (time.perf_counter() - started), flush=True)
"""
# The same for `generate`, with so many random prompts of 24 tokens and so many new tokens for each.
_REPLIES = """
import sys, time, llamacy, numpy
model, (threads, n_prompts, n_new) = llamacy.Model(sys.argv[1]), map(int, sys.argv[2:])
sampling = llamacy.Sampling(logit_bias=dict.fromkeys(model.tokenizer.eos_ids, -numpy.inf))
prompts = numpy.random.default_rng(0).integers(model.n_vocab, size=(n_prompts, 24)).tolist()
llamacy.generate(model, prompts, max_tokens=1)
for _ in sys.stdin:
    context = llamacy.Context(model, n_ctx=32768, n_threads=threads)
    started = time.perf_counter()
    llamacy.generate(context, prompts, max_tokens=n_new, sampling=sampling)
    print(n_prompts * n_new / (time.perf_counter() - started), flush=True)
"""
_ROUNDS_PER_PROCESS = 6


def rates(python: Path, program: str, *arguments: object) -> Iterator[float]:
    """Yields the tokens a second of each round.

    A process serves several rounds, so that the two revisions run within moments of each other. It
    is then replaced, since where its weights lie in memory changes its speed.
    """
    command = [str(each) for each in (python, "-c", program, *arguments)]
    while True:
        with Popen(command, stdin=PIPE, stdout=PIPE, bufsize=0) as process:
            assert process.stdin
            assert process.stdout
            for _ in range(_ROUNDS_PER_PROCESS):
                process.stdin.write(b"\n")
                yield float(process.stdout.readline())


def first_token_times(python: Path, model: Path, threads: int) -> Iterator[float]:
    """Yields the milliseconds from the start of a process to its first token, once a round."""
    while True:
        done = run([python, Path(__file__).with_name("in_python.py"), "llamacy", model, threads, 1])
        yield 1000 * (float(json.loads(done.stdout)["first_token"]) - done.started)


def fork_times(python: Path, model: Path, count: int) -> Iterator[float]:
    while True:
        yield float(run([python, "-c", _FORKS, model, count]).stdout)


def tests_of(
    model: Path, threads: int
) -> dict[str, tuple[Result, Callable[[Path], Iterator[float]]]]:
    """Returns each test's empty result, and the function that measures it under an interpreter."""
    result = partial(Result, model.stem, n_threads=threads)
    timed = partial(result, less_is_better=True)
    return {
        "pp512": (result("pp512"), lambda python: rates(python, _RATES, model, threads, 512, 512)),
        "tg128": (result("tg128"), lambda python: rates(python, _RATES, model, threads, 128, 1)),
        "start": (
            timed("first token, ms"),
            partial(first_token_times, model=model, threads=threads),
        ),
        "reply": (
            result("one reply"),
            lambda python: rates(python, _REPLIES, model, threads, 1, 128),
        ),
        "list": (
            result("32 replies"),
            lambda python: rates(python, _REPLIES, model, threads, 32, 64),
        ),
        **{
            f"fork{n}": (timed(f"a fork among {n}, µs"), partial(fork_times, model=model, count=n))
            for n in (3000, 30000)
        },
    }


def results(options: argparse.Namespace) -> Iterator[Result]:
    pythons = {OURS: Path(sys.executable), "before": options.before}
    for model in options.models:
        for test in options.tests:
            result, measure = tests_of(model, options.threads)[test]
            each = {name: measure(python).__next__ for name, python in pythons.items()}
            yield interleave(result, each, options.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="GGUF files")
    parser.add_argument("--before", type=program_path, required=True, help="the other interpreter")
    tests = list(tests_of(Path(), 1))
    parser.add_argument("--tests", nargs="+", choices=tests, default=tests[:3])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--out", type=Path, default=Path("results"))
    options = parser.parse_args()
    done = list(results(options))
    save(done, options.out)
    print(table(done), end="")


if __name__ == "__main__":
    main()
