"""Steps for the requests that capture or patch activations."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from llamacy._support.arguments import Floats
from llamacy.engine.plan import Backlog
from llamacy.engine.probe import Probe
from llamacy.engine.request import DecodingRequest
from llamacy.runtime.activations import Changes

if TYPE_CHECKING:
    from llamacy.engine.running import Member


class Turns:
    """Lets each kind of probe have steps of its own, so that no other request pays for it."""

    def __init__(self) -> None:
        self._kinds: list[object] = []  # the one that has waited longest is first

    def next_of(self, members: "list[Member]") -> "list[Member]":
        kinds = [member.request.probe and member.request.probe.kind for member in members]
        if not any(kinds):
            return members
        chosen, *others = (kind for kind in dict.fromkeys([*self._kinds, *kinds]) if kind in kinds)
        self._kinds = [*others, chosen]
        return [member for member, kind in zip(members, kinds, strict=True) if kind == chosen]


def keep_prompts_whole(
    members: "Sequence[Member]", backlogs: Sequence[Backlog], plan: list[Backlog]
) -> list[Backlog]:
    """Changes a plan so that it cuts no prompt which a patch must see whole.

    Such a prompt waits, unless it is the oldest. Then it gets the step to itself.
    """
    nothing, has_older = Backlog(0, 0), False
    for index, (member, backlog) in enumerate(zip(members, backlogs, strict=True)):
        probe = member.request.probe
        n_left = probe.n_prompt - member.entry.n_cached if probe and probe.patch.whole else 0
        if plan[index].n_tokens < n_left:
            if not has_older:
                whole = backlog if n_left == backlog.n_tokens else Backlog(n_left, 0)
                return [whole if each is member else nothing for each in members]
            plan[index] = nothing
        has_older |= n_left > 0
    return plan


class Run(NamedTuple):
    """A request's rows in a step, which are its tokens from the index `first`."""

    request: DecodingRequest
    first: int
    n_tokens: int


def _slices(runs: Sequence[Run]) -> Iterator[tuple[Run, Probe, slice]]:
    row = 0
    for run in runs:
        assert run.request.probe
        yield run, run.request.probe, slice(row, row := row + run.n_tokens)


def _change(runs: Sequence[Run], name: str, rows: Floats, _: int) -> None:
    for run, probe, own in _slices(runs):
        try:
            if not run.request.error:
                probe.change(name, rows[own], run.first)
        except Exception as error:
            run.request.error = error


def changes_of(runs: Sequence[Run]) -> Changes:
    """Returns the patch of a step. What a request's function raises is that request's error."""
    _, probe, _ = next(_slices(runs))
    names = probe.patch.by_name
    return Changes({name: partial(_change, runs, name) for name in names}, whole=bool(names))


def record(runs: Sequence[Run], activations: dict[str, Floats]) -> None:
    """Gives each request its rows of a step's activations."""
    for run, probe, own in _slices(runs):
        probe.record(run.first, {name: rows[own] for name, rows in activations.items()})
