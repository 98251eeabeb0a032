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

    def _reusable(self, tokens: Ids) -> int:
        context = self._context
        cached = context.memory._exact_tokens(0, context._adapters.origin)[: len(tokens)]
        differs = cached != tokens[: len(cached)]
        return int(differs.argmax()) if differs.any() else len(cached)

    def last_logits(self, tokens: Ids, n_rows: int = 1) -> Floats:
        """Make the sequence hold exactly `tokens`, and give the logits of the last `n_rows`.

        It looks at the cache each time, so tasks that take turns on one context stay right.
        """
        context, memory = self._context, self._context.memory
        if not context._task_lock.acquire(blocking=False):
            raise BusyError("the context is inside another call")
        context._task_cancelled = self._cancelled
        try:
            start = self._reusable(tokens[: len(tokens) - n_rows])
            # After a move, a later token may share the position of the last one kept.
            while start and np.count_nonzero(memory.positions(0) < start) > start:
                start -= 1
            memory.remove(0, start)
            if memory.n_used + len(tokens) - start > context.n_ctx:
                memory.keep(0)
            wanted = np.arange(len(tokens)) >= len(tokens) - n_rows
            step, parts = context.n_batch or len(tokens), []
            for at in range(start, len(tokens), step):
                if context._n_aborts != self._n_aborts:
                    raise AbortedError("the task was aborted")
                parts.append(
                    context.decode(
                        Batch(tokens[at : at + step], output=wanted[at : at + step])
                    ).logits
                )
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
