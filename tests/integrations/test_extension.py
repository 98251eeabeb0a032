"""The example package, built with setuptools against the installed headers."""

import importlib
import shutil
import subprocess
import sys

import numpy as np
import pytest

import llamacy

from support import TESTS


@pytest.fixture(scope="module")
def greedy(tmp_path_factory):
    pytest.importorskip("Cython")
    pytest.importorskip("setuptools")
    folder = shutil.copytree(
        TESTS.parent / "examples" / "extension", tmp_path_factory.mktemp("x") / "x"
    )
    command = [sys.executable, "setup.py", "build_ext", "--inplace"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return importlib.import_module("greedy").greedy


def test_it_gives_the_contexts_own_results(greedy, model, lora):
    context, results = llamacy.Context(model), []
    for scale in (0, 9):
        context.set_lora(lora, scale)
        results.append(greedy(context, [5, 6, 7], 8).tolist())
        context.memory.clear()
        logits = context.decode(llamacy.Batch([5, 6, 7, *results[-1]], output="all")).logits
        assert results[-1] == np.argmax(logits[2:-1], 1).tolist()
    assert results[0] != results[1]


def test_its_failures_are_exceptions_and_leak_nothing(greedy, model):
    greedy(llamacy.Context(model), [1], 1)
    before = llamacy.live_objects()
    with llamacy.Context(model, n_ctx=4) as context:
        with pytest.raises(llamacy.ContextFullError):
            greedy(context, [1, 2], 9)
        with pytest.raises(ValueError, match="999"):
            greedy(context, [999], 1)
    with pytest.raises(llamacy.ClosedError):
        greedy(context, [1], 1)
    assert llamacy.live_objects() == before
