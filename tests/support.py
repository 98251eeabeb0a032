"""What several test files use."""

import os
import re
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import llamacy

TESTS = Path(__file__).parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ISAS = llamacy.cpu_info().available


def shared(name):
    """Returns the path of public test data beside the checkout, or skips if it is missing."""
    path = TESTS.parent.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{name} is not beside the checkout")
    return path


def vocabulary_file(name):
    """Finds one of llama.cpp's vocabularies: in the checkout that has its converter, or as data."""
    name = f"ggml-vocab-{name}.gguf"
    path = Path(os.environ.get("LLAMACY_TEST_CONVERTER", "")).parent / "models" / name
    return path if path.exists() else shared(f"vocab/{name}")


def hub_folder(name):
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.jinja", "vocab.txt", "model.safetensors"]
    try:
        return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=["onnx/*"]))
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def llama_cpp(program, *arguments):
    """Run one of llama.cpp's programs, from the folder that LLAMACY_TEST_LLAMA_CPP names."""
    if not os.environ.get("LLAMACY_TEST_LLAMA_CPP"):
        pytest.skip("LLAMACY_TEST_LLAMA_CPP is not set")
    command = [Path(os.environ["LLAMACY_TEST_LLAMA_CPP"]) / program, *map(str, arguments)]
    # A build with Vulkan would print what the validation layers of our own tests say of it.
    plain = {name: value for name, value in os.environ.items() if not name.startswith("VK_")}
    done = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        env=plain,
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done


def example_of(module):
    """The example in docs/integrations.md that imports `module`, and needs a test of its own."""
    page = (TESTS.parent / "docs" / "integrations.md").read_text("utf-8")
    return re.search(rf"(?s)```py\n(import {module}\n.*?)```", page)[1]


posix_only = pytest.mark.skipif(os.name == "nt", reason="needs Unix's signals, pipes or links")


def run_python(code, *arguments, timeout=120, **environment):
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        env={**os.environ, **environment},
    )


def best_kernels():
    """The fastest set that this processor runs itself, whatever LLAMACY_ISA says."""
    return [name for name in llamacy.cpu_info().available if "emulated" not in name][-1]


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype == np.float32
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))


def assert_close(actual, expected, share):
    """Every element is within `share` of the largest expected one."""
    assert actual.shape == expected.shape
    error, largest = np.abs(actual - expected).max(), np.abs(expected).max()
    assert error <= share * largest, f"off by {error:.3g} where the largest is {largest:.3g}"


def all_logits(model, tokens, **options):
    with llamacy.Context(model, **options) as context:
        return context.decode(llamacy.Batch(tokens, output="all")).logits


def some_tokens(count, n_vocab=256, seed=0):
    return np.random.RandomState(seed).randint(n_vocab, size=count).astype(np.int32)


def snapshot(context, n_sequences=8):
    memory = context.memory
    held = [(memory.tokens(i).tolist(), memory.positions(i).tolist()) for i in range(n_sequences)]
    return memory.n_used, held


@contextmanager
def serving(model, *flags):
    """Runs `llamacy serve` on a free port of loopback, and gives the process, with its `url`."""
    pytest.importorskip("uvicorn")
    command = [sys.executable, "-m", "llamacy", "serve", "-m", model, "--port", 0, *flags]
    with (
        tempfile.TemporaryDirectory() as folder,
        open(log := Path(folder) / "log", "w") as file,
        subprocess.Popen(list(map(str, command)), stderr=file) as process,
    ):
        try:
            while not (found := re.search(r"at (http://\S+)/v1\n", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.05)
            process.url = found[1]
            yield process
        finally:
            process.kill()
        assert "Traceback" not in log.read_text(), log.read_text()[-3000:]
