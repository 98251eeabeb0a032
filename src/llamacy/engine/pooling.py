"""A step that encodes whole texts, laid end to end with no padding."""

from collections.abc import Callable, Iterable

import numpy as np

from llamacy.engine.prefix_cache import PrefixCache
from llamacy.engine.request import PoolingRequest
from llamacy.runtime.batch import BatchArrays
from llamacy.runtime.executor import Executor, Step

STEP_TOKENS = 4096


def next_texts(
    executor: Executor, waiting: Iterable[PoolingRequest], max_tokens: int
) -> list[PoolingRequest]:
    """Returns the first request, and as many of the next as fit in one step with it."""
    params = executor.params
    max_tokens = min(max_tokens, params.n_batch or max_tokens)
    if executor.definition.is_encoder_decoder:
        max_tokens = min(max_tokens, params.n_ctx)
    texts: list[PoolingRequest] = []
    for request in waiting:
        max_tokens -= len(request.tokens)
        if texts and (
            max_tokens < 0 or len(texts) == params.n_seq_max or request.pooling != texts[0].pooling
        ):
            break
        texts.append(request)
    return texts


def pool_texts(
    executor: Executor,
    cache: PrefixCache,
    texts: list[PoolingRequest],
    cancelled: Callable[[], bool],
) -> None:
    """Gives each request its vector."""
    batch = BatchArrays.joining([(i, text.tokens, 0) for i, text in enumerate(texts)])
    if token_types := [text.token_types for text in texts if text.token_types is not None]:
        batch = batch._replace(token_types=np.concatenate(token_types))
    if executor.definition.is_encoder_decoder:
        # This encoder writes to sequences. The cache sees the change, and starts afresh.
        executor.native.keep(-1)
    output = cache.run(Step(batch, encoding=True, pooling=texts[0].pooling, cancelled=cancelled))
    for seq_id, text in enumerate(texts):
        text.pooled = output.pooled[seq_id]
