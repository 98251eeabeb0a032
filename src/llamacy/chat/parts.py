"""The parts of a reply: reasoning, content and tool calls."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple


@dataclass(frozen=True)
class ToolCall:
    """A model's request to run a tool.

    Attributes:
        id: What the message with the result gives as its "tool_call_id".
        name: The name of the tool.
        arguments: The arguments, by name.
    """

    id: str
    name: str
    arguments: dict[str, Any] = field(hash=False)


class Part(NamedTuple):
    """A piece of a reply's reasoning or content, or a whole call."""

    kind: Literal["reasoning", "content", "call"]
    value: Any


class Parsed(NamedTuple):
    """A whole reply, in its parts."""

    content: str
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
