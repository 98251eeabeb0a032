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


class Loop:
    """A scheduler that any number of threads share. `name` is what errors call its owner."""

    def __init__(self, executor: Executor, limits: Limits, name: str, *, has_thread: bool) -> None:
        self.executor, self.limits, self.name = executor, limits, name
        self.has_thread = has_thread
        self.scheduler = Scheduler(executor, limits, math.inf if has_thread else _MAX_LEAD)
        self.callers: dict[Mailbox, int] = {}  # each open call, and the thread that last used it
        # Its one entry is the thread whose turn it is. Unlike a lock, it can be taken without
        # waiting and still be given back wherever Ctrl-C strikes.
        self._turn: dict[None, int] = {}
        self._waiters: dict[Mailbox, None] = {}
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

    @property
    def is_this_threads_turn(self) -> bool:
        return self._turn.get(None) == threading.get_ident()

    def _take_turn(self) -> bool:
        return self._turn.setdefault(None, threading.get_ident()) == threading.get_ident()

    def submit(self, request: Request, mailbox: Mailbox) -> None:
        self.check_open()
        self.scheduler.submit(request, mailbox)

    # ---- With a thread ----

    def start(self) -> None:
        """Sees that what has been submitted will run, if the loop has a thread."""
        if self.has_thread and not self._turn and self.scheduler.has_work:
            threading.Thread(target=self._work, name="llamacy engine", daemon=True).start()

    def _work(self) -> None:
        # Looking again after giving up the turn finds any request that saw it taken.
        while self.scheduler.has_work and self._take_turn():
            try:
                self._worker = weakref.ref(threading.current_thread())
                while self.scheduler.has_work:
                    self._step_for_others()
            finally:
                self._turn.clear()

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
        if self.has_thread:
            while not mailbox.has_news:
                self.start()
                self._sleep(mailbox)
            return
        if self.is_this_threads_turn:
            raise BusyError(f"the {self.name} is inside another call")
        try:
            while not mailbox.has_news:
                check()
                if self._take_turn():
                    self.scheduler.step()
                else:
                    self._sleep(mailbox)
        finally:
            self._pass_turn()

    def cancel(self, mailbox: Mailbox) -> None:
        """Has a call's requests dropped, and ends its wait."""
        self.scheduler.cancel(mailbox)
        mailbox.wake()
        if not (self.has_thread or self._turn):
            try:
                if self._take_turn():
                    self.scheduler.forget_if_abandoned()
            finally:
                self._pass_turn()

    def _pass_turn(self) -> None:
        if self.is_this_threads_turn:
            self._turn.clear()
        if not self._turn:
            for successor in tuple(self._waiters)[:1]:
                successor.wake()

    def _sleep(self, mailbox: Mailbox) -> None:
        bell: SimpleQueue[None] = SimpleQueue()
        listener = partial(bell.put, None)
        try:
            mailbox.listeners.append(listener)
            self._waiters[mailbox] = None
            if not mailbox.has_news and (self.has_thread or self._turn):
                with suppress(Empty):
                    bell.get(timeout=_POLL_SECONDS)
        finally:
            self._waiters.pop(mailbox, None)
            with suppress(ValueError):
                mailbox.listeners.remove(listener)

    def after_fork(self) -> None:
        """Ends the calls of the threads that the child process does not have."""
        if not self.is_this_threads_turn:
            self._turn.clear()
        self._waiters.clear()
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
