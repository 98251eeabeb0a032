"""The journal, which keeps a job's finished rows beside its output so that the job can resume.

Each line has a row's index, a CRC-32, and the row's result as JSON. The file's name has a hash of
all that the results depend on, this format's version included, so no other job ever reads it.
"""

import hashlib
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

_VERSION = 1


class Journal:
    """An append-only file of results by row index. Opening it drops any damaged end."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._offsets: dict[int, int] = {}
        end = 0
        file.seek(0)
        for line in file:
            index, _, rest = line.partition(b" ")
            checksum, _, result = rest.partition(b" ")
            # A kill or a full disk may have cut the last line short.
            if checksum != b"%d" % zlib.crc32(index + result):
                break
            self._offsets[int(index)] = end + len(line) - len(result)
            end += len(line)
        file.truncate(end)

    def __contains__(self, index: int) -> bool:
        return index in self._offsets

    def __len__(self) -> int:
        return len(self._offsets)

    def add(self, index: int, result: Any) -> None:
        data = json.dumps(result).encode() + b"\n"
        self._file.seek(0, os.SEEK_END)
        self._file.write(b"%d %d " % (index, zlib.crc32(b"%d" % index + data)) + data)
        self._file.flush()
        self._offsets[index] = self._file.tell() - len(data)

    def __getitem__(self, index: int) -> Any:
        self._file.seek(self._offsets[index])
        return json.loads(self._file.readline())


def journal_path(output: Path, job: Any) -> Path:
    key = hashlib.sha256(json.dumps([_VERSION, job], default=str).encode()).hexdigest()[:12]
    return output.with_name(f"{output.name[:100]}.{key}.resume")


@contextmanager
def journal_for(output: Path | None, job: Any) -> Iterator[Journal]:
    """Opens and locks the journal of `job`, a JSON value with all that the results depend on.

    The journal is deleted if the block succeeds or no row is done. With no `output` it is a
    temporary file.
    """
    import tempfile

    from filelock import FileLock, Timeout

    if output is None:
        with tempfile.TemporaryFile() as file:
            yield Journal(file)
        return
    path = journal_path(output, job)
    lock_path = path.with_name(f".{path.name}.lock")
    try:
        lock = FileLock(lock_path).acquire(timeout=0)
    except Timeout:
        raise ValueError(f"another process is doing this very job for {output}") from None
    with lock:
        journal, finished = None, False
        try:
            with path.open("a+b") as file:
                yield (journal := Journal(file))
            finished = True
        finally:
            # Windows deletes no file that is open, so this comes after closing it.
            if finished or (journal is not None and not len(journal)):
                path.unlink()
            with suppress(OSError):
                lock_path.unlink()
