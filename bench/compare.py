"""Compare llamacy with its peers, on the same files, in interleaved rounds."""

import argparse
import importlib.util
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from accuracy import accuracy_results
from limits import Machine
from programs import LLAMACY, Engine, Test, ik_llama_cpp, llama_cpp, program_path, run
from report import Result, alternating, plot, save, table

from llamacy.formats.sources import resolve

USUAL_TYPES = ["Q4_0", "Q4_K_M", "Q8_0", "F16"]
# A peer's set of flags stays in the rounds while it reaches this fraction of the best peer's rate.
CONTENDER_FRACTION = 0.8


def model_files(name: str, options: argparse.Namespace) -> list[Path]:
    """Returns a GGUF file of the model in each of `--types`, made with llama-quantize.

    Without `--types`, a GGUF file is used as it is.
    """
    if name.endswith(".gguf") and not options.types:
        return [Path(name)]
    if not options.llama_bench:
        raise SystemExit(f"preparing {name} needs --llama-bench, with llama-quantize beside it")
    stem, kinds = Path(name).name.removesuffix(".gguf"), options.types or USUAL_TYPES
    paths = {kind: options.out / f"{stem}-{kind}.gguf" for kind in kinds}
    for kind, path in paths.items():
        if not path.exists():
            original = resolve(name, None, None, None).absolute()
            unfinished = path.with_suffix(".partial")
            quantizer = options.llama_bench.with_name("llama-quantize")
            run([quantizer, original, unfinished.absolute(), kind])
            unfinished.replace(path)
    return list(paths.values())


def speed_result(
    engines: list[Engine], model: Path, name: str, threads: int, options: argparse.Namespace
) -> Result:
    """Measures the tokens a second of each engine in one test, with the engine's best flags.

    Every set of flags runs in the first round. Later rounds leave out the peers' slow ones.
    """
    test, result = Test.parse(name, threads), Result(model.stem, name, threads)
    rates: dict[tuple[Engine, int], list[float]] = {
        (engine, flag_set): [] for engine in engines for flag_set in range(len(engine.flag_sets))
    }
    contenders = list(rates)
    for round_index in range(options.rounds):
        for engine, flag_set in alternating(contenders, round_index):
            rate = engine.measure(flag_set, model, test, options.repetitions, not options.quick)
            rates[engine, flag_set].append(rate)
        # The first contender is llamacy, which always stays.
        best = max((median(rates[each]) for each in contenders[1:]), default=0)
        contenders[1:] = [
            each for each in contenders[1:] if median(rates[each]) >= CONTENDER_FRACTION * best
        ]
    for engine in engines:
        own = [each for each in rates if each[0] is engine]
        chosen = max(own, key=lambda each: (each in contenders, median(rates[each])))
        result.values[engine.name] = rates[chosen]
        result.flags[engine.name] = " ".join(engine.flag_sets[chosen[1]])
    return result


def load_results(engines: list[Engine], model: Path, threads: int, rounds: int) -> list[Result]:
    """Measures the time and the peak memory of loading, each with an engine's best flags for it."""
    time, memory = results = [
        Result(model.stem, name, threads, less_is_better=True)
        for name in ("load, ms", "load, peak MB")
    ]
    for round_index in range(rounds):
        for engine in alternating(engines, round_index):
            seconds, peaks = zip(
                *(engine.load(i, model, threads) for i in range(len(engine.flag_sets))), strict=True
            )
            time.values.setdefault(engine.name, []).append(1000 * min(seconds))
            memory.values.setdefault(engine.name, []).append(min(peaks) / 1e6)
    return results


def python_results(model: Path, threads: int, options: argparse.Namespace) -> list[Result]:
    """Compares llamacy with llama-cpp-python, each in a fresh Python process."""
    start, memory, rate = results = [
        Result(model.stem, "first token, ms", threads, less_is_better=True),
        Result(model.stem, "peak memory, MB", threads, less_is_better=True),
        Result(model.stem, "generate, 128", threads),
    ]
    runs = [
        ("llamacy", sys.executable, "llamacy"),
        ("llama-cpp-python", options.python, "llama_cpp"),
    ]
    for round_index in range(options.rounds):
        for name, python, library in alternating(runs, round_index):
            done = run(
                [python, Path(__file__).with_name("in_python.py"), library, model, threads, 128]
            )
            times = json.loads(done.stdout)
            start.values.setdefault(name, []).append(1000 * (times["first_token"] - done.started))
            memory.values.setdefault(name, []).append(times["peak_bytes"] / 1e6)
            rate.values.setdefault(name, []).append(times["rate"])
    return results


def all_results(options: argparse.Namespace) -> Iterator[Result]:
    engines = [LLAMACY]
    engines += [llama_cpp(options.llama_bench)] if options.llama_bench else []
    engines += [ik_llama_cpp(options.ik_bench)] if options.ik_bench else []
    machine, timed = Machine(), []
    for model in [path for name in options.models for path in model_files(name, options)]:
        for threads in options.threads:
            for name in options.tests:
                if name == "load":
                    yield from load_results(engines, model, threads, options.rounds)
                    continue
                result = speed_result(engines, model, name, threads, options)
                timed.append((result, model, Test.parse(name, threads)))
                if not options.no_limits:
                    # Measuring the machine again may raise the limits of earlier results too.
                    for each, path, test in reversed(timed):
                        each.limit = machine.limit(path, test, measure_again=each is result)
                yield result
            if options.python:
                yield from python_results(model, threads, options)
        if options.text:
            yield from accuracy_results(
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
    results: list[Result] = []
    for result in all_results(options):
        results.append(result)
        print(f"measured {result.model} {result.test}", file=sys.stderr)
        save(results, options.out)
    if importlib.util.find_spec("matplotlib"):
        plot(results, options.out / "run.png")
    else:
        print("there is no plot without matplotlib", file=sys.stderr)
    print(table(results), end="")


if __name__ == "__main__":
    main()
