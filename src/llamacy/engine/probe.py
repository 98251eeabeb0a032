"""Capturing and patching the activations of a request that is being decoded."""

from itertools import pairwise

import numpy as np

from llamacy._support.arguments import Floats
from llamacy.modeling.definition import Shapes
from llamacy.runtime.activations import Changes, is_pattern


class Probe:
    """One request's `capture` and `patch`. Its first `n_prompt` tokens are its prompt.

    Such a request decodes every token itself, and shares steps only with those of the same `kind`.
    """

    def __init__(self, capture: Shapes, patch: Changes, n_prompt: int) -> None:
        self.patch, self.n_prompt = patch, n_prompt
        self.kind = tuple(capture), tuple(patch.by_name)
        self._shapes = capture
        self._pieces: list[tuple[int, dict[str, Floats]]] = []  # each with its first token's index

    def change(self, name: str, rows: Floats, first: int) -> None:
        """Patches the rows of the tokens from index `first`.

        A function gets the prompt whole and each later token alone, however the steps are cut.
        """
        later = range(max(self.n_prompt - first, 1), len(rows))
        for start, end in pairwise([0, *later, len(rows)]):
            # The function may keep what it is given, so that must not be other requests' memory.
            own = rows[start:end].copy()
            self.patch.by_name[name](own, first + start)
            rows[start:end] = own

    def record(self, first: int, activations: dict[str, Floats]) -> None:
        """Keeps the activations of the tokens from index `first`, in place of any it had."""
        while self._pieces and self._pieces[-1][0] >= first:
            self._pieces.pop()
        self._pieces.append((first, {name: rows.copy() for name, rows in activations.items()}))

    def activations(self) -> dict[str, Floats]:
        """Returns each captured activation, with a row for each token that was decoded."""
        joined = {}
        for name, shape in self._shapes.items():
            n_tokens = sum(len(piece[name]) for _, piece in self._pieces)
            own_shape = (shape[0], n_tokens) if is_pattern(name) else shape
            joined[name] = whole = np.zeros((n_tokens, *own_shape), np.float32)
            for first, piece in self._pieces:
                rows = piece[name][..., : own_shape[-1]]
                whole[first : first + len(rows), ..., : rows.shape[-1]] = rows
        return joined
