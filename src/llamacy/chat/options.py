"""The options with which a chat is turned into text."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from llamacy.chat.tools import Tools


class ChatOptions(NamedTuple):
    """The options of `Tokenizer.encode_chat`."""

    add_generation_prompt: bool = True
    chat_template: str | None = None
    template_args: Mapping[str, Any] | None = None
    parse_special: bool = False
    continue_final_message: bool = False
    tools: Tools | None = None
    strict: bool = False  # whether what the template leaves out is an error, and not a warning
