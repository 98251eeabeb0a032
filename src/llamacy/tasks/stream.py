"""A reply, whole or as it is written."""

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
    """`text` has no stop string and `tokens` no end token. `finish_reason` is "stop" or "length".

    With `logprobs=k`, `logprobs` is `[n]`, and `top_tokens` and `top_logprobs` are `[n, k]`.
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
    """Pieces of a reply, for `for` or `async for`. They join to `result.text`.

    `result` is None until the last piece has been taken.
    """

    def __init__(
        self, pieces: Generator[str, None, Completion], cancel: Callable[[], None]
    ) -> None:
        self.result: Completion | None = None
        self._pieces = pieces
        self._cancel = cancel
        self._closed = False
        self._stepping = threading.RLock()

    def _step(self) -> str | None:
        with self._stepping:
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
        """Stop generating. A piece that another thread is computing is aborted."""
        self._closed = True
        self._cancel()
        with self._stepping:
            if inspect.getgeneratorstate(self._pieces) != inspect.GEN_RUNNING:
                self._pieces.close()

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        piece = self._step()
        if piece is None:
            raise StopIteration
        return piece

    def __aiter__(self) -> "Stream":
        return self

    async def __anext__(self) -> str:
        import asyncio

        try:
            piece = await asyncio.to_thread(self._step)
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
    """Runs a stream to its end."""
    with stream:
        for _ in stream:
            pass
    assert stream.result is not None
    return stream.result
