"""Threads that work, cancel, abort and close at once. They are meant for ThreadSanitizer."""

import importlib.util
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from random import Random

import llamacy
from llamacy import Batch, Context, Model
from llamacy import tensor as lt
from llamacy.tasks.workspace import loop_of

from fuzz.requests import alone, bits, random_lora, random_options, random_prompt

_INTERRUPTIONS = (llamacy.AbortedError, llamacy.BusyError, llamacy.ClosedError)


def threads(random, samples):
    """Checks that each call that finishes gives the same bits as it does on a single thread."""
    model = Model(samples / f"model-{random.choice(['plain', 'types-0'])}.gguf")
    tokens = [random.randrange(256) for _ in range(random.choice([1, 5, 40, 140]))]
    expected = Context(model, n_threads=1).decode(tokens).logits
    pool = llamacy.ThreadPool(random.randint(1, 4))
    contexts = [Context(model, n_threads=random.randint(1, 4), n_ubatch=32) for _ in range(3)]
    for context in contexts[1:]:
        context.attach_threadpool(pool)

    def decode(seq_id, own):
        n_finished = 0
        for _ in range(3):
            with suppress(*_INTERRUPTIONS):
                context = own.choice(contexts)
                context.memory.remove(seq_id)
                assert (context.decode(Batch(tokens, seq_id=seq_id)).logits == expected).all()
                n_finished += 1
                context.decode(Batch([1], seq_id=seq_id))
                context.set_state(context.get_state(seq_id), seq_id + 4)
        return n_finished / 9

    def train():
        with suppress(*_INTERRUPTIONS):
            llamacy.Trainer(model, trainable="blk.0.*", n_ctx=16, n_threads=3).step(range(9))

    def disturb(own):
        for _ in range(6):
            time.sleep(own.random() / 50)
            context = own.choice(contexts)
            harmless = [context.abort, context.synchronize, context.memory_usage, lt.Backend]
            with suppress(*_INTERRUPTIONS):
                own.choice([*harmless * 3, context.close, pool.close, model.close])()

    with ThreadPoolExecutor(5) as executor:
        decodes = [executor.submit(decode, i, Random(random.random())) for i in range(3)]
        others = [executor.submit(disturb, Random(random.random())), executor.submit(train)]
        for each in others:
            each.result()
        return sum(each.result() for each in decodes)


def engine(random, samples):
    """Checks that callers who share a cache too small for them all get their solo bits."""
    model, n_ctx = Model(samples / "model-plain.gguf"), 60
    kind = random.choice([llamacy.Engine, llamacy.Engine, Context])
    shared = kind(
        model, n_ctx=n_ctx, n_seq_max=random.choice([2, 8]), n_threads=random.randint(1, 3)
    )
    loras = [random_lora(model, seed) for seed in range(2)]
    regexes = ["[a-c]{2,9}x"] if importlib.util.find_spec("llguidance") else []
    scheduler, faults = loop_of(shared).scheduler, []
    step = scheduler.step

    def checked_step():
        step()
        try:
            scheduler.check()
        except AssertionError as error:
            faults.append(error)

    def ask(own):
        n_finished = 0
        for _ in range(4):
            prompt, options = random_prompt(own, 40), random_options(own, model, loras, regexes)
            with suppress(llamacy.AbortedError, llamacy.ClosedError):
                with llamacy.generate(shared, prompt, stream=True, **options) as stream:
                    for _ in stream:
                        if own.random() < 0.05:
                            stream.close()
                if stream.result:
                    expected = alone(model, n_ctx, llamacy.generate, prompt, **options)
                    assert bits(stream.result) == bits(expected)
                    n_finished += 1
        return n_finished / 20

    scheduler.step = checked_step
    with ThreadPoolExecutor(5) as executor, shared:
        callers = [executor.submit(ask, Random(random.random())) for _ in range(5)]
        if random.random() < 0.3:
            time.sleep(random.random() / 5)
            shared.close()
        accepted = sum(each.result() for each in callers)
    assert not faults, faults
    return accepted
