"""Resolving a model's source, a path or a name on the hub, to a local GGUF file.

What a plain GGUF file does not need is imported late, to keep startup quick.
"""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from llamacy._support import arguments
from llamacy._support.arguments import PathLike
from llamacy._support.files import cache_folder, cached
from llamacy._support.progress import Progress
from llamacy.errors import ModelFileError, UnsupportedError
from llamacy.gguf.file_types import FILE_TYPES
from llamacy.gguf.shards import Shards

# Increase this whenever a conversion's result changes, so that older cached files are not used.
_CONVERTER_VERSION = 4
_HUB_NAME = re.compile(
    r"\w[\w.-]*/\w[\w.-]*(?<!\.gguf)(?<!\.bin)(?<!\.safetensors)(:[\w.-]+)?", re.ASCII | re.I
)


def locate(source: PathLike, revision: str | None, progress: Progress) -> Path:
    """Returns the local file or folder of a source, downloading it if it is a name on the hub."""
    path = arguments.path(source)
    if path.exists():
        if revision is not None:
            raise ValueError(f"revision is for hub models, and {path} is a local path")
        return path
    if not isinstance(source, str) or not _HUB_NAME.fullmatch(source):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))

    from llamacy.formats.hub import hub_folder, hub_gguf

    repo, _, tag = source.partition(":")
    return hub_gguf(repo, tag, revision, progress) if tag else hub_folder(repo, revision, progress)


def file_type(quantize: str | None) -> str | None:
    """Checks a user's `quantize`, and returns it as a key of FILE_TYPES, or None."""
    if quantize is None:
        return None
    if not isinstance(quantize, str):
        raise TypeError(f"quantize must be a name such as 'q8_0', not {quantize!r}")
    if quantize.lower() not in FILE_TYPES:
        raise UnsupportedError(f"llamacy converts to {', '.join(FILE_TYPES)}; not to {quantize}")
    return quantize.lower()


def files_of(path: Path) -> list[Path]:
    """Returns every file that the model in a folder or GGUF file is read from."""
    if path.is_dir():
        from llamacy.formats.hf_folder import input_files

        return input_files(path)
    with Shards(path) as shards:
        return [file.path for file in shards.files]


def resolve(
    source: PathLike, revision: str | None, quantize: str | None, progress: Progress
) -> Path:
    """Returns the GGUF file to load for a source, converting it into the cache if need be."""
    quantize = file_type(quantize)
    path = locate(source, revision, progress)
    if not path.is_dir() and quantize is None:
        return path

    from llamacy.formats.convert import convert

    write = partial(convert, path, wanted=quantize, progress=progress)
    recipe = f"{_CONVERTER_VERSION} {quantize}"
    return cached(source, quantize or "exact", recipe, files_of(path), write)


@contextmanager
def discarding_if_bad(path: Path, source: PathLike) -> Iterator[None]:
    """Deletes a cached conversion that fails to load in the block, so that it is made again."""
    try:
        yield
    except ModelFileError as error:
        if path != arguments.path(source) and path.parent == cache_folder():
            path.unlink(missing_ok=True)
            error.args = (f"the conversion of {source} is unusable, and was removed: {error}",)
        raise
