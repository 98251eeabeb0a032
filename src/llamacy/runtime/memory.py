"""A context's cached sequences."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from llamacy import _native
from llamacy._support import arguments
from llamacy._support.arguments import INT32_MAX, Ids
from llamacy.errors import UnsupportedError
from llamacy.runtime.executor import Executor

_BEYOND_ANY_POSITION = 2**62


def checked_seq_id(executor: Executor, seq_id: int) -> int:
    n_seq_max = executor.params.n_seq_max
    return arguments.integer("a sequence id", seq_id, 0, n_seq_max - 1 if n_seq_max else INT32_MAX)


def _positions(start: int, stop: int | None) -> tuple[int, int]:
    start = arguments.integer("start", start, 0, _BEYOND_ANY_POSITION)
    if stop is None:
        return start, _BEYOND_ANY_POSITION
    return start, arguments.integer("stop (None for the end)", stop, start, _BEYOND_ANY_POSITION)


class Memory:
    """The sequences that a context has cached, as `ctx.memory`.

    Ranges are of positions, and half-open. A sequence that was never used is empty.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._native = executor.native

    def _id(self, seq_id: int) -> int:
        return checked_seq_id(self._executor, seq_id)

    def _edit(self, edit: Callable[[_native.Forward | None], None]) -> None:
        """Makes an edit, which is given the means to decode only if it lacks state."""
        self._executor.drop_set_aside()
        with suppress(UnsupportedError):
            return edit(None)
        return edit(self._executor.plain_forward(n_tokens=2))

    @property
    def n_used(self) -> int:
        """The cached tokens of all sequences. One that several share counts once."""
        return self._native.used()["n_tokens"]

    def _ids_and_positions(self, seq_id: int) -> tuple[Ids, Ids]:
        both = np.frombuffer(self._native.sequence(self._id(seq_id))[0], np.int32)
        return both[: len(both) // 2], both[len(both) // 2 :]

    def tokens(self, seq_id: int) -> Ids:
        """Returns the token ids of sequence `seq_id`, with -1 for any given as a vector."""
        return self._ids_and_positions(seq_id)[0]

    def positions(self, seq_id: int) -> Ids:
        """Returns the position of each token of sequence `seq_id`."""
        return self._ids_and_positions(seq_id)[1]

    def remove(self, seq_id: int, start: int = 0, stop: int | None = None) -> None:
        """Drops some tokens of a sequence. The others keep their positions.

        Cutting a sequence back to where its state is gone, as in recurrent layers or with
        `swa_full=False`, decodes tokens again, or raises UnsupportedError if that cannot give the
        same bits. With recurrent layers, only a sequence's end can be dropped.

        Args:
            seq_id: The sequence. With no range all of it goes, and its encoder's output too.
            start: The first position to drop.
            stop: The position after the last one to drop, or None for the end.
        """
        seq_id, positions = self._id(seq_id), _positions(start, stop)
        if positions[0] == 0 and stop is None:
            self._executor.drop_set_aside()
            self._native.drop(seq_id)
        else:
            self._edit(partial(self._native.remove, seq_id, *positions))

    def copy(self, src: int, dst: int) -> None:
        """Replaces sequence `dst` with sequence `src`. They share memory until one changes."""
        ids = self._id(src), self._id(dst)
        self._executor.drop_set_aside()
        self._native.copy(*ids)

    def keep(self, seq_id: int) -> None:
        """Drops every sequence but `seq_id`."""
        self._native.keep(self._id(seq_id))

    def clear(self) -> None:
        """Drops every sequence."""
        self._native.keep(-1)

    def shift(self, seq_id: int, start: int, stop: int | None, delta: int) -> None:
        """Moves some tokens to other positions, and rotates their keys to match.

        The tokens may not pass others. Any that were shared then count towards `n_ctx` anew.

        Args:
            seq_id: The sequence.
            start: The first position to move.
            stop: The position after the last one to move, or None for the end.
            delta: What is added to each of those positions; it may be negative.
        """
        self._move(seq_id, start, stop, arguments.integer("delta", delta, -INT32_MAX), 1)

    def divide(self, seq_id: int, start: int, stop: int | None, by: int) -> None:
        """Divides some positions `by` an integer, rounding down, and rotates the keys to match.

        `seq_id`, `start` and `stop` choose the tokens, as in `shift`.
        """
        self._move(seq_id, start, stop, 0, arguments.integer("by", by, 1))

    def defrag(self) -> None:
        """Merges pages that hold the same tokens, and gives back working memory."""
        self._native.defrag()

    def _move(self, seq_id: int, start: int, stop: int | None, delta: int, divisor: int) -> None:
        if not self._executor.definition.declared.has_rope:
            raise UnsupportedError("only a model with rotary positions can move its tokens")
        seq_id, positions = self._id(seq_id), _positions(start, stop)
        self._edit(partial(self._native.move, seq_id, *positions, delta, divisor))

    def __repr__(self) -> str:
        return f"<llamacy Memory{': closed' if self._native.closed else ''}>"
