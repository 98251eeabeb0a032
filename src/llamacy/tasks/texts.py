"""What the tasks that read whole texts share: their limits on length, and their requests."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from llamacy._support import arguments
from llamacy._support.arguments import Ids
from llamacy._support.resource import handle_of
from llamacy._support.settings import Settings
from llamacy._support.warn import warn
from llamacy.context import Context
from llamacy.engine.request import Reading, TextRequest
from llamacy.errors import ContextFullError, UnsupportedError
from llamacy.formats.sentence_folder import EMBEDDING, LENGTH_KEY
from llamacy.model import Model
from llamacy.modeling.architecture import Encoder
from llamacy.modeling.classifier import Classifier
from llamacy.tasks import inputs
from llamacy.tasks.jobs import Job
from llamacy.tasks.workspace import Target, max_sequence_length, model_of
from llamacy.tokenizer import vocabulary_of

_Result = TypeVar("_Result")


class TooLongError(ContextFullError, ValueError):
    """A text has more tokens than the model takes.

    It is also a ValueError, since the caller could have chosen to truncate the text.
    """


def max_tokens(m: Target, truncate: bool = False) -> int:
    """Returns the most tokens of one text; with `truncate`, within sentence-transformers' limit."""
    limit = max_sequence_length(m)
    if isinstance(m, Context):
        limit = min(limit, m.n_batch or limit)
    if arguments.flag("truncate", truncate):
        limit = min(limit, Settings(model_of(m).metadata).integer(LENGTH_KEY, limit))
    return limit


def too_long(length: int, limit: int, advice: str = "truncate=True would cut it") -> TooLongError:
    return TooLongError(f"it has {length} tokens, and the most is {limit}; {advice}", length, limit)


def fitted_ids(model: Model, text: Any, limit: int, truncate: bool, parse_special: bool) -> Ids:
    """Returns the ids of a text, a chat or ids. Too many are cut at the end, or else refused."""
    ids = inputs.whole_ids(model, text, parse_special, enough=limit + 1 if truncate else None)
    if len(ids) <= limit:
        return ids
    if not truncate:
        raise too_long(len(ids), limit)
    if isinstance(text, str) and vocabulary_of(model.tokenizer).add_eos:
        # The truncated text still ends with its EOS token.
        ids[limit - 1] = ids[-1]
    return ids[:limit].copy()


def chosen_prompt(model: Model, prompt: str | None, name: str | None = None) -> str:
    settings, prefix = Settings(model.metadata).under(EMBEDDING), f"{EMBEDDING}.prompts."
    if prompt is not None and name is not None:
        raise ValueError("give prompt or prompt_name, not both")
    if name is not None:
        names = [key.removeprefix(prefix) for key in model.metadata if key.startswith(prefix)]
        if name not in names:
            raise ValueError(f"the model has no prompt named {name!r}; it has {names}")
        prompt = settings.text(f"prompts.{name}")
    prompt = settings.text("default_prompt", "") if prompt is None else prompt
    if not isinstance(prompt, str):
        raise TypeError(f"prompt must be a str, not {type(prompt).__name__}")
    return prompt


def pooled(ids: Ids, pooling: str, head: str = "", token_types: Ids | None = None) -> TextRequest:
    """Returns a request for one row: the "mean" of the hidden states, the "last", or the first."""
    rows = np.arange(len(ids)) if pooling == "mean" else [len(ids) - 1 if pooling == "last" else 0]
    return TextRequest(ids, rows, Reading(pooling == "mean", head), token_types)


def classifier_of(model: Model, task: str, *, per_token: bool) -> Classifier:
    """Returns a model's classifier, or raises if it has none that serves the `task`."""
    loaded = handle_of(model)
    if (classifier := loaded.definition.classifier) is None:
        raise UnsupportedError(f"{task} needs a classifier head, which this model lacks")
    if classifier.per_token != per_token:
        other = (
            "each token, for classify_tokens"
            if classifier.per_token
            else "whole texts, for classify"
        )
        raise UnsupportedError(f"{task} cannot use this model, which labels {other}()")
    has_pooler = "cls.weight" in loaded.weights.entries
    if not (per_token or has_pooler) and isinstance(loaded.definition.architecture, Encoder):
        warn(
            "this file has no pooler, which llama.cpp's converter drops, so its scores differ "
            "from the original model's; open the Hugging Face model instead"
        )
    return classifier


def classified(model: Model, ids: Ids, token_types: Ids | None = None) -> TextRequest:
    """Returns a request for the scores of a classifier of whole texts."""
    definition = handle_of(model).definition
    assert definition.classifier
    pooling = definition.architecture.classifier_pooling
    if pooling == "last":
        # As in transformers, which cannot tell a text's own last tokens from its padding.
        ids = ids[: max(np.flatnonzero(ids != definition.classifier.padding_id), default=0) + 1]
    return pooled(ids, pooling, "labels", token_types)


def values_of(request: TextRequest) -> NDArray[Any]:
    assert request.values is not None
    return request.values


class OneText(Job[_Result]):
    """An input with one request. `finish` makes the result from that, once it is done."""

    def __init__(self, request: TextRequest, finish: Callable[[TextRequest], _Result]) -> None:
        self._request, self._finish, self._is_finite = request, finish, True

    def requests(self) -> list[TextRequest]:
        return [copy.copy(self._request)]

    def result(self, requests: Sequence[TextRequest]) -> _Result:
        arrays = values_of(requests[0]), *requests[0].activations.values()
        self._is_finite = all(np.isfinite(array).all() for array in arrays)
        return self._finish(requests[0])

    def is_finite(self, result: _Result) -> bool:
        return self._is_finite
