"""How the time of a step grows with its rows, learnt from the steps themselves."""

from itertools import accumulate

from llamacy import _native

# The most rows of a step that has drafts.
MAX_ROWS = _native.MAX_DRAFTS + 1

_FIRST_INCREMENT = 0.12
_LEAST_INCREMENT = 0.01
_LEARNING_RATE = 0.15
# One step that the machine held up must not count for much.
_MOST_SURPRISE = 0.3


class StepCosts:
    """`of[n]` is the time of a step of n rows, as a multiple of that of one row.

    It learns only from pairs of consecutive steps, so neither a growing sequence nor a busy
    machine is taken for the cost of more rows.
    """

    def __init__(self) -> None:
        self._increments = [_FIRST_INCREMENT] * (MAX_ROWS - 1)
        self._sum()

    def _sum(self) -> None:
        self.of = [0.0, *accumulate(self._increments, initial=1.0)]

    def compare(self, few: int, few_seconds: float, many: int, many_seconds: float) -> None:
        """Takes the times of two steps that differed only in their rows, `few` and `many`."""
        expected = self.of[many]
        surprise = self.of[few] * many_seconds / few_seconds / expected - 1
        surprise = max(-_MOST_SURPRISE, min(surprise, _MOST_SURPRISE))
        change = _LEARNING_RATE * surprise * expected / (many - few)
        for index in range(few - 1, many - 1):
            self._increments[index] = max(_LEAST_INCREMENT, self._increments[index] + change)
        self._sum()
