"""Closing, dropping, forking, Ctrl-C, exit and long runs, each in a fresh interpreter."""

import os
import textwrap

import pytest

from support import run_python

PRELUDE = """
import asyncio, gc, os, random, signal, sys, threading, time, warnings
import llamacy
from llamacy import Engine, Model, Sampling, generate
gc.disable()
warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
model = Model(sys.argv[1])
endless = Sampling(logit_bias=dict.fromkeys(range(97, 123), 1e3))

def keep_busy(engine):
    for _ in generate(engine, iter(lambda: "a", None), sampling=endless, as_completed=True):
        pass

def until(condition):
    while not condition():
        time.sleep(0.001)

def usage():
    time.sleep(0.2)
    with open("/proc/self/statm") as statm:
        resident = int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return resident, len(os.listdir("/proc/self/task")), sys.getallocatedblocks()
"""
needs_proc = pytest.mark.skipif(
    not os.path.exists("/proc/self/statm"), reason="needs Linux's /proc"
)


@pytest.fixture
def check(tiny_path):
    def run(code, timeout=120):
        done = run_python(PRELUDE + textwrap.dedent(code), tiny_path, timeout=timeout)
        assert (done.returncode, done.stderr) == (0, "")
        print(done.stdout)

    return run


@pytest.mark.parametrize("closed", ["engine", "model"])
def test_closing_from_another_thread_ends_every_call(check, closed):
    check(f"""
        engine, errors = Engine(model, n_seq_max=2), []

        def work(wait):
            try:
                wait()
            except (llamacy.AbortedError, llamacy.ClosedError) as error:
                errors.append(type(error))

        waits = [lambda: keep_busy(engine)] * 3
        waits.append(lambda: asyncio.run(engine.generate(["b"] * 9999, sampling=endless)))
        threads = [threading.Thread(target=work, args=(wait,)) for wait in waits]
        for thread in threads:
            thread.start()
        until(lambda: engine.stats.n_waiting > 1000)
        {closed}.close()
        for thread in threads:
            thread.join()
        assert len(errors) == 4 and llamacy.AbortedError in errors and engine.closed
        work(lambda: generate(engine, "a"))
        assert errors[4:] == [llamacy.ClosedError]
        model.close()
        until(lambda: threading.active_count() == 1)
        assert llamacy.live_objects() == {{}}
    """)


def test_dropping_the_last_reference_frees_everything(check):
    check("""
        engine = Engine(model)
        generate(engine, "a", max_tokens=2, lora=llamacy.LoRA.new(model))
        asyncio.run(engine.embed("a"))
        stream = generate(engine, "a", max_tokens=None, sampling=endless, stream=True)
        next(stream)
        del engine, model
        next(stream)
        del stream
        until(lambda: threading.active_count() == 1)
        assert llamacy.live_objects() == {}
    """)


def test_ctrl_c_ends_the_call_that_it_strikes_and_no_other(check):
    check("""
        engine, replies = Engine(model), []
        ask = lambda m: generate(m, ["b"] * 40, sampling=endless, logprobs=0)[-1].logprobs.tobytes()
        for m in (engine, model, llamacy.Context(model)):
            other = threading.Thread(target=lambda: replies.append(ask(m)))
            threading.Timer(0.1, other.start).start()
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                keep_busy(m)
            except KeyboardInterrupt:
                until(lambda: other.ident)
                other.join()
        assert replies == [ask(model)] * 3
        until(lambda: engine.stats.n_running + engine.stats.n_waiting == 0)
    """)


def test_exit_with_work_running(check):
    check("""
        engine = Engine(model)
        threading.Thread(target=keep_busy, args=(engine,), daemon=True).start()
        threading.Thread(target=keep_busy, args=(model,), daemon=True).start()
        stream = generate(engine, "a", max_tokens=None, sampling=endless, stream=True)
        next(stream)
    """)


def test_a_forked_child_gets_the_same_bits_or_a_clear_error(check):
    check("""
        idle, busy = Engine(model), Engine(model)
        options = {"max_tokens": 5, "logprobs": 0, "sampling": endless}
        ask = lambda m: generate(m, "b", **options).logprobs.tobytes()
        expected = ask(idle)
        for m in (busy, model):
            threading.Thread(target=keep_busy, args=(m,), daemon=True).start()
        for _ in range(20):
            time.sleep(random.random() / 50)
            if (child := os.fork()) == 0:
                signal.alarm(60)
                same = ask(idle) == ask(model) == ask(Engine(model)) == expected
                try:
                    same &= ask(busy) == expected
                except llamacy.BusyError:
                    pass
                busy.close()
                os._exit(0 if same else 1)
            assert os.waitpid(child, 0)[1] == 0
        assert ask(busy) == expected
    """)


@needs_proc
@pytest.mark.parametrize("count", [20_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("m", ["model", "Engine(model)"])
def test_a_generator_of_prompts_keeps_memory_flat(check, m, count):
    code = f"""
        prompts = (random.choices(range(256), k=6) for _ in range({count}))
        results, seen = generate({m}, prompts, max_tokens=2, as_completed=True), []
        for n_done, _ in enumerate(results):
            if n_done in (4000, {count} - 1000):
                seen.append(usage())
        print(*seen)
        (resident, _, blocks), (later_resident, _, later_blocks) = seen
        assert later_resident - resident < 3e6 and later_blocks - blocks < 8000
        assert n_done == {count} - 1
    """
    check(code, timeout=1800)


@needs_proc
@pytest.mark.parametrize("count", [4000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_mixed_requests_leave_memory_and_threads_flat(check, count):
    pytest.importorskip("llguidance")
    code = f"""
        from concurrent.futures import ThreadPoolExecutor
        engine, loras = Engine(model), [llamacy.LoRA.new(model, rank=1, seed=i) for i in range(2)]
        ids = lambda: random.choices(range(256), k=random.randint(1, 12))
        CALLS = [
            lambda: generate(engine, ids(), max_tokens=3, lora=random.choice([None, *loras])),
            lambda: generate(engine, ids(), max_tokens=2, n=2, sampling=Sampling(temperature=1)),
            lambda: generate(engine, ids(), regex="a|bc", logprobs=1),
            lambda: generate(engine, [ids(), None], max_tokens=1, errors="return"),
            lambda: next(generate(engine, ids(), max_tokens=9, sampling=endless, stream=True)),
            lambda: llamacy.score(engine, ids(), ["a", "bc"]),
            lambda: llamacy.embed(engine, ids()),
        ]

        def some_calls(count):
            for call in random.choices(CALLS, k=count):
                call()

        def work(count):
            list(pool.map(some_calls, [count // 8] * 8))
            return gc.collect(), *usage()

        with ThreadPoolExecutor(8) as pool:
            before, after = work(4000), work({count})
        print(before, after)
        assert after[0] == 0, "there are cycles of references"
        assert after[1] - before[1] < 8e6 and after[2] == before[2] and after[3] - before[3] < 3000
    """
    check(code, timeout=1800)
