"""What every object that owns native memory has in common."""

import threading
from typing import Any, TypeVar

from llamacy import _native
from llamacy.errors import BusyError, ClosedError

_Self = TypeVar("_Self", bound="Resource")


def if_free(lock: "threading.Lock", owner: str) -> "threading.Lock":
    """For a `with` block: unlike one written in Python, a lock's own is safe from Ctrl-C."""
    if lock.locked():
        raise BusyError(f"the {owner} is inside another call")
    return lock


class Resource:
    """Freed by `close()`, by leaving a `with` block, or as soon as the last reference goes."""

    _handle: _native.Handle

    @property
    def closed(self) -> bool:
        return self._handle.closed

    def close(self) -> None:
        self._handle.close()

    def _check_open(self) -> None:
        if self.closed:
            raise ClosedError(f"the {type(self).__name__} is closed")

    def _describe(self) -> str:
        return "open"

    def __repr__(self) -> str:
        return f"<llamacy {type(self).__name__}: {'closed' if self.closed else self._describe()}>"

    def __enter__(self: _Self) -> _Self:
        self._check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(f"a {type(self).__name__} cannot be pickled or copied")
