"""The sequences of a context, indexed by their tokens and kept until their room is needed."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from llamacy._support.arguments import Ids
from llamacy.engine.prefix_tree import PrefixTree
from llamacy.engine.request import NO_IDS
from llamacy.runtime.batch import Output
from llamacy.runtime.executor import NOT_REPRODUCIBLE, Executor, Step


class Origin(NamedTuple):
    """All that a sequence's state depends on, besides its tokens."""

    adapter_hash: int
    encoder_input: bytes


@dataclass(eq=False, slots=True)
class Entry:
    """A sequence. While its request runs, it may not hold all of `tokens` yet, or may hold more."""

    seq_id: int
    origin: Origin
    tokens: Ids  # what it is filed under
    n_cached: int
    needs_encoding: bool = False


class Match(NamedTuple):
    """The entry that shares the longest prefix with a prompt, and that prefix's length."""

    entry: Entry
    length: int

    @property
    def ready(self) -> bool:
        """Whether the prefix has been decoded, so that it can be copied now."""
        return self.entry.n_cached >= self.length and not self.entry.needs_encoding


class PrefixCache:
    """Makes every change to a context's sequences, and so can tell when other code has made one.

    An entry is running or idle. An idle one whose id a request needs moves to one of `spare_ids`.
    """

    def __init__(self, executor: Executor, spare_ids: range) -> None:
        self._executor, self._native = executor, executor.native
        self._spare_ids = spare_ids
        self._entries: dict[int, Entry] = {}  # by sequence id
        self._idle: dict[Entry, None] = {}  # the least recently used first
        self._trees: dict[Origin, PrefixTree[Entry]] = {}
        self._n_changes = 0  # what the context's count is, unless other code has changed it

    # ---- Following the context ----

    @property
    def stale(self) -> bool:
        return self._native.n_changes != self._n_changes

    def rescan(self) -> None:
        """Reads the context's sequences afresh. They all become idle."""
        self._n_changes = self._native.n_changes
        age = {entry.seq_id: i for i, entry in enumerate([*self._idle, *self._running()])}
        self._entries, self._idle, self._trees = {}, {}, {}
        for seq_id in sorted(self._held_ids(), key=lambda seq_id: age.get(seq_id, len(age))):
            origin, tokens = self._read(seq_id)
            self._file(entry := Entry(seq_id, origin, tokens, len(tokens)))
            self._idle[entry] = None

    def _running(self) -> list[Entry]:
        return [entry for entry in self._entries.values() if entry not in self._idle]

    def _held_ids(self) -> set[int]:
        ids = np.full(self._native.used()["n_sequences"], -1, np.int32)
        self._native.ids(ids)
        return set(ids.tolist()) - {-1}

    def _read(self, seq_id: int) -> tuple[Origin, Ids]:
        """Returns a sequence's origin, and the prefix whose state equals that of a fresh run."""
        both, n_exact, adapter_hash = self._native.sequence(seq_id)
        tokens = np.frombuffer(both, np.int32, n_exact)
        encoded, n_encoded, encoder_hash = self._native.sequence(seq_id, True)
        if not encoded:
            return Origin(adapter_hash, b""), tokens
        # An encoder's output is exact as a whole or not at all. A sequence has 8 bytes a token.
        origin = Origin(
            encoder_hash if 8 * n_encoded == len(encoded) else 0, bytes(encoded[: 4 * n_encoded])
        )
        return origin, tokens if adapter_hash == encoder_hash else NO_IDS

    def run(self, step: Step) -> Output:
        self._n_changes += 1
        return self._executor.run(step)

    def _drop(self, seq_id: int) -> None:
        self._n_changes += 1
        self._native.drop(seq_id)

    def _copy(self, source: int, target: int) -> None:
        self._n_changes += 1
        self._native.copy(source, target)

    # ---- The index ----

    def _file(self, entry: Entry) -> None:
        self._entries[entry.seq_id] = entry
        if entry.origin not in self._trees:
            self._trees[entry.origin] = PrefixTree()
        self._trees[entry.origin].add(entry, entry.tokens)

    def _forget(self, entry: Entry) -> None:
        del self._entries[entry.seq_id]
        self._idle.pop(entry, None)
        tree = self._trees[entry.origin]
        tree.remove(entry, entry.tokens)
        if not tree:
            del self._trees[entry.origin]

    def match(self, origin: Origin, tokens: Ids) -> Match | None:
        """Finds the newest entry that shares the most with these tokens, if any shares anything."""
        if origin not in self._trees:
            return None
        length, entry = self._trees[origin].longest_match(tokens)
        return Match(entry, length) if length or origin.encoder_input else None

    # ---- A request's sequence ----

    def start(
        self, seq_id: int, origin: Origin, tokens: Ids, n_reusable: int, match: Match | None
    ) -> Entry:
        """Starts a running entry, with `seq_id` if it can, from a copy of a ready match.

        The match is for the first `n_reusable` tokens. The entry may get fewer, where the state
        cannot be cut at that length.
        """
        source_id = match.entry.seq_id if match else None
        self._executor.set_aside.discard(seq_id)
        if occupant := self._entries.get(seq_id):
            if match and match.entry is occupant and match.length == len(occupant.tokens):
                self._forget(occupant)  # The new entry has all of it.
            else:
                seq_id = self._vacate(occupant, source_id)
        entry = Entry(seq_id, origin, tokens, 0, bool(origin.encoder_input) and not match)
        if source_id is None:
            self._drop(seq_id)
        else:
            if source_id != seq_id:
                self._copy(source_id, seq_id)
            self._n_changes += 1
            entry.n_cached = self._native.keep_prefix(
                seq_id, tokens[:n_reusable], origin.adapter_hash
            )
        self._file(entry)
        return entry

    def _vacate(self, occupant: Entry, source_id: int | None) -> int:
        """Moves an idle entry to a spare id, and returns the id that is now free.

        If no spare id is free, the least recently used entry makes way.
        """
        seq_id = occupant.seq_id
        spare_id = next((i for i in self._spare_ids if i not in self._entries), None)
        if spare_id is None:
            oldest = next(e for e in self._idle if e is occupant or e.seq_id in self._spare_ids)
            self._forget(oldest)
            spare_id = oldest.seq_id
            if spare_id in (seq_id, source_id):
                return spare_id
        self._executor.set_aside.add(spare_id)
        self._copy(seq_id, spare_id)
        self._entries[spare_id] = self._entries.pop(seq_id)
        occupant.seq_id = spare_id
        return seq_id

    def drop_drafts(self, entry: Entry) -> None:
        """Cuts a running entry's sequence back to `n_cached`, after a step with drafts."""
        self._n_changes += 1
        entry.n_cached = self._native.rewind(entry.seq_id, entry.n_cached)

    def release(self, entry: Entry, tokens: Ids) -> None:
        """Makes a running entry idle, filed under as many of its request's tokens as it holds."""
        self._forget(entry)
        if entry.needs_encoding or not (entry.n_cached or entry.origin.encoder_input):
            return  # The context holds nothing under its id.
        entry.tokens = tokens[: entry.n_cached].copy()
        self._file(entry)
        self._idle[entry] = None

    def evict(self, entry: Entry) -> None:
        self._forget(entry)
        self._drop(entry.seq_id)

    def evict_oldest(self) -> bool:
        """Drops the least recently used idle entry, and returns whether there was one."""
        oldest = next(iter(self._idle), None)
        if oldest:
            self.evict(oldest)
        return oldest is not None

    def check(self, running: dict[Entry, Ids]) -> None:
        """Asserts that the index agrees with the context, given the running entries' tokens."""
        assert set(self._running()) == set(running), "the running entries are not the requests'"
        assert self._held_ids() <= self._entries.keys(), "a sequence has no entry"
        filed = [
            (origin, *each) for origin, tree in self._trees.items() for each in tree.contents()
        ]
        assert len(filed) == len(self._entries) == len(self._idle) + len(running)
        for origin, entry, tokens in filed:
            assert self._entries[entry.seq_id] is entry, "an entry is under the wrong id"
            assert origin == entry.origin, "an entry is in the wrong tree"
            assert np.array_equal(tokens, entry.tokens), "an entry is under the wrong tokens"
            if origin.adapter_hash == NOT_REPRODUCIBLE:
                continue  # The context does not vouch for patched tokens.
            held_origin, held = self._read(entry.seq_id)
            expected = running.get(entry, tokens)[: entry.n_cached]
            assert np.array_equal(held, expected), "a sequence holds other tokens"
            is_empty = len(held) == 0 and not held_origin.encoder_input
            assert is_empty or held_origin == origin, "a sequence has another origin"
