"""The results of generation: a finished Completion, or a Stream of pieces of text."""

import inspect
import threading
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from llamacy._support.arguments import Floats, Ids
from llamacy.errors import AbortedError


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


class Stream:
    """An iterator, for `for` or `async for`, over the text of a reply as it is generated.

    `result` is None until the iteration has ended, and then the Completion. The pieces join to
    `result.text`. Leaving a `with` block closes the stream.
    """

    def __init__(
        self, pieces: Generator[str, None, Completion], cancel: Callable[[], None]
    ) -> None:
        self.result: Completion | None = None
        self._pieces = pieces
        self._cancel = cancel
        self._closed = False
        self._lock = threading.RLock()

    def _next_piece(self) -> str | None:
        """Returns the next piece of text, or None if the stream has ended or is closed."""
        with self._lock:
            try:
                return None if self._closed else next(self._pieces)
            except StopIteration as end:
                self.result = self.result or end.value
                return None
            except AbortedError:
                if self._closed:
                    return None
                raise

    def close(self) -> None:
        """Stops generating, and aborts any piece that another thread is computing."""
        self._closed = True
        self._cancel()
        with self._lock:
            if inspect.getgeneratorstate(self._pieces) != inspect.GEN_RUNNING:
                self._pieces.close()

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        piece = self._next_piece()
        if piece is None:
            raise StopIteration
        return piece

    def __aiter__(self) -> "Stream":
        return self

    async def __anext__(self) -> str:
        import asyncio

        try:
            piece = await asyncio.to_thread(self._next_piece)
        except asyncio.CancelledError:
            await asyncio.to_thread(self.close)
            raise
        if piece is None:
            raise StopAsyncIteration
        return piece

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def whole_reply(stream: Stream) -> Completion:
    """Runs a stream to its end, and returns its completion."""
    with stream:
        for _ in stream:
            pass
    assert stream.result is not None
    return stream.result
