"""The rows of the usual datasets, as texts or chats."""

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from llamacy._support.warn import listing, warn
from llamacy.chat.messages import is_message

# The fields that make a row, with those that it may also have. The first that fits is taken.
_LAYOUTS = (
    (("messages",), ("tools",)),
    (("text",), ()),
    (("conversations",), ("system", "tools")),  # ShareGPT
    (("prompt", "completion"), ("tools",)),
    (("instruction", "output"), ("input", "system")),  # Alpaca
)
FIELDS = {name for layout in _LAYOUTS for names in layout for name in names}
LAYOUT_NAMES = "; ".join(" and ".join(needed) for needed, _ in _LAYOUTS)


class TextRow(NamedTuple):
    """A text to learn with an end token after it, and a prompt before it that is not learnt."""

    prompt: str
    completion: str


class ChatRow(NamedTuple):
    """A chat, whose assistant's turns are learnt from the message `first_learnt` on."""

    messages: list[Any]
    tools: Any = None
    first_learnt: int = 0


def fields_to_use(names: Collection[str]) -> tuple[str, ...]:
    """Returns which of a row's fields are used, or () if they make no known layout."""
    fitting = (needed + more for needed, more in _LAYOUTS if all(x in names for x in needed))
    return tuple(name for name in next(fitting, ()) if name in names)


def warn_of_unused(names: list[str]) -> None:
    if names:
        warn(f"a training row has fields that are not learnt: {listing(names)}")


def _filled_fields(row: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the fields that are None, or NaN as in pandas."""
    return {k: v for k, v in row.items() if v is not None and not (isinstance(v, float) and v != v)}


def parsed_cell(value: Any) -> Any:
    """Returns the list of dicts that a text spells in JSON, as a CSV cell must; else the value."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            parsed = json.loads(value)
        except (ValueError, RecursionError):
            return value
        return parsed if all(isinstance(each, dict) for each in parsed) else value
    return value.tolist() if isinstance(value, np.ndarray) else value


def is_chat(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(map(is_message, value))


def _text(fields: dict[str, Any], name: str) -> str:
    if not isinstance(value := fields.get(name, ""), str):
        raise TypeError(f"{name} must be text, not {value!r:.40}")
    return value


def _messages(fields: dict[str, Any], name: str) -> list[Any]:
    if not is_chat(messages := parsed_cell(fields[name])):
        raise ValueError(f"{name} must be a list of messages, not {messages!r:.60}")
    return list(messages)


def read_row(row: Mapping[str, Any], has_template: bool) -> TextRow | ChatRow:
    fields = _filled_fields(row)
    if not (used := fields_to_use(fields)):
        raise ValueError(f"a row needs the fields {LAYOUT_NAMES}; it has {list(fields)!r:.200}")
    warn_of_unused([str(name) for name in fields if name not in used])
    fields = {name: fields[name] for name in used}
    tools = parsed_cell(fields.get("tools")) or None
    system = [{"role": "system", "content": fields["system"]}] if fields.get("system") else []
    if used[0] == "text":
        return TextRow("", _text(fields, "text"))
    if used[0] in ("messages", "conversations"):
        return ChatRow(system + _messages(fields, used[0]), tools)
    if used[0] == "prompt" and is_chat(parsed_cell(fields["prompt"])):
        prompt = _messages(fields, "prompt")
        return ChatRow(prompt + _messages(fields, "completion"), tools, len(prompt))
    if used[0] == "prompt":
        if tools:
            raise ValueError("tools need a prompt that is a list of messages")
        return TextRow(_text(fields, "prompt"), _text(fields, "completion"))
    request = "\n\n".join(filter(None, (_text(fields, "instruction"), _text(fields, "input"))))
    if not has_template:
        request = "\n\n".join(filter(None, (_text(fields, "system"), request)))
        return TextRow(request + "\n\n", _text(fields, "output"))
    turns = (("user", request), ("assistant", _text(fields, "output")))
    return ChatRow(system + [{"role": role, "content": text} for role, text in turns])
