"""The results of generation: a finished Completion, or a Stream of pieces of text."""

import copy
import json
import pickle
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from llamacy._support.arguments import Floats, Ids
from llamacy.chat.parts import Parsed, Part, ToolCall
from llamacy.engine.call import Call
from llamacy.tasks.waiting import End, Pending, Steps

if TYPE_CHECKING:
    from llamacy.chat.reply_parser import ReplyParser


class _Hidden:
    """What a Completion knows besides its fields. As slots, these make no column in a table."""

    __slots__ = ("_activations", "_parts", "_pydantic_class")
    _activations: dict[str, Floats]
    _parts: Parsed
    _pydantic_class: Any


@dataclass(frozen=True, eq=False)
class Completion(_Hidden):
    """A finished reply of `generate` or `chat`.

    Attributes:
        text: The reply's whole text, with any reasoning and calls, but without any stop string.
        tokens: The generated token ids, `[n_tokens]`, with a stop string's but without the end
            token.
        n_prompt_tokens: The number of tokens in the prompt.
        finish_reason: "stop" for an end token, a stop string or a completed constraint; "length" if
            the reply reached `max_tokens` or filled the context; "tool_calls" in place of "stop"
            if it has any.
        seed: The seed with which `Sampling` gives this reply again.
        logprobs: With `logprobs=k`, the log-probability of each token, `[n_tokens]`; else None.
        top_tokens: With `logprobs=k`, the likeliest tokens at each position, `[n_tokens, k]`, the
            likeliest first; else None.
        top_logprobs: The log-probabilities of `top_tokens`, `[n_tokens, k]`; or None.
    """

    text: str
    tokens: Ids
    n_prompt_tokens: int
    finish_reason: str
    seed: int
    logprobs: Floats | None = None
    top_tokens: NDArray[Any] | None = None
    top_logprobs: Floats | None = None

    @property
    def _parsed(self) -> Parsed:
        return getattr(self, "_parts", None) or Parsed(self.text)

    @property
    def content(self) -> str:
        """The text without the reasoning and the calls."""
        return self._parsed.content

    @property
    def reasoning(self) -> str | None:
        """What the model thought before it answered, or None."""
        return self._parsed.reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls that the model made of the `tools` of `chat`."""
        return list(self._parsed.tool_calls)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a message, to append to the chat."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        for call in self.tool_calls:
            function = {"name": call.name, "arguments": copy.deepcopy(call.arguments)}
            described = {"id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(described)
        return message

    @property
    def parsed(self) -> Any:
        """The content as a JSON value, or as an instance if `json_schema` was a Pydantic class.

        It raises ValueError if the content is not JSON, as when the reply was cut short.
        """
        if pydantic_class := getattr(self, "_pydantic_class", None):
            return pydantic_class.model_validate_json(self.content)
        return json.loads(self.content)

    @property
    def activations(self) -> dict[str, Floats]:
        """What `capture` asked for, by name, with a row for each token that was decoded.

        Those are the prompt's and the reply's. A token's row is from the pass that predicted the
        next, so the reply's last token has one only if an end token followed it.
        """
        return getattr(self, "_activations", {})

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_parts": tuple(self._parsed), "_activations": self.activations}
        # A class that is local to a function cannot be pickled, and `parsed` is then plain JSON.
        with suppress(AttributeError, pickle.PicklingError):
            pickle.dumps(self._pydantic_class)
            state["_pydantic_class"] = self._pydantic_class
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        parts = Parsed(*state.get("_parts", [state["text"]]))
        for name, value in (state | {"_parts": parts}).items():
            object.__setattr__(self, name, value)


def with_parts(
    completion: Completion, parts: Parsed, pydantic_class: Any, activations: dict[str, Floats]
) -> Completion:
    object.__setattr__(completion, "_activations", activations)
    object.__setattr__(completion, "_parts", parts)
    object.__setattr__(completion, "_pydantic_class", pydantic_class)
    return completion


class Stream(Pending[str]):
    """An iterator, for `for` or `async for`, over the text of a reply as it is generated.

    `result` is None until the iteration has ended, and then the Completion. The pieces join to
    `result.text`. Leaving a `with` block closes the stream.
    """

    def __init__(
        self, steps: Steps[str, Completion], parser: "ReplyParser | None", *, has_thread: bool
    ) -> None:
        super().__init__(steps, has_thread=has_thread, reads_inputs=False)
        self.result: Completion | None = None
        self._parser = parser

    def parts(self) -> Pending[Part]:
        """Returns an iterator, also async, to read in place of this one, of `(kind, value)`.

        The kind is "reasoning" or "content", with a piece of text, or "call", with a ToolCall.
        """

        def steps() -> Steps[Part, None]:
            with self:
                while not isinstance(step := self._advance(), End):
                    if isinstance(step, Call):
                        yield step
                    else:
                        yield from parser.feed(step) if parser else [Part("content", step)]
            if parser and self.result:
                yield from parser.finish()

        parser = self._parser
        return Pending(steps(), has_thread=self._has_thread, reads_inputs=False)

    def _end(self, value: Any) -> None:
        self.result = self.result or value
