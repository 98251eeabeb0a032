"""The base class of the public objects that own native memory."""

import threading
from typing import Any, Generic, Protocol, TypeVar

from llamacy.errors import BusyError, ClosedError


class Closeable(Protocol):
    @property
    def closed(self) -> bool: ...
    def close(self) -> None: ...


_Handle = TypeVar("_Handle", bound=Closeable)
_Self = TypeVar("_Self", bound="Resource[Any]")


class Resource(Generic[_Handle]):
    """An object that is freed by `close()`, by leaving a `with` block, or with its last reference.

    A public class holds one internal object, its handle, which other modules reach by `handle_of`.
    """

    _handle: _Handle

    @property
    def closed(self) -> bool:
        """Whether `close()` has been called, on this object or on the model that it belongs to."""
        return self._handle.closed

    def close(self) -> None:
        """Frees the object's memory now. Closing it again does nothing."""
        self._handle.close()

    def _describe(self) -> str:
        return "open"

    def __repr__(self) -> str:
        return f"<llamacy {type(self).__name__}: {'closed' if self.closed else self._describe()}>"

    def __enter__(self: _Self) -> _Self:
        check_open(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(f"a {type(self).__name__} cannot be pickled or copied")


def handle_of(resource: Resource[_Handle]) -> _Handle:
    """Returns the internal object behind a public one."""
    return resource._handle  # noqa: SLF001


def check_open(resource: Closeable, name: str = "") -> None:
    """Raises ClosedError if the object is closed. The message calls it `name`, or by its class."""
    if resource.closed:
        raise ClosedError(f"the {name or type(resource).__name__} is closed")


def open_handle(resource: Resource[_Handle]) -> _Handle:
    """Returns the internal object behind a public one, which must not be closed."""
    check_open(resource)
    return handle_of(resource)


def if_free(lock: "threading.Lock", owner: str) -> "threading.Lock":
    """Returns the lock for a `with` block, or raises BusyError if it is held.

    A lock's own context manager is safe from Ctrl-C, and one written in Python is not.
    """
    if lock.locked():
        raise BusyError(f"the {owner} is inside another call")
    return lock
