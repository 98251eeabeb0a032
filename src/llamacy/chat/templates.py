"""Turning a chat's messages into text, through a template."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from llamacy.chat.messages import Messages, disguise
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
    """Returns the text, and the function that undoes the disguise in a part of it.

    Wherever the messages or the user's variables spell one of the `special` tokens, that spelling
    is disguised, so that only the template's own ones are found in the text.
    """
    from llamacy.chat.sandbox import render

    given = {**user_variables, "messages": list(messages)}
    restore: Callable[[str], str] = str
    if special is not None:
        values, restore = disguise(given.values(), special, template)
        given = dict(zip(given, values, strict=True))
    variables = {"tools": None, "documents": None, **our_variables, **given}
    plain = all(isinstance(message.get("content"), str) for message in messages)
    blame = ModelFileError if plain and is_models_own else ValueError
    return render(template, variables, blame), restore
