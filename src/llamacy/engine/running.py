"""The batch of running requests: who may join it, who must leave it, and its next step."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import NamedTuple

import numpy as np

from llamacy._support.arguments import Floats, Ids
from llamacy._support.cpu import available_memory
from llamacy.engine.drafts import Drafter
from llamacy.engine.mailbox import Ticket
from llamacy.engine.plan import Backlog, Budget, Pace, pack_ranges, plan_step
from llamacy.engine.prefix_cache import Entry, Match, Origin, PrefixCache
from llamacy.engine.probing import Run, Turns, changes_of, keep_prompts_whole, record
from llamacy.engine.request import NO_IDS, DecodingRequest, Draw
from llamacy.engine.step_costs import MAX_ROWS
from llamacy.runtime.adapters import AdapterMixer, Adapters
from llamacy.runtime.batch import BatchArrays, Mask, Output
from llamacy.runtime.executor import NOT_REPRODUCIBLE, Executor, Step

# The most requests' adapters in one step. Each is computed for every row.
MAX_ADAPTERS = 16
# A step has this many tokens, or a micro-batch if that is more. Longer steps are no faster, and
# requests join only between two.
_STEP_TOKENS = 512
# The most rows of logits in one step, which bounds the memory of its output.
_STEP_ROWS = 128


class Limits(NamedTuple):
    """How a scheduler may use its context."""

    n_running: int  # the most requests at once, which take the lowest sequence ids
    spare_ids: range  # where finished sequences are kept
    n_tokens: int  # the most that are cached, unless one request alone needs more


def highest_ids(count: int, n_seq_max: int | None) -> range:
    """Returns the last sequence ids of a context, which its user is least likely to want."""
    end = n_seq_max or 1 << 30
    return range(end - 1, max(0, end - count) - 1, -1)


@dataclass(eq=False, slots=True)
class Member:
    """A running request, with its sequence."""

    ticket: Ticket[DecodingRequest]
    request: DecodingRequest
    adapters: Adapters  # the context's and its own
    entry: Entry
    checkpoints: set[int]  # the lengths at which its sequence may later be cut


class Result(NamedTuple):
    """What a step computed for one member.

    The first of the `drafts` is a guess of the token that will be drawn from `logits`. If that is
    right, then the first row of `later` is what the next step would have computed.
    """

    member: Member
    logits: Floats  # [n_rows, n_vocab]
    drafts: Ids
    later: Floats  # [n_drafts, n_vocab]
    token: int | None = None

    def after_right_draft(self) -> "Result":
        return Result(self.member, self.later[:1], self.drafts[1:], self.later[1:])


class _Part(NamedTuple):
    """What a step decodes for one member: some of its backlog, and then drafts."""

    member: Member
    taken: Backlog
    drafts: Ids

    @property
    def n_tokens(self) -> int:
        return self.taken.n_tokens + len(self.drafts)


class RunningBatch:
    """The running requests, the oldest first."""

    def __init__(self, executor: Executor, limits: Limits) -> None:
        self.cache = PrefixCache(executor, limits.spare_ids)
        self.pace = Pace()
        self.members: list[Member] = []
        self.n_cache_tokens = 0  # as of the start of the latest step
        self._executor, self._limits = executor, limits
        self._mixer = AdapterMixer()
        self._drafter = Drafter(executor)
        self._turns = Turns()
        self._free_tokens = self._free_snapshots = 0  # what the cache has left for drafts
        # Recurrent state does not grow with the tokens, so it has a limit of its own.
        self._recurrent_limit = available_memory() // 4 if executor.recurrent_bytes else 0

    # ---- Joining and leaving ----

    @property
    def has_place(self) -> bool:
        return len(self.members) < self._limits.n_running

    def has_place_for(self, adapters: Adapters) -> bool:
        """Says whether a step can apply a request's own adapters beside those of the members."""
        if not adapters.loras:
            return True
        own = (member.request.adapters for member in self.members)
        return len({each.hash for each in (*own, adapters) if each.loras}) <= MAX_ADAPTERS

    def join(self, ticket: Ticket[DecodingRequest], shared: Adapters) -> Member | None:
        """Starts a request from its longest cached prefix, under the context's `shared` adapters.

        It returns None if a member is about to decode that prefix, since waiting is cheaper.
        """
        request = ticket.request
        adapters = shared.plus(request.adapters)
        is_patched = request.probe and request.probe.patch.by_name
        origin = Origin(
            NOT_REPRODUCIBLE if is_patched else adapters.hash, request.encoder_input.tobytes()
        )
        reusable = request.tokens[: request.first_wanted]
        match = None if request.probe else self.cache.match(origin, reusable)
        if match and not match.ready:
            holder = next(member for member in self.members if member.entry is match.entry)
            holder.checkpoints.add(match.length)
            return None
        taken = {member.entry.seq_id for member in self.members}
        # Going back to its own id displaces nobody else who is about to come back.
        seq_id = next(i for i in chain([request.last_seq_id], count()) if i not in taken)
        entry = self.cache.start(seq_id, origin, request.tokens, request.first_wanted, match)
        request.last_seq_id = entry.seq_id
        checkpoints = _likely_forks(request, match)
        self.members.append(member := Member(ticket, request, adapters, entry, checkpoints))
        return member

    def leave(self, member: Member) -> None:
        """Ends a request's run. Its sequence stays in the cache until the room is needed."""
        self.members.remove(member)
        self._drafter.forget(member.request)
        if member.request.worth_caching and member.entry.origin.adapter_hash != NOT_REPRODUCIBLE:
            self.cache.release(member.entry, member.request.tokens)
        else:
            self.cache.evict(member.entry)
        if not self.members:
            self._mixer = AdapterMixer()

    def clear(self) -> None:
        """Forgets every member. The cache must then be rescanned."""
        self.members, self._mixer = [], AdapterMixer()
        self._drafter.clear()

    def make_room(self) -> list[Member]:
        """Frees the cache until every member's present tokens fit, and returns those who had to go.

        Idle sequences go first, and then the newest members. The oldest always stays.
        """
        dropped: list[Member] = []
        while not self._fits():
            if self.cache.evict_oldest():
                continue
            if len(self.members) <= 1:
                break
            dropped.append(self.members[-1])
            self.leave(self.members[-1])
        return dropped

    def _fits(self) -> bool:
        used = self._executor.native.used()
        n_decoded, n_encoded = used["n_tokens"], used["n_encoder_tokens"]
        self.n_cache_tokens = n_decoded
        for member in self.members:
            n_decoded += len(member.request.tokens) - member.entry.n_cached
            if member.entry.needs_encoding:
                n_encoded += len(member.request.encoder_input)
        self._free_tokens = self._executor.params.n_ctx - n_decoded
        if max(n_decoded, n_encoded) > self._limits.n_tokens:
            return False
        if not (size := self._executor.recurrent_bytes):
            return True
        # A step writes each member's recurrent state afresh, and so will each checkpoint to come.
        n_new = sum(
            1 + sum(length > member.entry.n_cached for length in member.checkpoints)
            for member in self.members
        )
        self._free_snapshots = (self._recurrent_limit - used["recurrent_bytes"]) // size - n_new
        return self._free_snapshots >= 0

    # ---- A step ----

    @property
    def is_streaming(self) -> bool:
        """Whether a reader is waiting on the next step for a token."""
        return any(
            member.request.streamed and len(member.request.tokens) == member.entry.n_cached + 1
            for member in self.members
        )

    def _budget(self) -> Budget:
        params = self._executor.params
        n_tokens = max(_STEP_TOKENS, params.n_ubatch)
        n_tokens = min(n_tokens, params.n_batch or n_tokens)
        n_prompt_tokens = self.pace.n_prompt_tokens if self.is_streaming else n_tokens
        return Budget(n_tokens, n_prompt_tokens, max(_STEP_ROWS, self._limits.n_running))

    def step(self, cancelled: Callable[[], bool]) -> list[Result]:
        """Decodes the members' next tokens. Wrong drafts stay in the cache, to be dropped."""
        budget = self._budget()
        self._encode(budget.n_tokens, cancelled)
        members = self._turns.next_of(self.members)
        backlogs = [_backlog(member) for member in members]
        n_replies = sum(backlog.n_tokens == 1 for backlog in backlogs)
        # A step with a prompt in it has arithmetic enough to hide its reading.
        only_replies = n_replies == len(backlogs) <= budget.n_tokens
        drafts = self._drafts(members, budget, cancelled) if only_replies else {}
        plan = keep_prompts_whole(members, backlogs, plan_step(backlogs, budget))
        parts = [
            _Part(member, taken, drafts.get(member.request, NO_IDS))
            for member, taken in zip(members, plan, strict=True)
            if taken.n_tokens
        ]
        started = time.perf_counter()
        output = self._decode(parts, cancelled)
        seconds = time.perf_counter() - started
        if only_replies:
            self._drafter.record_step(n_replies, len(output.logits), seconds)
        if n_replies:
            n_others = sum(part.taken.n_tokens for part in parts) - n_replies
            self.pace.record(max(n_others, 0), seconds)

        results, row = [], 0
        for member, taken, own in parts:
            member.entry.n_cached += taken.n_tokens
            middle, end = row + taken.n_wanted, row + taken.n_wanted + len(own)
            if taken.n_wanted:
                logits = output.logits
                results.append(Result(member, logits[row:middle], own, logits[middle:end]))
                if output.embeddings is not None:
                    self._drafter.record_hidden(member.request, output.embeddings[row:end])
            row = end
        return results

    def _drafts(
        self, members: list[Member], budget: Budget, cancelled: Callable[[], bool]
    ) -> dict[DecodingRequest, Ids]:
        room = min(min(MAX_ROWS, budget.n_tokens) - len(members), self._free_tokens)
        if self._executor.recurrent_bytes:
            room = min(room, self._free_snapshots)
        if room <= 0 or members[0].request.probe:
            return {}
        return self._drafter.plan([member.request for member in members], room, cancelled)

    def _encode(self, max_tokens: int, cancelled: Callable[[], bool]) -> None:
        """Runs an encoder-decoder model's encoder for the members that have just joined."""
        members = [member for member in self.members if member.entry.needs_encoding]
        lengths = [len(member.request.encoder_input) for member in members]
        for first, end in pack_ranges(lengths, max_tokens):
            some = members[first:end]
            batch = BatchArrays.joining(
                [(member.entry.seq_id, member.request.encoder_input, 0) for member in some]
            )
            batch, adapters = self._mixer.mix(batch, [m.adapters for m in some], lengths[first:end])
            self.cache.run(Step(batch, encoding=True, cancelled=cancelled, adapters=adapters))
            for member in some:
                member.entry.needs_encoding = False

    def _decode(self, parts: Sequence[_Part], cancelled: Callable[[], bool]) -> Output:
        runs = []
        for member, taken, drafts in parts:
            start = member.entry.n_cached
            tokens = member.request.tokens[start : start + taken.n_tokens]
            runs.append((member.entry.seq_id, tokens, taken.n_wanted))
            if len(drafts):
                runs.append((member.entry.seq_id, drafts, len(drafts)))
        batch = BatchArrays.joining(runs)
        if len(runs) > len(parts):
            batch = batch._replace(drafts=_draft_flags(parts))
        if self._executor.needs_checkpoints:
            batch = batch._replace(checkpoints=_checkpoint_flags(parts))
        batch, adapters = self._mixer.mix(
            batch, [part.member.adapters for part in parts], [part.n_tokens for part in parts]
        )
        hidden = self._drafter.needs_hidden(member.request for member in self.members)
        step = Step(batch, cancelled=cancelled, adapters=adapters, hidden=hidden or None)
        if not (probe := parts[0].member.request.probe):
            return self.cache.run(step)
        probed = [
            Run(part.member.request, part.member.entry.n_cached, part.n_tokens) for part in parts
        ]
        output = self.cache.run(step._replace(capture=probe.kind[0], patch=changes_of(probed)))
        record(probed, output.activations)
        return output

    def with_tokens(self, results: list[Result], cancelled: Callable[[], bool]) -> list[Result]:
        """Draws a token for each result whose request samples, all in one native call."""
        draws: dict[int, Draw] = {}
        for index, (member, logits, *_) in enumerate(results):
            try:
                if draw := member.request.draw_from(logits):
                    draws[index] = draw
            except Exception as error:
                member.request.error = error.with_traceback(None)
        if draws:
            call = self._executor.new_call(len(draws), cancelled=cancelled)
            tokens = self._executor.sampler.draw(list(draws.values()), call)
            for index, token in zip(draws, tokens, strict=True):
                results[index] = Result(*results[index][:-1], token)
        return results


def _backlog(member: Member) -> Backlog:
    length = len(member.request.tokens)
    return Backlog(length - member.entry.n_cached, length - member.request.first_wanted)


def _likely_forks(request: DecodingRequest, match: Match | None) -> set[int]:
    """Returns the lengths at which other requests may want to copy this one."""
    # The same prompt may come again, and then needs its last token decoded for the logits.
    lengths = {*request.fork_lengths, request.n_history, request.first_wanted}
    return lengths | {match.length} if match else lengths


def _checkpoint_flags(parts: Sequence[_Part]) -> Mask:
    flags, row = np.zeros(sum(part.n_tokens for part in parts), np.bool_), 0
    for part in parts:
        for length in part.member.checkpoints:
            if 0 < (offset := length - part.member.entry.n_cached) <= part.taken.n_tokens:
                flags[row + offset - 1] = True
        row += part.n_tokens
    return flags


def _draft_flags(parts: Sequence[_Part]) -> Mask:
    flags = b"".join([bytes(part.taken.n_tokens) + b"\1" * len(part.drafts) for part in parts])
    return np.frombuffer(flags, np.bool_)
