"""A context's cached sequences."""

import numpy as np

from llamacy import _arguments, _native
from llamacy._arguments import INT32_MAX, Ids
from llamacy.errors import UnsupportedError
from llamacy.models.rope import Rotation


def _span(start: int, stop: int | None) -> tuple[int, int]:
    start = _arguments.integer("start", start, 0, 2**62)
    return start, 2**62 if stop is None else _arguments.integer(
        "stop (None for the end)", stop, start, 2**62
    )


class Memory:
    """Ranges are half-open, and of positions. A sequence that was never used is empty."""

    def __init__(
        self, handle: _native.Context, n_seq_max: int | None, rotation: Rotation | None
    ) -> None:
        self._handle = handle
        self._rotation = rotation
        self._last_id = INT32_MAX if n_seq_max is None else n_seq_max - 1

    def _id(self, seq_id: int) -> int:
        return _arguments.integer("a sequence id", seq_id, 0, self._last_id)

    @property
    def n_used(self) -> int:
        """Cached tokens over all sequences. One that several share counts once."""
        return self._handle.used()["n_tokens"]

    def _rows(self, seq_id: int) -> tuple[Ids, Ids]:
        both = np.frombuffer(self._handle.sequence(self._id(seq_id))[0], np.int32)
        return both[: len(both) // 2], both[len(both) // 2 :]

    def tokens(self, seq_id: int) -> Ids:
        return self._rows(seq_id)[0]

    def positions(self, seq_id: int) -> Ids:
        return self._rows(seq_id)[1]

    def remove(self, seq_id: int, start: int = 0, stop: int | None = None) -> None:
        """Drop the tokens from position `start` up to `stop`. The others keep their positions.

        With no range, the sequence's encoder output goes too.
        """
        seq_id, span = self._id(seq_id), _span(start, stop)
        if span[0] == 0 and stop is None:
            self._handle.drop(seq_id)
        else:
            self._handle.remove(seq_id, *span)

    def copy(self, src: int, dst: int) -> None:
        """Replace `dst` with `src`. They share memory until one of them changes."""
        self._handle.copy(self._id(src), self._id(dst))

    def keep(self, seq_id: int) -> None:
        """Drop every other sequence."""
        self._handle.keep(self._id(seq_id))

    def clear(self) -> None:
        self._handle.keep(-1)

    def shift(self, seq_id: int, start: int, stop: int | None, delta: int) -> None:
        """Add `delta` to those positions, and rotate the keys to match.

        The tokens may not pass others. Any that were shared then count towards `n_ctx` anew.
        """
        self._move(seq_id, start, stop, _arguments.integer("delta", delta, -INT32_MAX), 1)

    def divide(self, seq_id: int, start: int, stop: int | None, by: int) -> None:
        """Like `shift`, but each of those positions is divided by `by`, rounding down."""
        self._move(seq_id, start, stop, 0, _arguments.integer("by", by, 1))

    def defrag(self) -> None:
        """Merge pages that hold the same tokens, and give back working memory."""
        self._handle.defrag()

    def _move(self, seq_id: int, start: int, stop: int | None, delta: int, divisor: int) -> None:
        if self._rotation is None:
            raise UnsupportedError("only a model with rotary positions can move its tokens")
        self._handle.move(self._id(seq_id), *_span(start, stop), delta, divisor, *self._rotation)

    def _keep_prefix(self, seq_id: int, tokens: Ids, origin: int) -> int:
        """Keep as much of the sequence as a fresh decode of `tokens` under `origin` would give,
        bit for bit. Returns its length."""
        both, n_exact, filled_under = self._handle.sequence(seq_id)
        count = min(n_exact, len(tokens)) if filled_under == origin else 0
        if not both.startswith(tokens[:count].tobytes()):
            count = int((np.frombuffer(both, np.int32, count) != tokens[:count]).argmax())
        if 8 * count < len(both):
            # After a move, the first token to go may share the position of the last one kept.
            count = min(count, int(self.positions(seq_id)[count]))
            self._handle.remove(seq_id, count, 2**62)
        return count

    def _exact_tokens(self, seq_id: int, origin: int, *, source: bool = False) -> bytes:
        """The ids at the sequence's start that are just as a fresh decode would leave them.
        A source is exact as a whole or not at all."""
        both, n_exact, filled_under = self._handle.sequence(seq_id, source)
        usable = filled_under == origin and not (source and 8 * n_exact < len(both))
        return bytes(both[: 4 * n_exact]) if usable else b""

    def _sequence_ids(self) -> set[int]:
        ids = np.full(self._handle.used()["n_sequences"], -1, np.int32)
        self._handle.ids(ids)
        return set(ids.tolist()) - {-1}

    def __repr__(self) -> str:
        return f"<llamacy Memory{': closed' if self._handle.closed else ''}>"
