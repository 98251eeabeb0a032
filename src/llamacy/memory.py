"""A context's cached sequences."""

import numpy as np

from llamacy import _arguments, _native
from llamacy._arguments import INT32_MAX, Ids


class Memory:
    """Ranges are half-open, and of positions. A sequence that was never used is empty."""

    def __init__(self, handle: _native.Context, n_seq_max: int | None) -> None:
        self._handle = handle
        self._last_id = INT32_MAX if n_seq_max is None else n_seq_max - 1

    def _id(self, seq_id: int) -> int:
        return _arguments.integer("a sequence id", seq_id, 0, self._last_id)

    @property
    def n_used(self) -> int:
        """Cached tokens over all sequences. One that several share counts once."""
        return self._handle.n_used()

    def tokens(self, seq_id: int) -> Ids:
        return np.frombuffer(self._handle.sequence(self._id(seq_id))[0], np.int32).copy()

    def positions(self, seq_id: int) -> Ids:
        return np.frombuffer(self._handle.sequence(self._id(seq_id))[1], np.int32).copy()

    def remove(self, seq_id: int, start: int = 0, stop: int | None = None) -> None:
        """Drop the tokens from position `start` up to `stop`. The others keep their positions."""
        start = _arguments.integer("start", start, 0, 2**62)
        stop = 2**62 if stop is None else _arguments.integer("stop", stop, start, 2**62)
        self._handle.remove(self._id(seq_id), start, stop)

    def copy(self, src: int, dst: int) -> None:
        """Replace `dst` with `src`. They share memory until one of them changes."""
        self._handle.copy(self._id(src), self._id(dst))

    def keep(self, seq_id: int) -> None:
        """Drop every other sequence."""
        self._handle.keep(self._id(seq_id))

    def clear(self) -> None:
        self._handle.keep(-1)

    def __repr__(self) -> str:
        return f"<llamacy Memory: {'closed' if self._handle.closed else f'{self.n_used} tokens'}>"
