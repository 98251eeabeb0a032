"""Finding which of several sequences starts most like another."""

import bisect

from llamacy._support.arguments import Ids


def n_common(a: Ids, b: Ids) -> int:
    """Counts the ids that two arrays begin with alike."""
    count = min(len(a), len(b))
    differs = a[:count] != b[:count]
    return int(differs.argmax()) if differs.any() else count


class Prefixes:
    """Arrays of ids, by sequence id. Sorted by their bytes, the best match is a neighbour."""

    def __init__(self, keys: dict[int, Ids]) -> None:
        self._keys = keys
        self._sorted = sorted((key.tobytes(), seq_id) for seq_id, key in keys.items())

    def discard(self, seq_id: int) -> None:
        if seq_id in self._keys:
            entry = self._keys.pop(seq_id).tobytes(), seq_id
            del self._sorted[bisect.bisect_left(self._sorted, entry)]

    def put(self, seq_id: int, key: Ids) -> None:
        self.discard(seq_id)
        self._keys[seq_id] = key
        bisect.insort(self._sorted, (key.tobytes(), seq_id))

    def best(self, key: Ids) -> tuple[int, int]:
        """Returns the most ids that any sequence has in common with `key`, and which that is."""
        at = bisect.bisect_left(self._sorted, (key.tobytes(), 0))
        neighbours = [seq_id for _, seq_id in self._sorted[max(at - 1, 0) : at + 1]]
        return max(((n_common(key, self._keys[i]), i) for i in neighbours), default=(0, -1))
