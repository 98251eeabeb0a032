"""Put saved runs into results.csv, and draw the README's plot from that.

A line of a run replaces the same test of the same model on that processor.
"""

import argparse
import csv
import re
import statistics
from collections.abc import Iterator
from pathlib import Path

from report import OURS, Result, load

RESULTS = Path(__file__).with_name("results.csv")
PLOT = Path(__file__).parents[1] / "docs" / "speed.png"
KEY = ("processor", "benchmark", "model", "test", "threads")
COLUMNS = (*KEY, "engine", "median", "ratio", "least_ratio", "most_ratio", "of_bandwidth")
Row = dict[str, str]

_ENGINES = {OURS: "tab:blue", "ik_llama.cpp": "tab:orange", "llama.cpp": "tab:gray"}
_TESTS = {"pp512": "Reading a prompt of 512 tokens", "tg128": "Generating 128 tokens"}
_MODELS = {
    "135M-Q4_0": "SmolLM2-135M, Q4_0",
    "135M-Q8_0": "SmolLM2-135M, Q8_0",
    "1.7B-Q4_K_M": "SmolLM2-1.7B, Q4_K_M",
    "qwen35": "Qwen3.5*, Q4_K_M",
    "qwen35moe": "Qwen3.5 MoE*, Q4_K_M",
    "gemma4": "Gemma 4*, Q4_K_M",
    "gpt-oss": "gpt-oss*, MXFP4",
}


def rows_of(result: Result, processor: str, benchmark: str) -> Iterator[Row]:
    """Yields a row for each engine. Ours has the ratios."""
    key = (processor, benchmark, result.model, result.test, str(result.n_threads))
    for engine in result.values:
        row = dict(zip(KEY, key, strict=True))
        row |= {"engine": engine, "median": f"{result.median(engine):.{result.decimals}f}"}
        if engine == OURS and (ratios := result.ratios()):
            row["ratio"] = f"{statistics.median(ratios):.2f}"
            if len(ratios) > 1:
                row |= {"least_ratio": f"{min(ratios):.2f}", "most_ratio": f"{max(ratios):.2f}"}
        if engine == OURS and result.limit:
            row["of_bandwidth"] = f"{result.median(OURS) / result.limit:.2f}"
        yield row


def record(runs: list[Path], processor: str, path: Path) -> list[Row]:
    lines: dict[tuple[str, ...], list[Row]] = {}
    for row in csv.DictReader(path.read_text("utf-8").splitlines() if path.exists() else []):
        lines.setdefault(tuple(row[name] for name in KEY), []).append(row)
    for about, results in map(load, runs):
        benchmark = re.findall(r"(\w+)\.py", about)[0]
        for result in results:
            rows = list(rows_of(result, processor, benchmark))
            lines[tuple(rows[0][name] for name in KEY)] = rows
    rows = [row for key in sorted(lines) for row in lines[key]]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    return rows


def draw(rows: list[Row], processor: str, path: Path) -> None:
    from matplotlib.figure import Figure

    rates = {
        (row["model"], row["test"], row["engine"]): float(row["median"])
        for row in rows
        if (row["processor"], row["benchmark"], row["threads"]) == (processor, "compare", "2")
    }
    figure = Figure((9, 4.6), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (test, title) in zip(panels, _TESTS.items(), strict=True):
        for index, (engine, color) in enumerate(_ENGINES.items()):
            own = [rates[model, test, engine] for model in _MODELS]
            lengths = [rates[m, test, engine] / rates[m, test, "llama.cpp"] for m in _MODELS]
            places = [row + 0.27 * (index - 1) for row in range(len(_MODELS))]
            bars = axes.barh(places, lengths, 0.27, color=color, label=engine)
            axes.bar_label(bars, [f"{rate:.0f}" for rate in own], padding=2, fontsize=7)
        axes.set(title=title, xlabel="Times llama.cpp's speed")
        axes.margins(x=0.1, y=0.02)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(_MODELS)), _MODELS.values())
    panels[0].invert_yaxis()
    title = (
        f"The labels are tokens a second, on two cores of {processor}.\n"
        "* A few layers of the model's shape, with random weights."
    )
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, title=title
    )
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("processor", help="a short name, such as 'Zen 5'")
    parser.add_argument("runs", type=Path, nargs="*", help="what the benchmarks' --out named")
    parser.add_argument("--into", type=Path, default=RESULTS)
    parser.add_argument("--plot", action="store_true", help="draw this processor's figures")
    options = parser.parse_args()
    rows = record(options.runs, options.processor, options.into)
    if options.plot:
        draw(rows, options.processor, PLOT)


if __name__ == "__main__":
    main()
