"""What one step decodes: a token for each running reply, and then a piece of the prompts."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

# With a prompt in it, a step aims to take this many times as long as one of replies alone.
_SLOWDOWN = 3
_SMALLEST_PIECE = 4
# After so many steps with prompts, one goes without, to time the replies alone again.
_STEPS_BETWEEN_TIMINGS = 16


class Backlog(NamedTuple):
    """The tokens that a running request has yet to decode. The last `n_wanted` need logits."""

    n_tokens: int
    n_wanted: int


class Budget(NamedTuple):
    """The most that a step may hold: in all, for prompts, and in rows of logits."""

    n_tokens: int
    n_prompt_tokens: int
    n_rows: int


def plan_step(backlogs: Sequence[Backlog], budget: Budget) -> list[Backlog]:
    """Returns the part of each backlog that the step takes. The oldest request comes first.

    The oldest prompt is sure of half the budget, and short ones go before the rest of it. So no
    prompt starves, and a short one does not wait for a long one.
    """
    n_tokens, n_rows = budget.n_tokens, budget.n_rows
    taken = [Backlog(0, 0)] * len(backlogs)
    prompts = []
    for index, backlog in enumerate(backlogs):
        if backlog.n_tokens > 1:
            prompts.append(index)
        elif n_tokens and n_rows:
            taken[index] = backlog
            n_tokens, n_rows = n_tokens - 1, n_rows - 1
    if not prompts:
        return taken

    n_tokens = min(n_tokens, budget.n_prompt_tokens)
    shortest_first = sorted(prompts, key=lambda index: backlogs[index].n_tokens)
    turns = [(prompts[0], (n_tokens + 1) // 2), *((index, n_tokens) for index in shortest_first)]
    for index, share in turns:
        backlog, before = backlogs[index], taken[index]
        n_unwanted = backlog.n_tokens - backlog.n_wanted
        count = min(
            backlog.n_tokens,
            before.n_tokens + min(share, n_tokens),
            n_unwanted + before.n_wanted + n_rows,
        )
        taken[index] = Backlog(count, max(0, count - n_unwanted))
        n_tokens -= count - before.n_tokens
        n_rows -= taken[index].n_wanted - before.n_wanted
    return taken


class Pace:
    """Sizes the pieces of prompts by time, so that running streams keep flowing."""

    def __init__(self) -> None:
        self._gap = 0.0  # the seconds of a step of replies alone
        self._n_since_timed = _STEPS_BETWEEN_TIMINGS
        self._piece = _SMALLEST_PIECE

    @property
    def n_prompt_tokens(self) -> int:
        return self._piece if self._n_since_timed < _STEPS_BETWEEN_TIMINGS else 0

    def record(self, n_prompt_tokens: int, seconds: float) -> None:
        """Takes the duration of a step that had so many tokens besides the replies'."""
        if n_prompt_tokens:
            extra = max(seconds - self._gap, 1e-9)
            affordable = int(n_prompt_tokens * (_SLOWDOWN - 1) * self._gap / extra)
            self._piece = max(_SMALLEST_PIECE, min(affordable, 2 * n_prompt_tokens))
            self._n_since_timed += 1
            return
        if self._n_since_timed == 0:
            # The next prompt may start deep in a cached sequence, where tokens cost more.
            self._piece = _SMALLEST_PIECE
        # One step that the machine held up must not make the pieces large.
        self._gap = min(seconds, 1.5 * self._gap) if self._gap else seconds
        self._n_since_timed = 0


def pack_ranges(
    lengths: Sequence[int], max_tokens: int, max_items: int | None = None
) -> Iterator[tuple[int, int]]:
    """Yields `(first, end)` ranges of consecutive items that stay within the limits.

    An item that is over `max_tokens` by itself gets a range of its own.
    """
    first, total = 0, 0
    for index, length in enumerate(lengths):
        if index > first and (total + length > max_tokens or index - first == max_items):
            yield first, index
            first, total = index, 0
        total += length
    if lengths:
        yield first, len(lengths)
