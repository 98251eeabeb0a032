"""Telling one input from many, checking them, and turning them into token ids."""

import numbers
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, TypeVar, cast

import numpy as np

from llamacy._support import arguments
from llamacy._support.arguments import Ids
from llamacy._support.warn import warn
from llamacy.chat.messages import is_message
from llamacy.chat.options import ChatOptions
from llamacy.errors import ContextFullError
from llamacy.model import Model
from llamacy.tokenizer import codec_of, templates_of, vocabulary_of

_Result = TypeVar("_Result")


def is_single(value: Any) -> bool:
    """Returns whether `value` is one input: a text, token ids or a list of messages.

    A column of a table always counts as many inputs, even if it holds integers.
    """
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        return True
    if hasattr(value, "__array__") and not isinstance(value, Sequence):
        if any(hasattr(value, name) for name in ("to_pylist", "to_frame", "columns")):
            return False
        array = np.asarray(value)
        is_chat = array.ndim == 1 and array.size > 0 and is_message(array[0])
        return array.ndim == 0 or is_chat or (array.ndim == 1 and array.dtype.kind in "iu")
    return (
        isinstance(value, Sequence)
        and len(value) > 0
        and (isinstance(value[0], numbers.Integral | Mapping) or is_message(value[0]))
    )


def as_iterable(inputs: Any) -> Iterable[Any]:
    """Returns one input or many as an iterable of inputs, without reading them."""
    if isinstance(inputs, AsyncIterable) and not isinstance(inputs, Iterable):
        raise TypeError("inputs cannot come from an async iterator; await a call for each instead")
    if is_single(inputs):
        return [inputs]
    if isinstance(inputs, Set) or hasattr(inputs, "columns"):
        kind = "has no order" if isinstance(inputs, Set) else "is a whole table; give one column"
        raise TypeError(f"a {type(inputs).__name__} {kind}")
    values: Iterable[Any] = inputs.to_pylist() if hasattr(inputs, "to_pylist") else inputs
    return values


def as_list(inputs: Any) -> list[Any]:
    """Returns one input or many as a list of inputs."""
    return list(as_iterable(inputs))


def _is_missing(value: Any) -> bool:
    nan = isinstance(value, float | np.floating) and value != value
    return value is None or nan or type(value).__name__ in ("NAType", "NaTType")


def naming(error: Exception, what: str | None, index: int) -> Exception:
    """Has an error's message name its input, as `what` with its index, unless `what` is None.

    The error also gets the attributes `index` and `reason`, the original message.
    """
    if what is not None and error.args:
        vars(error).update(index=index, reason=error.args[0])
        error.args = (f"the {what} at index {index}: {error.args[0]}", *error.args[1:])
    return error


def each_prepared(
    values: Iterable[Any], prepare: Callable[[int, Any], _Result], what: str | None, errors: str
) -> Iterator[_Result | Exception]:
    """Yields what `prepare` makes of each input's index and value, as it reads them.

    An error is named by `naming`. If `errors` is "return", it is yielded in its input's place.
    """
    for index, value in enumerate(values):
        try:
            if _is_missing(value):
                raise ValueError(f"expected text, not {value}")
            prepared: _Result | Exception = prepare(index, value)
        except (ValueError, TypeError, ContextFullError) as error:
            naming(error, what, index)
            if errors == "raise":
                raise
            prepared = error.with_traceback(None)
        yield prepared


def prepare_all(
    inputs: Any, prepare: Callable[[Any], _Result], what: str = "input"
) -> list[_Result]:
    """Calls `prepare` on one input or many, so that a bad one is found before any work."""
    name = None if is_single(inputs) else what
    prepared = each_prepared(as_iterable(inputs), lambda _, value: prepare(value), name, "raise")
    return cast(list[_Result], list(prepared))


def warn_of_spelling(token: str) -> None:
    warn(
        f"the text spells the special token {token}, which stays text; "
        "pass parse_special=True if it is meant as the token"
    )


def text_ids(model: Model, text: str, parse_special: bool, **options: Any) -> Ids:
    """Is `Codec.encode` with these `options`, and warns if a special token stays text."""
    if not isinstance(text, str):
        raise TypeError(f"text must be a str, not {type(text).__name__}")
    codec, parse = codec_of(model.tokenizer), arguments.flag("parse_special", parse_special)
    ids = codec.encode(text, parse, **options)
    # A text that was not read to its end has had at most this much of it read.
    read = len(ids) * codec.vocabulary.longest if options.get("enough") else len(text)
    if not parse:
        _warn_of_special(model, text, read, options.get("parse_masks", False))
    return ids


def _warn_of_special(model: Model, text: str, n_read: int, but_masks: bool = False) -> None:
    codec = codec_of(model.tokenizer)
    for found in codec.any_special.finditer(text, 0, n_read):
        if not but_masks or found[0] != codec.vocabulary.mask:
            warn_of_spelling(found[0])
            return


def chat_ids(model: Model, messages: Any, options: ChatOptions) -> Ids:
    """Is `Tokenizer.encode_chat`, and warns if a special token stays text."""
    text, unescape, spelled = templates_of(model.tokenizer).render(messages, options)
    if spelled:
        warn_of_spelling(spelled)
    return codec_of(model.tokenizer).encode(text, True, unescape)


def is_chat(value: Any) -> bool:
    """Returns whether one input is a list of messages."""
    is_list = isinstance(value, Sequence) or (isinstance(value, np.ndarray) and value.ndim == 1)
    return is_list and len(value) > 0 and (isinstance(value[0], Mapping) or is_message(value[0]))


def _repeats_bos(model: Model, ids: Ids) -> bool:
    """Says whether a text spells its own BOS, so that the added one is a duplicate."""
    vocabulary = vocabulary_of(model.tokenizer)
    return vocabulary.add_bos and len(ids) > 1 and bool(ids[1] == vocabulary.bos)


def ids_and_offsets(model: Model, value: Any, parse_special: bool) -> tuple[Ids, Ids | None]:
    """Returns the ids of a text, a chat or ids, and for a text each token's offsets."""
    if not isinstance(value, str):
        return whole_ids(model, value, parse_special), None
    ids, offsets = model.tokenizer.encode_with_offsets(value, parse_special=parse_special)
    if not parse_special:
        _warn_of_special(model, value, len(value))
    first = int(_repeats_bos(model, ids))
    return token_ids(model, ids[first:]), offsets[first:]


def whole_ids(
    model: Model,
    value: Any,
    parse_special: bool,
    *,
    opens_reply: bool = False,
    enough: int | None = None,
) -> Ids:
    """Is `token_ids`, but takes a chat too. With `opens_reply` that ends where a reply starts."""
    if is_chat(value):
        value = chat_ids(model, value, ChatOptions(opens_reply, parse_special=parse_special))
    return token_ids(model, value, parse_special=parse_special, enough=enough)


def token_ids(
    model: Model,
    value: Any,
    *,
    continuing: bool = False,
    parse_special: bool = False,
    enough: int | None = None,
) -> Ids:
    """Returns the checked token ids of an input, `[n_tokens]`, which must have at least one.

    Args:
        model: The model whose tokenizer and vocabulary apply.
        value: A text, or token ids.
        continuing: Whether the text continues another. It then gets no BOS or EOS, nor the space
            that SentencePiece puts before a new text.
        parse_special: Whether the spelling of a special token becomes that token.
        enough: If given, a text is read only until it has more tokens than this.
    """
    if isinstance(value, str):
        joins = continuing and model.decoder_start_id is None
        ids = text_ids(
            model, value, parse_special, continuing=joins, add_special=not continuing, enough=enough
        )
        ids = ids[1:] if not continuing and _repeats_bos(model, ids) else ids
    elif isinstance(value, bytes | Mapping | numbers.Number):
        raise TypeError(f"expected text or token ids, not {value!r:.40}")
    else:
        ids = arguments.ids("token ids", value, model.n_vocab - 1)
    if len(ids) == 0:
        raise ValueError("it has no tokens")
    return ids
