"""List the models in both caches, the hub's downloads and our conversions, with their sizes."""

import argparse
from pathlib import Path
from typing import Any

from llamacy._support.files import cache_folder


def downloads() -> list[Any]:
    """Returns the hub client's record of each model in its cache."""
    from huggingface_hub import constants, scan_cache_dir

    repos = scan_cache_dir().repos if Path(constants.HF_HUB_CACHE).is_dir() else ()
    return sorted((repo for repo in repos if repo.repo_type == "model"), key=lambda r: r.repo_id)


def conversions() -> list[Path]:
    """Returns our converted and packed files, and what killed conversions have left."""
    key = "[0-9a-f]" * 16
    return sorted(
        path
        for pattern in (f"*-{key}.gguf", f"*-{key}.packed", ".*.partial")
        for path in cache_folder().glob(pattern)
    )


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


def configure(parser: argparse.ArgumentParser) -> None:
    """This command has no options."""


def execute(arguments: argparse.Namespace) -> None:
    from huggingface_hub import constants

    for title, sizes in (
        (
            f"Downloaded, in {constants.HF_HUB_CACHE}",
            {r.repo_id: r.size_on_disk for r in downloads()},
        ),
        (f"Converted, in {cache_folder()}", {p.name: p.stat().st_size for p in conversions()}),
    ):
        print(f"{title}: {megabytes(sum(sizes.values()))}")
        for name, size in sizes.items():
            print(f"{megabytes(size):>14}  {name}")
