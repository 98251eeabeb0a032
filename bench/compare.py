"""Compare llamacy with its peers, on the same files, in interleaved rounds."""

import argparse
import importlib.util
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from limits import limit
from programs import LLAMACY, Engine, Test, ik_llama_cpp, llama_cpp, program_path, run
from report import Line, plot, table

import llamacy


def prepared(name: str, options: argparse.Namespace) -> list[Path]:
    """A GGUF file as it is; any other model in each of the types, made by llama-quantize."""
    if name.endswith(".gguf"):
        return [Path(name)]
    if not options.llama_bench:
        raise SystemExit(f"preparing {name} needs --llama-bench, with llama-quantize beside it")
    paths = {kind: options.out / f"{Path(name).name}-{kind}.gguf" for kind in options.types}
    for kind, path in paths.items():
        if not path.exists():
            with llamacy.Model(name) as model:
                partial = path.with_suffix(".partial")
                run([options.llama_bench.with_name("llama-quantize"), model._path, partial, kind])
                partial.replace(path)
    return list(paths.values())


def speed(
    engines: list[Engine], model: Path, name: str, threads: int, options: argparse.Namespace
) -> Line:
    """The first round tries each engine's flags, and the later ones keep the best."""
    test = Test.parse(name, threads)
    line = Line(model.stem, name, threads, {engine.name: [] for engine in engines})
    variants = {engine.name: list(range(len(engine.variants))) for engine in engines}
    for turn in range(options.rounds):
        for engine in engines[:: -1 if turn % 2 else 1]:
            rate, best = max(
                (
                    engine.measure(each, model, test, options.repetitions, not options.no_warmup),
                    each,
                )
                for each in variants[engine.name]
            )
            variants[engine.name] = [best]
            line.values[engine.name].append(rate)
            line.flags[engine.name] = " ".join(engine.variants[best])
    line.limit = None if options.no_limits else limit(model, test)
    return line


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
    for model in [path for name in options.models for path in prepared(name, options)]:
        for threads in options.threads:
            for name in options.tests:
                yield speed(engines, model, name, threads, options)
            if options.python:
                yield from from_python(model, threads, options)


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
    parser.add_argument("--types", nargs="+", default=["Q4_0", "Q4_K_M", "Q8_0", "F16"])
    parser.add_argument("--tests", nargs="*", default=["pp512", "tg128"], help=Test.__doc__)
    parser.add_argument("-t", "--threads", type=int, nargs="+", default=[2])
    parser.add_argument("-r", "--repetitions", type=int, default=1, help="within a round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-warmup", action="store_true", help="for tests of many seconds")
    parser.add_argument("--no-limits", action="store_true", help="do not measure the machine")
    options = parser.parse_args()

    options.out.mkdir(parents=True, exist_ok=True)
    lines: list[Line] = []
    for line in all_lines(options):
        lines.append(line)
        print(f"measured {line.model} {line.test}", file=sys.stderr)
        (options.out / "run.json").write_text(json.dumps(list(map(asdict, lines)), indent=1))
    (options.out / "run.md").write_text(table(lines))
    if importlib.util.find_spec("matplotlib"):
        plot(lines, options.out / "run.png")
    print(table(lines), end="")


if __name__ == "__main__":
    main()
