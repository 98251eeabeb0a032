"""Show a saved run as a table, or compare a later one with it: `report.py RUN [LATER]`."""

import argparse
import json
import platform
import statistics
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from datetime import datetime
from itertools import zip_longest
from pathlib import Path
from typing import TypeVar

OURS = "llamacy"
_Item = TypeVar("_Item")


@dataclass
class Result:
    """One row of a report: one test of one model, with each engine's measurements.

    Saved runs store these fields by name. `flags` has the flags that each engine ran with, and
    `limit` is the most that the machine's memory bandwidth allows.
    """

    model: str
    test: str
    n_threads: int
    values: dict[str, list[float]] = field(default_factory=dict)  # by engine, one for each round
    flags: dict[str, str] = field(default_factory=dict)
    limit: float | None = None
    less_is_better: bool = False
    decimals: int = 1

    def median(self, engine: str) -> float:
        return statistics.median(self.values[engine])

    def advantage(self, ours: float, theirs: float) -> float:
        """Returns how many times better `ours` is than `theirs`."""
        return theirs / ours if self.less_is_better else ours / theirs

    def ratios(self, among: Collection[str] | None = None) -> list[float]:
        """Returns each round's advantage over the best peer, or the best of those in `among`."""
        others = [each for each in self.values if not each.startswith(OURS)]
        peers = [each for each in others if among is None or each in among]
        rounds = zip_longest(self.values[OURS], *(self.values[peer] for peer in peers))
        return [
            min(self.advantage(ours, each) for each in theirs if each is not None)
            for ours, *theirs in rounds
            if any(each is not None for each in theirs)
        ]


def _row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |\n"


def table(results: list[Result]) -> str:
    engines = list(dict.fromkeys(engine for result in results for engine in result.values))
    titles = ["Model", "Test", "Threads", *engines, "Ratio to the better", "Of the bandwidth"]
    text = _row(titles) + _row(["---"] * len(titles))
    for result in results:
        ratios, ratio = result.ratios(), ""
        if ratios:
            spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
            ratio = f"{statistics.median(ratios):.2f}{spread}"
        medians = [
            f"{result.median(each):.{result.decimals}f}" if each in result.values else ""
            for each in engines
        ]
        share = f"{result.median(OURS) / result.limit:.0%}" if result.limit else ""
        text += _row([result.model, result.test, str(result.n_threads), *medians, ratio, share])
    return text


def change_table(earlier: list[Result], later: list[Result]) -> str:
    """Returns a table of the gains from one run to a later one.

    On a noisy machine, the gain against the peers says more than the gain in the rate.
    """
    before = {(result.model, result.test, result.n_threads): result for result in earlier}
    titles = ["Model", "Test", "Threads", "Before", "After", "Gain", "Gain against the peers"]
    text = _row(titles) + _row(["---"] * len(titles))
    for new in later:
        if old := before.get((new.model, new.test, new.n_threads)):
            was, now, relative = old.median(OURS), new.median(OURS), ""
            earlier_ratios, ratios = old.ratios(new.values), new.ratios(old.values)
            if ratios:
                relative = (
                    f"{statistics.median(ratios) / statistics.median(earlier_ratios) - 1:+.0%}"
                )
            figures = [f"{each:.{new.decimals}f}" for each in (was, now)]
            gain = f"{new.advantage(now, was) - 1:+.0%}"
            text += _row([new.model, new.test, str(new.n_threads), *figures, gain, relative])
    return text


def plot(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    results = [result for result in results if result.ratios()]
    figure = Figure((7, 1 + 0.25 * len(results)), layout="constrained")
    axes = figure.subplots()
    for row, result in enumerate(results):
        axes.barh(row, statistics.median(result.ratios()), color="tab:blue")
        axes.plot(result.ratios(), [row] * len(result.ratios()), "k|")
    axes.set_yticks(
        range(len(results)), [f"{x.model} {x.test}, {x.n_threads} threads" for x in results]
    )
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlabel("llamacy against the better peer: the median, and each round")
    figure.savefig(path)


def _describe_run() -> str:
    # A peer's interpreter, which lacks llamacy, imports this file too.
    import llamacy

    cpuinfo = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    processor = cpuinfo.partition("model name\t: ")[2].partition("\n")[0] or platform.machine()
    return (
        f"llamacy {llamacy.__version__} with {llamacy.cpu_info().isa} kernels on {processor}, "
        f"{datetime.now():%Y-%m-%d %H:%M}: {' '.join(sys.argv)}"
    )


def save(results: list[Result], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "run.json").write_text(
        json.dumps({"about": _describe_run(), "lines": list(map(asdict, results))}, indent=1)
    )
    (folder / "run.md").write_text(table(results))


def alternating(items: Iterable[_Item], round_index: int) -> list[_Item]:
    """Returns the items, reversed in odd rounds so that no engine always runs first."""
    return list(items)[::-1] if round_index % 2 else list(items)


def interleave(result: Result, measures: Mapping[str, Callable[[], float]], rounds: int) -> Result:
    """Measures each engine once a round, adds the values to `result`, and returns it."""
    for round_index in range(rounds):
        for name in alternating(measures, round_index):
            result.values.setdefault(name, []).append(measures[name]())
    return result


def load(path: Path) -> tuple[str, list[Result]]:
    """Returns a saved run's description and results, given its folder or its JSON file."""
    run = json.loads((path / "run.json" if path.is_dir() else path).read_text())
    return run["about"], [Result(**result) for result in run["lines"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("later", type=Path, nargs="?")
    options = parser.parse_args()
    descriptions, runs = zip(*map(load, filter(None, (options.run, options.later))), strict=True)
    print(*descriptions, sep="\n", file=sys.stderr)
    print(change_table(*runs) if options.later else table(*runs), end="")


if __name__ == "__main__":
    main()
