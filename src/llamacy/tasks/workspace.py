"""The context that a task works in."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llamacy._support import arguments
from llamacy._support.resource import check_open, handle_of, if_free
from llamacy.context import Context
from llamacy.errors import AbortedError, ContextFullError
from llamacy.model import Model
from llamacy.runtime.batch import BatchArrays, Output
from llamacy.runtime.executor import Step, never

# A context of a task's own takes on more inputs at once until its cache would be this large.
_CACHE_BYTES = 1 << 30


def model_of(owner: Model | Context) -> Model:
    if not isinstance(owner, Model | Context):
        raise TypeError(f"a task needs a Model or a Context, not {type(owner).__name__}")
    check_open(owner)
    return owner.model if isinstance(owner, Context) else owner


def longest_sequence(owner: Model | Context) -> int:
    model = model_of(owner)
    n_ctx = handle_of(owner).longest_for_tasks if isinstance(owner, Context) else model.n_ctx_train
    return min(n_ctx, handle_of(model).definition.declared.n_positions or n_ctx)


def check_fits(what: str, n_tokens: int, owner: Model | Context) -> None:
    most = longest_sequence(owner)
    if n_tokens > most:
        model = model_of(owner)
        short = (
            most == handle_of(model).definition.declared.n_positions and most < model.n_ctx_train
        )
        hint = "; open the model with long_rope=True for more" if short else ""
        message = f"{what} has {n_tokens} tokens, and the context holds {most}{hint}"
        raise ContextFullError(message, n_tokens, most)


def check_prompt(n_tokens: int, owner: Model | Context) -> None:
    check_fits("the prompt", n_tokens, owner)
    # An encoder reads a prompt in one call.
    if (
        isinstance(owner, Context)
        and handle_of(owner).definition.is_encoder_decoder
        and n_tokens > (owner.n_batch or n_tokens)
    ):
        raise ValueError(f"the prompt has {n_tokens} tokens, and n_batch is {owner.n_batch}")


def task_context(model: Model, longest: int | None = None, **options: Any) -> Context:
    """Makes a context with room for many inputs at once, each of up to `longest` tokens."""
    longest = model.n_ctx_train if longest is None else arguments.integer("n_ctx", longest, 1)
    token_bytes = 2 * handle_of(model).definition.declared.state.values_per_token()  # in float16
    context = Context(model, n_ctx=max(longest, _CACHE_BYTES // max(token_bytes, 1)), **options)
    handle_of(context).longest_for_tasks = longest
    return context


class Workspace:
    """A context, for the length of one task."""

    def __init__(self, context: Context, cancelled: Callable[[], bool]) -> None:
        self.context = context
        self.executor = handle_of(context)
        self._n_aborts = self.executor.n_aborts
        self._cancelled = cancelled

    def turn(self) -> "threading.Lock":
        """Returns a lock for a `with` block, in which no other task may use the context."""
        return if_free(self.executor.task_lock, "context")

    def compute(
        self, batch: BatchArrays, *, encoding: bool = False, pooling: str = "none"
    ) -> Output:
        if self.executor.n_aborts != self._n_aborts:
            raise AbortedError("the task was aborted")
        return self.executor.run(Step(batch, encoding, pooling, cancelled=self._cancelled))


@contextmanager
def workspace(
    owner: Model | Context, longest: int, cancelled: Callable[[], bool] = never
) -> Iterator[Workspace]:
    """Works in the caller's context, or in one of our own that is closed afterwards."""
    if isinstance(owner, Context):
        yield Workspace(owner, cancelled)
        return
    with task_context(owner, max(longest, 1), swa_full=False) as context:
        yield Workspace(context, cancelled)
