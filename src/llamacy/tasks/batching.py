"""Continuous batching: many jobs go through one context, each in a sequence of its own.

A job starts when a sequence is free and the cache has room for all that the job may come to hold,
so none is ever put back. It starts from a copy of the cached sequence that begins most like it.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Generic, TypeAlias, TypeVar

import numpy as np

from llamacy._support.arguments import Floats, Ids
from llamacy.context import Context
from llamacy.errors import ContextFullError
from llamacy.model import Model
from llamacy.runtime.batch import BatchArrays, Mask
from llamacy.runtime.executor import never
from llamacy.tasks.prefixes import Prefixes, n_common
from llamacy.tasks.workspace import Workspace, workspace

MOST_SEQUENCES = 64
_STEP_TOKENS = 2048
_STEP_LOGITS = 128  # rows, which bounds the memory of a step's output
_LOOK_AHEAD = 32  # jobs in one step, so that a finished one stays cached for those that wait on it
_NO_IDS, _SEPARATOR = np.empty(0, np.int32), np.array([-1], np.int32)

# A sequence id, the tokens to add to it, and how many of the last ones want logits.
_Part: TypeAlias = tuple[int, Ids, int]


class Job(ABC):
    """Wants the logits of `tokens` from `first_wanted` on, and may then add tokens, up to `length`.

    `encoder_input` is what an encoder-decoder model's encoder is to read.
    """

    def __init__(
        self, tokens: Ids, first_wanted: int, length: int, encoder_input: Ids | None
    ) -> None:
        self.tokens = tokens
        self.first_wanted = first_wanted
        self.length = length
        self.encoder_input = _NO_IDS if encoder_input is None else encoder_input
        self.branches: tuple[int, ...] = ()  # the lengths at which later jobs will part from it

    @property
    def done(self) -> bool:
        return self.first_wanted >= len(self.tokens)

    @abstractmethod
    def take(self, logits: Floats) -> None:
        """Receives some of the wanted rows, in order. `first_wanted` moves past them afterwards."""


_Job = TypeVar("_Job", bound=Job)


def _key(encoder_input: Ids, tokens: Ids) -> Ids:
    """Joins all that a sequence's state depends on, so that sharing is a common start."""
    return np.concatenate([encoder_input, _SEPARATOR, tokens]) if len(encoder_input) else tokens


def _key_of(job: Job, end: int | None = None) -> Ids:
    return _key(job.encoder_input, job.tokens[:end])


def _find_branches(jobs: Sequence[Job]) -> None:
    """Notes where each sorted job must keep its sliding window, for later ones to copy."""
    for job, following in zip(jobs[-2::-1], jobs[:0:-1], strict=True):
        shared = n_common(job.tokens, following.tokens[: following.first_wanted])
        job.branches = (*(length for length in following.branches if length < shared), shared)


class _Batcher(Generic[_Job]):
    def __init__(self, work: Workspace, jobs: Sequence[_Job]) -> None:
        self._work = work
        self._executor, self._native = work.executor, work.executor.native
        # Jobs that begin alike become neighbours.
        jobs = sorted(jobs, key=lambda job: _key_of(job).tobytes())
        if self._executor.frees_windows:
            _find_branches(jobs)
        self.waiting = deque(jobs)
        self.running: dict[int, _Job] = {}  # by sequence id
        n_seq_max = self._executor.params.n_seq_max or MOST_SEQUENCES
        self._seq_ids = range(min(MOST_SEQUENCES, n_seq_max, len(jobs)))
        self._held: dict[int, int] = {}  # each sequence's cached tokens
        self._last_used: dict[int, int] = {}
        self._n_steps = 0

    def step(self) -> list[_Job]:
        """Makes one decode call, and returns the jobs that it finished."""
        self._n_steps += 1
        with self._work.turn():
            if self.waiting and len(self.running) < len(self._seq_ids):
                self._admit()
            try:
                parts, logits = self._decode()
            except ContextFullError:
                # Someone has used the context between two steps.
                for seq_id in self._cached_ids() - self.running.keys():
                    self._native.drop(seq_id)
                parts, logits = self._decode()
        finished, row = [], 0
        for seq_id, tokens, n_wanted in parts:
            job = self.running[seq_id]
            self._held[seq_id] += len(tokens)
            self._last_used[seq_id] = self._n_steps
            if n_wanted:
                job.take(logits[row : row + n_wanted])
                job.first_wanted += n_wanted
                row += n_wanted
            if job.done:
                finished.append(self.running.pop(seq_id))
        return finished

    # ---- What is cached ----

    def _cached_ids(self) -> set[int]:
        ids = np.full(self._native.used()["n_sequences"], -1, np.int32)
        self._native.ids(ids)
        return set(ids.tolist()) - {-1}

    def _exact_tokens(self, seq_id: int, of_encoder: bool = False) -> Ids:
        """Returns the ids at a sequence's start whose state is as a fresh run would leave it."""
        both, n_exact, adapter_hash = self._native.sequence(seq_id, of_encoder)
        ids = np.frombuffer(both, np.int32, len(both) // 8)
        # An encoder's output is exact as a whole or not at all.
        if adapter_hash != self._executor.adapters.hash or (of_encoder and n_exact < len(ids)):
            return _NO_IDS
        return ids[:n_exact]

    def _keep_prefix(self, seq_id: int, job: Job) -> int:
        """Cuts a sequence to what the job can use, and returns that length."""
        usable, adapter_hash = job.tokens[: job.first_wanted], self._executor.adapters.hash
        self._held[seq_id] = self._native.keep_prefix(seq_id, usable, adapter_hash)
        return self._held[seq_id]

    def _unencoded(self) -> list[_Part]:
        return [
            (seq_id, job.encoder_input, 0)
            for seq_id, job in self.running.items()
            if len(job.encoder_input)
            and not np.array_equal(self._exact_tokens(seq_id, True), job.encoder_input)
        ]

    # ---- Decoding ----

    def _decode(self) -> tuple[list[_Part], Floats]:
        """Looks at the cache each time, so tasks that take turns on one context stay right."""
        room, rows = min(_STEP_TOKENS, self._executor.params.n_batch or _STEP_TOKENS), _STEP_LOGITS
        if self._executor.definition.is_encoder_decoder:
            self._encode(room)
        parts = []
        for seq_id, job in self.running.items():
            start = self._keep_prefix(seq_id, job)
            end = min(len(job.tokens), start + room, job.first_wanted + rows)
            if end > start:
                parts.append((seq_id, job.tokens[start:end], max(0, end - job.first_wanted)))
                room, rows = room - (end - start), rows - parts[-1][2]
        batch = BatchArrays.joining(parts)
        if self._executor.frees_windows:
            batch = batch._replace(checkpoints=self._checkpoints(parts))
        return parts, self._work.compute(batch).logits

    def _checkpoints(self, parts: Sequence[_Part]) -> Mask:
        flags: list[bool] = []
        for seq_id, tokens, _ in parts:
            start, branches = self._held[seq_id], self.running[seq_id].branches
            flags += (start + count in branches for count in range(1, len(tokens) + 1))
        return np.array(flags)

    def _encode(self, room: int) -> None:
        parts = self._unencoded()
        for first, end in packed([len(tokens) for _, tokens, _ in parts], room):
            self._work.compute(BatchArrays.joining(parts[first:end]), encoding=True)

    # ---- Starting jobs ----

    def _admit(self) -> None:
        cached = Prefixes(
            {
                i: _key(self._exact_tokens(i, True), self._exact_tokens(i))
                for i in self._cached_ids()
            }
        )
        coming = Prefixes({seq_id: _key_of(job) for seq_id, job in self.running.items()})
        deferred = []
        for _ in range(_LOOK_AHEAD):
            if not self.waiting or len(self.running) == len(self._seq_ids):
                break
            job = self.waiting.popleft()
            key, encoder_part = _key_of(job, job.first_wanted), len(_key_of(job, 0))
            n_shared, donor = cached.best(key)
            # What another job is about to decode is worth a step's wait.
            if coming.best(key)[0] > max(n_shared, encoder_part - 1):
                deferred.append(job)
                continue
            idle = (seq_id for seq_id in self._seq_ids if seq_id not in self.running)
            seq_id = min(idle, key=lambda seq_id: self._last_used.get(seq_id, 0))
            if n_shared >= max(encoder_part, 1):
                self._native.copy(donor, seq_id)
                cached.put(seq_id, key[: encoder_part + self._keep_prefix(seq_id, job)])
            else:
                self._native.drop(seq_id)
                self._held[seq_id] = 0
                cached.discard(seq_id)
            self.running[seq_id] = job
            if not self._make_room(cached):
                deferred.append(self.running.pop(seq_id))
                break
            coming.put(seq_id, _key_of(job))
        self.waiting.extendleft(reversed(deferred))

    def _make_room(self, cached: Prefixes) -> bool:
        """Drops idle sequences, the longest unused first, until the running jobs cannot run out."""
        to_decode = sum(job.length - self._held[seq_id] for seq_id, job in self.running.items())
        to_encode = sum(len(tokens) for _, tokens, _ in self._unencoded())

        def fits() -> bool:
            used = self._native.used()
            most = max(used["n_tokens"] + to_decode, used["n_encoder_tokens"] + to_encode)
            return most <= self._executor.params.n_ctx

        idle = () if fits() else self._cached_ids() - self.running.keys()
        for seq_id in sorted(idle, key=lambda i: (self._last_used.get(i, 0), i)):
            self._native.drop(seq_id)
            cached.discard(seq_id)
            if fits():
                break
        return fits() or len(self.running) == 1


def packed(
    lengths: Sequence[int], most_tokens: int, most_items: int | None = None
) -> Iterator[tuple[int, int]]:
    """Cuts items into ranges that stay within the limits. Each range has at least one item."""
    first, total = 0, 0
    for index, length in enumerate(lengths):
        if index > first and (total + length > most_tokens or index - first == most_items):
            yield first, index
            first, total = index, 0
        total += length
    if lengths:
        yield first, len(lengths)


def run_in(work: Workspace, jobs: Sequence[_Job]) -> Iterator[list[_Job]]:
    """Runs the jobs, and after each step yields those that it finished."""
    work.executor.definition.decoder()
    if not work.context.causal_attn:
        raise ValueError("this task needs a context with causal_attn")
    if needless := [job for job in jobs if job.done]:
        yield needless
    batcher = _Batcher(work, [job for job in jobs if not job.done])
    while batcher.waiting or batcher.running:
        yield batcher.step()


def run_jobs(
    owner: Model | Context, jobs: Sequence[_Job], cancelled: Callable[[], bool] = never
) -> Generator[list[_Job], None, None]:
    """Does what `run_in` does, in a workspace that lasts as long as the jobs."""
    lengths = (max(job.length, len(job.encoder_input)) for job in jobs)
    with workspace(owner, max(lengths, default=1), cancelled) as work:
        yield from run_in(work, jobs)
