"""Compare llamacy with its peers, on the same files, in interleaved rounds."""

import argparse
import importlib.util
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from accuracy import divergences
from limits import Machine
from programs import LLAMACY, Engine, Test, ik_llama_cpp, llama_cpp, program_path, run
from report import Line, plot, save, table

from llamacy.formats.sources import resolve

USUAL_TYPES = ["Q4_0", "Q4_K_M", "Q8_0", "F16"]
CONTENDING = 0.8


def prepared(name: str, options: argparse.Namespace) -> list[Path]:
    """In each of the types, by llama-quantize. By default a GGUF file stays as it is."""
    if name.endswith(".gguf") and not options.types:
        return [Path(name)]
    if not options.llama_bench:
        raise SystemExit(f"preparing {name} needs --llama-bench, with llama-quantize beside it")
    stem, kinds = Path(name).name.removesuffix(".gguf"), options.types or USUAL_TYPES
    paths = {kind: options.out / f"{stem}-{kind}.gguf" for kind in kinds}
    for kind, path in paths.items():
        if not path.exists():
            source, unfinished = (
                resolve(name, None, None, None).absolute(),
                path.with_suffix(".partial"),
            )
            run(
                [
                    options.llama_bench.with_name("llama-quantize"),
                    source,
                    unfinished.absolute(),
                    kind,
                ]
            )
            unfinished.replace(path)
    return list(paths.values())


def speed(
    engines: list[Engine], model: Path, name: str, threads: int, options: argparse.Namespace
) -> Line:
    """Every set of flags runs in the first round, and those near the best peer's in the others."""
    test, line = Test.parse(name, threads), Line(model.stem, name, threads)
    rates: dict[tuple[Engine, int], list[float]] = {
        (engine, variant): [] for engine in engines for variant in range(len(engine.variants))
    }
    running = list(rates)
    for turn in range(options.rounds):
        for engine, variant in running[:: -1 if turn % 2 else 1]:
            rate = engine.measure(variant, model, test, options.repetitions, not options.quick)
            rates[engine, variant].append(rate)
        best = max((median(rates[each]) for each in running[1:]), default=0)
        running[1:] = [each for each in running[1:] if median(rates[each]) >= CONTENDING * best]
    for engine in engines:
        own = [each for each in rates if each[0] is engine]
        chosen = max(own, key=lambda each: (each in running, median(rates[each])))
        line.values[engine.name] = rates[chosen]
        line.flags[engine.name] = " ".join(engine.variants[chosen[1]])
    return line


def loading(engines: list[Engine], model: Path, threads: int, rounds: int) -> list[Line]:
    """Each engine has its best flags for each of the two."""
    time, memory = lines = [
        Line(model.stem, name, threads, less_is_better=True)
        for name in ("load, ms", "load, peak MB")
    ]
    for turn in range(rounds):
        for engine in engines[:: -1 if turn % 2 else 1]:
            seconds, peaks = zip(
                *(engine.load(i, model, threads) for i in range(len(engine.variants))), strict=True
            )
            time.values.setdefault(engine.name, []).append(1000 * min(seconds))
            memory.values.setdefault(engine.name, []).append(min(peaks) / 1e6)
    return lines


def from_python(model: Path, threads: int, options: argparse.Namespace) -> list[Line]:
    start, memory, rate = lines = [
        Line(model.stem, "first token, ms", threads, less_is_better=True),
        Line(model.stem, "peak memory, MB", threads, less_is_better=True),
        Line(model.stem, "generate, 128", threads),
    ]
    runs = [
        ("llamacy", sys.executable, "llamacy"),
        ("llama-cpp-python", options.python, "llama_cpp"),
    ]
    for turn in range(options.rounds):
        for name, python, library in runs[:: -1 if turn % 2 else 1]:
            done = run(
                [python, Path(__file__).with_name("in_python.py"), library, model, threads, 128]
            )
            times = json.loads(done.stdout)
            start.values.setdefault(name, []).append(1000 * (times["first_token"] - done.started))
            memory.values.setdefault(name, []).append(times["peak_bytes"] / 1e6)
            rate.values.setdefault(name, []).append(times["rate"])
    return lines


def all_lines(options: argparse.Namespace) -> Iterator[Line]:
    engines = [LLAMACY]
    engines += [llama_cpp(options.llama_bench)] if options.llama_bench else []
    engines += [ik_llama_cpp(options.ik_bench)] if options.ik_bench else []
    machine, timed = Machine(), []
    for model in [path for name in options.models for path in prepared(name, options)]:
        for threads in options.threads:
            for name in options.tests:
                if name == "load":
                    yield from loading(engines, model, threads, options.rounds)
                    continue
                line = speed(engines, model, name, threads, options)
                timed.append((line, model, Test.parse(name, threads)))
                for each, path, test in [] if options.no_limits else timed[::-1]:
                    each.limit = machine.limit(path, test, measure_again=each is line)
                yield line
            if options.python:
                yield from from_python(model, threads, options)
        if options.text:
            yield from divergences(
                engines[1:], model, options.text, options.windows, options.threads[-1]
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="GGUF files, or models to prepare in --types")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the results")
    parser.add_argument(
        "--llama-bench", type=program_path, help="llama.cpp's, built for this machine"
    )
    parser.add_argument("--ik-bench", type=program_path, help="ik_llama.cpp's llama-bench")
    parser.add_argument(
        "--python", type=program_path, help="an interpreter that has llama-cpp-python"
    )
    parser.add_argument("--types", nargs="+", help=f"default: {' '.join(USUAL_TYPES)}")
    parser.add_argument(
        "--tests", nargs="*", default=["pp512", "tg128"], help=f"{Test.__doc__} Or load."
    )
    parser.add_argument("--text", type=Path, help="to measure KL divergence and perplexity on")
    parser.add_argument("--windows", type=int, default=4, help="of 512 tokens of that text")
    parser.add_argument("-t", "--threads", type=int, nargs="+", default=[2])
    parser.add_argument("-r", "--repetitions", type=int, default=1, help="within a round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="for long tests: no warm-up")
    parser.add_argument("--no-limits", action="store_true", help="do not measure the machine")
    options = parser.parse_args()
    for name in set(options.tests) - {"load"}:
        Test.parse(name, 1)
    if min(options.rounds, options.repetitions, options.windows, *options.threads) < 1:
        parser.error("each count must be at least 1")
    if options.text and not (options.llama_bench and options.text.is_file()):
        parser.error("--text needs a file, and --llama-bench with llama-perplexity beside it")

    options.out.mkdir(parents=True, exist_ok=True)
    lines: list[Line] = []
    for line in all_lines(options):
        lines.append(line)
        print(f"measured {line.model} {line.test}", file=sys.stderr)
        save(lines, options.out)
    if importlib.util.find_spec("matplotlib"):
        plot(lines, options.out / "run.png")
    else:
        print("there is no plot without matplotlib", file=sys.stderr)
    print(table(lines), end="")


if __name__ == "__main__":
    main()
