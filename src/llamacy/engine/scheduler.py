"""The scheduler: between steps it takes requests in, starts them, and returns those that are over.

One thread at a time calls `step`. Any thread may `submit` and `cancel`, which only leave a note.
"""

import bisect
import time
from collections import deque
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from llamacy.engine import texts
from llamacy.engine.mailbox import Mailbox, Ticket
from llamacy.engine.request import DecodingRequest, Request, TextRequest
from llamacy.engine.running import Limits, Member, Result, RunningBatch
from llamacy.errors import AbortedError
from llamacy.runtime.adapters import Adapters
from llamacy.runtime.executor import Executor

# The most waiting requests that one step passes over. With few, a finished request is still cached
# when those that share its prefix start.
_LOOK_AHEAD = 32
_RANK = attrgetter("rank")


@dataclass
class Totals:
    n_prompt_tokens: int = 0
    n_cached_tokens: int = 0
    n_generated: int = 0
    n_drafted: int = 0
    n_accepted: int = 0


class Scheduler:
    """Runs requests in a context. A stream pauses once it is `max_lead` tokens ahead of its reader.

    `_mailboxes` is the record of who is here. An exception may leave all the rest half changed, so
    the step after one rebuilds that, as it does when other code has used the context.
    """

    def __init__(self, executor: Executor, limits: Limits, max_lead: float) -> None:
        self.totals = Totals()
        self._executor, self._max_lead = executor, max_lead
        self._batch = RunningBatch(executor, limits)
        self._arrivals: deque[tuple[Ticket[Request], Mailbox]] = deque()
        self._mailboxes: dict[Ticket[Any], Mailbox] = {}
        self._to_decode: list[Ticket[DecodingRequest]] = []  # by rank
        self._to_read: list[Ticket[TextRequest]] = []  # by rank
        self._computing: list[Ticket[Any]] = []  # those in the native call, or in one that failed
        self._n_reading = 0
        self._adapter_hash = executor.adapters.hash
        self._present_rank = 0
        self._any_cancelled = False
        self._is_full = False  # whether the cache has no room until a request leaves
        self._read_last = False
        self._consistent = False
        self._consuming: DecodingRequest | None = None
        self._to_wake: set[Mailbox] = set()

    # ---- For any thread ----

    def submit(self, request: Request, mailbox: Mailbox) -> None:
        # Calls take turns: a new one's first request passes those that a long list has queued.
        mailbox.last_rank = max(mailbox.last_rank, self._present_rank) + 1
        self._arrivals.append((Ticket(request, mailbox.last_rank), mailbox))

    def cancel(self, mailbox: Mailbox) -> None:
        mailbox.cancelled = self._any_cancelled = True

    @property
    def has_work(self) -> bool:
        return bool(self._arrivals or self._mailboxes)

    @property
    def n_running(self) -> int:
        return len(self._batch.members) + self._n_reading

    @property
    def n_waiting(self) -> int:
        queued = len(self._arrivals) + len(self._to_decode) + len(self._to_read)
        return max(0, queued - self._n_reading)

    @property
    def n_cache_tokens(self) -> int:
        return self._batch.n_cache_tokens

    # ---- For the thread whose turn it is ----

    def step(self) -> None:
        """Brings the running batch up to date, and computes one step of it."""
        was_consistent, self._consistent = self._consistent, False
        try:
            adapters = self._executor.adapters
            if self._batch.cache.stale or adapters.hash != self._adapter_hash or not was_consistent:
                self._rebuild()
                self._adapter_hash = adapters.hash
            self._take_arrivals()
            self._drop_cancelled()
            if self._to_read and not self._read_last:
                self._read()
                self._read_last = bool(self._batch.members or self._to_decode)
            else:
                self._read_last = False
                self._decode(adapters)
            self._computing, self._consistent = [], True
        except AbortedError:
            if not self._all_cancelled():
                raise
        finally:
            self._n_reading = 0
            self._wake()

    def fail(self, error: Exception, *, waiting_too: bool) -> None:
        """Ends the calls that were in a step that raised `error`, and perhaps all the others."""
        self._take_arrivals()
        for ticket in self._mailboxes if waiting_too or not self._computing else self._computing:
            if mailbox := self._mailboxes.get(ticket):
                mailbox.failure = error
                self._to_wake.add(mailbox)
        self._mailboxes = {t: box for t, box in self._mailboxes.items() if box.failure is None}
        self._empty_queues()
        self._wake()

    def forget_if_abandoned(self) -> None:
        """Lets go of the requests if all are cancelled, since no step may come to do it."""
        was_consistent, self._consistent = self._consistent, False
        self._take_arrivals()
        self._consistent = was_consistent
        if self._mailboxes and self._all_cancelled():
            self._empty_queues()
            self._mailboxes, self._consuming = {}, None

    def check(self) -> None:
        """Asserts, between steps, that the queues, the cache and the context all agree."""
        if not self._consistent or self._batch.cache.stale:
            return  # The next step rebuilds them.
        members = self._batch.members
        placed = [*(member.ticket for member in members), *self._to_decode, *self._to_read]
        assert len(placed) == len(self._mailboxes), "a request is in two places, or in none"
        assert set(placed) == self._mailboxes.keys(), "a request has no mailbox"
        self._batch.cache.check({member.entry: member.request.tokens for member in members})

    def _all_cancelled(self) -> bool:
        return self._any_cancelled and all(box.cancelled for box in self._mailboxes.values())

    def _wake(self) -> None:
        for mailbox in self._to_wake:
            mailbox.wake()
        self._to_wake.clear()

    # ---- The queues ----

    def _empty_queues(self) -> None:
        self._consistent = False
        self._batch.clear()
        self._to_decode, self._to_read, self._computing = [], [], []

    def _rebuild(self) -> None:
        """Sends every request back to its queue. It will find in the cache whatever is left."""
        if self._consuming:
            self._consuming.restart()
            self._consuming = None
        self._empty_queues()
        self._is_full, self._any_cancelled = False, True
        for ticket in list(self._mailboxes):
            if ticket.leaving or ticket.request.done or ticket.request.error:
                self._return(ticket)
            else:
                self._enqueue(ticket)
        self._batch.cache.rescan()

    def _enqueue(self, ticket: Ticket[Any]) -> None:
        queue: list[Any] = self._to_decode
        if isinstance(ticket.request, TextRequest):
            queue = self._to_read
        bisect.insort(queue, ticket, key=_RANK)

    def _take_arrivals(self) -> None:
        while self._arrivals:
            ticket, mailbox = self._arrivals[0]
            if not mailbox.cancelled and ticket not in self._mailboxes:
                self._mailboxes[ticket] = mailbox
                self._enqueue(ticket)
            self._arrivals.popleft()

    def _drop_cancelled(self) -> None:
        if not self._any_cancelled:
            return
        self._any_cancelled = self._is_full = False
        kept = self._mailboxes = {t: box for t, box in self._mailboxes.items() if not box.cancelled}
        self._to_decode = [ticket for ticket in self._to_decode if ticket in kept]
        self._to_read = [ticket for ticket in self._to_read if ticket in kept]
        for member in [member for member in self._batch.members if member.ticket not in kept]:
            self._batch.leave(member)

    def _return(self, ticket: Ticket[Any]) -> None:
        ticket.leaving = True
        self._to_wake.add(mailbox := self._mailboxes[ticket])
        mailbox.returned.append(ticket)
        del self._mailboxes[ticket]

    def _count(self, request: Request, n_prompt_tokens: int, n_cached: int) -> None:
        if request.n_cached is None:
            request.n_cached = n_cached
            self.totals.n_prompt_tokens += n_prompt_tokens
            self.totals.n_cached_tokens += n_cached

    # ---- Decoding ----

    def _make_room(self) -> None:
        """Requests that the cache has no room for wait, and later decode their tokens again."""
        for member in self._batch.make_room():
            self._is_full = True
            bisect.insort_left(self._to_decode, member.ticket, key=_RANK)

    def _admit(self, adapters: Adapters) -> None:
        n_passed, adapters_wait = 0, False
        while n_passed < min(len(self._to_decode), _LOOK_AHEAD) and not self._is_full:
            ticket = self._to_decode[n_passed]
            request = ticket.request
            if not self._batch.has_place:
                return
            # Later adapters must not pass one that waits, or it might never get its turn.
            adapters_wait |= not self._batch.has_place_for(request.adapters)
            must_wait = adapters_wait and request.adapters.loras
            if must_wait or not (member := self._batch.join(ticket, adapters)):
                n_passed += 1
                continue
            del self._to_decode[n_passed]
            self._make_room()
            if not self._is_full:
                self._present_rank = max(self._present_rank, ticket.rank)
                entry = member.entry
                if n_encoder := len(request.encoder_input):
                    self._count(request, n_encoder, 0 if entry.needs_encoding else n_encoder)
                else:
                    self._count(request, len(request.tokens), entry.n_cached)

    def _decode(self, adapters: Adapters) -> None:
        self._make_room()
        self._admit(adapters)
        if not self._batch.members:
            return
        self._computing = [member.ticket for member in self._batch.members]
        cache, results = self._batch.cache, self._batch.step(self._all_cancelled)
        self.totals.n_drafted += sum(len(result.drafts) for result in results)
        pending = results
        while pending:
            pending = self._batch.with_tokens(pending, self._all_cancelled)
            # If another thread has changed the context, the logits may be of other tokens.
            if cache.stale:
                return
            pending = [each.after_right_draft() for each in pending if self._deliver(each)]
        for result in results:
            if len(result.drafts):
                cache.drop_drafts(result.member.entry)
            self._route(result.member)

    def _deliver(self, result: Result) -> bool:
        """Gives a request its logits, and returns whether it goes on with its next draft."""
        member, logits, drafts, _, token = result
        request = member.request
        if not request.error:
            n_before, self._consuming = request.n_generated, request
            try:
                request.consume(logits, token)
            except Exception as error:
                request.error = error.with_traceback(None)
            request.first_wanted += len(logits)
            self._consuming = None
            self.totals.n_generated += request.n_generated - n_before
        if not len(drafts) or token != drafts[0] or self._must_leave(request):
            return False
        member.entry.n_cached += 1
        self.totals.n_accepted += 1
        self._executor.count_accepted(1)
        return True

    def _must_leave(self, request: DecodingRequest) -> bool:
        paused = request.streamed and request.n_generated - request.n_read >= self._max_lead
        return bool(request.done or request.error or paused)

    def _route(self, member: Member) -> None:
        """Returns a member's request to its caller, or tells the caller of its new tokens."""
        request = member.request
        if self._must_leave(request):
            self._batch.leave(member)
            self._is_full = False
            self._return(member.ticket)
        elif request.watched:
            self._to_wake.add(mailbox := self._mailboxes[member.ticket])
            mailbox.progressed = True

    # ---- Whole texts ----

    def _read(self) -> None:
        batch = self._batch
        max_tokens = batch.pace.n_prompt_tokens if batch.is_streaming else texts.STEP_TOKENS
        waiting = (ticket.request for ticket in self._to_read)
        chosen = texts.next_texts(self._executor, waiting, max_tokens)
        tickets = self._computing = self._to_read[: len(chosen)]
        self._n_reading, started = len(chosen), time.perf_counter()
        texts.read_texts(self._executor, batch.cache, chosen, self._all_cancelled)
        if batch.is_streaming:
            n_tokens = sum(len(text.tokens) for text in chosen)
            batch.pace.record(n_tokens, time.perf_counter() - started)
        del self._to_read[: len(chosen)]
        self._n_reading, self._present_rank = 0, max(self._present_rank, tickets[-1].rank)
        for ticket in tickets:
            self._count(ticket.request, len(ticket.request.tokens), 0)
            self._return(ticket)
