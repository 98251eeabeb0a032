"""The `capture` and `patch` arguments of a decode call, and pooling."""

import fnmatch
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from llamacy._support import arguments
from llamacy._support.arguments import Floats, Ids
from llamacy.modeling.variant import patch_inputs

Patch: TypeAlias = Mapping[str, Mapping[int, ArrayLike]]


def _unknown(name: str, names: Sequence[str]) -> ValueError:
    some = [*names[:4], "...", *names[-2:]]
    return ValueError(f"no activation is named {name!r}; the model has {', '.join(some)}")


def captured_names(patterns: str | Iterable[str], names: Sequence[str]) -> tuple[str, ...]:
    """Returns the `names` that match any of the `patterns`, in the order of the forward pass."""
    chosen: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"capture takes names, not {type(pattern).__name__}")
        if not (matches := fnmatch.filter(names, pattern)):
            raise _unknown(pattern, names)
        chosen.update(matches)
    return tuple(name for name in names if name in chosen) if chosen else ()


def patch_arrays(patch: Patch, names: Sequence[str], n_tokens: int, width: int) -> dict[str, Any]:
    """Checks a patch, and returns the graph's inputs for it by name.

    Each patched activation has its new rows, `[n_tokens, width]`, and a flag for each row that is
    overwritten, `[n_tokens]`.
    """
    if not isinstance(patch, Mapping) or not all(
        isinstance(rows, Mapping) for rows in patch.values()
    ):
        raise TypeError("patch must have the form {name: {batch index: vector}}")
    arrays: dict[str, Any] = {}
    for name, vectors in patch.items():
        if name not in names:
            raise _unknown(name, names)
        rows, flags = np.zeros((n_tokens, width), np.float32), np.zeros(n_tokens, np.int32)
        for index, vector in vectors.items():
            index = arguments.index(index, n_tokens)
            rows[index] = arguments.floats(f"the patch of {name}", vector, (width,))
            flags[index] = 1
        arrays.update(zip(patch_inputs(name), (rows, flags), strict=True))
    return arrays


def pool(hidden: Floats, seq_ids: Ids, pooling: str) -> dict[int, Floats]:
    """Pools the rows of `hidden`, `[n_tokens, width]`, into a vector for each sequence id.

    "mean" takes their mean and "last" the last row. Any other `pooling` takes the first.
    """
    order = np.argsort(seq_ids, kind="stable")
    ids, starts = np.unique(seq_ids[order], return_index=True)
    pooled = {}
    for seq_id, rows in zip(ids.tolist(), np.split(order, starts[1:]), strict=True):
        if pooling == "mean":
            # Along the first axis NumPy adds row by row, so the order of the sum is fixed.
            pooled[seq_id] = (hidden[rows].sum(0, np.float64) / len(rows)).astype(np.float32)
        else:
            pooled[seq_id] = hidden[rows[-1 if pooling == "last" else 0]].copy()
    return pooled
