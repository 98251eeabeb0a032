"""What this machine could do at best, for a test of a model."""

import functools
import math
import tempfile
from pathlib import Path

from kernels import best_seconds, random_weight
from programs import Test, run

from llamacy.tensor import GGUFFile, types


@functools.cache
def bandwidth(n_threads: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("bandwidth.c"), Path(folder) / "bandwidth"
        run(["cc", "-O2", "-pthread", source, "-o", program])
        return float(run([program, n_threads]).stdout)


@functools.cache
def multiply_adds(kind: types.TensorType, n_threads: int) -> float:
    """A second, in one large product on our own kernels."""
    return 2048 * 1024 * 512 / best_seconds(random_weight(kind, 2048, 1024), 512, n_threads)


def limit(model: Path, test: Test) -> float:
    """Tokens a second, if only arithmetic or only reading took time: whichever is slower."""
    with GGUFFile(model) as file:
        head = file.tensors.get("output.weight") or file.tensors["token_embd.weight"]
        layers = [entry for name, entry in file.tensors.items() if name.startswith("blk.")]
    weights = layers if test.n_prompt else [*layers, head]
    n_keys = test.n_depth + (test.n_prompt + test.n_gen) / 2
    q, k = (sum(e.shape[0] for e in layers if e.name.endswith(f"attn_{x}.weight")) for x in "qk")
    arithmetic = 2 * q * n_keys / multiply_adds(types.F16, test.n_threads)
    arithmetic += sum(math.prod(e.shape) / multiply_adds(e.kind, test.n_threads) for e in weights)
    n_bytes = sum(entry.nbytes for entry in weights) / (test.n_seq or 1) + 4 * k * n_keys
    return 1 / max(arithmetic, 0 if test.n_prompt else n_bytes / bandwidth(test.n_threads))
