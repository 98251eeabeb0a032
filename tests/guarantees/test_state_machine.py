"""Any mix of calls leaves each sequence as a fresh context would have it."""

import functools
import itertools

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import llamacy
from llamacy import Batch, Context

from reference import families
from reference.mixed_layers import RECURRENT
from support import assert_same_bits, some_tokens

IDS = range(4)
SEQ_IDS = st.sampled_from(IDS)
LENGTHS = st.sampled_from([1, 2, 9, 31, 32, 33, 70])


def n_distinct(sequences):
    return len({serial for tokens in sequences for serial, _ in tokens})


class Machine(RuleBasedStateMachine):
    """A sequence is modelled as a list of (serial, token). Copies keep their serials."""

    n_replays = 0  # over all machines

    def __init__(self, model, kv_type, n_ctx, swa_full=True, n_threads=1):
        super().__init__()
        self.n_ctx = n_ctx
        self.options = {"kv_type": kv_type, "n_threads": 1}
        self.context = Context(model, n_ctx=n_ctx, n_ubatch=40, swa_full=swa_full, **self.options)
        self.context.n_threads = self.context.n_threads_batch = n_threads
        self.sequences = {seq_id: [] for seq_id in IDS}
        self.serials = itertools.count()
        self.saved = []

    def fresh_logits(self, tokens):
        return Context(self.context.model, **self.options).decode(tokens).logits[0]

    def fails(self, error, call):
        before = self.context.get_state()
        with pytest.raises(error):
            call()
        assert self.context.get_state() == before

    @rule(parts=st.dictionaries(SEQ_IDS, LENGTHS, min_size=1), seed=st.integers(0, 99))
    def decode(self, parts, seed):
        seq_ids = [seq_id for seq_id, length in parts.items() for _ in range(length)]
        tokens = some_tokens(len(seq_ids), seed=seed).tolist()
        batch = Batch(tokens, seq_id=seq_ids)
        if n_distinct(self.sequences.values()) + len(batch) > self.n_ctx:
            self.fails(llamacy.ContextFullError, lambda: self.context.decode(batch))
            return
        logits = self.context.decode(batch).logits
        for seq_id, token in zip(seq_ids, tokens, strict=True):
            self.sequences[seq_id].append((next(self.serials), token))
        for seq_id, row in zip(parts, logits, strict=True):
            assert_same_bits(row, self.fresh_logits([token for _, token in self.sequences[seq_id]]))

    @rule(seq_id=SEQ_IDS, length=LENGTHS, late=st.booleans())
    def abort(self, seq_id, length, late):
        def interrupt(*arguments):
            raise KeyboardInterrupt

        with pytest.MonkeyPatch.context() as patch:
            if late:
                patch.setattr("llamacy.runtime.executor.Output", interrupt)
            else:
                self.context.set_abort_callback(lambda: True)
            errors = (KeyboardInterrupt if late else llamacy.AbortedError, llamacy.ContextFullError)
            self.fails(errors, lambda: self.context.decode(Batch([5] * length, seq_id=seq_id)))
        self.context.set_abort_callback(None)

    @rule(source=SEQ_IDS, destination=SEQ_IDS)
    def copy(self, source, destination):
        self.context.memory.copy(source, destination)
        self.sequences[destination] = list(self.sequences[source])

    @rule(seq_id=SEQ_IDS, count=LENGTHS)
    def remove_tail(self, seq_id, count):
        del self.sequences[seq_id][-count:]
        ran = []
        self.context.set_abort_callback(lambda: ran.append(True))
        self.context.memory.remove(seq_id, len(self.sequences[seq_id]))
        self.context.set_abort_callback(None)
        Machine.n_replays += bool(ran)

    @rule(seq_id=SEQ_IDS, fork=SEQ_IDS, count=st.sampled_from([17, 50, 70]), stop=st.booleans())
    def go_far_and_roll_back(self, seq_id, fork, count, stop):
        self.decode({seq_id: 120}, count)
        self.copy(seq_id, fork)
        if stop:
            self.abort_a_removal(fork, count)
        self.remove_tail(fork, count)

    @rule(seq_id=SEQ_IDS, count=LENGTHS)
    def abort_a_removal(self, seq_id, count):
        """A removal can be stopped only while it decodes tokens again."""
        self.context.set_abort_callback(lambda: True)
        before = self.context.get_state()
        try:
            self.context.memory.remove(seq_id, len(self.sequences[seq_id][:-count]))
            del self.sequences[seq_id][-count:]
        except llamacy.AbortedError:
            assert self.context.get_state() == before
        self.context.set_abort_callback(None)

    @rule(seq_id=SEQ_IDS)
    def keep(self, seq_id):
        self.context.memory.keep(seq_id)
        self.sequences = {i: tokens if i == seq_id else [] for i, tokens in self.sequences.items()}

    @rule()
    def defrag(self):
        self.context.memory.defrag()

    @rule(seq_id=st.none() | SEQ_IDS)
    def save(self, seq_id):
        data = self.context.get_state(seq_id)
        assert len(data) == self.context.state_size(seq_id)
        chosen = IDS if seq_id is None else [seq_id]
        self.saved.append((data, seq_id is None, [list(self.sequences[i]) for i in chosen]))

    @rule(which=st.integers(0, 99), destination=SEQ_IDS)
    def load(self, which, destination):
        if not self.saved:
            return
        data, whole, sequences = self.saved[which % len(self.saved)]
        batch = next(self.serials)
        loaded = [[((batch, serial), token) for serial, token in each] for each in sequences]
        after = dict(enumerate(loaded)) if whole else self.sequences | {destination: loaded[0]}
        load = functools.partial(self.context.set_state, data, None if whole else destination)
        if n_distinct(after.values()) > self.n_ctx:
            self.fails(llamacy.ContextFullError, load)
        else:
            load()
            self.sequences = after

    @invariant()
    def every_sequence_goes_on_as_a_fresh_one(self):
        memory = self.context.memory
        assert memory.n_used == n_distinct(self.sequences.values())
        for seq_id, entries in self.sequences.items():
            tokens = [token for _, token in entries]
            assert memory.tokens(seq_id).tolist() == tokens
            assert memory.positions(seq_id).tolist() == list(range(len(tokens)))
            if tokens and memory.n_used < self.n_ctx:
                # On a copy, so that the sequence's own pages stay shared as they were.
                memory.copy(seq_id, 9)
                logits = self.context.decode(Batch([7], seq_id=9)).logits[0]
                memory.remove(9)
                assert_same_bits(logits, self.fresh_logits([*tokens, 7]))


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_any_mix_of_calls(model, kv_type):
    options = settings(max_examples=40, stateful_step_count=40)
    run_state_machine_as_test(lambda: Machine(model, kv_type, 200), settings=options)


@pytest.mark.parametrize(("name", "window"), [("gemma3", 12), ("gemma2", 40), ("mistral", 1)])
def test_with_windows_that_free_their_pages(tmp_path, name, window):
    path = families.write_family(tmp_path / "m.gguf", name, attention__sliding_window=window)
    model, before = llamacy.Model(path), Machine.n_replays
    options = settings(max_examples=25, stateful_step_count=40)
    run_state_machine_as_test(lambda: Machine(model, "f16", 500, swa_full=False), settings=options)
    assert Machine.n_replays > before + 20, "it seldom rolled back past the window"


@pytest.mark.parametrize("name", RECURRENT)
def test_with_recurrent_layers(tmp_path, name):
    model, before = (
        llamacy.Model(families.write_family(tmp_path / "m.gguf", name)),
        Machine.n_replays,
    )
    options, threads = (
        settings(max_examples=16, stateful_step_count=40),
        itertools.cycle([1, 2, 3, 4]),
    )
    run_state_machine_as_test(
        lambda: Machine(model, "f16", 500, swa_full=False, n_threads=next(threads)),
        settings=options,
    )
    assert Machine.n_replays > before + 20, "it seldom rolled back between checkpoints"
