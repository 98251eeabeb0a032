"""Objects, threads and the process. Most run in a fresh interpreter, with nothing else alive."""

import sys
import textwrap

import pytest

import llamacy
from llamacy._support.cpu import default_threads

from support import run_python

PRELUDE = """
import gc, os, signal, sys, threading, time
import numpy as np
import llamacy
from llamacy import Batch, Context, Model
gc.disable()
path = sys.argv[1]

def long_call(context):
    context.decode(np.ones(200_000, int))
"""


@pytest.fixture
def check(mixed_path):
    def run(code):
        done = run_python(PRELUDE + textwrap.dedent(code), mixed_path)
        assert (done.returncode, done.stdout, done.stderr) == (0, "", "")

    return run


def test_dropping_the_last_reference_frees_everything(check):
    check("""
        model = Model(path)
        context = Context(model)
        llamacy.chat(context, "hi", max_tokens=2)
        stream = llamacy.generate(model, "hi", stream=True)
        next(stream)
        assert llamacy.live_objects()["context"] == 2
        del model, stream
        out = context.decode([1])
        assert llamacy.live_objects()["context"] == 1
        del context
        assert llamacy.live_objects() == {}
    """)


def test_closing_a_model_closes_its_contexts(check):
    check("""
        model = Model(path)
        context = Context(model)
        memory = context.memory
        context.decode([1])
        model.close()
        model.close()
        assert context.closed and "closed" in repr(context) and "closed" in repr(model)
        assert llamacy.live_objects() == {}
        for call in (
            lambda: context.decode([1]), lambda: memory.n_used, lambda: Context(model),
            lambda: model.tensor("output.weight"), lambda: llamacy.generate(model, "a"),
        ):
            try:
                call()
                raise SystemExit("no error")
            except llamacy.ClosedError:
                pass
    """)


def test_a_constructor_that_fails_leaves_nothing_even_in_its_traceback(check):
    check("""
        def interrupt(done, total):
            raise KeyboardInterrupt

        try:
            Model(path, progress=interrupt)
        except KeyboardInterrupt:
            assert llamacy.live_objects() == {}
        else:
            raise SystemExit("no error")
    """)


def test_any_constructor_that_fails_raises_once_and_leaves_nothing(check):
    check("""
        from llamacy import LoRA, ThreadPool, Tokenizer, Trainer, tensor as lt
        model, cpu = Model(path), lt.Backend("cpu")
        Trainer(model).close()  # The model keeps the graphs that it has traced.
        before = llamacy.live_objects(), len(os.listdir("/dev/fd"))
        for make in (
            lambda: Model(sys.executable),
            lambda: Model(path, quantize="q9"),
            lambda: Context(model, kv_type="q9"),
            lambda: Context(model, n_ctx=0),
            lambda: LoRA.load(model, path),
            lambda: LoRA.new(model, targets="nothing"),
            lambda: Trainer(model, n_threads=0),
            lambda: ThreadPool(0),
            lambda: Tokenizer.from_gguf(sys.executable),
            lambda: lt.GGUFFile(sys.executable),
            lambda: lt.Backend("abacus"),
            lambda: lt.Buffer(cpu, -1),
            lambda: lt.Scheduler([cpu], n_threads=0),
        ):
            try:
                make()
            except (ValueError, llamacy.LlamacyError) as error:
                assert error.__context__ is None or error.__suppress_context__, repr(error)
            else:
                raise SystemExit(f"no error in line {make.__code__.co_firstlineno}")
            after = llamacy.live_objects(), len(os.listdir("/dev/fd"))
            assert after == before, (make.__code__.co_firstlineno, before, after)
    """)


def test_every_kind_of_call_is_silent_and_so_is_exit_with_everything_alive(check, tmp_path):
    check(f"""
        os.chdir({str(tmp_path)!r})
        model, pool = Model(path, quantize="q8_0"), llamacy.ThreadPool(2)
        context, lora = Context(model), llamacy.LoRA.new(model, rank=1)
        context.attach_threadpool(pool)
        trainer = llamacy.Trainer(model, lora=lora)
        trainer.epoch(["one", "two"])
        for save in (model.save, lora.save, trainer.save, trainer.save_checkpoint):
            save("saved")
        context.set_lora(lora)
        llamacy.chat(context, ["a", "b"], max_tokens=2)
        llamacy.score(context, "a", ["b"])
        llamacy.embed(model, ["a"])
        llamacy.perplexity(context, "a" * 16, n_ctx=8)
        context.save_state("saved")
        context.load_state("saved")
        stream = llamacy.generate(context, "a", stream=True)
        next(stream)
        file, graph = llamacy.tensor.GGUFFile(path), context.graph
        view = np.from_dlpack(llamacy.tensor.Buffer.from_numpy(np.ones((2, 2), "f4")))
        cycle = [model, context, trainer, stream]
        cycle.append(cycle)
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a thread's clock")
def test_ctrl_c_is_prompt_and_leaves_the_context_as_it_was(check):
    check("""
        context = Context(Model(path), n_ctx=10**6)
        expected = context.decode([1, 2, 3]).logits
        context.memory.remove(0, 2)
        # The time that this thread has worked, which a busy machine does not stretch.
        clock, sent = time.pthread_getcpuclockid(threading.get_ident()), []

        def interrupt():
            sent.append(time.clock_gettime(clock))
            os.kill(os.getpid(), signal.SIGINT)

        threading.Timer(0.3, interrupt).start()
        try:
            long_call(context)
            raise SystemExit("no interrupt")
        except KeyboardInterrupt:
            assert time.clock_gettime(clock) - sent[0] < 0.1
        assert context.memory.n_used == 2
        assert (context.decode([3]).logits == expected).all()
    """)


def test_a_second_call_is_refused_and_close_aborts_the_first(check):
    check("""
        model = Model(path)
        context, errors = Context(model, n_ctx=10**6), []

        def work():
            try:
                long_call(context)
            except llamacy.AbortedError:
                errors.append("aborted")

        thread = threading.Thread(target=work)
        thread.start()
        while not errors:
            try:
                context.memory.n_used
            except llamacy.BusyError:
                errors.append("busy")
        model.close()
        thread.join()
        assert errors == ["busy", "aborted"] and llamacy.live_objects() == {}
    """)


@pytest.mark.parametrize("holding_the_gil", [0, 0.1])
def test_exit_while_a_daemon_thread_decodes(check, holding_the_gil):
    check(f"""
        import ctypes
        # The process outlives the interpreter, for long enough that the thread polls again.
        libc = ctypes.CDLL(None)
        getattr(libc, "__cxa_atexit")(libc.usleep, ctypes.c_void_p(200_000), None)

        context, started = Context(Model(path), n_ctx=10**6), threading.Event()
        context.set_abort_callback(started.set)
        threading.Thread(target=long_call, args=(context,), daemon=True).start()
        started.wait()
        sys.setswitchinterval(1)
        time.sleep(0.005)
        deadline = time.monotonic() + {holding_the_gil}
        while time.monotonic() < deadline:
            pass
    """)


def test_a_forked_child_computes_the_same_bits(check):
    check("""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        context = Context(Model(path), n_threads=3)
        expected = context.decode(range(50)).logits
        context.memory.clear()
        if (child := os.fork()) == 0:
            same = (context.decode(range(50)).logits == expected).all()
            context.close()
            os._exit(0 if same else 1)
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_idle_threads_sleep(check):
    check("""
        context = Context(Model(path), n_threads=4)
        context.decode([1, 2])
        time.sleep(0.3)
        before = time.process_time()
        time.sleep(0.3)
        assert time.process_time() - before < 0.03
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="needs an affinity mask")
def test_64_threads_on_one_cpu_compute_the_same_bits(check):
    check("""
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        model = Model(path)
        default, crowded = Context(model), Context(model, n_threads=64)
        assert default.n_threads == 1
        for tokens in (range(50), *([n] for n in range(20))):
            assert (crowded.decode(tokens).logits == default.decode(tokens).logits).all()
    """)


def test_import_leaves_heavy_packages_alone(check):
    check("""
        Context(Model(path)).decode([1])
        heavy = {"gguf", "tokenizers", "jinja2", "huggingface_hub", "tqdm", "safetensors"}
        assert not heavy & set(sys.modules)
        llamacy.generate(Model(path), "a", max_tokens=1)
        unneeded = {"llamacy.chat.reply_formats", "llamacy.tasks.constraint"}
        assert not unneeded & set(sys.modules)
    """)


def of_each_cpu(name, value_of):
    return {f"sys/devices/system/cpu/cpu{i}/{name}": str(value_of(i)) for i in range(64)}


TWO_NODES = {"sys/devices/system/node/online": "0-1"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        # Eight performance cores of two threads each, and then too few to do without the others.
        (
            of_each_cpu("topology/thread_siblings_list", lambda i: i // 2 if i < 16 else i)
            | {"sys/devices/cpu_core/cpus": "0-15"},
            8,
        ),
        ({"sys/devices/cpu_core/cpus": "0,1"}, 64),
        (of_each_cpu("cpu_capacity", lambda i: 1024 if i < 2 else 870 if i < 6 else 380), 6),
        # Two sockets; one socket of two nodes; and a virtual machine that calls each core a socket.
        (of_each_cpu("topology/physical_package_id", lambda i: i % 2) | TWO_NODES, 32),
        (of_each_cpu("topology/physical_package_id", lambda i: 0) | TWO_NODES, 64),
        (of_each_cpu("topology/physical_package_id", lambda i: i), 64),
        (
            {
                "proc/self/cgroup": "0::/a/b",
                "sys/fs/cgroup/a/cpu.max": "200000 100000",
                "sys/fs/cgroup/a/b/cpu.max": "max 100000",
            },
            2,
        ),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (
            {
                "proc/self/cgroup": "4:cpu,cpuacct:/docker/x",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "300000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            3,
        ),
        (of_each_cpu("topology/thread_siblings_list", lambda i: f"{i % 32},"), 32),
    ],
)
def test_the_default_thread_count_on_a_large_host(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(64)), raising=False)
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert default_threads(tmp_path) == expected


def test_a_kernel_set_or_device_that_is_missing_is_named(monkeypatch, tiny_path):
    with pytest.raises(llamacy.BackendError, match=r"metal:7.*cpu"):
        llamacy.Model(tiny_path, device="metal:7")
    with pytest.warns(UserWarning, match="without a device"):
        llamacy.Model(tiny_path, n_gpu_layers=2)
    monkeypatch.setenv("LLAMACY_ISA", "mmx")
    with pytest.raises(llamacy.UnsupportedError, match=r"mmx.*scalar"):
        llamacy.Model(tiny_path)


def test_closing_and_dropping_in_any_order_even_during_a_call(check):
    check("""
        import random
        from llamacy import tensor as lt

        def work(context):
            try:
                while True:
                    context.decode(Batch([1] * 40, seq_id=random.randrange(9)), capture="layer.0.*")
                    context.set_state(context.get_state(0), 1)
            except (llamacy.ClosedError, llamacy.AbortedError, llamacy.ContextFullError):
                pass

        for seed in range(60):
            random.seed(seed)
            model, pool = Model(path), llamacy.ThreadPool(2)
            contexts = [Context(model), Context(model)]
            for context in contexts:
                context.attach_threadpool(pool)
            backend = context.scheduler.backends[0]
            objects = [model, pool, *contexts, context.graph, context.scheduler, backend]
            objects += [lt.Event(backend), lt.Buffer(backend, 9)]
            threads = [threading.Thread(target=work, args=(each,)) for each in contexts]
            del model, pool, contexts, context, backend
            for thread in threads:
                thread.start()
            random.shuffle(objects)
            while objects:
                time.sleep(random.random() * 0.004)
                objects.pop().close() if random.random() < 0.6 else objects.pop()
            for thread in threads:
                thread.join()
            assert llamacy.live_objects() == {}, (seed, llamacy.live_objects())
    """)


@pytest.mark.parametrize("order", ["llamacy, torch", "torch, llamacy"])
def test_beside_pytorch(tiny_path, order):
    pytest.importorskip("torch")
    code = f"""
        import sys, {order}
        logits = llamacy.Context(llamacy.Model(sys.argv[1])).decode([1]).logits
        shared = torch.from_dlpack(llamacy.tensor.Buffer.from_numpy(logits))
        assert torch.allclose(shared @ shared.T, torch.tensor(logits @ logits.T))
    """
    done = run_python(code, tiny_path)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("order", ["llamacy, sklearn.cluster", "sklearn.cluster, llamacy"])
def test_beside_scikit_learn(tiny_path, order):
    pytest.importorskip("sklearn")
    code = f"""
        import sys, {order}
        context = llamacy.Context(llamacy.Model(sys.argv[1]), n_threads=2)
        texts = ["aaaa", "aaaa", "zzzz", "zzzz"]
        vectors = llamacy.embed(context, texts)
        a, b, c, d = sklearn.cluster.KMeans(2, random_state=0).fit_predict(vectors)  # on OpenMP
        assert a == b != c == d
        assert (llamacy.embed(context, texts) == vectors).all()
    """
    done = run_python(code, tiny_path)
    assert (done.returncode, done.stderr) == (0, "")


def test_closing_as_python_exits_while_a_daemon_thread_decodes(check):
    check("""
        def holding(context):
            with context:
                yield
        context = Context(Model(path), n_ctx=10**6)
        threading.Thread(target=long_call, args=(context,), daemon=True).start()
        sys.holder = holding(context)
        next(sys.holder)
        time.sleep(0.3)
    """)


def test_watching_a_context_never_fails_its_owner(check):
    check("""
        sys.setswitchinterval(1e-6)
        context, done = Context(Model(path), n_threads=1), threading.Event()

        def watch():
            while not done.is_set():
                try:
                    context.memory.tokens(0)
                except llamacy.BusyError:
                    pass

        threading.Thread(target=watch, daemon=True).start()
        for _ in range(1000):
            context.decode([1])
        done.set()
    """)
