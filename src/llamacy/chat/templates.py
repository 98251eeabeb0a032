"""Turning a chat's messages into text, through a template."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from llamacy.chat.messages import Messages, escape_special
from llamacy.errors import ModelFileError


def checked_template(template: str) -> str:
    """Checks a template that a user gave."""
    if not isinstance(template, str):
        raise TypeError(f"chat_template must be Jinja source, not {type(template).__name__}")
    if "{{" not in template and "{%" not in template:
        raise ValueError(f"chat_template must be Jinja source, not a name such as {template!r:.40}")
    return template


def render_chat(
    template: str,
    messages: Messages,
    user_variables: Mapping[str, Any],
    our_variables: Mapping[str, Any],
    special: Collection[str] | None,
    is_models_own: bool,
) -> tuple[str, Callable[[str], str]]:
    """Renders a chat, and returns the text and the function that unescapes a part of it.

    Args:
        template: The Jinja template.
        messages: The chat's messages.
        user_variables: The template's variables that the user gave.
        our_variables: Its other variables, such as `bos_token`. They are never escaped.
        special: The special tokens to escape in the messages and the user's variables, so that
            only the template's own are found in the text. None escapes nothing.
        is_models_own: Whether the template came with the model. If it fails on messages of plain
            text, that is then a ModelFileError and not a ValueError.
    """
    from llamacy.chat.sandbox import render

    given = {**user_variables, "messages": list(messages)}
    unescape: Callable[[str], str] = str
    if special is not None:
        values, unescape = escape_special(given.values(), special, template)
        given = dict(zip(given, values, strict=True))
    variables = {"tools": None, "documents": None, **our_variables, **given}
    plain = all(isinstance(message.get("content"), str) for message in messages)
    error_type = ModelFileError if plain and is_models_own else ValueError
    return render(template, variables, error_type), unescape
