"""The context that a task works in."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from llamacy._arguments import Floats, Ids
from llamacy.batch import Batch
from llamacy.context import Context
from llamacy.errors import BusyError, ContextFullError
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


@contextmanager
def context_for(owner: Model | Context, n_ctx: int) -> Iterator[Context]:
    """The caller's context, or one of our own that is closed afterwards."""
    if isinstance(owner, Context):
        yield owner
    else:
        with Context(owner, n_ctx=n_ctx) as context:
            yield context


def _reusable(context: Context, tokens: Ids) -> int:
    """How many leading tokens of sequence 0 are as a fresh decode of `tokens` would leave them."""
    cached = context.memory.tokens(0)[: len(tokens)]
    positions = context.memory.positions(0)[: len(tokens)]
    differs = (cached != tokens[: len(cached)]) | (positions != np.arange(len(cached)))
    return int(differs.argmax()) if differs.any() else len(cached)


def last_logits(context: Context, tokens: Ids, n_rows: int = 1) -> Floats:
    """Make sequence 0 hold exactly `tokens`, and give the logits of the last `n_rows`.

    It looks at what the cache holds each time, so tasks that take turns on one context stay right.
    """
    if not context._task_lock.acquire(blocking=False):
        raise BusyError("the context is inside another call")
    try:
        memory = context.memory
        start = _reusable(context, tokens[: len(tokens) - n_rows])
        memory.remove(0, start)
        if memory.n_used + len(tokens) - start > context.n_ctx:
            memory.keep(0)
        wanted = np.arange(len(tokens)) >= len(tokens) - n_rows
        step = context.n_batch or len(tokens)
        parts = [
            context.decode(Batch(tokens[at : at + step], output=wanted[at : at + step])).logits
            for at in range(start, len(tokens), step)
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)
    finally:
        context._task_lock.release()
