"""Atomic writes of files, and the cache of converted models."""

import errno
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llamacy._support import arguments


def writable(path: Path) -> Path:
    """Checks that a file can be written at `path`, and returns the path with links resolved.

    A device or a pipe is refused, because `replacing` would put a regular file in its place.
    """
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
    """Yields a temporary path to write, which replaces `path` only if the block succeeds."""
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
    """Returns the folder of converted models: LLAMACY_CACHE, or one in the user's cache."""
    if os.environ.get("LLAMACY_CACHE"):
        return arguments.path(os.environ["LLAMACY_CACHE"])
    from platformdirs import user_cache_path

    return user_cache_path("llamacy")


def cache_mark(source: arguments.PathLike) -> str:
    """Returns what the names of a source's cached files have in common, and no others have.

    That of "owner/repo" is the start of that of "owner/repo:Q4_K_M".
    """
    path = arguments.path(source)
    name, _, tag = os.fspath(source).partition(":")
    is_local = path.exists() or not isinstance(source, str) or path.is_absolute()
    parts = [str(path.resolve())] if is_local else [name, tag.lower()]
    return "".join(hashlib.sha256(ascii(part).encode()).hexdigest()[:6] for part in parts if part)


def cached(
    source: arguments.PathLike,
    label: str,
    recipe: str,
    inputs: Iterable[Path],
    write: Callable[[Path], None],
    suffix: str = ".gguf",
) -> Path:
    """Returns the path of a file made from a model, and writes it first if it is not in the cache.

    Args:
        source: The model's source, as the user gave it.
        label: What the file's name says of it, besides the source's own name.
        recipe: Whatever decides the result besides the inputs. It is a part of the cache key.
        inputs: The files that are read. Their paths, sizes and times are the rest of the key.
        write: Writes the file at the path that it is given. It runs under a lock between processes.
        suffix: The end of the file's name.
    """
    stamps = [
        (str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in inputs
    ]
    key = hashlib.sha256(ascii((recipe, sorted(stamps))).encode()).hexdigest()[:16]
    name = re.sub(r"[^A-Za-z0-9_.]+", "-", f"{arguments.path(source).resolve().name}-{label}")
    target = cache_folder() / f"{name[-60:]}-{cache_mark(source)}-{key}{suffix}"
    if not target.exists():
        with _naming_the_cache():
            _write_once(target, write)
    return target


@contextmanager
def _naming_the_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        folder = cache_folder()
        path = Path(os.fsdecode(error.filename or folder))
        is_ours = folder in (path, *path.parents) or path in folder.parents
        if not is_ours or error.errno in (None, errno.EIO):
            raise
        advice = f"the cache folder {folder} cannot be written; LLAMACY_CACHE can name another"
        raise OSError(error.errno, f"{error.strerror}: {advice}") from None


def _write_once(target: Path, write: Callable[[Path], None]) -> None:
    from filelock import FileLock

    target.parent.mkdir(parents=True, exist_ok=True)
    lock = target.with_suffix(".lock")
    with FileLock(lock):
        try:
            if not target.exists():
                # With the lock held, any temporary file must have been left by a killed process.
                for stale in target.parent.glob(f".{target.name}.*.partial"):
                    stale.unlink()
                write(target)
        finally:
            with suppress(OSError):
                lock.unlink()
