"""Callables for Ray Data's `map_batches`. Each actor loads the model once.

With greedy or seeded sampling, a row's result depends on that row alone. So it is the same
whichever worker computes it, and again if Ray retries it.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from llamacy._support.arguments import PathLike
from llamacy._support.extras import optional_module
from llamacy.model import Model
from llamacy.tasks.embedding import embed
from llamacy.tasks.generation import chat, generate
from llamacy.tasks.sampling import Sampling
from llamacy.tasks.workspace import task_context

_ray = optional_module("ray", "ray")
_GREEDY = Sampling()


class _Worker:
    def __init__(
        self, model: Model | PathLike, quantize: str | None, n_threads: int | None
    ) -> None:
        if not isinstance(model, Model):
            model = Model(model, quantize=quantize, progress=False)
        in_actor = _ray.is_initialized() and _ray.get_runtime_context().get_actor_id()
        if n_threads is None and in_actor:
            n_threads = max(
                1, math.floor(_ray.get_runtime_context().get_assigned_resources().get("CPU", 1))
            )
        self._context = task_context(model, n_threads=n_threads)


class Generate(_Worker):
    """A callable for `map_batches` that generates a reply for each row.

    It adds the columns `generated_text`, `finish_reason` and `generated_seed`; and with the option
    `logprobs`, `generated_logprobs`.

    Args:
        model: A Model, or a source that `Model` takes. A path must exist on every machine.
        column: The column that holds the prompts.
        use_chat: Whether to call `chat` in place of `generate`.
        sampling: How each token is chosen; greedily by default.
        seed_column: A column that holds each row's own seed, in place of the one in `sampling`.
        quantize: The type to convert a source's weights to, as in `Model`.
        n_threads: The number of threads; by default the actor's `num_cpus`.
        **options: Other options of `generate` or `chat`.
    """

    def __init__(
        self,
        model: Model | PathLike,
        *,
        column: str = "prompt",
        use_chat: bool = False,
        sampling: Sampling = _GREEDY,
        seed_column: str | None = None,
        quantize: str | None = None,
        n_threads: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, quantize, n_threads)
        self._task: Any = chat if use_chat else generate
        self._column, self._seed_column = column, seed_column
        self._sampling, self._options = sampling, options

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        sampling = self._sampling
        if self._seed_column is not None:
            sampling = dataclasses.replace(sampling, seed=list(batch[self._seed_column]))
        replies = self._task(
            self._context,
            iter(batch[self._column]),
            sampling=sampling,
            progress=False,
            **self._options,
        )
        logprobs_column = {}
        if self._options.get("logprobs") is not None:
            logprobs_column["generated_logprobs"] = np.fromiter(
                (reply.logprobs for reply in replies), object
            )
        return {
            **batch,
            **logprobs_column,
            "generated_text": np.array([reply.text for reply in replies], object),
            "finish_reason": np.array([reply.finish_reason for reply in replies], object),
            "generated_seed": np.array([reply.seed for reply in replies], np.uint64),
        }


class Embed(_Worker):
    """A callable for `map_batches` that adds the column `embedding`, `[n_rows, n_embd]`.

    Args:
        model: A Model, or a source that `Model` takes. A path must exist on every machine.
        column: The column that holds the texts.
        quantize: The type to convert a source's weights to, as in `Model`.
        n_threads: The number of threads; by default the actor's `num_cpus`.
        **options: Other options of `embed`.
    """

    def __init__(
        self,
        model: Model | PathLike,
        *,
        column: str = "text",
        quantize: str | None = None,
        n_threads: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, quantize, n_threads)
        self._column, self._options = column, options

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        texts = iter(batch[self._column])
        return {**batch, "embedding": embed(self._context, texts, progress=False, **self._options)}
