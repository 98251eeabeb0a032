"""Embedding texts, and scoring them against a query."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from llamacy._support import arguments
from llamacy._support.arguments import Floats, Ids, IdsLike
from llamacy._support.progress import Progress, reporting
from llamacy._support.resource import handle_of
from llamacy._support.settings import Settings
from llamacy.context import Context
from llamacy.errors import ContextFullError, UnsupportedError
from llamacy.formats.sentence_folder import LENGTH_KEY
from llamacy.model import Model
from llamacy.runtime.batch import BatchArrays
from llamacy.tasks import inputs
from llamacy.tasks.batching import packed
from llamacy.tasks.workspace import longest_sequence, model_of, workspace
from llamacy.tokenizer import vocabulary_of

_CALL_TOKENS = 4096


class TooLongError(ContextFullError, ValueError):
    """A text is a bad argument too, since the caller chose not to cut it."""


def _limit(m: Model | Context, truncate: bool) -> int:
    limit = longest_sequence(m)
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


def _pooled(
    m: Model | Context, texts: Sequence[Ids], types: Sequence[Ids], pooling: str
) -> Iterator[tuple[int, Floats]]:
    """A batch at a time, with its first index. Texts lie end to end, with no padding."""
    lengths = list(map(len, texts))
    with workspace(m, max(lengths, default=1)) as work:
        context, keeps_output = work.context, work.executor.definition.is_encoder_decoder
        room = min(
            _CALL_TOKENS,
            context.n_batch or _CALL_TOKENS,
            context.n_ctx if keeps_output else _CALL_TOKENS,
        )
        for first, end in packed(lengths, room, context.n_seq_max):
            batch = BatchArrays.joining([(i, ids, 0) for i, ids in enumerate(texts[first:end])])
            if types:
                batch = batch._replace(token_types=np.concatenate(types[first:end]))
            with work.turn():
                if keeps_output:
                    context.memory.clear()
                pooled = work.compute(batch, encoding=True, pooling=pooling).pooled
            yield first, np.stack(list(pooled.values()))


def _gather(
    batches: Iterator[tuple[int, Floats]], shape: tuple[int, int], progress: Progress
) -> Floats:
    rows = np.empty(shape, np.float32)
    with reporting(progress, "Encoding", "text") as report:
        for first, some in batches:
            rows[first : first + len(some)] = some
            report(first + len(some), len(rows))
    return rows


def _normalized(rows: Floats) -> Floats:
    # A running sum has one order on every machine.
    norms = np.sqrt(np.cumsum(np.square(rows, dtype=np.float64), axis=1)[:, -1:])
    return np.asarray(rows / np.maximum(norms, 1e-12), np.float32)


def embeddings_in_batches(
    m: Model | Context, texts: Any, normalize: bool, truncate: bool
) -> tuple[int, Iterator[tuple[int, Floats]]]:
    """The number of texts, all of them checked, and then each batch with its first index."""
    model, limit, normalize = (
        model_of(m),
        _limit(m, truncate),
        arguments.flag("normalize", normalize),
    )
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
            ids[limit - 1] = ids[-1]
        return ids[:limit].copy()

    encoded = inputs.each(texts, encode, "text")
    batches = _pooled(m, encoded, (), "mean" if pooling == "none" else pooling)
    return len(encoded), ((at, _normalized(rows) if normalize else rows) for at, rows in batches)


def embed(
    m: Model | Context,
    texts: str | IdsLike | Iterable[Any],
    *,
    normalize: bool = True,
    truncate: bool = False,
    progress: Progress = None,
) -> Floats:
    """`[n, n_embd]`, or `[n_embd]` for one text; the default pooling is by mean."""
    count, batches = embeddings_in_batches(m, texts, normalize, truncate)
    rows = _gather(batches, (count, model_of(m).n_embd), progress)
    return rows[0] if inputs.is_one(texts) else rows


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
    m: Model | Context,
    query: str,
    documents: str | Iterable[str],
    *,
    truncate: bool = False,
    progress: Progress = None,
) -> Floats:
    """A cross-encoder's raw score for each document. `truncate` cuts the longer of a pair first."""
    model, limit = model_of(m), _limit(m, truncate)
    _check_reranker(model)
    vocabulary = vocabulary_of(model.tokenizer)
    if vocabulary.bos is None or vocabulary.eos is None:
        raise UnsupportedError("rerank needs a vocabulary with tokens that begin and end a text")
    # BERT marks the second text by its type, and RoBERTa by a second separator.
    typed = vocabulary.family == "bert"
    between, asked = (
        [vocabulary.eos] * (1 if typed else 2),
        model.tokenizer.encode(query, add_special=False),
    )
    room = limit - 2 - len(between)

    def pair(document: str) -> tuple[Ids, Ids]:
        first, second = asked, model.tokenizer.encode(document, add_special=False)
        if (length := len(first) + len(second)) > room:
            if not truncate or room < 2:
                raise _too_long(length + limit - room, limit)
            shorter = min(len(first), len(second), room // 2)
            kept = shorter if len(first) <= len(second) else room - shorter
            first, second = first[:kept], second[: room - kept]
        ids = np.array([vocabulary.bos, *first, *between, *second, vocabulary.eos], np.int32)
        second_type = typed and handle_of(model).definition.declared.n_token_types > 1
        return ids, (np.arange(len(ids)) >= len(first) + 2).astype(np.int32) * second_type

    pairs = inputs.each(documents, pair, "document")
    batches = _pooled(m, [ids for ids, _ in pairs], [types for _, types in pairs], "rank")
    return _gather(batches, (len(pairs), 1), progress).reshape(-1)
