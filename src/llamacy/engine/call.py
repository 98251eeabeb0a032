"""One call of a task, as the scheduler's client: it submits requests and waits for them."""

import copy
import threading
from contextlib import suppress

from llamacy.engine.loop import Loop
from llamacy.engine.mailbox import Mailbox
from llamacy.engine.request import Request
from llamacy.errors import AbortedError


class Call:
    """The requests of one call. Closing it cancels those that are left."""

    def __init__(self, loop: Loop) -> None:
        loop.check_open()
        loop.check_room()
        self.loop = loop
        self.n_outstanding = 0
        self._mailbox = Mailbox()
        self._n_aborts = loop.executor.n_aborts
        loop.callers[self._mailbox] = threading.get_ident()

    def submit(self, request: Request) -> None:
        self.n_outstanding += 1
        self.loop.submit(request, self._mailbox)

    @property
    def has_news(self) -> bool:
        return self._mailbox.has_news

    def collect(self) -> list[Request]:
        """Returns the requests that are done, failed or paused, or raises what ended the call."""
        mailbox, requests = self._mailbox, []
        mailbox.progressed = False
        while mailbox.returned:
            ticket = mailbox.returned.popleft()
            if not ticket.collected:
                ticket.collected = True
                requests.append(ticket.request)
        self.n_outstanding -= len(requests)
        if mailbox.failure and not requests:
            # Several threads may raise it, and each needs a traceback of its own.
            raise copy.copy(mailbox.failure)
        return requests

    def _check(self) -> None:
        self.loop.check_open()
        if self.loop.executor.n_aborts != self._n_aborts:
            raise AbortedError("the task was aborted")

    def wait(self) -> None:
        """Blocks until there is something to collect, a new token, or a cancellation."""
        self.loop.callers[self._mailbox] = threading.get_ident()
        self.loop.wait(self._mailbox, self._check)

    async def wait_async(self) -> None:
        """Waits as `wait` does without blocking the event loop, on a loop that has a thread."""
        import asyncio

        self.loop.callers[self._mailbox] = threading.get_ident()
        event_loop, news = asyncio.get_running_loop(), asyncio.Event()

        def listener() -> None:
            with suppress(RuntimeError):  # The event loop may have been closed.
                event_loop.call_soon_threadsafe(news.set)

        self._mailbox.listeners.append(listener)
        try:
            self.loop.start()
            # Even with news, other coroutines and timeouts get their turn.
            await (asyncio.sleep(0) if self._mailbox.has_news else news.wait())
        finally:
            with suppress(ValueError):
                self._mailbox.listeners.remove(listener)

    def cancel(self) -> None:
        """Has the requests dropped, and ends any wait. Any thread may call it."""
        self.loop.cancel(self._mailbox)

    def close(self) -> None:
        if self.n_outstanding:
            self.cancel()
        self.loop.callers.pop(self._mailbox, None)
