"""A reply, whole or as it is written."""

import threading
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from llamacy._arguments import Floats, Ids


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

    def __init__(self, pieces: Generator[str, None, Completion]) -> None:
        self.result: Completion | None = None
        self._pieces = pieces
        self._closed = False
        self._stepping = threading.Lock()

    def _step(self) -> str | None:
        with self._stepping:
            try:
                return None if self._closed else next(self._pieces)
            except StopIteration as end:
                self.result = self.result or end.value
                return None
            finally:
                if self._closed:
                    self._pieces.close()

    def close(self) -> None:
        """Stop generating. If another thread is computing a piece, that thread cleans up."""
        self._closed = True
        if self._stepping.acquire(blocking=False):
            try:
                self._pieces.close()
            finally:
                self._stepping.release()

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
            self.close()
            raise
        if piece is None:
            raise StopAsyncIteration
        return piece

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
