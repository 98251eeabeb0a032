"""Who runs the scheduler's steps: a thread of its own, or the callers that wait for results.

A context must be left alone between a task's results, so there a waiting caller runs the steps, for
everyone. An engine has a thread for them, which lives only for as long as there is work.
"""

import math
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeAlias

from llamacy.engine.mailbox import Mailbox
from llamacy.engine.request import Request
from llamacy.engine.running import Limits
from llamacy.engine.scheduler import Scheduler
from llamacy.errors import AbortedError, BusyError, ClosedError
from llamacy.runtime.executor import Executor

# A new call is refused while so many requests are waiting to start.
MAX_WAITING = 1 << 17
# Without a thread, others' steps carry a stream at most so many tokens past its reader.
_MAX_LEAD = 32
# A waiter looks this often for itself, in case Ctrl-C cut short the thread that was to wake it.
_POLL_SECONDS = 0.25

# A thread's id, with the mailbox that it is waiting on, if any.
_Place: TypeAlias = tuple[int, Mailbox | None]


class Loop:
    """A scheduler that any number of threads share. `name` is what errors call its owner."""

    def __init__(self, executor: Executor, limits: Limits, name: str, *, has_thread: bool) -> None:
        self.executor, self.limits, self.name = executor, limits, name
        self.has_thread = has_thread
        self.scheduler = Scheduler(executor, limits, math.inf if has_thread else _MAX_LEAD)
        self.callers: dict[Mailbox, int] = {}  # each open call, and the thread that last used it
        # The threads that want to run steps, of which the first may. Unlike a lock, a place here is
        # given up by one native call whether or not its turn came, so Ctrl-C cannot strand it.
        self._line: list[_Place] = []
        self._worker: weakref.ref[threading.Thread] | None = None
        _loops.add(self)

    @property
    def closed(self) -> bool:
        return self.executor.closed

    def close(self) -> None:
        self.executor.close()
        worker = self._worker and self._worker()
        # As Python exits, a daemon thread is ended wherever it is.
        if worker and worker is not threading.current_thread() and not sys.is_finalizing():
            worker.join()

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError(f"the {self.name} is closed")

    def check_room(self) -> None:
        if self.scheduler.n_waiting >= MAX_WAITING:
            raise BusyError(f"{MAX_WAITING} requests are waiting already; try again later")

    def submit(self, request: Request, mailbox: Mailbox) -> None:
        self.check_open()
        self.scheduler.submit(request, mailbox)

    # ---- With a thread ----

    def start(self) -> None:
        """Sees that what has been submitted will run, if the loop has a thread."""
        if self.has_thread and not self._line and self.scheduler.has_work:
            threading.Thread(target=self._work, name="llamacy engine", daemon=True).start()

    def _work(self) -> None:
        place = threading.get_ident(), None
        # Looking again after leaving the line finds any request that saw a thread in it.
        while self.scheduler.has_work and not self._line:
            try:
                self._line.append(place)
                if self._line[0] is place:
                    self._worker = weakref.ref(threading.current_thread())
                    while self.scheduler.has_work:
                        self._step_for_others()
            finally:
                self._line.remove(place)

    def _step_for_others(self) -> None:
        try:
            self.scheduler.step()
        except Exception as error:
            if self.closed or isinstance(error, AbortedError):
                aborted = AbortedError(f"the {self.name} was closed during the call")
                self.scheduler.fail(aborted, waiting_too=True)
            else:
                self.scheduler.fail(error.with_traceback(None), waiting_too=False)

    # ---- Waiting ----

    def wait(self, mailbox: Mailbox, check: Callable[[], None]) -> None:
        """Returns once there is news. Before each step or sleep, `check` may raise."""
        place = threading.get_ident(), mailbox
        if any(thread == place[0] for thread, _ in tuple(self._line)):
            raise BusyError(f"the {self.name} is inside another call")
        if self.has_thread:
            while not mailbox.has_news:
                self.start()
                self._sleep(mailbox)
            return
        try:
            self._line.append(place)
            while not mailbox.has_news:
                check()
                if self._line[0] is place:
                    self.scheduler.step()
                else:
                    self._sleep(mailbox, place)
        finally:
            self._line.remove(place)
            self._wake_the_first()

    def cancel(self, mailbox: Mailbox) -> None:
        """Has a call's requests dropped, and ends its wait."""
        self.scheduler.cancel(mailbox)
        mailbox.wake()
        if not (self.has_thread or self._line):
            place = threading.get_ident(), None
            try:
                self._line.append(place)
                if self._line[0] is place:
                    self.scheduler.forget_if_abandoned()
            finally:
                self._line.remove(place)
                self._wake_the_first()

    def _wake_the_first(self) -> None:
        for _, mailbox in self._line[:1]:
            if mailbox:
                mailbox.wake()

    def _sleep(self, mailbox: Mailbox, place: _Place | None = None) -> None:
        """Returns when there is news, or when `place` is first in the line."""
        bell: SimpleQueue[None] = SimpleQueue()
        listener = partial(bell.put, None)
        try:
            mailbox.listeners.append(listener)
            if not (mailbox.has_news or place in self._line[:1]):
                with suppress(Empty):
                    bell.get(timeout=_POLL_SECONDS)
        finally:
            with suppress(ValueError):
                mailbox.listeners.remove(listener)

    def after_fork(self) -> None:
        """Ends the calls of the threads that the child process does not have."""
        self._line[:] = [place for place in self._line if place[0] == threading.get_ident()]
        for mailbox, thread in tuple(self.callers.items()):
            if thread != threading.get_ident() or mailbox.listeners:
                mailbox.failure = BusyError("the call was left behind when this process forked")
                mailbox.listeners.clear()
                self.scheduler.cancel(mailbox)


_loops: "weakref.WeakSet[Loop]" = weakref.WeakSet()


def _after_fork() -> None:
    for loop in tuple(_loops):
        loop.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
