"""The context that a task runs in, and the limits on the length of its inputs."""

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

# The KV cache of a context that a task creates may grow to this size, or to its longest input.
_CACHE_BYTES = 1 << 30


def model_of(m: Model | Context) -> Model:
    """Checks that `m` is an open Model or Context, and returns the model."""
    if not isinstance(m, Model | Context):
        raise TypeError(f"a task needs a Model or a Context, not {type(m).__name__}")
    check_open(m)
    return m.model if isinstance(m, Context) else m


def max_sequence_length(m: Model | Context) -> int:
    """Returns the most tokens that a task may put in one sequence."""
    model = model_of(m)
    n_ctx = handle_of(m).longest_for_tasks if isinstance(m, Context) else model.n_ctx_train
    return min(n_ctx, handle_of(model).definition.declared.n_positions or n_ctx)


def check_fits(what: str, n_tokens: int, m: Model | Context) -> None:
    """Raises ContextFullError, naming `what`, if `n_tokens` are too many for one sequence."""
    limit = max_sequence_length(m)
    if n_tokens > limit:
        model = model_of(m)
        n_positions = handle_of(model).definition.declared.n_positions
        short_rope = limit == n_positions and limit < model.n_ctx_train
        hint = "; open the model with long_rope=True for more" if short_rope else ""
        message = f"{what} has {n_tokens} tokens, and the context holds {limit}{hint}"
        raise ContextFullError(message, n_tokens, limit)


def check_prompt(n_tokens: int, m: Model | Context) -> None:
    check_fits("the prompt", n_tokens, m)
    # An encoder reads a whole prompt in one call, so the prompt must also fit in n_batch.
    if (
        isinstance(m, Context)
        and handle_of(m).definition.is_encoder_decoder
        and n_tokens > (m.n_batch or n_tokens)
    ):
        raise ValueError(f"the prompt has {n_tokens} tokens, and n_batch is {m.n_batch}")


def task_context(model: Model, longest: int | None = None, **options: Any) -> Context:
    """Makes a context with room for many inputs at once, each of up to `longest` tokens."""
    longest = model.n_ctx_train if longest is None else arguments.integer("n_ctx", longest, 1)
    token_bytes = 2 * handle_of(model).definition.declared.state.values_per_token()  # in float16
    context = Context(model, n_ctx=max(longest, _CACHE_BYTES // max(token_bytes, 1)), **options)
    handle_of(context).longest_for_tasks = longest
    return context


class Workspace:
    """A context as one task uses it. Once it is aborted, every later step of the task fails."""

    def __init__(self, context: Context, cancelled: Callable[[], bool]) -> None:
        self.context = context
        self.executor = handle_of(context)
        self._n_aborts = self.executor.n_aborts
        self._cancelled = cancelled

    def lock(self) -> "threading.Lock":
        """Returns a lock for a `with` block, in which no other task may use the context."""
        return if_free(self.executor.task_lock, "context")

    def compute(
        self, batch: BatchArrays, *, encoding: bool = False, pooling: str = "none"
    ) -> Output:
        """Runs one step, unless the context has been aborted since the task began."""
        if self.executor.n_aborts != self._n_aborts:
            raise AbortedError("the task was aborted")
        return self.executor.run(Step(batch, encoding, pooling, cancelled=self._cancelled))


@contextmanager
def workspace(
    m: Model | Context, longest: int, cancelled: Callable[[], bool] = never
) -> Iterator[Workspace]:
    """Gives a Workspace in `m` if it is a context, or else in a temporary context of that model."""
    if isinstance(m, Context):
        yield Workspace(m, cancelled)
        return
    with task_context(m, max(longest, 1), swa_full=False) as context:
        yield Workspace(context, cancelled)
