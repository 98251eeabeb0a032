"""Escaping the special tokens that a chat's messages spell, so that they stay text."""

import bisect
import dataclasses
import json
import numbers
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import date
from typing import Any

import numpy as np

from llamacy._support.patterns import any_of

# These rare ideographs pass through a template unchanged: they have no case, and they are
# printable, so that repr leaves them alone.
_PLACEHOLDERS = range(0x20000, 0x2A6D7)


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
) -> tuple[Any, Callable[[str], str], str | None]:
    """Replaces the first character of each special token spelled in `values` with a placeholder.

    A placeholder is a character that neither the values nor the template use. Returns the escaped
    values, the function that unescapes a rendered text, and one of the tokens if any was spelled.
    """
    used, spelled = set(template), []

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
            spelled.append(match[0])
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

    return _map_strings(values, escape), unescape, next(iter(spelled), None)
