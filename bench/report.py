"""Show a saved run as a table, or compare a later one with it: `report.py RUN [LATER]`."""

import argparse
import json
import platform
import statistics
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, field
from datetime import datetime
from itertools import zip_longest
from pathlib import Path

OURS = "llamacy"


@dataclass
class Line:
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
        return theirs / ours if self.less_is_better else ours / theirs

    def ratios(self, among: Collection[str] | None = None) -> list[float]:
        """Round by round, against the better peer. Above 1 is in our favour."""
        peers = [each for each in self.values if each != OURS and (among is None or each in among)]
        rounds = zip_longest(self.values[OURS], *(self.values[peer] for peer in peers))
        return [
            min(self.advantage(ours, each) for each in theirs if each is not None)
            for ours, *theirs in rounds
            if any(each is not None for each in theirs)
        ]


def _row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |\n"


def table(lines: list[Line]) -> str:
    engines = list(dict.fromkeys(engine for line in lines for engine in line.values))
    titles = ["Model", "Test", "Threads", *engines, "Ratio to the better", "Of the limit"]
    text = _row(titles) + _row(["---"] * len(titles))
    for line in lines:
        ratios, ratio = line.ratios(), ""
        if ratios:
            spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
            ratio = f"{statistics.median(ratios):.2f}{spread}"
        medians = [
            f"{line.median(each):.{line.decimals}f}" if each in line.values else ""
            for each in engines
        ]
        share = f"{line.median(OURS) / line.limit:.0%}" if line.limit else ""
        text += _row([line.model, line.test, str(line.n_threads), *medians, ratio, share])
    return text


def change(earlier: list[Line], later: list[Line]) -> str:
    """On a noisy machine, the gain against the peers says more than the gain in the rate."""
    before = {(line.model, line.test, line.n_threads): line for line in earlier}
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


def plot(lines: list[Line], path: Path) -> None:
    from matplotlib.figure import Figure

    lines = [line for line in lines if line.ratios()]
    figure = Figure((7, 1 + 0.25 * len(lines)), layout="constrained")
    axes = figure.subplots()
    for row, line in enumerate(lines):
        axes.barh(row, statistics.median(line.ratios()), color="tab:blue")
        axes.plot(line.ratios(), [row] * len(line.ratios()), "k|")
    axes.set_yticks(
        range(len(lines)), [f"{x.model} {x.test}, {x.n_threads} threads" for x in lines]
    )
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlabel("llamacy against the better peer: the median, and each round")
    figure.savefig(path)


def _circumstances() -> str:
    import llamacy  # not at the top: a peer's interpreter imports this file too

    described = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    processor = described.partition("model name\t: ")[2].partition("\n")[0] or platform.machine()
    return (
        f"llamacy {llamacy.__version__} with {llamacy.cpu_info().isa} kernels on {processor}, "
        f"{datetime.now():%Y-%m-%d %H:%M}: {' '.join(sys.argv)}"
    )


def save(lines: list[Line], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "run.json").write_text(
        json.dumps({"about": _circumstances(), "lines": list(map(asdict, lines))}, indent=1)
    )
    (folder / "run.md").write_text(table(lines))


def interleave(line: Line, measures: Mapping[str, Callable[[], float]], rounds: int) -> Line:
    """Each round takes the engines in the opposite order to the last."""
    for turn in range(rounds):
        for name in list(measures)[:: -1 if turn % 2 else 1]:
            line.values.setdefault(name, []).append(measures[name]())
    return line


def load(path: Path) -> tuple[str, list[Line]]:
    """A run's circumstances and lines, from its folder or its JSON file."""
    run = json.loads((path / "run.json" if path.is_dir() else path).read_text())
    return run["about"], [Line(**line) for line in run["lines"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("later", type=Path, nargs="?")
    options = parser.parse_args()
    abouts, runs = zip(*map(load, filter(None, (options.run, options.later))), strict=True)
    print(*abouts, sep="\n", file=sys.stderr)
    print(change(*runs) if options.later else table(*runs), end="")


if __name__ == "__main__":
    main()
