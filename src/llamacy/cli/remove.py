"""Delete a model's download and its conversions from the caches."""

import argparse
import re
import shutil
from pathlib import Path

from llamacy._support import arguments as checks
from llamacy._support.files import cache_mark
from llamacy.cli.caches import conversions, downloads, megabytes
from llamacy.formats.hub import download_marker, tagged
from llamacy.gguf.shards import shard_names


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names",
        nargs="+",
        metavar="NAME",
        help="a name that `llamacy list` shows, or owner/repo:Q4_K_M for one file. "
        "Of a local model, only the conversions are deleted",
    )


def _downloaded(name: str) -> dict[Path, int]:
    """Returns the paths that hold the download of a repository or of one file, with their sizes."""
    repo_id, _, tag = name.partition(":")
    paths: dict[Path, int] = {}
    for repo in [repo for repo in downloads() if repo.repo_id == repo_id]:
        for revision in repo.revisions:
            folder = revision.snapshot_path
            files = {file.file_path.relative_to(folder).as_posix(): file for file in revision.files}
            if not tag:
                paths |= {repo.repo_path: repo.size_on_disk, download_marker(folder): 0}
            elif len(found := tagged(files, tag)) == 1:
                for file in filter(None, map(files.get, shard_names(found[0]))):
                    paths |= {file.file_path: 0, file.blob_path: file.size_on_disk}
    return paths


def _converted(name: str) -> dict[Path, int]:
    # A local model may have been deleted already.
    marks = "|".join({cache_mark(name), cache_mark(checks.path(name))})
    pattern = re.compile(rf"-({marks})\w*-\w{{16}}\.")
    own = [path for path in conversions() if path.name == name or pattern.search(path.name)]
    return {path: path.stat().st_size for path in own}


def execute(arguments: argparse.Namespace) -> None:
    found = {name: _downloaded(name) | _converted(name) for name in arguments.names}
    if missing := [name for name, paths in found.items() if not paths]:
        raise ValueError(f"{missing[0]} is in neither cache; see `llamacy list`")
    for name, paths in found.items():
        for path in paths:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        print(f"{name}: {megabytes(sum(paths.values()))} freed")
