"""Each of the engine's allocations fails in turn. test_allocation.py runs these."""

import ctypes
import gc
import itertools
import os
from pathlib import Path

import numpy as np
import pytest

import llamacy
from llamacy import Batch, Context, LoRA, Model, Trainer
from llamacy import tensor as lt

from reference import families, tiny
from support import some_tokens

start, end, n_allowed, n_blocks, n_mapped_bytes = (
    ctypes.c_long.in_dll(ctypes.CDLL(os.environ["LD_PRELOAD"]), name)
    for name in ("code_start", "code_end", "n_allowed", "n_blocks", "n_mapped_bytes")
)
for line in Path("/proc/self/maps").read_text().splitlines():
    if " r-xp " in line and line.endswith(os.path.realpath(llamacy._native.__file__)):
        start.value, end.value = (int(each, 16) for each in line.split()[0].split("-"))


def held():
    return n_blocks.value, n_mapped_bytes.value, llamacy.live_objects()


def each_failing(prepare, call, look):
    """Runs `call` on a new subject from `prepare`, with each of its allocations failing in turn.

    `look` observes the subject. A failure must leave that as it was, and a second try must then
    give the usual result.
    """

    def attempt(count):
        subject = prepare()
        before = look(subject)
        n_allowed.value = count
        try:
            call(subject)
            return look_after(subject)
        except MemoryError:
            assert n_allowed.value < 0
            assert look(subject) == before
            call(subject)
            return look_after(subject)

    def look_after(subject):
        failed, n_allowed.value = n_allowed.value < 0, -1
        return look(subject), failed

    expected, _ = attempt(-1)
    gc.collect()
    at_first = held()
    for count in itertools.count():
        result, failed = attempt(count)
        assert (result, held()) == (expected, at_first), count
        if not failed:
            break
    assert count > 0


def filled(model):
    context = Context(model, n_ubatch=20, n_threads=2)
    if model.decoder_start_id is not None:
        context.encode(Batch.from_sequences([range(5), range(40)]))
    context.decode(Batch.from_sequences([some_tokens(40), [3]]))
    context.memory.copy(0, 2)
    return context


def state_and_next_logits(context):
    context.memory.copy(0, 9)
    logits = context.decode(Batch([1], seq_id=9)).logits
    context.memory.remove(9)
    return context.get_state(), logits.tobytes()


def with_more_threads(context):
    context.n_threads_batch = 4
    context.decode([1, 2])


CALLS = {
    "decode": lambda c: c.decode(Batch.from_sequences([range(30), [1], [2], range(70)])),
    "threads": with_more_threads,
    "copy": lambda c: c.memory.copy(0, 5),
    "remove": lambda c: c.memory.remove(2, 3, 9),
    "shift": lambda c: c.memory.shift(2, 10, None, 5),
    "divide": lambda c: c.memory.divide(0, 0, None, 2),
    "defrag": lambda c: c.memory.defrag(),
    "state": lambda c: c.set_state(c.get_state()),
    "one state": lambda c: c.set_state(c.get_state(0), 1),
    "warmup": lambda c: c.warmup(),
    "lora": lambda c: c.set_lora(LoRA.new(c.model, targets="blk.0.ffn_up.*")),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_contexts_calls(model, name):
    each_failing(lambda: filled(model), CALLS[name], state_and_next_logits)


@pytest.mark.parametrize("name", ["decode", "copy", "state", "encode"])
def test_with_an_encoder(t5_path, name):
    model, call = Model(t5_path), CALLS.get(name, lambda c: c.encode(range(50)))
    if name == "decode":
        call = lambda c: c.decode(Batch.from_sequences([range(30), [1], [2]]))  # noqa: E731
    each_failing(lambda: filled(model), call, state_and_next_logits)


WINDOW_CALLS = CALLS | {
    "decode": lambda c: c.decode(range(100)),
    "remove": lambda c: c.memory.remove(2, 30, 120),
    "cut": lambda c: c.memory.remove(2, 60),
}


@pytest.mark.parametrize("name", ["decode", "copy", "remove", "cut", "state"])
def test_with_windows_that_free_their_pages(tmp_path, name):
    model = Model(families.write_family(tmp_path / "m.gguf", "gemma2", attention__sliding_window=9))

    def prepare():
        context = Context(model, n_ubatch=50, n_threads=1, swa_full=False)
        context.decode(some_tokens(130))
        context.memory.copy(0, 2)
        return context

    each_failing(prepare, WINDOW_CALLS[name], state_and_next_logits)


@pytest.mark.parametrize("name", ["decode", "copy", "cut", "state", "one state"])
def test_with_recurrent_layers(tmp_path, name):
    model = Model(families.write_family(tmp_path / "m.gguf", "qwen35"))
    call = CALLS.get(name, lambda c: c.memory.remove(2, 30))
    each_failing(lambda: filled(model), call, state_and_next_logits)


def test_a_step_of_training(model, tmp_path):
    def look(trainer):
        trainer.save_checkpoint(tmp_path / "checkpoint")
        return (tmp_path / "checkpoint").read_bytes()

    each_failing(lambda: Trainer(model, n_ctx=16), lambda trainer: trainer.step("abcdef"), look)


def test_making_things(tmp_path, bert_path):
    path = tiny.write_llama(
        tmp_path / "m.gguf", **tiny.MIXED | {"types": tiny.TYPES[8::2]}, n_layer=1
    )
    rows, sampling = np.ones((3, 32)), llamacy.Sampling(temperature=1, seed=1)

    def make(results):
        with (
            Model(path) as model,
            Model(bert_path) as bert,
            llamacy.ThreadPool(2),
            lt.Backend() as cpu,
        ):
            model.save(tmp_path / "saved.gguf")
            lt.Event(cpu), lt.Buffer(cpu, 3)
            results += [
                llamacy.generate(model, "a", max_tokens=2, sampling=sampling).text,
                llamacy.embed(bert, "a").tobytes(),
                lt.matmul(rows, lt.quantize(rows, "q4_0")).tobytes(),
            ]

    each_failing(list, make, list)
