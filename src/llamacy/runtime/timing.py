"""Where a context's time went."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from llamacy import _native


@dataclass(frozen=True)
class Perf:
    """Calls of one token count as `eval`, and the others as `p_eval`. `n_` counts tokens."""

    t_load_ms: float
    t_p_eval_ms: float = 0.0
    t_eval_ms: float = 0.0
    n_p_eval: int = 0
    n_eval: int = 0


@dataclass(eq=False)
class OpTimes:
    """What the calls within a profile's block add up to."""

    nanoseconds: Counter[str] = field(default_factory=Counter)
    n_barriers: int = 0  # that each of the CPU's threads passed

    def add(self, call: _native.Call) -> None:
        self.nanoseconds.update(call.nanoseconds_by_op())
        self.n_barriers += call.n_barriers


class Profile(Mapping[str, float]):
    """Milliseconds by op, the slowest first. It prints as a table."""

    def __init__(self, times: OpTimes) -> None:
        self._nanoseconds = times.nanoseconds

    def __getitem__(self, op: str) -> float:
        return dict(self._nanoseconds)[op] / 1e6

    def __iter__(self) -> Iterator[str]:
        return (op for op, _ in self._nanoseconds.most_common())

    def __len__(self) -> int:
        return len(self._nanoseconds)

    def __repr__(self) -> str:
        total = sum(self.values())
        lines = [f"{op:14}{ms:10.2f} ms {ms / total:6.1%}" for op, ms in self.items()]
        return "\n".join([*lines, f"{'total':14}{total:10.2f} ms"])
