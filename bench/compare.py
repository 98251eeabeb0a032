"""Compare llamacy's speed with its peers', on the same files, in interleaved rounds."""

import argparse
import json
import statistics
from dataclasses import asdict, dataclass
from pathlib import Path

from programs import LLAMACY, Engine, Test, ik_llama_cpp, llama_cpp


@dataclass
class Line:
    model: str
    test: str
    rates: dict[str, list[float]]  # by engine, one for each round
    peak_bytes: dict[str, int]
    flags: dict[str, str]

    def cells(self) -> list[str]:
        ours, *peers = self.rates.values()
        cells = [self.model, self.test, f"{statistics.median(ours):.1f}"]
        for theirs in peers:
            ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
            spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            cells += [f"{statistics.median(theirs):.1f}", spread]
        return [*cells, f"{self.peak_bytes[LLAMACY.name] / 1e6:.0f}"]


def measure(engines: list[Engine], model: Path, test: Test, options: argparse.Namespace) -> Line:
    """The first round tries each engine's flags, and the later ones keep the best."""
    line = Line(model.stem, str(test), {engine.name: [] for engine in engines}, {}, {})
    variants = {engine.name: engine.variants for engine in engines}
    for turn in range(options.rounds):
        for engine in engines[:: -1 if turn % 2 else 1]:
            (rate, peak), best = max(
                (engine.measure(each, model, test, options.threads, options.repetitions), each)
                for each in variants[engine.name]
            )
            variants[engine.name] = (best,)
            line.rates[engine.name].append(rate)
            line.peak_bytes[engine.name], line.flags[engine.name] = peak, " ".join(best)
    return line


def print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="GGUF files")
    parser.add_argument("--llama-bench", type=Path, help="llama.cpp's, built for this machine")
    parser.add_argument("--ik-bench", type=Path, help="ik_llama.cpp's llama-bench")
    parser.add_argument("-p", "--n-prompt", type=int, default=512)
    parser.add_argument("-n", "--n-gen", type=int, default=128)
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("-r", "--repetitions", type=int, default=2, help="within a round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write every measurement here")
    options = parser.parse_args()

    engines = [LLAMACY]
    engines += [llama_cpp(options.llama_bench)] if options.llama_bench else []
    engines += [ik_llama_cpp(options.ik_bench)] if options.ik_bench else []
    peers = [title for engine in engines[1:] for title in (engine.name, "Ratio")]
    titles = ["Model", "Test", LLAMACY.name, *peers, "Our peak MB"]
    print_row(titles)
    print_row(["---"] * len(titles))
    lines = []
    for model in options.models:
        for test in filter(any, (Test(options.n_prompt, 0), Test(0, options.n_gen))):
            lines.append(measure(engines, model, test, options))
            print_row(lines[-1].cells())
    if options.json:
        options.json.write_text(json.dumps([asdict(line) for line in lines], indent=1))


if __name__ == "__main__":
    main()
