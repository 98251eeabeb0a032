"""The results of generation: a finished Completion, or a Stream of pieces of text."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from llamacy._support.arguments import Floats, Ids
from llamacy.tasks.waiting import Pending, Steps


@dataclass(frozen=True, eq=False)
class Completion:
    """A finished reply of `generate` or `chat`.

    Attributes:
        text: The reply's text, without any stop string.
        tokens: The generated token ids, `[n_tokens]`, with a stop string's but without the end
            token.
        n_prompt_tokens: The number of tokens in the prompt.
        finish_reason: "stop" for an end token, a stop string or a completed constraint; "length" if
            the reply reached `max_tokens` or filled the context.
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


class Stream(Pending[str]):
    """An iterator, for `for` or `async for`, over the text of a reply as it is generated.

    `result` is None until the iteration has ended, and then the Completion. The pieces join to
    `result.text`. Leaving a `with` block closes the stream.
    """

    def __init__(self, steps: Steps[str, Completion], *, has_thread: bool) -> None:
        super().__init__(steps, has_thread=has_thread)
        self.result: Completion | None = None

    def _end(self, value: Any) -> None:
        self.result = self.result or value

    def _may_be_slow(self) -> bool:
        return False
