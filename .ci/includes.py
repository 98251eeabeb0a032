"""Checks that the engine's includes only point down through its layers, and make no cycle."""

import graphlib
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1] / "csrc"
# From the lowest up. A file may include from its own folder, and from those before it.
LAYERS = ["include", "base", "quant", "backend_interface", "graph", "state", "backends", "runtime"]


def included_by(path: Path) -> list[Path]:
    """Finds the includes that are the engine's own files, as the compiler would."""
    folders = (path.parent, ROOT, ROOT / "include", ROOT / "backends/device/kernels")
    names = re.findall(r'^#\s*include "(.+)"', path.read_text(), re.MULTILINE)
    return [folder / name for name in names for folder in folders if (folder / name).exists()]


def layer(path: Path) -> int:
    return LAYERS.index(path.relative_to(ROOT).parts[0])


def main() -> None:
    files = [path for path in ROOT.rglob("*") if path.suffix in (".c", ".h", ".cu", ".def")]
    includes = {path: included_by(path) for path in files}
    faults = [
        f"{path} includes {other}, which is in a higher layer"
        for path, others in includes.items()
        for other in others
        if layer(other) > layer(path)
    ]
    try:
        graphlib.TopologicalSorter(includes).prepare()
    except graphlib.CycleError as error:
        faults.append(f"these include each other: {', '.join(map(str, error.args[1]))}")
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
