"""The scheduler that a task runs on, and the limits on the length of its inputs."""

import os
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, TypeAlias

from llamacy._support import arguments
from llamacy._support.resource import check_open, handle_of
from llamacy.context import Context
from llamacy.engine.call import Call
from llamacy.engine.loop import Loop
from llamacy.engine.running import Limits, highest_ids
from llamacy.errors import ContextFullError
from llamacy.model import Model
from llamacy.tasks.engine import Engine

# What a task takes as its first argument.
Target: TypeAlias = Model | Context | Engine

# The KV cache of a context that a task creates may grow to this size, or to its longest input.
_CACHE_BYTES = 1 << 30
# In a context, the most requests that run at once, and the most finished ones that are set aside.
_MAX_RUNNING = 64
_MAX_SPARE = 32


def model_of(m: Target) -> Model:
    """Checks that `m` is an open Model, Context or Engine, and returns the model."""
    if not isinstance(m, Model | Context | Engine):
        raise TypeError(f"a task needs a Model, a Context or an Engine, not {type(m).__name__}")
    check_open(m)
    return m if isinstance(m, Model) else m.model


def max_sequence_length(m: Target) -> int:
    """Returns the most tokens that a task may put in one sequence."""
    model = model_of(m)
    n_ctx = handle_of(m).longest_for_tasks if isinstance(m, Context) else model.n_ctx_train
    if isinstance(m, Engine):
        n_ctx = min(n_ctx, m.n_ctx)
    return min(n_ctx, handle_of(model).definition.declared.n_positions or n_ctx)


def check_decodes(m: Target) -> None:
    handle_of(model_of(m)).definition.decoder()  # raises if the model gives no logits
    if not (m.causal_attn if isinstance(m, Context) else handle_of(model_of(m)).definition.causal):
        raise ValueError("this task needs a context with causal_attn")


def check_fits(what: str, n_tokens: int, m: Target) -> None:
    """Raises ContextFullError, naming `what`, if `n_tokens` are too many for one sequence."""
    limit = max_sequence_length(m)
    if n_tokens > limit:
        model = model_of(m)
        n_positions = handle_of(model).definition.declared.n_positions
        short_rope = limit == n_positions and limit < model.n_ctx_train
        hint = "; open the model with long_rope=True for more" if short_rope else ""
        message = f"{what} has {n_tokens} tokens, and the context holds {limit}{hint}"
        raise ContextFullError(message, n_tokens, limit)


def check_prompt(n_tokens: int, m: Target) -> None:
    check_fits("the prompt", n_tokens, m)
    # An encoder reads a whole prompt in one call, so the prompt must also fit in n_batch.
    if (
        isinstance(m, Context)
        and handle_of(m).definition.is_encoder_decoder
        and n_tokens > (m.n_batch or n_tokens)
    ):
        raise ValueError(f"the prompt has {n_tokens} tokens, and n_batch is {m.n_batch}")


def _n_tokens_to_cache(model: Model) -> int:
    token_bytes = 2 * handle_of(model).definition.declared.state.values_per_token()  # in float16
    return _CACHE_BYTES // max(token_bytes, 1)


def task_context(model: Model, longest: int | None = None, **options: Any) -> Context:
    """Makes a context with room for many inputs at once, each of up to `longest` tokens."""
    longest = model.n_ctx_train if longest is None else arguments.integer("n_ctx", longest, 1)
    context = Context(model, n_ctx=max(longest, _n_tokens_to_cache(model)), **options)
    handle_of(context).longest_for_tasks = longest
    return context


def _new_loop(context: Context, n_tokens: int, name: str) -> Loop:
    n_running = min(_MAX_RUNNING, context.n_seq_max or _MAX_RUNNING)
    limits = Limits(n_running, highest_ids(_MAX_SPARE, context.n_seq_max), n_tokens)
    return Loop(handle_of(context), limits, name, has_thread=False)


class _ModelLoops:
    """A temporary context for each model that has tasks in progress, which they all share."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.RLock()
        self._shared: dict[Model, tuple[Loop, set[object]]] = {}  # each with its users

    @contextmanager
    def using(self, model: Model) -> Iterator[Loop]:
        user, loop = object(), None
        users: set[object] = set()
        try:
            with self._lock:
                loop, users = self._shared.get(model, (loop, users))
                # Joining comes first, since a finalizer may end the last other task at any moment.
                users.add(user)
                if loop is None or loop.closed:
                    context = Context(model, n_ctx=arguments.INT32_MAX, swa_full=False)
                    loop, users = _new_loop(context, _n_tokens_to_cache(model), "Model"), {user}
                    self._shared[model] = loop, users
            yield loop
        finally:
            with self._lock:
                users.discard(user)
                if loop and not users:
                    if self._shared.get(model, (None,))[0] is loop:
                        del self._shared[model]
                    loop.close()


_model_loops = _ModelLoops()
if hasattr(os, "register_at_fork"):
    # The parent's contexts may be inside calls that never end in the child.
    os.register_at_fork(after_in_child=_model_loops.forget)


def loop_of(m: Context | Engine) -> Loop:
    if isinstance(m, Engine):
        return handle_of(m)
    # The context holds it. A table here would keep alive one whose abort callback refers to it.
    loop: Loop = vars(m).get("_loop") or vars(m).setdefault(
        "_loop", _new_loop(m, m.n_ctx, "Context")
    )
    return loop


@contextmanager
def calling(m: Target) -> Iterator[Call]:
    """Gives a Call on the scheduler of `m`, and cancels whatever is left of it afterwards."""
    if isinstance(m, Model):
        with _model_loops.using(m) as loop, closing(Call(loop)) as call:
            yield call
    else:
        with closing(Call(loop_of(m))) as call:
            yield call
