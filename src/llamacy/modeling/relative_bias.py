"""T5's bias on attention scores, which depends on how far a key is from its query."""

import functools

import numpy as np

from llamacy import tensor as lt
from llamacy._support.exact import log
from llamacy.errors import ModelFileError
from llamacy.tensor import Tensor


@functools.lru_cache(maxsize=8)
def _buckets(count: int, reach: int) -> list[int]:
    """Returns the bucket of each distance up to `reach`, rounded as transformers rounds it.

    Half of the buckets hold one distance each, and the others grow logarithmically.
    """
    exact, f32 = count // 2, np.float32
    if not 0 < exact < reach:
        raise ModelFileError(f"{count} buckets cannot cover distances up to {reach}")
    shares = (
        f32(log(float(f32(n) / exact))) / f32(log(reach / exact)) for n in range(exact, reach + 1)
    )
    return [*range(exact), *(min(exact + int(s * f32(count - exact)), count - 1) for s in shares)]


def by_distance(table: Tensor, reach: int, *, both_ways: bool) -> Tensor:
    """Returns `[2 * reach + 1, n_heads]` by the key's distance, from `[n_buckets, n_heads]`.

    An encoder, which looks `both_ways`, gives half of the buckets to the future.
    """
    n_buckets = int(table.shape[0] or 0)
    half = n_buckets // 2
    past = _buckets(half if both_ways else n_buckets, reach)
    future = [half + bucket if both_ways else 0 for bucket in past[1:]]
    return lt.take_rows(table, table.graph.constant([*past[::-1], *future]))
