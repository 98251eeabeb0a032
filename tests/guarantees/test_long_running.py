"""A process that keeps working, with the collector off, does not grow."""

import json
import os

import pytest

from support import run_python

WORKER = """
import gc, json, os, random, sys, time
import numpy as np
import llamacy
from llamacy import Batch, Context, LoRA, Model, Sampling

gc.disable()
llama, bert, t5, state_file = sys.argv[1:]

def usage():
    time.sleep(0.1)  # A thread that has been joined is listed for a moment longer.
    with open("/proc/self/statm") as statm, open("/proc/self/maps") as maps:
        return {
            "resident": int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE"),
            "mappings": len(maps.readlines()),
            "threads": len(os.listdir("/proc/self/task")),
            "files": len(os.listdir("/proc/self/fd")),
            "objects": llamacy.live_objects(),
            # These come last. A collection also empties Python's free lists.
            "garbage": gc.collect(),
            "python blocks": sys.getallocatedblocks(),
        }

model, encoder = Model(llama), Model(bert)
context, lora = Context(model, n_ctx=400, n_threads=2), LoRA.new(model, rank=2)
memory = context.memory

def ids():
    return random.choices(range(256), k=random.randint(1, 12))

def text():
    # Of few words, or the tokenizer's cache of them would still be filling.
    return " ".join(random.choices(["a", "bc", "déf"], k=random.randint(1, 4)))

def sequence():
    return random.randrange(4)

def abandon_a_stream():
    next(llamacy.generate(context, ids(), max_tokens=3, stream=True), None)

def through_a_file():
    context.save_state(state_file)
    context.load_state(state_file)

def use_a_new_lora():
    context.set_lora(new := LoRA.new(model, rank=1, targets="blk.0.attn_q.weight"))
    context.decode(ids())
    context.remove_lora(new)

def aborted():
    context.set_abort_callback(lambda: True)
    try:
        context.decode(ids())
    finally:
        context.set_abort_callback(None)

def failing(call, kind):
    def attempt():
        try:
            call()
        except kind:
            return
        raise SystemExit(f"no {kind}")
    return attempt

CALLS = [
    lambda: context.decode(Batch(ids(), seq_id=sequence())),
    lambda: context.decode(Batch(ids(), output="all"), capture="layer.*.out"),
    lambda: memory.copy(sequence(), sequence()),
    lambda: memory.remove(sequence(), random.randrange(9)),
    lambda: memory.shift(sequence(), 0, None, 3),
    lambda: memory.keep(sequence()),
    memory.defrag,
    lambda: context.set_state(context.get_state(sequence()), sequence()),
    through_a_file,
    lambda: llamacy.generate(context, [ids(), ids()], max_tokens=2, logprobs=2),
    lambda: llamacy.chat(context, text(), max_tokens=2, sampling=Sampling(temperature=1, seed=1)),
    abandon_a_stream,
    lambda: llamacy.score(context, text(), [text(), text()]),
    lambda: llamacy.embed(encoder, [text(), text()]),
    lambda: context.set_lora(lora, random.random()),
    context.clear_loras,
    use_a_new_lora,
    lambda: context.set_control_vector(random.choice([None, np.ones((2, 72))])),
    failing(lambda: context.decode([1, 999]), ValueError),
    failing(lambda: context.decode([1] * 401), llamacy.ContextFullError),
    failing(lambda: context.set_state(context.get_state()[:-1]), llamacy.StateError),
    failing(lambda: llamacy.generate(context, ["a", None]), (TypeError, ValueError)),
    failing(lambda: llamacy.embed(encoder, ["a", "b" * 99]), ValueError),
    failing(lambda: Model(sys.executable), llamacy.ModelFileError),
    failing(aborted, llamacy.AbortedError),
]

def load(path):
    own = Context(Model(path), n_threads=2)
    llamacy.embed(own, text()) if path == bert else llamacy.generate(own, text(), max_tokens=2)

def work(n_loads):
    for index in range(n_loads):
        load((llama, bert, t5)[index % 3])
        for call in random.choices(CALLS, k=200):
            if memory.n_used > 80:
                memory.clear()
            call()
    # The same ending each time, so that the same graphs are held.
    context.clear_loras()
    context.set_control_vector(None)
    context.decode([1])
    memory.clear()
    memory.defrag()
    return usage()

random.seed(0)
print(json.dumps([work(10), work(50)]))
"""


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="needs Linux's /proc")
def test_10000_calls_and_50_loads_leave_the_process_flat(tiny_path, bert_path, t5_path, tmp_path):
    done = run_python(WORKER, tiny_path, bert_path, t5_path, tmp_path / "state")
    assert (done.returncode, done.stderr) == (0, "")
    before, after = json.loads(done.stdout)
    print(before, after, sep="\n")
    assert after["garbage"] == 0
    for name in ("threads", "files", "objects"):
        assert after[name] == before[name], name
    for name, slack in {"resident": 2e6, "python blocks": 1000, "mappings": 4}.items():
        assert after[name] - before[name] <= slack, name
