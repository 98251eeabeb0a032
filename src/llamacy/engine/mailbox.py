"""How the scheduler and a caller, who may be on different threads, tell each other things.

Nothing here takes a lock, so a finalizer or a signal handler may use it at any moment.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from llamacy.engine.request import Request

_Request = TypeVar("_Request", bound=Request, covariant=True)


class Mailbox:
    """The news for one call."""

    def __init__(self) -> None:
        self.returned: deque[Ticket[Request]] = deque()  # those that have left the scheduler
        self.progressed = False  # whether a watched request has a new token
        self.cancelled = False
        self.failure: Exception | None = None  # what ended the whole call
        self.last_rank = 0
        self.listeners: list[Callable[[], object]] = []

    @property
    def has_news(self) -> bool:
        return bool(self.returned) or self.progressed or self.cancelled or self.failure is not None

    def wake(self) -> None:
        for listener in tuple(self.listeners):
            listener()


@dataclass(eq=False)
class Ticket(Generic[_Request]):
    """One stay of a request in the scheduler. It ends when the request is done, fails or pauses."""

    request: _Request
    rank: int = 0  # its place in the queue
    # With these two, a ticket that Ctrl-C interrupts on its way back can be sent again.
    leaving: bool = False
    collected: bool = False
