"""Finding which of several sequences starts most like another."""

import bisect

import numpy as np


def _common_tokens(a: bytes, b: bytes) -> int:
    count = min(len(a), len(b)) // 4
    differs = np.frombuffer(a, np.int32, count) != np.frombuffer(b, np.int32, count)
    return int(differs.argmax()) if differs.any() else count


class Prefixes:
    """Token ids as bytes, by sequence id. In sorted order, the best match is a neighbour."""

    def __init__(self, keys: dict[int, bytes]) -> None:
        self._keys = keys
        self._sorted = sorted((key, seq_id) for seq_id, key in keys.items())

    def discard(self, seq_id: int) -> None:
        if seq_id in self._keys:
            del self._sorted[bisect.bisect_left(self._sorted, (self._keys.pop(seq_id), seq_id))]

    def put(self, seq_id: int, key: bytes) -> None:
        self.discard(seq_id)
        self._keys[seq_id] = key
        bisect.insort(self._sorted, (key, seq_id))

    def best(self, key: bytes) -> tuple[int, int]:
        """The most tokens that any sequence has in common with the start of `key`, and its id."""
        at = bisect.bisect_left(self._sorted, (key, 0))
        neighbours = self._sorted[max(at - 1, 0) : at + 1]
        return max(((_common_tokens(key, other), i) for other, i in neighbours), default=(0, -1))
