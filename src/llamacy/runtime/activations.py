"""The `capture` and `patch` arguments of a call, and pooling."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from llamacy._support import arguments
from llamacy._support.arguments import Floats, Ids
from llamacy.modeling.definition import Shapes

Patch: TypeAlias = Mapping[str, Mapping[int, ArrayLike] | Callable[[Floats], ArrayLike]]
# Changes some rows of an activation in place, given the index of the first.
Change: TypeAlias = Callable[[Floats, int], None]

# These are large, and have other shapes than the rest, so no glob takes them in by accident.
_INNER_PARTS = ("pattern", "heads", "hidden")


def _unknown(name: str, shapes: Shapes) -> ValueError:
    kinds = dict.fromkeys(re.sub(r"\.\d+\.", ".N.", each) for each in shapes)
    n_layers = sum(each.endswith(".out") for each in shapes)
    return ValueError(
        f"no activation is named {name!r}; the model has {', '.join(kinds)}, "
        f"with N from 0 to {n_layers - 1} where a layer has that part. "
        "A glob takes pattern, heads or hidden only if it spells that word"
    )


def _matches(glob: str, name: str) -> bool:
    last_word = name.rpartition(".")[2]
    return fnmatch.fnmatchcase(name, glob) and (last_word not in _INNER_PARTS or last_word in glob)


def captured_names(globs: str | Iterable[str], shapes: Shapes) -> tuple[str, ...]:
    """Returns the activations that match any of the `globs`, in the order of the forward pass."""
    chosen: set[str] = set()
    for glob in [globs] if isinstance(globs, str) else globs:
        if not isinstance(glob, str):
            raise TypeError(f"activations have names, and not {type(glob).__name__}")
        if not (matches := [glob] if glob in shapes else [n for n in shapes if _matches(glob, n)]):
            raise _unknown(glob, shapes)
        chosen.update(matches)
    return tuple(name for name in shapes if name in chosen) if chosen else ()


def is_pattern(name: str) -> bool:
    return name.endswith(".pattern")


def room_for_keys(n_keys: int) -> int:
    """Rounds a pattern's length up, since each length needs a graph of its own."""
    step = max(32, 1 << max(n_keys.bit_length() - 3, 0))
    return -(-n_keys // step) * step


class Changes(NamedTuple):
    """A checked patch. `whole` says that it must get all of a call's rows at once."""

    by_name: Mapping[str, Change]
    whole: bool = False


NO_CHANGES = Changes({})


def _replace_all(name: str, function: Callable[[Floats], ArrayLike], rows: Floats, _: int) -> None:
    if (result := function(rows)) is None:
        raise TypeError(f"the patch of {name} returned None; it must return the new array")
    rows[:] = arguments.floats(f"what the patch of {name} returns", result, rows.shape)


def _replace_some(vectors: Mapping[int, Floats], rows: Floats, first: int) -> None:
    for index, vector in vectors.items():
        if 0 <= index - first < len(rows):
            rows[index - first] = vector


def checked_patch(
    patch: Patch | None, shapes: Shapes, checked_index: Callable[[int], int]
) -> Changes:
    """Checks a user's patch. `checked_index` turns one of its indices into that of a row."""
    if patch is None:
        return NO_CHANGES
    if not isinstance(patch, Mapping) or not all(
        isinstance(each, Mapping) or callable(each) for each in patch.values()
    ):
        raise TypeError(
            "patch must have the form {name: {token index: vector}} or {name: function}"
        )
    changes: dict[str, Change] = {}
    matches = [(name, patch[glob]) for glob in patch for name in captured_names([glob], shapes)]
    for name, given in matches:
        if name in changes:
            raise ValueError(f"{name} has two patches")
        if is_pattern(name):
            raise ValueError(f"{name} can be captured, but not patched; patch attn.heads instead")
        if isinstance(given, Mapping):
            vectors = {
                checked_index(index): arguments.floats(f"the patch of {name}", row, shapes[name])
                for index, row in given.items()
            }
            changes[name] = partial(_replace_some, vectors)
        else:
            changes[name] = partial(_replace_all, name, given)
    whole = not all(isinstance(each, Mapping) for each in patch.values())
    return Changes(dict(sorted(changes.items())), whole)


def native_patch(changes: Changes, shapes: Shapes) -> Callable[[int, bytearray], bytearray]:
    """Returns the function that the op `patch` calls during one step, for each micro-batch."""
    names, n_done = list(changes.by_name), [0] * len(changes.by_name)

    def patch(index: int, data: bytearray) -> bytearray:
        rows = np.frombuffer(data, np.float32).reshape(-1, *shapes[names[index]])
        changes.by_name[names[index]](rows, n_done[index])
        n_done[index] += len(rows)
        return data

    return patch


def mean_of(rows: Floats) -> Floats:
    """Returns the mean along the first axis, where NumPy adds in a fixed order."""
    return np.asarray(rows.sum(0, np.float64) / len(rows), np.float32)


def pool(hidden: Floats, seq_ids: Ids, pooling: str) -> dict[int, Floats]:
    """Pools the rows of `hidden`, `[n_tokens, width]`, into a vector for each sequence id.

    "mean" takes their mean, "last" the last row and "cls" the first.
    """
    order = np.argsort(seq_ids, kind="stable")
    ids, starts = np.unique(seq_ids[order], return_index=True)
    pooled = {}
    for seq_id, rows in zip(ids.tolist(), np.split(order, starts[1:]), strict=True):
        if pooling == "mean":
            pooled[seq_id] = mean_of(hidden[rows])
        else:
            pooled[seq_id] = hidden[rows[-1 if pooling == "last" else 0]].copy()
    return pooled
