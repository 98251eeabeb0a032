"""The other forms of messages that some templates need, which are tried when the plain one fails.

A template says nothing of the form that it takes. Given another, it raises an error, prints "None",
or leaves out a tool call.
"""

import copy
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from llamacy.chat.call_text import Call, write_calls
from llamacy.chat.messages import Chat, Message, calls_of, function_of
from llamacy.chat.reply_formats import ReplyFormat

# Changes a message in place, given what the caller wrote for it.
_Change: TypeAlias = Callable[[Message, Message], None]


def _empty_content(message: Message, given: Message) -> None:
    message.setdefault("content", "")


def _null_content(message: Message, given: Message) -> None:
    if calls_of(message) and not message.get("content"):
        message["content"] = None


def _arguments_as_text(message: Message, given: Message) -> None:
    for function in map(function_of, calls_of(message)):
        if not isinstance(arguments := function.get("arguments", {}), str):
            function["arguments"] = json.dumps(arguments, ensure_ascii=False)


def _whole_calls(message: Message, given: Message) -> None:
    for call in calls_of(message):
        call.setdefault("function", {k: call[k] for k in ("name", "arguments") if k in call})
        call.setdefault("type", "function")


def _mistrals_ids(message: Message, given: Message) -> None:
    """They must have nine characters."""
    for holder, key in [(message, "tool_call_id"), *((call, "id") for call in calls_of(message))]:
        if holder is not message or message["role"] == "tool":
            holder[key] = "".join(filter(str.isalnum, str(holder.get(key, ""))))[-9:].zfill(9)


def _results_as_text(message: Message, given: Message) -> None:
    if message["role"] == "tool" and not isinstance(message.get("content", ""), str):
        message["content"] = json.dumps(message["content"], ensure_ascii=False)


def _parts_as_given(message: Message, given: Message) -> None:
    if isinstance(given.get("content"), list):
        message["content"] = given["content"]


def _content_as_reasoning(message: Message, given: Message) -> None:
    """Beside a call, gpt-oss takes only one of the two, and shows either as reasoning."""
    if calls_of(message) and message.get("content") and message.get("thinking"):
        message |= {"thinking": f"{message['thinking']}\n{message['content']}", "content": ""}


_CHANGES: tuple[_Change, ...] = (
    _empty_content,
    _null_content,
    _arguments_as_text,
    _whole_calls,
    _mistrals_ids,
    _results_as_text,
    _parts_as_given,
    _content_as_reasoning,
)


def _changed(chat: Chat, changes: tuple[_Change, ...]) -> list[Message]:
    messages = copy.deepcopy(chat.plain)
    for change in changes:
        for message, given in zip(messages, chat.given, strict=True):
            change(message, given)
    return messages


def forms_of(chat: Chat) -> Iterator[list[Message]]:
    """Yields the plain messages, and then those with one change, with two, and with three."""
    yield chat.plain
    useful = [change for change in _CHANGES if _changed(chat, (change,)) != chat.plain]
    for count in (1, 2, 3):
        for changes in itertools.combinations(useful, count):
            yield _changed(chat, changes)


def must_show(chat: Chat) -> list[Any]:
    """Lists what a template would drop if it took another form: calls' names, and joined parts."""
    shown: list[Any] = []
    for message, given in zip(chat.plain, chat.given, strict=True):
        shown += [function_of(call).get("name") for call in calls_of(message)]
        if isinstance(given.get("content"), list) and isinstance(message.get("content"), str):
            shown.append(message["content"].strip())
    return [each for each in shown if isinstance(each, str)]


def with_calls_as_text(chat: Chat, format: ReplyFormat) -> Chat:
    """Writes each call into its message's content, for a template that knows of no calls."""

    def written(message: Message) -> Message:
        functions = map(function_of, calls_of(message))
        calls = [Call(str(each.get("name")), each.get("arguments", {})) for each in functions]
        if not calls or not format.calls or not all(isinstance(c.arguments, dict) for c in calls):
            return message
        content = str(message.get("content", "")) + write_calls(calls, format.calls[0])
        return {key: message[key] for key in message if key != "tool_calls"} | {"content": content}

    return chat._replace(plain=list(map(written, chat.plain)))
