"""The roofline: the most tokens a second that this machine could reach in a test of a model."""

import functools
import math
import tempfile
from collections import defaultdict
from pathlib import Path

from products import best_seconds, random_weight
from programs import Test, run

from llamacy._support.settings import Settings
from llamacy.gguf import types
from llamacy.tensor import GGUFFile


@functools.cache
def _bandwidth_program() -> tuple[Path, object]:
    """Compiles bandwidth.c, and returns its path and the object that keeps its folder alive."""
    folder = tempfile.TemporaryDirectory()
    program = Path(folder.name) / "bandwidth"
    run(["cc", "-O2", "-pthread", Path(__file__).with_name("bandwidth.c"), "-o", program])
    return program, folder


class Machine:
    """This machine's peak arithmetic rates and memory bandwidth.

    It keeps the best of all measurements, since one may catch a shared machine at a slow moment.
    """

    def __init__(self) -> None:
        self._best: dict[tuple[types.TensorType | None, int], float] = {}

    def _rate(self, kind: types.TensorType | None, n_threads: int, again: bool) -> float:
        """Returns the multiply-adds a second with weights of `kind`, or for None the bandwidth."""
        if again or (kind, n_threads) not in self._best:
            if kind is None:
                rate = float(run([_bandwidth_program()[0], n_threads]).stdout)
            else:
                size, n_tokens = 2048, 528
                seconds = best_seconds(random_weight(kind, size, size), n_tokens, n_threads)
                rate = size * size * n_tokens / seconds
            self._best[kind, n_threads] = max(rate, self._best.get((kind, n_threads), 0))
        return self._best[kind, n_threads]

    def limit(self, model: Path, test: Test, *, measure_again: bool) -> float:
        """Returns the tokens a second that arithmetic allows; in decode, memory bandwidth too."""
        with GGUFFile(model) as file:
            head = file.tensors.get("output.weight") or file.tensors["token_embd.weight"]
            layers = [entry for name, entry in file.tensors.items() if name.startswith("blk.")]
            settings = Settings(file.metadata).under(file.metadata["general.architecture"])
        n_used = settings.integer("expert_used_count", 1)
        expert_fraction = n_used / settings.integer("expert_count", 1)
        multiply_adds: defaultdict[types.TensorType, float] = defaultdict(float)
        n_bytes = 0.0
        for entry in layers if test.n_prompt else [*layers, head]:
            if len(entry.shape) > 1:
                share = expert_fraction if len(entry.shape) == 3 else 1
                multiply_adds[entry.kind] += math.prod(entry.shape) * share
                n_bytes += entry.nbytes * min(share, 1 / (test.n_seq or 1))
        n_keys = test.n_depth + (test.n_prompt + test.n_gen) / 2
        q_width, kv_width = (
            sum(e.shape[0] for e in layers if e.name.endswith(f"attn_{x}.weight")) for x in "qk"
        )
        multiply_adds[types.F16] += 2 * q_width * n_keys
        again = measure_again and bool(test.n_prompt)
        seconds = sum(
            n / self._rate(kind, test.n_threads, again) for kind, n in multiply_adds.items()
        )
        if not test.n_prompt:
            bandwidth = self._rate(None, test.n_threads, measure_again)
            # Each token reads the weights, and the cached keys and values in float16.
            seconds = max(seconds, (n_bytes + 4 * kv_width * n_keys) / bandwidth)
        return 1 / seconds
