"""The `progress=` option: a progress bar, a user's callback, or nothing."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

Progress: TypeAlias = bool | Callable[[int, int], object] | None
Report: TypeAlias = Callable[[int, int], object]

# Work that takes less time than this shows no bar, unless one was asked for.
_QUIET_SECONDS = 1.0


def _is_interactive() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


@dataclass
class _Bar:
    bar: Any

    def __call__(self, done: int, total: int) -> None:
        self.bar.total = total
        self.bar.update(done - self.bar.n)


def silent(done: int, total: int) -> None:
    """The report of a call that shows no progress."""


def annotate(report: Report, text: str) -> None:
    """Shows `text` beside the progress bar, if `report` draws one."""
    if isinstance(report, _Bar):
        report.bar.set_postfix_str(text, refresh=False)


@contextmanager
def reporting(progress: Progress, label: str, unit: str) -> Iterator[Report]:
    """Yields a function to call with (done, total), which reports as the user's `progress` asks.

    A bar has the title `label` and counts in `unit`, where "B" is bytes.
    """
    if callable(progress):
        yield progress
        return
    if progress is not None and not isinstance(progress, bool):
        raise TypeError("progress must be None, a bool, or a function of (done, total)")
    if not (_is_interactive() if progress is None else progress):
        yield silent
        return

    from tqdm import tqdm

    delay = 0 if progress else _QUIET_SECONDS
    with tqdm(desc=label, unit=unit, unit_scale=unit == "B", leave=False, delay=delay) as bar:
        yield _Bar(bar)
