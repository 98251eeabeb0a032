"""Small models whose results must have the stored hashes, or on a device be near the CPU's."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from llamacy._support.arguments import Floats
from llamacy.context import Context
from llamacy.model import Model
from llamacy.runtime.batch import Batch
from llamacy.runtime.lora import LoRA
from llamacy.selftest import outlines
from llamacy.selftest.outlines import Outline
from llamacy.selftest.random_model import noise, write_random_model
from llamacy.tasks.sampling import Sampling
from llamacy.training.trainer import Trainer

_WIDTH, _N_VOCAB = 256, 320
# These are more than a window, and than one segment of attention.
_TOKENS = (noise("tokens", 140) % _N_VOCAB).astype(np.int32)
# A device's logits may be off by this share of the largest. The CPU's own round tokens to 8 bits.
DEVICE_TOLERANCE = 0.05


def _outline(architecture: str) -> Outline:
    settings, ends = outlines.sizes(_WIDTH, _WIDTH, 4, 2, 64), outlines.ends(_WIDTH, _N_VOCAB)
    attention = outlines.attention(_WIDTH, 4, 2, 64) | outlines.head_norms(64)
    ffn = outlines.ffn(_WIDTH, _WIDTH)
    if architecture == "qwen3moe":
        layer = attention | outlines.norms(_WIDTH, "attn_norm", "ffn_norm")
        layers = [layer | outlines.experts(_WIDTH, 4, _WIDTH)]
        return Outline(architecture, settings | outlines.mixture(4, 2, _WIDTH), layers, ends)
    if architecture == "gemma3":
        layers = [attention | ffn | outlines.norms(_WIDTH, *outlines.GEMMA_NORMS)]
        return Outline(architecture, settings | {"attention.sliding_window": 50}, layers, ends)
    if architecture == "qwen35":
        of_state, recurrent = outlines.delta_net(_WIDTH, 2, 4, 64)
        layers = [recurrent | ffn | outlines.norms(_WIDTH, "attn_norm", "post_attention_norm")]
        return Outline(architecture, settings | of_state, layers, ends)
    return outlines.llama(_WIDTH, 4, 2, 1, _N_VOCAB)


class Case(NamedTuple):
    architecture: str
    file_type: str
    kv_type: str
    digest: str  # These are never replaced: a failure means that results have changed.

    @property
    def name(self) -> str:
        return f"{self.architecture} {self.file_type}"

    def write(self, folder: Path) -> Path:
        path = folder / f"{self.architecture}-{self.file_type}.gguf"
        return write_random_model(path, _outline(self.architecture), self.file_type)

    def logits(self, model: Model, n_threads: int | None = None) -> Floats:
        """Returns those of a prompt, of a few tokens and of one, which each use other kernels."""
        context = Context(model, kv_type=self.kv_type, n_threads=n_threads)
        parts = np.split(_TOKENS, [136, 139])
        return np.concatenate([context.decode(Batch(ids, output="all")).logits for ids in parts])

    def actual_digest(self, path: Path, n_threads: int) -> str:
        """Hashes the logits, a sampler's probabilities, and an adapter's gradients."""
        with Model(path, progress=False) as model:
            logits = self.logits(model, n_threads)
            trainer = Trainer(model, lora=LoRA.new(model, rank=2), n_ctx=16, n_threads=n_threads)
            arrays = [logits, Sampling(temperature=0.7, top_p=0.9).probs(logits[-1])]
            arrays += trainer.gradients(_TOKENS[:16]).values()
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]

    def device_error(self, path: Path, device: str) -> float:
        """Returns how far a device's logits are from the CPU's, as a share of the largest."""
        with (
            Model(path, progress=False) as here,
            Model(path, device=device, progress=False) as there,
        ):
            expected = self.logits(here)
            errors = np.abs(self.logits(there) - expected).max(1)
        # A near tie between experts may go either way, so there the worst rows are left out.
        share = 0.9 if self.architecture == "qwen3moe" else 1
        return float(np.quantile(errors, share) / np.abs(expected).max())


CASES = (
    Case("llama", "f32", "f32", "a11f41c1d2d0f016"),
    Case("llama", "f16", "f16", "0ca7b009605b7eea"),
    Case("llama", "bf16", "f16", "2f9bedd28f18a00f"),
    Case("llama", "q8_0", "q8_0", "4462129374a00964"),
    Case("llama", "q5_k_m", "f16", "5e474c5ae670f68e"),
    Case("llama", "q5_0", "f16", "d410af60f0fdd0fc"),
    Case("llama", "q4_k_m", "f16", "a98b3484a06fcf8d"),
    Case("gemma3", "q4_0", "f16", "87050cece634e868"),
    Case("qwen3moe", "q6_k", "f16", "8385e567053734cc"),
    Case("qwen35", "q8_0", "f16", "e075a5467f10b954"),
)


@contextmanager
def kernel_set(name: str) -> Iterator[None]:
    """Has the models that are opened in the block use this kernel set."""
    before = os.environ.get("LLAMACY_ISA", "")
    os.environ["LLAMACY_ISA"] = name
    try:
        yield
    finally:
        os.environ["LLAMACY_ISA"] = before
