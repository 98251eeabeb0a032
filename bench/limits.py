"""The most tokens a second that this machine's memory allows in generation."""

from pathlib import Path

from programs import Test

from llamacy._support.cpu import bandwidth
from llamacy._support.settings import Settings
from llamacy.tensor import GGUFFile


class Machine:
    """This machine's memory bandwidth.

    It keeps the best of all measurements, since one may catch a shared machine at a slow moment.
    """

    def __init__(self) -> None:
        self._best: dict[int, float] = {}  # by the number of threads

    def limit(self, model: Path, test: Test, *, measure_again: bool) -> float | None:
        """Returns None for a prompt or several sequences, which arithmetic bounds instead."""
        if test.n_prompt or test.n_seq:
            return None
        if measure_again or test.n_threads not in self._best:
            measured = bandwidth(test.n_threads)
            self._best[test.n_threads] = max(measured, self._best.get(test.n_threads, 0))
        with GGUFFile(model) as file:
            head = file.tensors.get("output.weight") or file.tensors["token_embd.weight"]
            layers = [entry for name, entry in file.tensors.items() if name.startswith("blk.")]
            settings = Settings(file.metadata).under(file.metadata["general.architecture"])
        used_share = settings.integer("expert_used_count", 1) / settings.integer("expert_count", 1)
        n_bytes = sum(e.nbytes * (used_share if len(e.shape) == 3 else 1) for e in [*layers, head])
        # Each token also reads the cached keys and values, in float16.
        kv_width = sum(e.shape[0] for e in layers if e.name.endswith("attn_k.weight"))
        return self._best[test.n_threads] / (
            n_bytes + 4 * kv_width * (test.n_depth + test.n_gen / 2)
        )
