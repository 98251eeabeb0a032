"""Finding the sequence that shares the longest prefix with a list of token ids."""

import bisect

from llamacy._support.arguments import Ids


def common_prefix_length(a: Ids, b: Ids) -> int:
    """Returns the number of leading ids that are equal in two arrays."""
    count = min(len(a), len(b))
    differs = a[:count] != b[:count]
    return int(differs.argmax()) if differs.any() else count


class PrefixIndex:
    """Arrays of token ids by sequence id, which can be searched for the longest common prefix.

    They are kept sorted by their bytes, so a key's best match is one of its two neighbours.
    """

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

    def longest_match(self, key: Ids) -> tuple[int, int]:
        """Returns the length of the longest prefix shared with `key`, and that sequence's id.

        An empty index gives `(0, -1)`.
        """
        at = bisect.bisect_left(self._sorted, (key.tobytes(), 0))
        neighbours = [seq_id for _, seq_id in self._sorted[max(at - 1, 0) : at + 1]]
        return max(
            ((common_prefix_length(key, self._keys[i]), i) for i in neighbours), default=(0, -1)
        )
