"""What this machine could do at best, for a test of a model."""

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
def _probe() -> tuple[Path, object]:
    """The program, and what keeps its folder."""
    folder = tempfile.TemporaryDirectory()
    program = Path(folder.name) / "bandwidth"
    run(["cc", "-O2", "-pthread", Path(__file__).with_name("bandwidth.c"), "-o", program])
    return program, folder


class Machine:
    """The best rates seen so far: one sample of a shared machine may catch a slow moment."""

    def __init__(self) -> None:
        self._best: dict[tuple[types.TensorType | None, int], float] = {}

    def _rate(self, kind: types.TensorType | None, n_threads: int, again: bool) -> float:
        """Multiply-adds a second in one large product of this type; or, with none, bytes read."""
        if again or (kind, n_threads) not in self._best:
            if kind is None:
                rate = float(run([_probe()[0], n_threads]).stdout)
            else:
                rate = (
                    2048
                    * 2048
                    * 528
                    / best_seconds(random_weight(kind, 2048, 2048), 528, n_threads)
                )
            self._best[kind, n_threads] = max(rate, self._best.get((kind, n_threads), 0))
        return self._best[kind, n_threads]

    def limit(self, model: Path, test: Test, *, measure_again: bool) -> float:
        """Tokens a second, if only arithmetic or only reading took time: whichever is slower."""
        with GGUFFile(model) as file:
            head = file.tensors.get("output.weight") or file.tensors["token_embd.weight"]
            layers = [entry for name, entry in file.tensors.items() if name.startswith("blk.")]
            settings = Settings(file.metadata).under(file.metadata["general.architecture"])
        used = settings.integer("expert_used_count", 1) / settings.integer("expert_count", 1)
        multiply_adds: defaultdict[types.TensorType, float] = defaultdict(float)
        n_bytes = 0.0
        for entry in layers if test.n_prompt else [*layers, head]:
            if len(entry.shape) > 1:
                share = used if len(entry.shape) == 3 else 1
                multiply_adds[entry.kind] += math.prod(entry.shape) * share
                n_bytes += entry.nbytes * min(share, 1 / (test.n_seq or 1))
        n_keys = test.n_depth + (test.n_prompt + test.n_gen) / 2
        q, k = (
            sum(e.shape[0] for e in layers if e.name.endswith(f"attn_{x}.weight")) for x in "qk"
        )
        multiply_adds[types.F16] += 2 * q * n_keys
        again = measure_again and bool(test.n_prompt)
        seconds = sum(
            n / self._rate(kind, test.n_threads, again) for kind, n in multiply_adds.items()
        )
        if not test.n_prompt:
            reading = (n_bytes + 4 * k * n_keys) / self._rate(None, test.n_threads, measure_again)
            seconds = max(seconds, reading)
        return 1 / seconds
