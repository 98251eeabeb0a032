"""A step that encodes whole texts, laid end to end with no padding."""

import math
from collections.abc import Callable, Iterable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamacy._support.arguments import Floats
from llamacy.engine.prefix_cache import PrefixCache
from llamacy.engine.request import TextRequest
from llamacy.runtime.activations import is_pattern, mean_of
from llamacy.runtime.batch import BatchArrays
from llamacy.runtime.executor import Executor, Step

STEP_TOKENS = 4096
# A step's hidden states and captured activations have at most so many floats, unless it then has
# fewer tokens than keep the kernels busy.
_STEP_FLOATS, _LEAST_TOKENS = 1 << 21, 384
# The head runs on a few rows at a time: so many logits, or as near as these bounds allow.
_PART_LOGITS, _PART_ROWS = 1 << 22, (24, 132)


def _token_floats(executor: Executor, capture: tuple[str, ...], n_keys: int) -> int:
    shapes = executor.definition.activations(True)
    sizes = (shapes[n][0] * n_keys if is_pattern(n) else math.prod(shapes[n]) for n in capture)
    return executor.definition.architecture.n_embd + sum(sizes)


def next_texts(
    executor: Executor, waiting: Iterable[TextRequest], max_tokens: int
) -> list[TextRequest]:
    """Returns the first request, and as many of the next as fit in one step with it."""
    params = executor.params
    max_tokens = min(max_tokens, params.n_batch or max_tokens)
    if executor.definition.is_encoder_decoder:
        max_tokens = min(max_tokens, params.n_ctx)
    texts: list[TextRequest] = []
    n_tokens = longest = 0
    for request in waiting:
        n_tokens += len(request.tokens)
        if len(request.tokens) > longest:
            longest = len(request.tokens)
            affordable = _STEP_FLOATS // _token_floats(executor, request.reading.capture, longest)
            max_tokens = min(max_tokens, max(affordable, _LEAST_TOKENS))
        if texts and (
            n_tokens > max_tokens
            or len(texts) == params.n_seq_max
            or request.reading != texts[0].reading
        ):
            break
        texts.append(request)
    return texts


def _batch_of(texts: list[TextRequest]) -> BatchArrays:
    batch = BatchArrays.joining([(i, text.input_ids(), 0) for i, text in enumerate(texts)])
    wanted, token_types = np.zeros(len(batch.wanted), np.bool_), np.zeros_like(batch.seq_ids)
    for text, first in zip(
        texts, accumulate((len(t.tokens) for t in texts), initial=0), strict=False
    ):
        wanted[first + text.rows] = True
        if text.token_types is not None:
            token_types[first : first + len(text.tokens)] = text.token_types
    return batch._replace(wanted=wanted, token_types=token_types)


def _cut(rows: NDArray[Any], counts: Iterable[int]) -> list[NDArray[Any]]:
    return [rows[first:end] for first, end in pairwise(accumulate(counts, initial=0))]


def _through_head(
    executor: Executor, texts: list[TextRequest], hidden: Floats, cancelled: Callable[[], bool]
) -> NDArray[Any]:
    reading, targets = texts[0].reading, np.concatenate([text.targets for text in texts])
    n_rows = int(np.clip(_PART_LOGITS // executor.definition.declared.n_vocab, *_PART_ROWS))
    parts = []
    for first in range(0, len(hidden), n_rows):
        rows = slice(first, first + n_rows)
        part = executor.run_head(reading.head, hidden[rows], targets[rows], cancelled)
        parts.append(reading.reduce(part) if reading.reduce else part)
    return np.concatenate(parts)


def _kept(name: str, rows: Floats, pool: str | None) -> Floats:
    """Copies what a text keeps of an activation, since a view would hold the whole step's."""
    if pool:
        return mean_of(rows) if pool == "mean" else rows[-1].copy()
    return (rows[..., : len(rows)] if is_pattern(name) else rows).copy()


def read_texts(
    executor: Executor, cache: PrefixCache, texts: list[TextRequest], cancelled: Callable[[], bool]
) -> None:
    """Gives each request its values and activations."""
    reading, counts = texts[0].reading, [len(text.rows) for text in texts]
    if executor.definition.is_encoder_decoder:
        # This encoder writes to sequences. The cache sees the change, and starts afresh.
        executor.native.keep(-1)
    # Without hidden states, the layers after the last captured one do not run.
    step = Step(_batch_of(texts), True, capture=reading.capture, hidden=any(counts))
    output = cache.run(step._replace(cancelled=cancelled))
    lengths = [len(text.tokens) for text in texts]
    captured = {name: _cut(rows, lengths) for name, rows in output.activations.items()}
    values = np.empty((0, 0), np.float32) if output.embeddings is None else output.embeddings
    if reading.mean:
        values, counts = np.stack([mean_of(own) for own in _cut(values, counts)]), [1] * len(texts)
    if reading.head:
        values = _through_head(executor, texts, values, cancelled)
    for index, (text, own) in enumerate(zip(texts, _cut(values, counts), strict=True)):
        text.activations = {n: _kept(n, rows[index], reading.pool) for n, rows in captured.items()}
        text.values = own
