"""Turning a chat's messages into text, through a template. Every use of a chat comes here."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from llamacy._support import arguments
from llamacy._support.settings import Settings
from llamacy._support.warn import warn
from llamacy.chat.dialects import forms_of, must_show, with_calls_as_text
from llamacy.chat.escaping import escape_special
from llamacy.chat.messages import Chat, Message, function_of, left_out, prepare_chat
from llamacy.chat.options import ChatOptions
from llamacy.chat.reply_formats import format_of
from llamacy.chat.tools import prepare_tools
from llamacy.errors import ModelFileError

# It is put after a final message that is to be continued, and the text is cut there. Its space
# shows whether the template trims messages.
_END_MARK = "LLAMACY0END0OF0MESSAGE "


class Rendered(NamedTuple):
    """A chat's text, in which the special tokens that its messages spell are escaped."""

    text: str
    unescape: Callable[[str], str]
    spelled: str | None  # one of those tokens


def _checked_template(template: str) -> str:
    if not isinstance(template, str):
        raise TypeError(f"chat_template must be Jinja source, not {type(template).__name__}")
    if "{{" not in template and "{%" not in template:
        raise ValueError(f"chat_template must be Jinja source, not a name such as {template!r:.40}")
    return template


def _marked(chat: Chat) -> Chat:
    *earlier, last = chat.plain
    if not isinstance(last.get("content"), str):
        raise ValueError("continue_final_message needs a final message with text in it")
    return chat._replace(plain=[*earlier, last | {"content": last["content"] + _END_MARK}])


def _cut_at_mark(text: str) -> str:
    before, mark, after = text.rpartition(_END_MARK.strip())
    if not mark:
        raise ValueError("the chat template leaves out the final message, so it cannot go on")
    return before if after.startswith(" ") else before.rstrip()


class ChatTemplates:
    """A model's templates. `tokens` are their variables for special tokens, such as `bos_token`."""

    def __init__(
        self, metadata: Settings, tokens: dict[str, str], special: Collection[str]
    ) -> None:
        self._metadata, self._tokens, self._special = metadata, tokens, special

    def source(self, options: ChatOptions, has_tools: bool) -> str:
        if options.chat_template is not None:
            return _checked_template(options.chat_template)
        if has_tools and (key := "tokenizer.chat_template.tool_use") in self._metadata:
            return self._metadata.text(key)
        if "tokenizer.chat_template" not in self._metadata:
            raise ModelFileError("the model has no chat template: pass one, or use generate()")
        return self._metadata.text("tokenizer.chat_template")

    def render(self, messages: Any, options: ChatOptions) -> Rendered:
        chat, given = prepare_chat(messages), dict(options.template_args or {})
        if options.tools is not None and "tools" in given:
            raise ValueError("give tools once, not also in template_args")
        tools = given.get("tools") if options.tools is None else options.tools
        if options.tools is not None or isinstance(tools, list | tuple | np.ndarray):
            given["tools"] = tools = prepare_tools(tools) or None
        template = self.source(options, tools is not None)
        continues = arguments.flag("continue_final_message", options.continue_final_message)
        chat = _marked(chat) if continues else chat
        unescape: Callable[[str], str] = str
        spelled = None
        if not arguments.flag("parse_special", options.parse_special):
            values = [*chat, *given.values()]
            values, unescape, spelled = escape_special(values, self._special, template)
            chat, given = Chat(*values[:2]), dict(zip(given, values[2:], strict=True))
        if options.tools is not None and "tool_calls" not in template:
            chat = with_calls_as_text(chat, format_of(template))
        variables = {
            "tools": None,
            "documents": None,
            **self._tokens,
            "add_generation_prompt": options.add_generation_prompt and not continues,
            **given,
        }
        text = self._render_a_form(template, chat, variables, options.chat_template is None)
        if lost := next(left_out(chat, template, text), None):
            if options.strict:
                raise ValueError(f"the chat template leaves out {lost}")
            warn(f"the chat template leaves out {lost}")
        if isinstance(tools, list):
            self._check_tools_are_shown(given["tools"], text, strictly=options.tools is not None)
        return Rendered(_cut_at_mark(text) if continues else text, unescape, spelled)

    @staticmethod
    def _check_tools_are_shown(tools: list[Message], text: str, *, strictly: bool) -> None:
        names = [str(function_of(tool).get("name", "")) for tool in tools]
        if missing := [name for name in names if name.isascii() and name not in text]:
            message = f"the chat template does not show the model the tool {missing[0]}"
            if strictly:
                raise ValueError(message)
            warn(message)

    def _render_a_form(
        self, template: str, chat: Chat, variables: dict[str, Any], is_models_own: bool
    ) -> str:
        """Renders the first form that the template shows whole, or else the first that it takes."""
        from llamacy.chat.sandbox import BrokenTemplateError, RefusedMessagesError, render

        texts, errors, needed = [], [], must_show(chat)
        try:
            for messages in forms_of(chat):
                try:
                    texts.append(render(template, variables | {"messages": messages}))
                except BrokenTemplateError:
                    raise
                except ValueError as error:
                    errors.append(error.with_traceback(None))
                    continue
                if all(each in texts[-1] for each in needed):
                    return texts[-1]
            if texts:
                return texts[0]
            if is_models_own and not isinstance(errors[0], RefusedMessagesError):
                self._check_takes_a_greeting(template)
        except BrokenTemplateError as error:
            raise (ModelFileError if is_models_own else ValueError)(*error.args) from error
        raise errors[0]

    def _check_takes_a_greeting(self, template: str) -> None:
        """Blames the model's file if its template fails on the plainest chat too."""
        from llamacy.chat.sandbox import RefusedMessagesError, render

        variables = {
            "tools": None,
            "documents": None,
            "add_generation_prompt": True,
            **self._tokens,
        }
        try:
            render(template, variables | {"messages": [{"role": "user", "content": "Hi"}]})
        except RefusedMessagesError:
            return
        except ValueError as error:
            raise ModelFileError(*error.args) from error
