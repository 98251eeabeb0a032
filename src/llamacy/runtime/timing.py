"""A context's timings: its running totals, and profiles by op."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from llamacy import _native


@dataclass(frozen=True)
class Perf:
    """A context's running totals of time and tokens, under llama.cpp's names.

    Attributes:
        t_load_ms: The milliseconds that opening the model took.
        t_p_eval_ms: The milliseconds in calls of several tokens, such as a prefill.
        t_eval_ms: The milliseconds in calls of one token.
        n_p_eval: The tokens in calls of several tokens.
        n_eval: The tokens in calls of one token.
    """

    t_load_ms: float
    t_p_eval_ms: float = 0.0
    t_eval_ms: float = 0.0
    n_p_eval: int = 0
    n_eval: int = 0


@dataclass(eq=False)
class OpTimes:
    """The time by op, and the number of barriers, summed over the calls in a profile's block."""

    nanoseconds: Counter[str] = field(default_factory=Counter)
    waiting: Counter[str] = field(default_factory=Counter)
    n_barriers: int = 0  # the number that each CPU thread passed

    def add(self, call: _native.Call) -> None:
        self.nanoseconds.update(call.nanoseconds_by_op())
        self.waiting.update(call.waiting_by_op())
        self.n_barriers += call.n_barriers


class Profile(Mapping[str, float]):
    """A mapping from each op to its milliseconds, the slowest first. It prints as a table."""

    def __init__(self, times: OpTimes) -> None:
        self._nanoseconds = times.nanoseconds
        self._waiting = times.waiting

    @property
    def waiting(self) -> dict[str, float]:
        """Of each op's milliseconds, those that a CPU thread waited for others, on average."""
        return {op: self._waiting[op] / 1e6 for op in self}

    def __getitem__(self, op: str) -> float:
        return dict(self._nanoseconds)[op] / 1e6

    def __iter__(self) -> Iterator[str]:
        return (op for op, _ in self._nanoseconds.most_common())

    def __len__(self) -> int:
        return len(self._nanoseconds)

    def __repr__(self) -> str:
        total, waiting = sum(self.values()), self.waiting
        lines = [
            f"{op:14}{ms:10.2f} ms {ms / total:6.1%}{waiting[op]:10.2f} ms waiting"
            for op, ms in self.items()
        ]
        last = f"{'total':14}{total:10.2f} ms {'':6}{sum(waiting.values()):10.2f} ms waiting"
        return "\n".join([*lines, last])
