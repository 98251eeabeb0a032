"""Embedding texts, and reranking documents against a query."""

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
from llamacy.tasks.batching import pack_ranges
from llamacy.tasks.workspace import max_sequence_length, model_of, workspace
from llamacy.tokenizer import vocabulary_of

_CALL_TOKENS = 4096


class TooLongError(ContextFullError, ValueError):
    """A text has more tokens than the model takes.

    It is also a ValueError, since the caller could have chosen to truncate the text.
    """


def _max_tokens(m: Model | Context, truncate: bool) -> int:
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


def _pooled_batches(
    m: Model | Context, texts: Sequence[Ids], token_types: Sequence[Ids], pooling: str
) -> Iterator[tuple[int, Floats]]:
    """Yields the index of each batch's first text, and the batch's pooled vectors, a row a text.

    The texts of a batch are concatenated, with no padding.
    """
    lengths = list(map(len, texts))
    with workspace(m, max(lengths, default=1)) as work:
        context, caches_output = work.context, work.executor.definition.is_encoder_decoder
        token_budget = min(
            _CALL_TOKENS,
            context.n_batch or _CALL_TOKENS,
            context.n_ctx if caches_output else _CALL_TOKENS,
        )
        for first, end in pack_ranges(lengths, token_budget, context.n_seq_max):
            batch = BatchArrays.joining([(i, ids, 0) for i, ids in enumerate(texts[first:end])])
            if token_types:
                batch = batch._replace(token_types=np.concatenate(token_types[first:end]))
            with work.lock():
                if caches_output:
                    context.memory.clear()
                pooled = work.compute(batch, encoding=True, pooling=pooling).pooled
            yield first, np.stack(list(pooled.values()))


def _gather(
    batches: Iterator[tuple[int, Floats]], shape: tuple[int, int], progress: Progress
) -> Floats:
    rows = np.empty(shape, np.float32)
    with reporting(progress, "Encoding", "text") as report:
        for first, batch in batches:
            rows[first : first + len(batch)] = batch
            report(first + len(batch), len(rows))
    return rows


def _normalized(rows: Floats) -> Floats:
    # Unlike sum, cumsum adds in a fixed order, so every machine gives the same bits.
    norms = np.sqrt(np.cumsum(np.square(rows, dtype=np.float64), axis=1)[:, -1:])
    return np.asarray(rows / np.maximum(norms, 1e-12), np.float32)


def embeddings_in_batches(
    m: Model | Context, texts: Any, normalize: bool, truncate: bool
) -> tuple[int, Iterator[tuple[int, Floats]]]:
    """Checks every text, and returns their number and a lazy iterator over their embeddings.

    It yields the index of each batch's first text, and the batch's vectors, `[n, n_embd]`.
    """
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

    encoded = inputs.prepare_all(texts, encode, "text")
    batches = _pooled_batches(m, encoded, (), "mean" if pooling == "none" else pooling)
    return len(encoded), ((at, _normalized(rows) if normalize else rows) for at, rows in batches)


def embed(
    m: Model | Context,
    texts: str | IdsLike | Iterable[Any],
    *,
    normalize: bool = True,
    truncate: bool = False,
    progress: Progress = None,
) -> Floats:
    """Returns an embedding for each text: float32 `[n_texts, n_embd]`, or `[n_embd]` for one text.

    Hidden states are pooled as the context or the model says, and otherwise by their mean.

    Args:
        m: A Model; or a Context, to choose the threads, the adapters or the pooling.
        texts: A text or its token ids, or an iterable of those.
        normalize: Whether to scale each vector to length 1.
        truncate: Whether to cut a text that is too long, at the model's sentence-transformers limit
            if it has one. Otherwise such a text raises an error that is both a ValueError and a
            ContextFullError.
        progress: Whether to show a bar, or a function to call with (done, total). None shows a bar
            for slow work, in a terminal or notebook.
    """
    count, batches = embeddings_in_batches(m, texts, normalize, truncate)
    rows = _gather(batches, (count, model_of(m).n_embd), progress)
    return rows[0] if inputs.is_single(texts) else rows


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
    """Returns a cross-encoder's raw score for each document, float32 `[n_documents]`.

    Args:
        m: A Model that has a classifier head with one output, or a Context of one.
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

    def encode_pair(document: str) -> tuple[Ids, Ids]:
        """Returns the token ids and the token types of the query followed by a document."""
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
        return ids, token_types

    pairs = inputs.prepare_all(documents, encode_pair, "document")
    batches = _pooled_batches(m, [ids for ids, _ in pairs], [types for _, types in pairs], "rank")
    return _gather(batches, (len(pairs), 1), progress).reshape(-1)
