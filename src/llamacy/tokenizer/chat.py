"""Rendering a chat template, and keeping the messages from spelling special tokens."""

import dataclasses
import functools
import json
import numbers
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import date, datetime
from typing import Any, NoReturn

import numpy as np

from llamacy.tokenizer.vocabulary import any_of

# Rare ideographs: printable, so that repr leaves them alone, and without case.
_STAND_INS = range(0x20000, 0x2A6D7)


class RefusedMessagesError(ValueError):
    """The template itself objects to the messages."""


def _refuse(message: str) -> NoReturn:
    raise RefusedMessagesError(f"the chat template refuses these messages: {message}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML, which no model was trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> Any:
    from jinja2.ext import Extension, loopcontrols
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class GenerationTag(Extension):
        """Templates mark the assistant's words with this. It does not change the text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)


def render(source: str, variables: Mapping[str, Any], blame: type[Exception]) -> str:
    try:
        return str(_compile(source).render(variables))
    except (RefusedMessagesError, MemoryError):
        raise
    except Exception as error:
        raise blame(f"the chat template failed: {type(error).__name__}: {error}") from error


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
    beginnings = {s[:cut] for s in special for cut in range(1, len(s)) if not s[0].isalnum()}
    longest = max(map(len, beginnings), default=0)

    def hide(text: str) -> str:
        letters = list(text)
        at = 0
        while match := whole.search(text, at):
            letters[match.start()] = stand_ins[match[0][0]]
            at = match.start() + 1
        # A spelling might also start at the end of this text, and go on in whatever follows it.
        end = len(text.rstrip())
        for start in range(max(0, end - longest), end):
            if text[start:end] in beginnings:
                letters[start] = stand_ins[text[start]]
        return "".join(letters)

    def restore(text: str) -> str:
        for old, new in stand_ins.items():
            text = text.replace(new, old).replace(json.dumps(new)[1:-1], json.dumps(old)[1:-1])
        return text

    return _map_strings(values, hide), restore
