"""Continuous batching: many jobs go through one context, each in a sequence of its own.

A job starts when a sequence is free and the cache has room for all that the job may come to hold,
so none is ever put back. It starts from a copy of the cached sequence that begins most like it.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Generic, TypeVar

from llamacy._arguments import Floats, Ids
from llamacy.batch import Batch
from llamacy.context import Context
from llamacy.errors import ContextFullError
from llamacy.model import Model
from llamacy.tasks.prefixes import Prefixes
from llamacy.tasks.workspace import Workspace, workspace

MOST_SEQUENCES = 64
_STEP_TOKENS = 2048
_STEP_LOGITS = 128  # rows, which bounds the memory of a step's output
_LOOK_AHEAD = 32  # jobs in one step, so that a finished one stays cached for those that wait on it


class Job(ABC):
    """It wants the logits of `tokens` from `first_wanted` on, and may then add tokens, up to
    `length`. `source` is what an encoder-decoder model's encoder is to read."""

    def __init__(self, tokens: Ids, first_wanted: int, length: int, source: Ids | None) -> None:
        self.tokens = tokens
        self.first_wanted = first_wanted
        self.length = length
        self.source = source

    @property
    def done(self) -> bool:
        return self.first_wanted >= len(self.tokens)

    @abstractmethod
    def take(self, logits: Floats) -> None:
        """Some of the wanted rows, in order. `first_wanted` moves past them afterwards."""


_Job = TypeVar("_Job", bound=Job)


def _key(source: bytes, tokens: bytes) -> bytes:
    return source + b"\xff" * 4 + tokens if source else tokens


def _key_of(job: Job, end: int | None = None) -> bytes:
    return _key(b"" if job.source is None else job.source.tobytes(), job.tokens[:end].tobytes())


class _Batcher(Generic[_Job]):
    def __init__(self, work: Workspace, jobs: Sequence[_Job]) -> None:
        self._work = work
        self._context = context = work.context
        self._memory = context.memory
        # Jobs that begin alike become neighbours.
        self.waiting = deque(sorted(jobs, key=_key_of))
        self.running: dict[int, _Job] = {}
        self._slots = range(min(MOST_SEQUENCES, context.n_seq_max or MOST_SEQUENCES, len(jobs)))
        self._held: dict[int, int] = {}
        self._last_used: dict[int, int] = {}
        self._n_steps = 0

    def step(self) -> list[_Job]:
        """One decode call. Gives the jobs that it finished."""
        self._n_steps += 1
        with self._work.turn():
            if self.waiting and len(self.running) < len(self._slots):
                self._admit()
            try:
                parts, logits = self._decode()
            except ContextFullError:
                # Someone has used the context between two steps.
                for seq_id in self._memory._sequence_ids() - self.running.keys():
                    self._context._handle.drop(seq_id)
                parts, logits = self._decode()
        finished, row = [], 0
        for slot, tokens, n_wanted in parts:
            job = self.running[slot]
            self._held[slot] += len(tokens)
            self._last_used[slot] = self._n_steps
            if n_wanted:
                job.take(logits[row : row + n_wanted])
                job.first_wanted += n_wanted
                row += n_wanted
            if job.done:
                finished.append(self.running.pop(slot))
        return finished

    def _decode(self) -> tuple[list[tuple[int, Ids, int]], Floats]:
        """It looks at the cache each time, so tasks that take turns on one context stay right."""
        origin, parts = self._context._adapters.origin, []
        room, rows = min(_STEP_TOKENS, self._context.n_batch or _STEP_TOKENS), _STEP_LOGITS
        if self._context._definition.has_sources:
            self._encode_sources(room)
        for slot, job in self.running.items():
            start = self._memory._keep_prefix(slot, job.tokens[: job.first_wanted], origin)
            self._held[slot] = start
            end = min(len(job.tokens), start + room, job.first_wanted + rows)
            if end > start:
                parts.append((slot, job.tokens[start:end], max(0, end - job.first_wanted)))
                room, rows = room - (end - start), rows - parts[-1][2]
        return parts, self._work.compute(Batch._joining(parts)).logits

    def _source_of(self, slot: int) -> bytes:
        return self._memory._exact_tokens(slot, self._context._adapters.origin, source=True)

    def _lacking_sources(self) -> list[tuple[int, Ids, int]]:
        return [
            (slot, job.source, 0)
            for slot, job in self.running.items()
            if job.source is not None and self._source_of(slot) != job.source.tobytes()
        ]

    def _encode_sources(self, room: int) -> None:
        lacking = self._lacking_sources()
        for first, end in packed([len(source) for _, source, _ in lacking], room):
            self._work.compute(Batch._joining(lacking[first:end]), encoding=True)

    def _admit(self) -> None:
        memory, origin = self._memory, self._context._adapters.origin
        cached = Prefixes(
            {
                i: _key(self._source_of(i), memory._exact_tokens(i, origin))
                for i in memory._sequence_ids()
            }
        )
        coming = Prefixes({slot: _key_of(job) for slot, job in self.running.items()})
        deferred = []
        for _ in range(_LOOK_AHEAD):
            if not self.waiting or len(self.running) == len(self._slots):
                break
            job = self.waiting.popleft()
            key, of_source = _key_of(job, job.first_wanted), len(_key_of(job, 0)) // 4
            n_common, donor = cached.best(key)
            # What another job is about to decode is worth a step's wait.
            if coming.best(key)[0] > max(n_common, of_source - 1):
                deferred.append(job)
                continue
            idle = (slot for slot in self._slots if slot not in self.running)
            slot = min(idle, key=lambda slot: self._last_used.get(slot, 0))
            usable = n_common >= max(of_source, 1)
            if usable:
                self._context._handle.copy(donor, slot)
            else:
                memory.remove(slot)
            self._held[slot] = memory._keep_prefix(slot, job.tokens[: job.first_wanted], origin)
            cached.put(slot, key[: 4 * n_common * usable])
            self.running[slot] = job
            if not self._make_room(cached):
                deferred.append(self.running.pop(slot))
                break
            coming.put(slot, _key_of(job))
        self.waiting.extendleft(reversed(deferred))

    def _make_room(self, cached: Prefixes) -> bool:
        """Drops idle sequences, the longest unused first, until the running jobs cannot run out."""
        tokens = sum(job.length - self._held[slot] for slot, job in self.running.items())
        sources = sum(len(source) for _, source, _ in self._lacking_sources())

        def fits() -> bool:
            used = self._context._handle.used()
            most = max(used["n_tokens"] + tokens, used["n_source_tokens"] + sources)
            return most <= self._context.n_ctx

        idle = () if fits() else self._memory._sequence_ids() - self.running.keys()
        for seq_id in sorted(idle, key=lambda i: (self._last_used.get(i, 0), i)):
            self._context._handle.drop(seq_id)
            cached.discard(seq_id)
            if fits():
                break
        return fits() or len(self.running) == 1


def packed(
    lengths: Sequence[int], most_tokens: int, most_items: int | None = None
) -> Iterator[tuple[int, int]]:
    """Ranges of consecutive items, each with at least one."""
    first, total = 0, 0
    for index, length in enumerate(lengths):
        if index > first and (total + length > most_tokens or index - first == most_items):
            yield first, index
            first, total = index, 0
        total += length
    if lengths:
        yield first, len(lengths)


def run_in(work: Workspace, jobs: Sequence[_Job]) -> Iterator[list[_Job]]:
    """After each step, the jobs that it finished."""
    work.context.model._check_decodes()
    if not work.context.causal_attn:
        raise ValueError("this task needs a context with causal_attn")
    if needless := [job for job in jobs if job.done]:
        yield needless
    batcher = _Batcher(work, [job for job in jobs if not job.done])
    while batcher.waiting or batcher.running:
        yield batcher.step()


def run_jobs(
    owner: Model | Context, jobs: Sequence[_Job], cancelled: Callable[[], bool] = bool
) -> Generator[list[_Job], None, None]:
    """`run_in` a workspace that lasts as long as the jobs."""
    lengths = (max(job.length, 0 if job.source is None else len(job.source)) for job in jobs)
    with workspace(owner, max(lengths, default=1), cancelled) as work:
        yield from run_in(work, jobs)
