"""Checking a chat's messages, and escaping any special tokens that they spell."""

import bisect
import dataclasses
import json
import numbers
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import date
from typing import Any, TypeAlias

import numpy as np

from llamacy._support.patterns import any_of

Messages: TypeAlias = Sequence[Mapping[str, Any]]

# These rare ideographs pass through a template unchanged: they have no case, and they are
# printable, so that repr leaves them alone.
_PLACEHOLDERS = range(0x20000, 0x2A6D7)


def check_messages(messages: Any) -> None:
    """Checks that `messages` is a list of dicts, each with a role, and content or tool calls."""
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        raise TypeError(f"messages must be a list of dicts, not {type(messages).__name__}")
    if not messages:
        raise ValueError("there are no messages")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise TypeError(f"message {index} must be a dict, not {type(message).__name__}")
        if not isinstance(message.get("role"), str):
            raise ValueError(f"message {index} has no role")
        if not isinstance(message.get("content"), str | list) and "tool_calls" not in message:
            raise ValueError(f"message {index} has no text as its content")


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Applies `change` to every string within a value, and returns it as plain dicts and lists.

    Numbers, dates, functions and None stay as they are. Any other object is refused, because the
    text that it would render cannot be escaped.
    """
    if isinstance(value, str):
        return change(value)
    if value is None or isinstance(value, numbers.Number | np.bool_ | date) or callable(value):
        return value
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {
            _map_strings(key, change): _map_strings(item, change) for key, item in value.items()
        }
    if isinstance(value, Iterable) and not isinstance(value, bytes):
        return [_map_strings(item, change) for item in value]
    raise TypeError(f"a chat takes text, numbers, lists and dicts; not {type(value).__name__}")


def escape_special(
    values: Any, special: Collection[str], template: str
) -> tuple[Any, Callable[[str], str]]:
    """Replaces the first character of each special token spelled in `values` with a placeholder.

    A placeholder is a character that neither the values nor the template use. Returns the escaped
    values, and the function that unescapes a rendered text.
    """
    used = set(template)

    def record_characters(text: str) -> str:
        used.update(text)
        return text

    values = _map_strings(values, record_characters)
    unused = (chr(code) for code in _PLACEHOLDERS if chr(code) not in used)
    placeholders = dict(
        zip(sorted({spelling[:1] for spelling in special} & used), unused, strict=False)
    )
    any_special = any_of(special)
    punctuated = sorted(spelling for spelling in special if not spelling[:1].isalnum())
    longest = max(map(len, punctuated), default=0)

    def is_prefix_of_special(text: str) -> bool:
        at = bisect.bisect_right(punctuated, text)
        return at < len(punctuated) and punctuated[at].startswith(text)

    def escape(text: str) -> str:
        letters = list(text)
        at = 0
        while match := any_special.search(text, at):
            letters[match.start()] = placeholders[match[0][0]]
            at = match.start() + 1
        # A special token might also start at the end of this text, and go on in what follows it.
        end = len(text.rstrip())
        for start in range(max(0, end - longest), end):
            if is_prefix_of_special(text[start:end]):
                letters[start] = placeholders[text[start]]
        return "".join(letters)

    def unescape(text: str) -> str:
        for old, new in placeholders.items():
            text = text.replace(new, old).replace(json.dumps(new)[1:-1], json.dumps(old)[1:-1])
        return text

    return _map_strings(values, escape), unescape
