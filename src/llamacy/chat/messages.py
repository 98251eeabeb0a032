"""Checking a chat's messages, and keeping them from spelling special tokens."""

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

# Rare ideographs: printable, so that repr leaves them alone, and without case.
_STAND_INS = range(0x20000, 0x2A6D7)


def check_messages(messages: Any) -> None:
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
    """As plain dicts and lists. An object whose text cannot be seen is refused."""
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


def disguise(
    values: Any, special: Collection[str], template: str
) -> tuple[Any, Callable[[str], str]]:
    """Swap the first character of each special spelling in `values` for an unused one.

    Returns the changed values, and the function that changes them back in a rendered text.
    """
    taken = set(template)

    def note(text: str) -> str:
        taken.update(text)
        return text

    values = _map_strings(values, note)
    unused = (chr(code) for code in _STAND_INS if chr(code) not in taken)
    stand_ins = dict(
        zip(sorted({spelling[:1] for spelling in special} & taken), unused, strict=False)
    )
    whole = any_of(special)
    marked = sorted(spelling for spelling in special if not spelling[:1].isalnum())
    longest = max(map(len, marked), default=0)

    def begins_one(text: str) -> bool:
        at = bisect.bisect_right(marked, text)
        return at < len(marked) and marked[at].startswith(text)

    def hide(text: str) -> str:
        letters = list(text)
        at = 0
        while match := whole.search(text, at):
            letters[match.start()] = stand_ins[match[0][0]]
            at = match.start() + 1
        # A spelling might also start at the end of this text, and go on in whatever follows it.
        end = len(text.rstrip())
        for start in range(max(0, end - longest), end):
            if begins_one(text[start:end]):
                letters[start] = stand_ins[text[start]]
        return "".join(letters)

    def restore(text: str) -> str:
        for old, new in stand_ins.items():
            text = text.replace(new, old).replace(json.dumps(new)[1:-1], json.dumps(old)[1:-1])
        return text

    return _map_strings(values, hide), restore
