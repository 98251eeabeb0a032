"""Writing a file whole or not at all, and the cache of converted models."""

import errno
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from llamacy._support import arguments


def writable(path: Path) -> Path:
    """The real path, if a file can be put there. A device or pipe must not be replaced by one."""
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file")
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder", str(path.parent))
    return path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a temporary path, which takes the place of `path` only if the block succeeds."""
    path = writable(path)
    partial = path.with_name(f".{path.name[:100]}.{os.urandom(4).hex()}.partial")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def cache_folder() -> Path:
    if os.environ.get("LLAMACY_CACHE"):
        return arguments.path(os.environ["LLAMACY_CACHE"])
    from platformdirs import user_cache_path

    return user_cache_path("llamacy")


def cached(label: str, recipe: str, sources: Iterable[Path], write: Callable[[Path], None]) -> Path:
    """The GGUF file that `write` makes from `sources`, made only if one of them has changed."""
    stamps = [
        (str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in sources
    ]
    key = hashlib.sha256(ascii((recipe, sorted(stamps))).encode()).hexdigest()[:16]
    target = cache_folder() / f"{re.sub(r'[^A-Za-z0-9_.]+', '-', label)[-60:]}-{key}.gguf"
    if target.exists():
        return target

    from filelock import FileLock

    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            # With the lock held, these can only be what a killed process left.
            for stale in target.parent.glob(f".{target.name}.*.partial"):
                stale.unlink()
            write(target)
    return target
