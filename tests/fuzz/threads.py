"""Threads that decode, share a pool, abort and close at once. It is meant for ThreadSanitizer."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from random import Random

import llamacy
from llamacy import Batch, Context, Model
from llamacy import tensor as lt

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
