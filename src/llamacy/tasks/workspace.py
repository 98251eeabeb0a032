"""The context that a task works in."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from llamacy._arguments import Floats, Ids
from llamacy.batch import Batch
from llamacy.context import Context
from llamacy.errors import AbortedError, BusyError, ContextFullError
from llamacy.model import Model


def model_of(owner: Model | Context) -> Model:
    if not isinstance(owner, Model | Context):
        raise TypeError(f"a task needs a Model or a Context, not {type(owner).__name__}")
    owner._check_open()
    return owner.model if isinstance(owner, Context) else owner


def check_fits(what: str, n_tokens: int, n_ctx: int) -> None:
    if n_tokens > n_ctx:
        message = f"{what} has {n_tokens} tokens, and the context holds {n_ctx}"
        raise ContextFullError(message, n_tokens, n_ctx)


class Workspace:
    """Sequence 0 of a context, for the length of one task."""

    def __init__(self, context: Context, cancelled: Callable[[], bool]) -> None:
        if not context.causal_attn:
            raise ValueError("this task needs a context with causal_attn")
        self._context = context
        self._n_aborts = context._n_aborts
        self._cancelled = cancelled

    def _decode(self, batch: Batch) -> Floats:
        context = self._context
        if context._n_aborts != self._n_aborts:
            raise AbortedError("the task was aborted")
        try:
            return context.decode(batch).logits
        except ContextFullError:
            context.memory.keep(0)
            return context.decode(batch).logits

    def last_logits(self, tokens: Ids, n_rows: int = 1) -> Floats:
        """Make the sequence hold exactly `tokens`, and give the logits of the last `n_rows`.

        It looks at the cache each time, so tasks that take turns on one context stay right.
        """
        context = self._context
        if not context._task_lock.acquire(blocking=False):
            raise BusyError("the context is inside another call")
        context._task_cancelled = self._cancelled
        try:
            first_wanted = len(tokens) - n_rows
            start = context.memory._keep_prefix(0, tokens[:first_wanted], context._adapters.origin)
            step, parts = context.n_batch or len(tokens), []
            for at in range(start, len(tokens), step):
                part = tokens[at : at + step]
                n_wanted = max(0, min(len(part), at + len(part) - first_wanted))
                parts.append(self._decode(Batch._continuing(part, n_wanted)))
            return parts[0] if len(parts) == 1 else np.concatenate(parts)
        finally:
            context._task_cancelled = bool
            context._task_lock.release()


@contextmanager
def workspace(
    owner: Model | Context, n_ctx: int, cancelled: Callable[[], bool] = bool
) -> Iterator[Workspace]:
    """In the caller's context, or in one of our own that is closed afterwards."""
    if isinstance(owner, Context):
        yield Workspace(owner, cancelled)
    else:
        with Context(owner, n_ctx=n_ctx) as context:
            yield Workspace(context, cancelled)
