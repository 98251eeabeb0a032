"""Embedding texts, and reranking documents against a query."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Literal, overload

import numpy as np

from llamacy._support import arguments
from llamacy._support.arguments import Floats, Ids, IdsLike
from llamacy._support.progress import Progress
from llamacy._support.resource import handle_of
from llamacy._support.settings import Settings
from llamacy.context import Context
from llamacy.engine.request import PoolingRequest
from llamacy.errors import ContextFullError, UnsupportedError
from llamacy.formats.sentence_folder import LENGTH_KEY
from llamacy.model import Model
from llamacy.tasks import inputs
from llamacy.tasks.jobs import Job, ManyInputs, gather
from llamacy.tasks.waiting import Task, finish
from llamacy.tasks.workspace import Target, max_sequence_length, model_of
from llamacy.tokenizer import vocabulary_of


class TooLongError(ContextFullError, ValueError):
    """A text has more tokens than the model takes.

    It is also a ValueError, since the caller could have chosen to truncate the text.
    """


def _max_tokens(m: Target, truncate: bool) -> int:
    """Returns the most tokens of one text; with `truncate`, within sentence-transformers' limit."""
    limit = max_sequence_length(m)
    if isinstance(m, Context):
        limit = min(limit, m.n_batch or limit)
    if arguments.flag("truncate", truncate):
        limit = min(limit, Settings(model_of(m).metadata).integer(LENGTH_KEY, limit))
    return limit


def _too_long(length: int, limit: int) -> TooLongError:
    return TooLongError(
        f"it has {length} tokens, and the most is {limit}; truncate=True would cut it",
        length,
        limit,
    )


class _Text(Job[Floats]):
    def __init__(
        self, tokens: Ids, pooling: str, *, normalize: bool = False, token_types: Ids | None = None
    ) -> None:
        self._tokens, self._pooling, self._token_types = tokens, pooling, token_types
        self._normalize = normalize

    def requests(self) -> list[PoolingRequest]:
        return [PoolingRequest(self._tokens, self._pooling, self._token_types)]

    def result(self, requests: Sequence[PoolingRequest]) -> Floats:
        vector = requests[0].pooled
        assert vector is not None
        if not self._normalize:
            return vector.copy()  # A view would keep the whole step's output alive.
        # Unlike sum, cumsum adds in a fixed order, so every machine gives the same bits.
        norm = np.sqrt(np.square(vector, dtype=np.float64).cumsum()[-1:])
        return np.asarray(vector / np.maximum(norm, 1e-12), np.float32)


def texts_to_embed(
    m: Target, texts: Any, normalize: bool, truncate: bool, errors: str
) -> ManyInputs[Floats]:
    model, limit = model_of(m), _max_tokens(m, truncate)
    normalize = arguments.flag("normalize", normalize)
    pooling = m.pooling if isinstance(m, Context) else handle_of(model).definition.pooling
    if pooling == "rank":
        raise UnsupportedError(
            "this model is a classifier, for rerank(); "
            "to embed with it, give a Context with another pooling"
        )

    def encode(text: Any) -> Ids:
        ids = inputs.token_ids(model, text)
        if len(ids) <= limit:
            return ids
        if not truncate:
            raise _too_long(len(ids), limit)
        if isinstance(text, str) and vocabulary_of(model.tokenizer).add_eos:
            # The truncated text still ends with its EOS token.
            ids[limit - 1] = ids[-1]
        return ids[:limit].copy()

    def prepare(index: int, text: Any) -> _Text:
        return _Text(encode(text), "mean" if pooling == "none" else pooling, normalize=normalize)

    return ManyInputs(m, texts, prepare, "text", errors)


def embed_task(
    m: Target,
    texts: Any,
    *,
    normalize: bool = True,
    truncate: bool = False,
    as_completed: bool = False,
    errors: str = "raise",
    progress: Progress = None,
) -> Task[Any]:
    many = texts_to_embed(m, texts, normalize, truncate, errors)
    if arguments.flag("as_completed", as_completed):
        return many.as_completed(progress, "Encoding")
    jobs = many.checked()
    shape = len(jobs), model_of(m).n_embd
    rows = [None] * len(jobs) if many.returns_errors else np.empty(shape, np.float32)
    yield from gather(many.run([job] for job in jobs), jobs, rows, progress, "Encoding", "text")
    return rows[0] if many.is_single else rows


@overload
def embed(
    m: Target,
    texts: str | IdsLike | Iterable[Any],
    *,
    normalize: bool = True,
    truncate: bool = False,
    as_completed: Literal[False] = False,
    errors: Literal["raise"] = "raise",
    progress: Progress = None,
) -> Floats: ...
@overload
def embed(
    m: Target,
    texts: str | IdsLike | Iterable[Any],
    *,
    normalize: bool = True,
    truncate: bool = False,
    as_completed: bool = False,
    errors: str = "raise",
    progress: Progress = None,
) -> Any: ...
def embed(
    m: Target,
    texts: str | IdsLike | Iterable[Any],
    *,
    normalize: bool = True,
    truncate: bool = False,
    as_completed: bool = False,
    errors: str = "raise",
    progress: Progress = None,
) -> Any:
    """Returns an embedding for each text: float32 `[n_texts, n_embd]`, or `[n_embd]` for one text.

    Hidden states are pooled as the context or the model says, and otherwise by their mean.

    Args:
        m: A Model or an Engine; or a Context, to choose the adapters or the pooling.
        texts: A text or its token ids, or an iterable of those.
        normalize: Whether to scale each vector to length 1.
        truncate: Whether to cut a text that is too long, at the model's sentence-transformers limit
            if it has one. Otherwise such a text raises an error that is both a ValueError and a
            ContextFullError.
        as_completed: Whether to return an iterator, also async, of `(index, row)` in the order in
            which they finish. It reads the texts only as it needs them.
        errors: With "return", the rows come as a list, in which the exception of a bad text
            takes the place of its row.
        progress: Whether to show a bar, or a function to call with (done, total). None shows a bar
            for slow work, in a terminal or notebook.
    """
    return finish(
        embed_task(
            m,
            texts,
            normalize=normalize,
            truncate=truncate,
            as_completed=as_completed,
            errors=errors,
            progress=progress,
        )
    )


def _check_reranker(model: Model) -> None:
    entries = handle_of(model).weights.entries
    if not handle_of(model).definition.ranks:
        raise UnsupportedError("rerank needs a classifier head, which this model lacks")
    if (n_labels := (entries.get("cls.output.weight") or entries["cls.weight"]).shape[0]) != 1:
        raise UnsupportedError(f"rerank needs a classifier with one output, not {n_labels}")
    if "cls.weight" not in entries:
        warnings.warn(
            "this file has no pooler, which llama.cpp's converter drops, so its scores differ "
            "from the original model's; open the Hugging Face model instead",
            stacklevel=3,
        )


def rerank(
    m: Target,
    query: str,
    documents: str | Iterable[str],
    *,
    truncate: bool = False,
    progress: Progress = None,
) -> Floats:
    """Returns a cross-encoder's raw score for each document, float32 `[n_documents]`.

    Args:
        m: A Model that has a classifier head with one output, or an Engine or a Context of one.
        query: The text that the documents are scored against.
        documents: A text, or an iterable of texts.
        truncate: Whether to cut a query and a document that are too long together, the longer of
            the two first. Otherwise they raise the same error as in `embed`.
        progress: Whether to show a bar, or a function to call with (done, total). None shows a bar
            for slow work, in a terminal or notebook.
    """
    model, limit = model_of(m), _max_tokens(m, truncate)
    _check_reranker(model)
    vocabulary = vocabulary_of(model.tokenizer)
    if vocabulary.bos is None or vocabulary.eos is None:
        raise UnsupportedError("rerank needs a vocabulary with tokens that begin and end a text")
    # BERT marks the document with token type 1, and RoBERTa with a second separator.
    is_bert = vocabulary.family == "bert"
    separators = [vocabulary.eos] * (1 if is_bert else 2)
    query_ids = model.tokenizer.encode(query, add_special=False)
    text_budget = limit - 2 - len(separators)

    def prepare(index: int, document: str) -> _Text:
        """Joins the query and a document."""
        first, second = query_ids, model.tokenizer.encode(document, add_special=False)
        if (length := len(first) + len(second)) > text_budget:
            if not truncate or text_budget < 2:
                raise _too_long(length + limit - text_budget, limit)
            shorter = min(len(first), len(second), text_budget // 2)
            kept = shorter if len(first) <= len(second) else text_budget - shorter
            first, second = first[:kept], second[: text_budget - kept]
        ids = np.array([vocabulary.bos, *first, *separators, *second, vocabulary.eos], np.int32)
        token_types = np.zeros(len(ids), np.int32)
        if is_bert and handle_of(model).definition.declared.n_token_types > 1:
            token_types[len(first) + 2 :] = 1
        return _Text(ids, "rank", token_types=token_types)

    many = ManyInputs(m, documents, prepare, "document", "raise")
    jobs = many.checked()
    scores = np.empty((len(jobs), 1), np.float32)
    finish(gather(many.run([job] for job in jobs), jobs, scores, progress, "Encoding", "text"))
    return scores.reshape(-1)
