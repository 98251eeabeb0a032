"""How each family writes its reasoning and its tool calls, as one table."""

import re
from dataclasses import dataclass
from typing import Literal, TypeAlias

Syntax: TypeAlias = Literal["json", "xml", "gemma", "python"]


@dataclass(frozen=True)
class CallForm:
    """A block of tool calls: `start`, then calls with `between` between them, then `end`.

    Attributes:
        start: The text by which a block is known.
        call: One call, with $name, $arguments and perhaps $id. Spaces are optional in reading.
        syntax: How the arguments are written.
        between: None if a block holds one call.
        end: Empty if the block lasts to the end of the reply.
        brackets: Whether the calls are a list, in square brackets.
        starts_reply: Whether `start` counts only before any content, since it is ordinary text.
    """

    start: str
    call: str
    syntax: Syntax = "json"
    between: str | None = None
    end: str = ""
    brackets: bool = False
    starts_reply: bool = False

    @property
    def parts(self) -> list[str]:
        """`call` as a list of its fixed texts and its variables."""
        return [part for part in re.split(r"(\$name|\$arguments|\$id)", self.call) if part]


@dataclass(frozen=True)
class ReplyFormat:
    """The markers in a family's replies.

    Attributes:
        signs: A chat template has this format if it contains any of these.
        calls: The forms of its calls. The first is the one that a required call takes.
        opens: The text that begins the reasoning.
        closes: The text that ends it.
        resumes: What follows that, where each part of a reply has a header.
        answers: The headers of the content, the usual one first.
    """

    signs: tuple[str, ...]
    calls: tuple[CallForm, ...] = ()
    opens: str = "<think>"
    closes: str = "</think>"
    resumes: str = ""
    answers: tuple[str, ...] = ()


_OBJECT = '{"name": "$name", "arguments": $arguments}'
_LLAMA = ' "$name", "parameters": $arguments}'


def _mistral(sign: str, call: str) -> ReplyFormat:
    form = CallForm("[TOOL_CALLS]", call, between="[TOOL_CALLS]")
    return ReplyFormat((sign,), (form,), "[THINK]", "[/THINK]")


def _listed(start: str, call: str, end: str = "", syntax: Syntax = "json") -> tuple[CallForm]:
    return (CallForm(start, call, syntax, ", ", end, brackets=True),)


def _channel(start: str, header: str) -> CallForm:
    return CallForm(start, f".$name{header}<|message|>$arguments")


# The first that matches is taken.
FORMATS = {
    "gpt-oss": ReplyFormat(
        ("<|channel|>final<|message|>",),
        (
            _channel("<|channel|>commentary to=functions", " <|constrain|>json"),
            _channel("<|channel|>analysis to=functions", " <|constrain|>json"),
            _channel(" to=functions", "<|channel|>commentary json"),
        ),
        opens="<|channel|>analysis<|message|>",
        closes="<|end|>",
        resumes="<|start|>assistant",
        answers=(
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>commentary<|message|>",
        ),
    ),
    "Gemma 4": ReplyFormat(
        ("<|tool_call>",),
        (CallForm("<|tool_call>", "call:$name$arguments", "gemma", end="<tool_call|>"),),
        opens="<|channel>thought",
        closes="<channel|>",
    ),
    "Qwen's XML": ReplyFormat(
        ("<parameter=",),
        (
            CallForm(
                "<tool_call>",
                "\n<function=$name>\n$arguments</function>\n",
                "xml",
                end="</tool_call>",
            ),
        ),
    ),
    "Qwen's JSON": ReplyFormat(
        ("<tool_call>",), (CallForm("<tool_call>", f"\n{_OBJECT}\n", end="</tool_call>"),)
    ),
    "Mistral Small 3.2": _mistral("[CALL_ID]", "$name[CALL_ID]$id[ARGS]$arguments"),
    "Mistral 3": _mistral("[ARGS]", "$name[ARGS]$arguments"),
    "Mistral Nemo": ReplyFormat(
        ("[TOOL_CALLS]",),
        _listed("[TOOL_CALLS]", '{"name": "$name", "arguments": $arguments, "id": "$id"}'),
    ),
    "Llama 3": ReplyFormat(
        ("<|start_header_id|>ipython",),
        (
            CallForm('{"name":', _LLAMA, starts_reply=True),
            CallForm('{"type": "function", "name":', _LLAMA, starts_reply=True),
            CallForm("<|python_tag|>", '{"name":' + _LLAMA),
        ),
    ),
    "Granite 3": ReplyFormat(("<|tool_call|>",), _listed("<|tool_call|>", _OBJECT)),
    "Nemotron Nano 2": ReplyFormat(("<TOOLCALL>",), _listed("<TOOLCALL>", _OBJECT, "</TOOLCALL>")),
    "LFM2": ReplyFormat(
        ("<|tool_call_start|>", "List of tools: "),
        _listed("<|tool_call_start|>", "$name($arguments)", "<|tool_call_end|>", "python"),
    ),
}
# Any model may have been tuned to think between these tags.
PLAIN = ReplyFormat(())


def format_of(template: str) -> ReplyFormat:
    """Returns the format of the replies that follow a chat template's prompts."""
    matching = (each for each in FORMATS.values() if any(sign in template for sign in each.signs))
    return next(matching, PLAIN)
