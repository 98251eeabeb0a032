"""Compare this llamacy with an earlier one, in interleaved rounds on the same files.

The earlier one is installed under an interpreter of its own. Both should have their bytecode.
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from programs import program_path, run
from report import OURS, Line, interleave, save, table

# Prints the microseconds that a fork takes, among so many.
_FORKS = """
import sys, time, llamacy
context, count = llamacy.Context(llamacy.Model(sys.argv[1])), int(sys.argv[2])
context.decode([1, 2, 3])
started = time.perf_counter()
for seq_id in range(1, count + 1):
    context.memory.copy(0, seq_id)
print((time.perf_counter() - started) / count * 1e6)
"""


def rate(model: Path, threads: int, sizes: list[object], python: Path) -> float:
    command = [python, "-m", "llamacy", "bench", "-m", model, "-t", threads, "-r", 2, "-o", "json"]
    return float(json.loads(run([*command, *sizes]).stdout)[0]["avg_ts"])


def first_token(model: Path, threads: int, python: Path) -> float:
    done = run([python, Path(__file__).with_name("in_python.py"), "llamacy", model, threads, 1])
    return 1000 * (float(json.loads(done.stdout)["first_token"]) - done.started)


def fork(model: Path, count: int, python: Path) -> float:
    return float(run([python, "-c", _FORKS, model, count]).stdout)


def measures(model: Path, threads: int) -> dict[str, tuple[Line, Callable[[Path], float]]]:
    """Returns each test's empty line, and the function that measures it under an interpreter."""
    line = partial(Line, model.stem, n_threads=threads)
    return {
        "pp512": (line("pp512"), partial(rate, model, threads, ["-p", 512, "-n", 0])),
        "tg128": (line("tg128"), partial(rate, model, threads, ["-p", 0, "-n", 128])),
        "start": (
            line("first token, ms", less_is_better=True),
            partial(first_token, model, threads),
        ),
        **{
            f"fork{n}": (
                line(f"a fork among {n}, µs", less_is_better=True),
                partial(fork, model, n),
            )
            for n in (3000, 30000)
        },
    }


def lines(options: argparse.Namespace) -> Iterator[Line]:
    pythons = {OURS: Path(sys.executable), "before": options.before}
    for model in options.models:
        for test in options.tests:
            line, measure = measures(model, options.threads)[test]
            each = {name: partial(measure, python) for name, python in pythons.items()}
            yield interleave(line, each, options.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="GGUF files")
    parser.add_argument("--before", type=program_path, required=True, help="the other interpreter")
    tests = list(measures(Path(), 1))
    parser.add_argument("--tests", nargs="+", choices=tests, default=tests[:3])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("results"))
    options = parser.parse_args()
    done = list(lines(options))
    save(done, options.out)
    print(table(done), end="")


if __name__ == "__main__":
    main()
