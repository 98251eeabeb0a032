"""Continuous batching: many jobs go through one context, each in a sequence of its own.

A job starts when a sequence is free and the KV cache has room for the job at its longest, so no job
is ever preempted. It starts from a copy of the cached sequence that shares its longest prefix.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import pairwise
from typing import Generic, TypeAlias, TypeVar

import numpy as np

from llamacy._support.arguments import Floats, Ids
from llamacy.context import Context
from llamacy.errors import ContextFullError
from llamacy.model import Model
from llamacy.runtime.batch import BatchArrays, Mask
from llamacy.runtime.executor import never
from llamacy.tasks.prefixes import PrefixIndex, common_prefix_length
from llamacy.tasks.workspace import Workspace, workspace

MAX_SEQUENCES = 64
_STEP_TOKENS = 2048
# The most rows of logits in one step, which bounds the memory of its output.
_STEP_LOGITS = 128
# The most waiting jobs that one step considers. With few, a finished job is still cached when the
# jobs that share its prefix start.
_LOOK_AHEAD = 32
_NO_IDS, _SEPARATOR = np.empty(0, np.int32), np.array([-1], np.int32)

# One sequence's part of a batch: its id, its new tokens, and how many of the last want logits.
_Part: TypeAlias = tuple[int, Ids, int]


class Job(ABC):
    """A sequence to decode, which consumes logits and may append tokens in response.

    Args:
        tokens: The token ids so far, `[n_tokens]`.
        first_wanted: The index of the first token whose logits the job still needs.
        max_length: The most tokens that the job may ever have in the cache.
        encoder_input: The token ids for the encoder of an encoder-decoder model, or None.
    """

    def __init__(
        self, tokens: Ids, first_wanted: int, max_length: int, encoder_input: Ids | None
    ) -> None:
        self.tokens = tokens
        self.first_wanted = first_wanted
        self.max_length = max_length
        self.encoder_input = _NO_IDS if encoder_input is None else encoder_input
        # The lengths of the prefixes that later jobs will copy from this one.
        self.fork_lengths: tuple[int, ...] = ()

    @property
    def done(self) -> bool:
        return self.first_wanted >= len(self.tokens)

    @abstractmethod
    def consume(self, logits: Floats) -> None:
        """Receives the next wanted logits, `[n_rows, n_vocab]`.

        The caller advances `first_wanted` past those rows afterwards.
        """


_Job = TypeVar("_Job", bound=Job)


def _cache_key(encoder_input: Ids, tokens: Ids) -> Ids:
    """Joins the ids that a sequence's state depends on, so that equal prefixes have equal state."""
    return np.concatenate([encoder_input, _SEPARATOR, tokens]) if len(encoder_input) else tokens


def _job_key(job: Job, end: int | None = None) -> Ids:
    return _cache_key(job.encoder_input, job.tokens[:end])


def _largest_branch_last(jobs: Sequence[_Job]) -> list[_Job]:
    """Reorders sorted jobs so that, wherever they part, the branch with the most jobs goes last.

    A fork needs its checkpoint until its last branch starts. In this order a job holds at most
    log2(n_jobs) of them, where a long text with many short branches could need one for each.
    """
    n_shared = np.array([common_prefix_length(a.tokens, b.tokens) for a, b in pairwise(jobs)])
    ordered: list[_Job] = []
    branches = [(0, len(jobs))]
    while branches:
        first, end = branches.pop()
        if end - first <= 1:
            ordered += jobs[first:end]
            continue
        within = n_shared[first : end - 1]
        cuts = first + 1 + np.flatnonzero(within == within.min())
        parts = sorted(pairwise([first, *cuts.tolist(), end]), key=lambda part: part[1] - part[0])
        branches += reversed(parts)
    return ordered


def _find_fork_lengths(jobs: Sequence[Job]) -> None:
    """Notes where each job must checkpoint its sliding window, for later jobs to copy."""
    for job, following in reversed(list(pairwise(jobs))):
        n_shared = common_prefix_length(job.tokens, following.tokens[: following.first_wanted])
        inherited = [length for length in following.fork_lengths if length < n_shared]
        job.fork_lengths = (*inherited, n_shared)


class _Batcher(Generic[_Job]):
    """Schedules jobs onto a context's sequences, and decodes all the running ones in each step."""

    def __init__(self, work: Workspace, jobs: Sequence[_Job]) -> None:
        self._work = work
        self._executor, self._native = work.executor, work.executor.native
        # Sorting makes neighbours of the jobs that share a prefix.
        jobs = sorted(jobs, key=lambda job: _job_key(job).tobytes())
        if self._executor.frees_windows:
            jobs = _largest_branch_last(jobs)
            _find_fork_lengths(jobs)
        self.waiting = deque(jobs)
        self.running: dict[int, _Job] = {}  # by sequence id
        n_seq_max = self._executor.params.n_seq_max or MAX_SEQUENCES
        self._seq_ids = range(min(MAX_SEQUENCES, n_seq_max, len(jobs)))
        self._n_cached: dict[int, int] = {}  # the number of cached tokens, by sequence id
        self._last_used: dict[int, int] = {}  # the number of the step, by sequence id
        self._n_steps = 0

    def step(self) -> list[_Job]:
        """Makes one decode call, and returns the jobs that it finished."""
        self._n_steps += 1
        with self._work.lock():
            if self.waiting and len(self.running) < len(self._seq_ids):
                self._admit()
            try:
                parts, logits = self._decode()
            except ContextFullError:
                # Other code filled the cache between two steps, so every idle sequence must go.
                for seq_id in self._cached_ids() - self.running.keys():
                    self._native.drop(seq_id)
                parts, logits = self._decode()
        finished, row = [], 0
        for seq_id, tokens, n_wanted in parts:
            job = self.running[seq_id]
            self._n_cached[seq_id] += len(tokens)
            self._last_used[seq_id] = self._n_steps
            if n_wanted:
                job.consume(logits[row : row + n_wanted])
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
        """Returns the longest prefix of a sequence whose state equals that of a fresh run."""
        ids_and_positions, n_exact, adapter_hash = self._native.sequence(seq_id, of_encoder)
        ids = np.frombuffer(ids_and_positions, np.int32, len(ids_and_positions) // 8)
        # An encoder's output is exact as a whole or not at all.
        if adapter_hash != self._executor.adapters.hash or (of_encoder and n_exact < len(ids)):
            return _NO_IDS
        return ids[:n_exact]

    def _keep_prefix(self, seq_id: int, job: Job) -> int:
        """Cuts a sequence back to the prefix that the job can reuse, and returns its length."""
        usable, adapter_hash = job.tokens[: job.first_wanted], self._executor.adapters.hash
        self._n_cached[seq_id] = self._native.keep_prefix(seq_id, usable, adapter_hash)
        return self._n_cached[seq_id]

    def _parts_to_encode(self) -> list[_Part]:
        return [
            (seq_id, job.encoder_input, 0)
            for seq_id, job in self.running.items()
            if len(job.encoder_input)
            and not np.array_equal(self._exact_tokens(seq_id, of_encoder=True), job.encoder_input)
        ]

    # ---- Decoding ----

    def _decode(self) -> tuple[list[_Part], Floats]:
        """Decodes the running jobs' next tokens, and returns the batch's parts and its logits.

        It checks what is cached every time, because other tasks may use the context between steps.
        """
        token_budget = min(_STEP_TOKENS, self._executor.params.n_batch or _STEP_TOKENS)
        row_budget = _STEP_LOGITS
        if self._executor.definition.is_encoder_decoder:
            self._encode(token_budget)
        parts = []
        for seq_id, job in self.running.items():
            start = self._keep_prefix(seq_id, job)
            end = min(len(job.tokens), start + token_budget, job.first_wanted + row_budget)
            if end > start:
                n_wanted = max(0, end - job.first_wanted)
                parts.append((seq_id, job.tokens[start:end], n_wanted))
                token_budget -= end - start
                row_budget -= n_wanted
        batch = BatchArrays.joining(parts)
        if self._executor.frees_windows:
            batch = batch._replace(checkpoints=self._checkpoints(parts))
        return parts, self._work.compute(batch).logits

    def _checkpoints(self, parts: Sequence[_Part]) -> Mask:
        """Flags the tokens of the batch that end a prefix which a later job will copy."""
        flags: list[bool] = []
        for seq_id, tokens, _ in parts:
            start, fork_lengths = self._n_cached[seq_id], self.running[seq_id].fork_lengths
            flags += (start + count in fork_lengths for count in range(1, len(tokens) + 1))
        return np.array(flags)

    def _encode(self, token_budget: int) -> None:
        parts = self._parts_to_encode()
        for first, end in pack_ranges([len(tokens) for _, tokens, _ in parts], token_budget):
            self._work.compute(BatchArrays.joining(parts[first:end]), encoding=True)

    # ---- Starting jobs ----

    def _admit(self) -> None:
        """Starts waiting jobs in idle sequences, each from its longest cached prefix."""
        cached = PrefixIndex(
            {
                i: _cache_key(self._exact_tokens(i, of_encoder=True), self._exact_tokens(i))
                for i in self._cached_ids()
            }
        )
        in_flight = PrefixIndex({seq_id: _job_key(job) for seq_id, job in self.running.items()})
        deferred = []
        for _ in range(_LOOK_AHEAD):
            if not self.waiting or len(self.running) == len(self._seq_ids):
                break
            job = self.waiting.popleft()
            key, n_encoder = _job_key(job, job.first_wanted), len(_job_key(job, 0))
            n_shared, match_id = cached.longest_match(key)
            # If a running job is about to decode a longer prefix, waiting to copy it is cheaper.
            if in_flight.longest_match(key)[0] > max(n_shared, n_encoder - 1):
                deferred.append(job)
                continue
            idle = (seq_id for seq_id in self._seq_ids if seq_id not in self.running)
            seq_id = min(idle, key=lambda seq_id: self._last_used.get(seq_id, 0))
            if n_shared >= max(n_encoder, 1):
                self._native.copy(match_id, seq_id)
                cached.put(seq_id, key[: n_encoder + self._keep_prefix(seq_id, job)])
            else:
                self._native.drop(seq_id)
                self._n_cached[seq_id] = 0
                cached.discard(seq_id)
            self.running[seq_id] = job
            if not self._make_room(cached):
                deferred.append(self.running.pop(seq_id))
                break
            in_flight.put(seq_id, _job_key(job))
        self.waiting.extendleft(reversed(deferred))

    def _make_room(self, cached: PrefixIndex) -> bool:
        """Evicts idle sequences, least recently used first, until the running jobs are sure to fit.

        Returns whether the newest job may start. A job that runs alone always may.
        """
        to_decode = sum(
            job.max_length - self._n_cached[seq_id] for seq_id, job in self.running.items()
        )
        to_encode = sum(len(tokens) for _, tokens, _ in self._parts_to_encode())

        def fits() -> bool:
            used = self._native.used()
            needed = max(used["n_tokens"] + to_decode, used["n_encoder_tokens"] + to_encode)
            return needed <= self._executor.params.n_ctx

        idle = () if fits() else self._cached_ids() - self.running.keys()
        for seq_id in sorted(idle, key=lambda i: (self._last_used.get(i, 0), i)):
            self._native.drop(seq_id)
            cached.discard(seq_id)
            if fits():
                break
        return fits() or len(self.running) == 1


def pack_ranges(
    lengths: Sequence[int], max_tokens: int, max_items: int | None = None
) -> Iterator[tuple[int, int]]:
    """Yields `(first, end)` ranges of consecutive items that stay within the limits.

    An item that is over `max_tokens` by itself gets a range of its own.
    """
    first, total = 0, 0
    for index, length in enumerate(lengths):
        if index > first and (total + length > max_tokens or index - first == max_items):
            yield first, index
            first, total = index, 0
        total += length
    if lengths:
        yield first, len(lengths)


def run_in(work: Workspace, jobs: Sequence[_Job]) -> Iterator[list[_Job]]:
    """Runs the jobs, and after each step yields those that it finished."""
    work.executor.definition.decoder()  # raises if the model gives no logits
    if not work.context.causal_attn:
        raise ValueError("this task needs a context with causal_attn")
    if already_done := [job for job in jobs if job.done]:
        yield already_done
    batcher = _Batcher(work, [job for job in jobs if not job.done])
    while batcher.waiting or batcher.running:
        yield batcher.step()


def run_jobs(
    m: Model | Context, jobs: Sequence[_Job], cancelled: Callable[[], bool] = never
) -> Generator[list[_Job], None, None]:
    """Runs the jobs as `run_in` does, in a workspace that lasts until they finish."""
    lengths = (max(job.max_length, len(job.encoder_input)) for job in jobs)
    with workspace(m, max(lengths, default=1), cancelled) as work:
        yield from run_in(work, jobs)
