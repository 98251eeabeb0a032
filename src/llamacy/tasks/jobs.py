"""Running a task over many inputs. Each input is a job, which has requests and then a result."""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from operator import length_hint
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from llamacy._support import arguments
from llamacy._support.progress import Progress, reporting
from llamacy._support.warn import warn
from llamacy.engine.call import Call
from llamacy.engine.ordering import order_for_sharing
from llamacy.engine.request import DecodingRequest, Request
from llamacy.runtime.executor import Executor
from llamacy.tasks import inputs
from llamacy.tasks.engine import Engine
from llamacy.tasks.waiting import Pending, Steps, Task
from llamacy.tasks.workspace import Target, calling

# A call keeps so many requests submitted, or twice as many as can run if that is more.
READ_AHEAD = 256
# Slow inputs are read for this long at a time, and then results get their turn.
_READING_SECONDS = 0.1

_Result = TypeVar("_Result")


class Job(ABC, Generic[_Result]):
    """One checked input."""

    size = 1  # what it counts for in a report of progress

    @abstractmethod
    def requests(self) -> Sequence[Request]:
        """Makes the job's requests. They may be large, so this waits until they are to run."""

    @abstractmethod
    def result(self, requests: Sequence[Any]) -> _Result:
        """Makes the result from those requests, once they are all done."""

    def is_finite(self, result: _Result) -> bool:
        """Says whether a result has no NaN or infinity in it."""
        return True


# An input's index with its job or its result, or else with its error.
Indexed: TypeAlias = tuple[int, _Result | Exception]
# Jobs whose requests may be reordered, so that they share prefixes.
Group: TypeAlias = Sequence[Indexed[Job[_Result]]]


def take_error(request: Request) -> Exception:
    """Removes a request's error, so that raising it makes no cycle of references."""
    error, request.error = request.error, None
    assert error is not None
    return error


@dataclass(eq=False, slots=True)
class _Started(Generic[_Result]):
    index: int
    job: Job[_Result]
    requests: Sequence[Request]
    n_left: int  # of its requests; never 0 again once one has failed


class _Feed(Generic[_Result]):
    """Reads groups of jobs, and submits their requests a few at a time."""

    def __init__(self, call: Call, groups: Iterable[Group[_Result]], n_ahead: int) -> None:
        self.owners: dict[Request, _Started[_Result]] = {}
        self.ready: deque[Indexed[_Result]] = deque()
        self.failures: list[Exception] = []  # what reading raised, if it did
        self._call, self._n_ahead = call, n_ahead
        self._groups: Iterator[Group[_Result]] | None = iter(groups)
        self._queue: deque[Request] = deque()

    @property
    def is_over(self) -> bool:
        return not (self._groups or self._queue or self._call.n_outstanding)

    def top_up(self) -> None:
        call, deadline = self._call, time.monotonic() + _READING_SECONDS
        while call.n_outstanding < self._n_ahead and not self.ready:
            if self._queue:
                call.submit(self._queue.popleft())
                continue
            call.loop.start()
            can_run = call.has_news or (call.n_outstanding and not call.loop.has_thread)
            if not self._groups or (can_run and time.monotonic() > deadline):
                break
            self._read_group(self._groups)
        call.loop.start()

    def _read_group(self, groups: Iterator[Group[_Result]]) -> None:
        try:
            group = next(groups, None)
        except Exception as error:
            # The inputs before this one still get their results.
            self.failures.append(error)
            group = None
        if group is None:
            self._groups = None
            return
        new: list[Any] = []
        for index, job in group:
            if isinstance(job, Exception):
                self.ready.append((index, job))
                continue
            requests = job.requests()
            left = [request for request in requests if not request.done]
            self.owners.update(dict.fromkeys(left, _Started(index, job, requests, len(left))))
            new += left
            if not left:
                self.ready.append((index, job.result(requests)))
        if len(new) > 1 and isinstance(new[0], DecodingRequest):
            new = order_for_sharing(new, self._call.loop.executor.needs_checkpoints)
        self._queue += new


class NotFiniteWarning(RuntimeWarning):
    """A result has NaN or infinity in it."""


class _FiniteCheck:
    """Warns of a call's first result that is not finite.

    If the caller has made that warning an error, then each one is its input's error.
    """

    def __init__(self, executor: Executor, what: str | None, errors: str) -> None:
        self._executor, self._what, self._errors, self._has_warned = executor, what, errors, False

    def result(self, started: _Started[_Result]) -> _Result | Exception:
        result = started.job.result(started.requests)
        if self._has_warned or started.job.is_finite(result):
            return result
        reason = "the result is not finite: a weight is NaN, or a value has overflowed"
        is_cached = isinstance(started.requests[0], DecodingRequest)
        if is_cached and self._executor.params.kv_type != "f32":
            reason += '. If that was in the cache, kv_type="f32" has the range for it'
        warning = inputs.naming(NotFiniteWarning(reason), self._what, started.index)
        try:
            warn(str(warning), NotFiniteWarning)
        except NotFiniteWarning:
            if self._errors == "raise":
                raise warning from None
            return warning
        self._has_warned = True
        return result


def as_finished(
    m: Target,
    groups: Iterable[Group[_Result]],
    what: str | None = None,
    errors: str = "raise",
    n_ahead: int | None = None,
) -> Steps[Indexed[_Result], None]:
    """Runs the jobs, and yields each one's index and result as it finishes.

    `what` and `errors` are as in `inputs.each_prepared`.
    """
    with calling(m) as call:
        feed = _Feed(call, groups, n_ahead or max(READ_AHEAD, 2 * call.loop.limits.n_running))
        check = _FiniteCheck(call.loop.executor, what, errors)
        while not feed.is_over:
            feed.top_up()
            if call.n_outstanding and not feed.ready:
                yield call
            while feed.ready:
                yield feed.ready.popleft()
            for request in call.collect():
                started = feed.owners.pop(request)
                if request.error is None:
                    started.n_left -= 1
                    if started.n_left == 0:
                        yield started.index, check.result(started)
                elif errors == "raise":
                    raise inputs.naming(take_error(request), what, started.index)
                elif started.n_left > 0:
                    started.n_left = -1
                    yield started.index, inputs.naming(take_error(request), what, started.index)
        if feed.failures:
            raise feed.failures.pop()


class ManyInputs(Generic[_Result]):
    """A task's inputs, with the options `as_completed`, `errors` and `progress`.

    Args:
        m: What the task runs on.
        given: One input or many.
        prepare: Checks an input, given its index and its value, and returns its job.
        what: What an error calls an input.
        errors: "raise" or "return".
        expected: If other arguments fix the number of inputs: that, and what they are called.
    """

    def __init__(
        self,
        m: Target,
        given: Any,
        prepare: Callable[[int, Any], Job[_Result]],
        what: str,
        errors: str,
        expected: tuple[int, str] | None = None,
    ) -> None:
        self.is_single = inputs.is_single(given)
        self._m, self._prepare, self._what = m, prepare, what
        self._name = None if self.is_single else what
        self._errors = arguments.one_of("errors", errors, ("raise", "return"))
        self.returns_errors = errors == "return"
        self._values, self._expected = inputs.as_iterable(given), expected

    def _check_count(self, count: int, *, is_all: bool) -> None:
        if self._expected is not None:
            n_expected, kind = self._expected
            if count > n_expected or (is_all and count < n_expected):
                raise ValueError(
                    f"there are {n_expected} {kind} for {'' if is_all else 'at least '}"
                    f"{count} {self._what}s"
                )

    def _counted(self) -> Iterator[Any]:
        count = 0
        for count, value in enumerate(self._values, 1):
            self._check_count(count, is_all=False)
            yield value
        self._check_count(count, is_all=True)

    def _jobs(self, values: Iterable[Any]) -> Iterator[Indexed[Job[_Result]]]:
        return enumerate(inputs.each_prepared(values, self._prepare, self._name, self._errors))

    def checked(self) -> list[Indexed[Job[_Result]]]:
        """Reads and checks every input, before any work."""
        values = list(self._values)
        self._check_count(len(values), is_all=True)
        return list(self._jobs(values))

    def run(self, groups: Iterable[Group[_Result]]) -> Steps[Indexed[_Result], None]:
        return as_finished(self._m, groups, self._name, self._errors)

    def results(self, progress: Progress, label: str, width: int | None = None) -> Task[Any]:
        """Runs every input, and returns the one result or all of them.

        Results that are float32 rows of this `width` come as a matrix, unless errors are returned.
        """
        jobs = self.checked()
        as_list = width is None or self.returns_errors
        into = [None] * len(jobs) if as_list else np.empty((len(jobs), width or 0), np.float32)
        yield from gather(self.run([job] for job in jobs), jobs, into, progress, label, self._what)
        return into[0] if self.is_single else into

    def as_completed(self, progress: Progress, label: str) -> Pending[Indexed[_Result]]:
        """Returns an iterator that reads the inputs as it needs them."""

        def steps() -> Steps[Indexed[_Result], None]:
            done, total = 0, length_hint(self._values)
            groups = ([job] for job in self._jobs(self._counted()))
            # A bar would be drawn over what the reader prints, so there is one only on request.
            with (
                reporting(progress or False, label, self._what) as report,
                closing(self.run(groups)) as running,
            ):
                for step in running:
                    if not isinstance(step, Call):
                        report(done := done + 1, max(done, total))
                    yield step

        return Pending(steps(), has_thread=isinstance(self._m, Engine))


def gather(
    steps: Steps[Indexed[_Result], None],
    jobs: Sequence[Indexed[Job[_Result]]],
    into: Any,
    progress: Progress,
    label: str,
    unit: str,
) -> Task[None]:
    """Runs the steps of some checked jobs, and sets `into[index]` to each result."""
    sizes = [job.size if isinstance(job, Job) else 1 for _, job in jobs]
    done, total = 0, sum(sizes)
    with reporting(progress, label, unit) as report, closing(steps):
        for step in steps:
            if isinstance(step, Call):
                yield step
            else:
                index, into[index] = step
                report(done := done + sizes[index], total)
