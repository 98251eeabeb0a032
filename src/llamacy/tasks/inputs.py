"""One input or many, and their token ids."""

import inspect
import numbers
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, TypeVar

import numpy as np

from llamacy._support import arguments
from llamacy._support.arguments import Ids
from llamacy.errors import ContextFullError
from llamacy.model import Model
from llamacy.tokenizer import codec_of, vocabulary_of

_Result = TypeVar("_Result")


def is_one(value: Any) -> bool:
    """Whether it is a text, token ids or a list of messages; a table's column never is."""
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        return True
    if hasattr(value, "__array__") and not isinstance(value, Sequence):
        column = any(hasattr(value, name) for name in ("to_pylist", "to_frame", "columns"))
        array = np.empty(0) if column else np.asarray(value)
        return array.ndim == 0 or (array.ndim == 1 and array.dtype.kind in "iu")
    return (
        isinstance(value, Sequence)
        and len(value) > 0
        and isinstance(value[0], numbers.Integral | Mapping)
    )


def as_list(inputs: Any) -> list[Any]:
    if is_one(inputs):
        return [inputs]
    if isinstance(inputs, Set) or hasattr(inputs, "columns"):
        kind = "has no order" if isinstance(inputs, Set) else "is a whole table; give one column"
        raise TypeError(f"a {type(inputs).__name__} {kind}")
    return list(inputs.to_pylist() if hasattr(inputs, "to_pylist") else inputs)


def _is_missing(value: Any) -> bool:
    nan = isinstance(value, float | np.floating) and value != value
    return value is None or nan or type(value).__name__ in ("NAType", "NaTType")


def each(inputs: Any, prepare: Callable[[Any], _Result], what: str = "input") -> list[_Result]:
    """Prepares every input, so that a bad one is found before any work. The error has its index
    in its message, and as `index`."""
    results: list[_Result] = []
    values = as_list(inputs)
    try:
        for value in values:
            if _is_missing(value):
                raise ValueError(f"expected text, not {value}")
            results.append(prepare(value))
    except (ValueError, TypeError, ContextFullError) as error:
        if not is_one(inputs) and error.args:
            vars(error).update(index=len(results), reason=error.args[0])
            error.args = (f"the {what} at index {len(results)}: {error.args[0]}", *error.args[1:])
        raise
    return results


def _warn_the_user(message: str) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_globals.get("__name__", "").startswith("llamacy."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def token_ids(
    model: Model, value: Any, *, continuing: bool = False, parse_special: bool | None = None
) -> Ids:
    """Of a text or of ids, and at least one. Unless `parse_special` is None, the caller could have
    asked for it, and so is warned of a special token that stays text. A text that is `continuing`
    another gets no BOS or EOS, nor the space that SentencePiece puts before a new one."""
    if isinstance(value, str):
        tokenizer = model.tokenizer
        parse = parse_special is not None and arguments.flag("parse_special", parse_special)
        if continuing:
            ids = np.array(
                codec_of(tokenizer).encode(value, parse, continuing=model.decoder_start_id is None),
                np.int32,
            )
        else:
            ids = tokenizer.encode(value, parse_special=parse)
        if (
            parse_special is not None
            and not parse
            and (found := codec_of(tokenizer).any_special.search(value))
        ):
            _warn_the_user(
                f"the prompt spells the special token {found[0]}, which stays text; "
                "pass parse_special=True if it is meant as the token"
            )
        added_bos = not continuing and vocabulary_of(tokenizer).add_bos
        ids = ids[1:] if added_bos and ids[1:2].tolist() == [tokenizer.bos_id] else ids
    elif isinstance(value, bytes | Mapping | numbers.Number):
        raise TypeError(f"expected text or token ids, not {value!r:.40}")
    else:
        ids = arguments.ids("token ids", value, model.n_vocab - 1)
    if len(ids) == 0:
        raise ValueError("it has no tokens")
    return ids
