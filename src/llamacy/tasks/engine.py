"""`Engine`: a model that any number of threads and coroutines use at once."""

import inspect
from dataclasses import dataclass
from typing import Any

from llamacy._support import arguments
from llamacy._support.cpu import available_memory
from llamacy._support.resource import Resource, handle_of, open_handle
from llamacy.context import Context
from llamacy.engine.loop import Loop
from llamacy.engine.running import Limits, highest_ids
from llamacy.model import Model
from llamacy.tasks.waiting import finish_async

MAX_RUNNING = 4096
# Finished sequences that stay cached, besides the latest one under each running request's id.
_N_SPARE = 256
_BYTES_PER_VALUE = {"f32": 4, "f16": 2, "q8_0": 1.125}


@dataclass(frozen=True)
class EngineStats:
    """What an engine is doing now, and has done since it was made.

    Attributes:
        n_running: The requests in the running batch. Each reply, and each text to embed, is one.
        n_waiting: The requests that are waiting for a place in it.
        n_prompt_tokens: The tokens of all the prompts and texts that have started.
        n_cached_tokens: Those of them that were found in the cache, and so were not decoded.
        n_generated: The tokens of all replies.
        n_drafted: The tokens that were guessed ahead.
        n_accepted: Those of them that were right.
    """

    n_running: int
    n_waiting: int
    n_prompt_tokens: int
    n_cached_tokens: int
    n_generated: int
    n_drafted: int = 0
    n_accepted: int = 0


def _default_n_ctx(model: Model, kv_type: str) -> int:
    """Returns the tokens that half of the free memory holds."""
    n_values = handle_of(model).definition.declared.state.values_per_token()
    if n_values == 0:
        return model.n_ctx_train  # An encoder caches nothing.
    n_tokens = int(available_memory() / 2 / (n_values * _BYTES_PER_VALUE[kv_type]))
    return min(max(n_tokens, 1), arguments.INT32_MAX)


class Engine(Resource[Loop]):
    """Runs tasks from any number of threads and coroutines in one batch, with one prefix cache.

    Give it to any task in place of a model. Each result has the bits that it would have alone.
    Closing the engine, from any thread, makes the calls in progress raise AbortedError.

    Args:
        model: The model to run.
        n_ctx: The most tokens in the cache, over all requests; by default what half of the free
            memory holds. Memory is taken only for the tokens in use.
        n_seq_max: The most requests that run at once. Others wait.
        n_threads: The threads that compute; by default `cpu_info().n_threads`.
        kv_type: The type of the KV cache: "f32", "f16" or "q8_0".
    """

    def __init__(
        self,
        model: Model,
        *,
        n_ctx: int | None = None,
        n_seq_max: int = 64,
        n_threads: int | None = None,
        kv_type: str = "f16",
    ) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"an engine needs a Model, not {type(model).__name__}")
        open_handle(model)
        n_seq_max = arguments.integer("n_seq_max", n_seq_max, 1, MAX_RUNNING)
        kv_type = arguments.one_of("kv_type", kv_type, tuple(_BYTES_PER_VALUE))
        if n_ctx is None:
            n_ctx = _default_n_ctx(model, kv_type)
        context = Context(model, n_ctx=n_ctx, n_threads=n_threads, kv_type=kv_type, swa_full=False)
        limits = Limits(n_seq_max, highest_ids(_N_SPARE, None), context.n_ctx)
        self._model = model
        self._handle = Loop(handle_of(context), limits, "Engine", has_thread=True)

    def _describe(self) -> str:
        stats = self.stats
        return f"n_ctx={self.n_ctx}, {stats.n_running} running, {stats.n_waiting} waiting"

    @property
    def model(self) -> Model:
        """The model that the engine runs."""
        return self._model

    @property
    def n_ctx(self) -> int:
        """The most tokens in the cache."""
        return self._handle.limits.n_tokens

    @property
    def stats(self) -> EngineStats:
        """The requests at this moment, and the tokens so far. Reading it never waits."""
        scheduler = self._handle.scheduler
        return EngineStats(scheduler.n_running, scheduler.n_waiting, **vars(scheduler.totals))

    # The tasks take an Engine, so their modules import this one.

    async def generate(self, prompts: Any, **options: Any) -> Any:
        """Is `llamacy.generate` on `prompts` with these `options`, for a coroutine to await.

        Cancelling it ends this call alone.
        """
        from llamacy.tasks.generation import generate, generate_task

        inspect.signature(generate).bind(self, prompts, **options)  # raises for a misspelt option
        return await finish_async(generate_task(self, prompts, **options))

    async def chat(self, messages: Any, **options: Any) -> Any:
        """Is `llamacy.chat` on `messages` with these `options`, for a coroutine to await.

        Cancelling it ends this call alone.
        """
        from llamacy.tasks.generation import chat, chat_task

        inspect.signature(chat).bind(self, messages, **options)  # raises for a misspelt option
        return await finish_async(chat_task(self, messages, **options))

    async def embed(self, texts: Any, **options: Any) -> Any:
        """Is `llamacy.embed` on `texts` with these `options`, for a coroutine to await.

        Cancelling it ends this call alone.
        """
        from llamacy.tasks.embedding import embed, embed_task

        inspect.signature(embed).bind(self, texts, **options)  # raises for a misspelt option
        return await finish_async(embed_task(self, texts, **options))
