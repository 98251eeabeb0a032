"""Threads that several contexts can share."""

import sys
from collections.abc import Iterable

from llamacy import _native
from llamacy._support import arguments
from llamacy._support.cpu import allowed_cpus, new_pool, thread_count
from llamacy._support.resource import Resource
from llamacy.errors import UnsupportedError


class ThreadPool(Resource[_native.Pool]):
    """Threads that contexts share through `attach_threadpool`. Their calls take turns on it.

    Args:
        n_threads: The number of threads, counting the one that makes a call.
        cpus: The CPUs to pin the threads to: thread i stays on `cpus[i % len(cpus)]`. The calling
            thread is pinned only during its call. By default no thread is pinned.
    """

    def __init__(self, n_threads: int, *, cpus: Iterable[int] | None = None) -> None:
        self._n_threads = thread_count("n_threads", n_threads)
        self._cpus = None
        if cpus is None:
            self._handle = new_pool()
            return
        if sys.platform not in ("linux", "win32"):
            raise UnsupportedError("this system cannot keep a thread on one CPU")
        pinned = arguments.ids("cpus", list(cpus))
        self._cpus = tuple(pinned.tolist())
        if not self._cpus or not allowed_cpus().issuperset(self._cpus):
            raise ValueError(f"cpus must be some of {sorted(allowed_cpus())}, not {self._cpus}")
        if sys.platform == "win32" and max(self._cpus) >= 64:
            raise UnsupportedError("on Windows a thread can be kept only on CPUs 0 to 63")
        self._handle = _native.Pool(len(set(self._cpus[: self._n_threads])), pinned)

    @property
    def n_threads(self) -> int:
        """The number of threads, counting the one that makes a call."""
        return self._n_threads

    @property
    def cpus(self) -> tuple[int, ...] | None:
        """The CPUs that the threads are pinned to, or None if they are not."""
        return self._cpus

    def _describe(self) -> str:
        return f"{self._n_threads} threads" + (f" on CPUs {self._cpus}" if self._cpus else "")
