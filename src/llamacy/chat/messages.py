"""Putting a chat's messages into one plain form, whichever library made them.

In that form a message is a dict with no None in it, its content is a string, and the arguments of
its tool calls are dicts.
"""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Messages: TypeAlias = Sequence[Mapping[str, Any]]
Message: TypeAlias = dict[str, Any]

_ROLES = ("system", "user", "assistant", "tool")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA = ("image", "audio", "video", "file")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class Chat(NamedTuple):
    """Messages in the plain form, and as they were given."""

    plain: list[Message]
    given: list[Message]


def as_data(value: Any) -> Any:
    """Returns a value with the objects of Pydantic, dataclasses and NumPy as dicts and lists."""
    if isinstance(value, str | type) or value is None:
        return value
    if hasattr(value, "model_dump"):
        value = value.model_dump()
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, np.ndarray):  # as pandas gives the lists of a Parquet file
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: as_data(item) for key, item in value.items()}
    return list(map(as_data, value)) if isinstance(value, list | tuple) else value


def without_none(value: Any, kept: tuple[str, ...] = ()) -> Any:
    """Drops every key that is set to None, except within the `kept` keys.

    Arrow gives each dict of a column the keys of all the others, set so.
    """
    if isinstance(value, dict):
        return {
            key: item if key in kept else without_none(item, kept)
            for key, item in value.items()
            if item is not None or key in kept
        }
    return [without_none(item, kept) for item in value] if isinstance(value, list) else value


def is_message(value: Any) -> bool:
    if isinstance(value, Mapping):
        return "role" in value or "from" in value
    return hasattr(value, "role")


def _is_media(name: Any) -> bool:
    return any(word.removesuffix("s") in _MEDIA for word in str(name).split("_"))


def _is_part(value: Any) -> bool:
    """Tells a part of a tool's message from a record in its result, which may have a type too."""
    if not isinstance(value, dict) or not isinstance(kind := value.get("type"), str):
        return False
    if kind in _TEXT_PARTS:
        return set(without_none(value)) <= {"type", "text", "annotations", "cache_control"}
    return _is_media(kind) and bool(value.keys() & {kind, "data", "source"})


def _plain_content(content: Any, index: int, is_result: bool) -> Any:
    """Joins the parts of a message's content, if they are all text."""
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        return content
    if is_result and not (content and all(map(_is_part, content))):
        return content
    kinds = [str(part.get("type")) for part in content]
    if media := list(filter(_is_media, kinds)):
        raise ValueError(f"message {index} has a part of the type {media[0]}; llamacy takes text")
    if not all(kind in _TEXT_PARTS for kind in kinds):
        return content
    if not all(isinstance(part.get("text"), str) for part in content):
        raise ValueError(f"message {index} has a part with no text")
    return "".join(part["text"] for part in content)


def function_of(call: Message) -> Message:
    """Returns the dict with the name and the arguments of a tool call, which may be the call."""
    function: Message = call["function"] if isinstance(call.get("function"), dict) else call
    return function


def calls_of(message: Message) -> list[Message]:
    """Returns a message's tool calls. A template of the caller's own may take another form."""
    calls = message.get("tool_calls")
    return [call for call in calls if isinstance(call, dict)] if isinstance(calls, list) else []


def _parse_arguments(message: Message, names: dict[str, Any], padded: bool) -> None:
    """Makes dicts of the arguments of a message's calls. `names` gets those of OpenAI's calls."""
    for call in calls_of(message):
        function = function_of(call)
        if isinstance(given := function.get("arguments"), str):
            names[str(call.get("id"))] = function.get("name")
            try:
                function["arguments"] = json.loads(given.strip() or "{}")
            except (ValueError, RecursionError):
                continue  # A model may have written it so, and it is shown what it wrote.
        elif "arguments" in function and (padded or given is None):
            function["arguments"] = without_none(given or {})


def _plain_message(given: Message, index: int, names: dict[str, Any], padded: bool) -> Message:
    message: Message = without_none(as_data(given), kept=("arguments",))
    if "role" not in message and "from" in message:
        role = str(message.pop("from"))
        message |= {"role": _SHAREGPT_ROLES.get(role, role), "content": message.pop("value", None)}
    if not isinstance(message.get("role"), str):
        raise ValueError(f"message {index} has no role; it has the keys {list(message)!r:.200}")
    if message.get("tool_calls") == [] and "content" in message:
        del message["tool_calls"]
    if message["role"] == "tool" and given.get("content") is not None:
        # transformers takes any value as a tool's result.
        message["content"] = as_data(given["content"])
    elif not isinstance(message.get("content"), str | list) and "tool_calls" not in message:
        raise ValueError(f"message {index} has no text as its content")
    if "content" in message:
        message["content"] = _plain_content(message["content"], index, message["role"] == "tool")
    _parse_arguments(message, names, padded)
    # OpenAI's tool results name only the call, and some templates write the tool's name.
    if name := names.get(str(message.get("tool_call_id", ""))):
        message.setdefault("name", name)
    # Templates know the reasoning under different keys.
    if reasoning := [message[key] for key in _REASONING_KEYS if key in message]:
        message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
    return message


def prepare_chat(messages: Any) -> Chat:
    """Checks that `messages` is a list, each with a role, and content or tool calls."""
    if isinstance(messages, str) or not isinstance(messages, Sequence | np.ndarray):
        raise TypeError(f"messages must be a list of dicts, not {type(messages).__name__}")
    try:
        given = as_data(list(messages))
    except RecursionError:
        raise ValueError("the messages are nested too deeply") from None
    if not given:
        raise ValueError("there are no messages")
    for index, message in enumerate(given):
        if not isinstance(message, dict):
            raise TypeError(f"message {index} must be a dict, not {type(message).__name__}")
    padded = all(each.keys() == given[0].keys() for each in given) and any(
        x is None for each in given for key, x in each.items() if key != "content"
    )
    names: dict[str, Any] = {}
    return Chat([_plain_message(each, i, names, padded) for i, each in enumerate(given)], given)


def ends_with_reply(messages: Any) -> bool:
    """Tells whether the last of the messages is the assistant's."""
    return bool(prepare_chat([messages[-1]]).plain[0]["role"] == "assistant")


def left_out(chat: Chat, template: str, text: str) -> Iterator[str]:
    """Names what a chat has and its rendered text lacks.

    Templates rewrite ordinary content on purpose, as when they drop reasoning, so that is trusted.
    """
    for index, message in enumerate(chat.plain):
        role, content = message["role"], message.get("content")
        if role not in _ROLES and isinstance(content, str) and content.strip() not in text:
            yield f"message {index}, whose role is {role!r:.40}"
        for part in content if isinstance(content, list) and role != "tool" else ():
            kind = str(part.get("type", "text")) if isinstance(part, dict) else "text"
            if kind not in _TEXT_PARTS and kind not in template and kind not in text:
                yield f"the part of the type {kind!r:.40} in message {index}"
        for key, value in message.items():
            if (_is_media(key) or key == "function_call") and value and key not in template:
                yield f"the {key} of message {index}"
        for name in (str(function_of(call).get("name", "")) for call in calls_of(message)):
            if name.isascii() and name not in text:
                yield f"the call of {name:.40} in message {index}"
