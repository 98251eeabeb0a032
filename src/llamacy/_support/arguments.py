"""Checks of users' arguments, with messages that name the argument."""

import math
import numbers
import operator
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ids: TypeAlias = NDArray[np.int32]
Floats: TypeAlias = NDArray[np.float32]
IdsLike: TypeAlias = Sequence[int] | NDArray[np.integer[Any]]
PathLike: TypeAlias = str | os.PathLike[str]

INT32_MAX = 2**31 - 1


def integer(name: str, value: Any, least: int = 0, most: int = INT32_MAX) -> int:
    """Checks that a value is an integer from `least` to `most`, and returns it as an int."""
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not least <= operator.index(value) <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value}")
    return operator.index(value)


def number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    """Checks that a value is a finite number from `least` to `most`, and returns it as a float."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not (least <= float(value) <= most and math.isfinite(value)):
        raise ValueError(f"{name} must be finite and from {least} to {most}, not {value}")
    return float(value)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    """Checks that a value is one of the strings in `choices`, and returns it."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; not {value!r}")
    return value


def ids(name: str, values: Any, most: int = INT32_MAX) -> Ids:
    """Checks a sequence of integers from 0 to `most`, and returns an int32 copy, `[n]`.

    A float or a value out of range is refused, never rounded or wrapped.
    """
    if isinstance(values, str | bytes):
        raise TypeError(f"{name} must be integers, not text: encode it with the tokenizer")
    array = np.asarray(values)
    if array.ndim == 0:
        raise TypeError(f"{name} must be a sequence of integers, not {type(values).__name__}")
    if array.ndim > 1:
        raise ValueError(f"{name} must have one dimension, not shape {array.shape}")
    if array.size == 0:
        return np.empty(0, np.int32)
    if array.dtype.kind not in "iu" and not all(type(value) is int for value in array.tolist()):
        raise TypeError(f"{name} must be integers, not {array.dtype}")
    # This runs for every token, with cold caches, where `min` and `max` are several times slower.
    if array[array.argmin()] < 0 or array[array.argmax()] > most:
        index = int(np.argmax((array < 0) | (array > most)))
        raise ValueError(f"{name} must be from 0 to {most}, but index {index} is {array[index]}")
    return array.astype(np.int32)


def path(value: PathLike) -> Path:
    """Returns a user's path as a Path, with any leading `~` expanded."""
    return Path(os.path.expanduser(os.fsdecode(value)))


def floats(name: str, values: Any, shape: tuple[int | None, ...]) -> Floats:
    """Checks an array of finite numbers, and returns a contiguous float32 copy.

    The array must have `shape`, in which None stands for any length.
    """
    array = np.asarray(values)
    if array.dtype.kind not in "fiu" and array.dtype.name != "bfloat16":
        raise TypeError(f"{name} must be numbers, not {array.dtype}")
    if array.ndim != len(shape) or any(
        want not in (None, n) for want, n in zip(shape, array.shape, strict=True)
    ):
        raise ValueError(f"{name} must have shape {shape}, not {array.shape}".replace("None", "n"))
    with np.errstate(over="ignore"):
        result = np.array(array, np.float32, order="C")
    if not np.isfinite(result).all():
        raise ValueError(f"{name} must hold only finite numbers")
    return result


def flag(name: str, value: Any) -> bool:
    """Checks that a value is a Python or NumPy boolean, and returns it as a bool."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def index(value: Any, n_tokens: int) -> int:
    """Checks an index into a batch, which may count from the end, and returns its row."""
    if not -n_tokens <= integer("an index", value, -(2**63), 2**63) < n_tokens:
        raise IndexError(f"index {value} is outside the batch of {n_tokens} tokens")
    return operator.index(value) % n_tokens
