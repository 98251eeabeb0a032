"""From whatever a user names as a model to a GGUF file."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llamacy import _arguments
from llamacy._arguments import PathLike
from llamacy._progress import Progress, reporting
from llamacy.errors import ModelFileError, UnsupportedError
from llamacy.formats import checkpoint, convert
from llamacy.formats.files import cached
from llamacy.formats.hub import hub_folder

# Raised whenever a conversion's result changes, so that older cached files are not used.
_CONVERTER_VERSION = 1
_HUB_NAME = re.compile(
    r"\w[\w.-]*/\w[\w.-]*(?<!\.gguf)(?<!\.bin)(?<!\.safetensors)(:\w+)?", re.ASCII | re.I
)


def _locate(source: PathLike, revision: str | None, progress: Progress) -> Path:
    path = _arguments.path(source)
    if path.exists():
        if revision is not None:
            raise ValueError(f"revision is for hub models, and {path} is a local path")
        return path
    if not isinstance(source, str) or not _HUB_NAME.fullmatch(source):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    if ":" in source:
        raise UnsupportedError(f"{source}: download the GGUF file and give its path")
    return hub_folder(source, revision, progress)


def resolve(
    source: PathLike, revision: str | None, quantize: str | None, progress: Progress
) -> Path:
    if quantize is not None:
        if not isinstance(quantize, str):
            raise TypeError(f"quantize must be a name such as 'q8_0', not {quantize!r}")
        quantize = quantize.lower()
        if quantize not in convert.FILE_TYPES:
            raise UnsupportedError(
                f"llamacy converts to {', '.join(convert.FILE_TYPES)}; not to {quantize}"
            )
    path = _locate(source, revision, progress)
    if not path.is_dir() and quantize is None:
        return path

    def write(target: Path) -> None:
        with reporting(progress, "Converting", "B") as report:
            if quantize is None or path.is_dir():
                convert.convert_folder(path, target, quantize, report)
            else:
                convert.convert_gguf(path, target, quantize, report)

    files = checkpoint.source_files(path) if path.is_dir() else [path]
    label = f"{_arguments.path(source).resolve().name}-{quantize or 'exact'}"
    return cached(label, f"{_CONVERTER_VERSION} {quantize}", files, write)


@contextmanager
def discarding_if_bad(path: Path, source: PathLike) -> Iterator[None]:
    """A converted file that fails to load is removed, so that it cannot fail for ever."""
    try:
        yield
    except ModelFileError as error:
        if path != _arguments.path(source):
            path.unlink(missing_ok=True)
            error.args = (f"the conversion of {source} is unusable, and was removed: {error}",)
        raise
