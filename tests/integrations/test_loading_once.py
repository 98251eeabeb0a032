"""Copies of a model within one process share its weights."""

import copy
import pickle

import pytest

import llamacy
from llamacy import Context, Model
from llamacy.modeling.weights import Weights

from support import all_logits, assert_same_bits, run_python


@pytest.fixture
def loads(monkeypatch):
    counted, load = [], Weights.load
    monkeypatch.setattr(Weights, "load", lambda *given: counted.append(1) or load(*given))
    return counted


def test_copies_close_by_themselves_and_the_last_frees_the_weights(tiny_path, loads):
    before, model = llamacy.live_objects(), Model(tiny_path, n_gpu_layers=0)
    expected = all_logits(model, [1, 2])
    first, second = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    contexts = [Context(each) for each in (model, first, second)]
    model.close()
    second.close()
    assert (len(loads), [context.closed for context in contexts]) == (1, [True, False, True])
    assert_same_bits(all_logits(first, [1, 2]), expected)
    first.close()
    assert llamacy.live_objects() == before


@pytest.mark.parametrize("is_open", [False, True])
def test_scikit_learns_clones(bert_path, loads, is_open):
    base = pytest.importorskip("sklearn.base")
    from llamacy.integrations.sklearn import Embedder

    embedder = Embedder(Model(bert_path, n_gpu_layers=0) if is_open else bert_path)
    for _ in range(3):
        base.clone(embedder).fit_transform(["a"])
    assert len(loads) <= 1


def test_joblibs_workers(tiny_path):
    pytest.importorskip("joblib")
    code = """
        import joblib, llamacy, os, sys
        def task(model):
            with model:
                return os.getpid(), llamacy.Context(model).perf.t_load_ms
        model = llamacy.Model(sys.argv[1])
        tasks = (joblib.delayed(task)(model) for _ in range(12))
        loads = set(joblib.Parallel(2, batch_size=1)(tasks))
        assert len(loads) == len(dict(loads)), loads
    """
    done = run_python(code, tiny_path)
    assert done.returncode == 0, done.stderr
