"""Shared pools, stopping a call, and looking inside a context."""

import multiprocessing
import os
import pickle
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import llamacy
from llamacy import Context, Model, ThreadPool

from reference import tiny
from support import all_logits, assert_same_bits, snapshot, some_tokens

LONG = np.ones(10**5, int)


def test_contexts_on_many_threads_share_a_pool(model):
    pool, expected = ThreadPool(3), all_logits(model, some_tokens(40))

    def work(_):
        context = Context(model)
        context.attach_threadpool(pool)
        return np.concatenate([context.decode([token]).logits for token in some_tokens(40)])

    with ThreadPoolExecutor(4) as executor:
        for logits in executor.map(work, range(4)):
            assert_same_bits(logits, expected)


def test_each_kind_of_call_uses_its_own_pool(model):
    context, single, batch = Context(model), ThreadPool(1), ThreadPool(2)
    context.attach_threadpool(single, batch)
    batch.close()
    context.decode([1])
    with pytest.raises(llamacy.ClosedError):
        context.decode([1, 2])
    context.detach_threadpool()
    context.decode([1, 2])


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs CPU affinity")
def test_a_pinned_pool_gives_the_callers_cpus_back(model):
    allowed = os.sched_getaffinity(0)
    context, threads = (
        Context(model, n_ctx=10**6, n_ubatch=10**4),
        set(os.listdir("/proc/self/task")),
    )
    context.attach_threadpool(ThreadPool(2, cpus=[max(allowed)]))
    context.set_abort_callback(lambda: os.sched_getaffinity(0) == {max(allowed)})
    with pytest.raises(llamacy.AbortedError):
        context.decode(LONG)
    assert os.sched_getaffinity(0) == allowed
    for worker in set(os.listdir("/proc/self/task")) - threads:
        assert os.sched_getaffinity(int(worker)) == {max(allowed)}
    with pytest.raises(ValueError, match="cpus"):
        ThreadPool(2, cpus=[10**6])


def test_abort_stops_a_running_call_and_is_forgotten_when_idle(model):
    context = Context(model, n_ctx=10**6)
    context.abort()
    context.decode([1, 2])
    before = snapshot(context)
    context.set_abort_callback(lambda: threading.Thread(target=context.abort).start())
    with pytest.raises(llamacy.AbortedError):
        context.decode(LONG)
    assert snapshot(context) == before


def test_abort_between_the_steps_of_a_task_stops_it(model):
    context = Context(model)
    with pytest.raises(llamacy.AbortedError):
        llamacy.generate(context, "a", max_tokens=9, progress=lambda done, total: context.abort())


@pytest.mark.parametrize(
    ("act", "error"),
    [
        (lambda context, other: 1 / 0, ZeroDivisionError),
        (lambda context, other: context.decode([1]), llamacy.BusyError),
        (lambda context, other: context.memory.clear(), llamacy.BusyError),
        (lambda context, other: context.clear_loras(), llamacy.BusyError),
        (lambda context, other: other.decode([1]) and None, llamacy.BusyError),
        (lambda context, other: context.close(), llamacy.AbortedError),
        (lambda context, other: context.model.close(), llamacy.AbortedError),
    ],
)
def test_what_a_callback_does_from_inside_the_call(model, act, error):
    context, other, pool = Context(model, n_ctx=10**6), Context(model), ThreadPool(2)
    for each in (context, other):
        each.attach_threadpool(pool)
    context.set_abort_callback(lambda: act(context, other))
    with pytest.raises(error):
        context.decode(LONG)
    assert context.closed or context.memory.n_used == 0


def test_a_profile_shows_waiting_apart_from_work(model):
    alone, crowd = (Context(model, n_threads=n) for n in (1, 8))
    with alone.profile() as of_one, crowd.profile() as of_many:
        alone.decode(LONG[:200]), crowd.decode(LONG[:200])
    assert of_one.waiting == dict.fromkeys(of_one, 0)
    assert 0 < sum(of_many.waiting.values()) < sum(of_many.values())
    assert all(of_many.waiting[op] <= of_many[op] for op in of_many)
    assert "ms waiting" in repr(of_many)


def test_perf_warmup_and_profile(model):
    context = Context(model, n_ctx=7)
    with context.profile() as profile:
        context.decode([1, 2, 3, 4, 5])
        context.decode([6])
    spent = dict(profile)
    context.decode([7])
    before = snapshot(context), context.perf
    context.warmup()
    assert (snapshot(context), context.perf, dict(profile)) == (*before, spent)
    perf = context.perf
    assert (perf.n_p_eval, perf.n_eval) == (5, 2)
    assert min(perf.t_load_ms, perf.t_p_eval_ms, perf.t_eval_ms) > 0
    assert set(profile) == set(context.graph.ops)
    assert sum(profile.values()) < perf.t_p_eval_ms + perf.t_eval_ms
    context.reset_perf()
    assert (context.perf.n_eval, context.perf.t_load_ms) == (0, perf.t_load_ms)


def test_params_graph_and_scheduler(model):
    context = Context(model, n_ctx=9, kv_type="q8_0")
    assert Context(model, **vars(context.params)).params == context.params
    with pytest.raises(AttributeError):
        context.n_ctx = 10
    with context.graph as graph:
        assert "logits: f32[wanted, 261] = matmul(" in str(graph)
        assert context.scheduler.splits(graph) == [("cpu", graph.ops)]
    context.decode([1])


@pytest.mark.parametrize("place", ["a log", "a terminal", "a notebook"])
def test_a_bar_shows_only_where_someone_watches(model, monkeypatch, capsys, place):
    monkeypatch.setattr("llamacy._support.progress._QUIET_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: place == "a terminal")
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    if place == "a notebook":
        monkeypatch.setitem(sys.modules, "ipykernel", None)
    llamacy.generate(model, ["a", "b"], max_tokens=1, progress=False)
    assert capsys.readouterr() == ("", "")
    llamacy.generate(model, ["a", "b"], max_tokens=1)
    printed, bar = capsys.readouterr()
    assert (printed, bool(bar)) == ("", place != "a log")


def test_a_model_pickles_by_reference(model, tmp_path):
    assert len(pickle.dumps(model)) < 500
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        theirs = executor.submit(llamacy.generate, model, "abc", max_tokens=3, logprobs=2).result()
    assert_same_bits(
        theirs.top_logprobs, llamacy.generate(model, "abc", max_tokens=3, logprobs=2).top_logprobs
    )

    reference = pickle.dumps(Model(tiny.write_llama(tmp_path / "m.gguf")))
    tiny.write_llama(tmp_path / "m.gguf", n_layer=1)
    with pytest.raises(llamacy.ModelFileError, match="changed"):
        pickle.loads(reference)
