"""LoRA adapters and control vectors, as llama.cpp stores them."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from llamacy._support.arguments import Floats
from llamacy._support.settings import Settings
from llamacy.errors import ModelFileError, UnsupportedError
from llamacy.formats.accounting import unknown_gguf_keys, warn_of
from llamacy.gguf.writer import PendingTensor, write_gguf
from llamacy.modeling.architecture import Architecture
from llamacy.tensor import GGUFFile, dequantize, quantize


class Factors(NamedTuple):
    """The two LoRA matrices of one weight `[rows, cols]`, to which they add `scale * b @ a`.

    As in llama.cpp, `a` is `[rank, cols]` and `b` is `[rows, rank]`. For the token embeddings, `a`
    is `[rows, rank]` and `b` is `[cols, rank]`, and they add `scale * a @ b.T`. For a stack of
    experts, both have the expert as a first axis.
    """

    a: Floats
    b: Floats
    scale: float

    @property
    def rank(self) -> int:
        return int(self.b.shape[-1])

    def folded(self) -> tuple[Floats, Floats]:
        """Returns `a`, and `b` with the scale multiplied into it."""
        with np.errstate(over="ignore"):
            return self.a, self.b * np.float32(self.scale)


def lora_scale(alpha: float, rank: int) -> float:
    """Returns `alpha / rank`, rounded as it is when a file stores alpha; 1 if alpha is 0."""
    return float(np.float32(float(np.float32(alpha)) / rank or 1))


def checked_pair(name: str, found: dict[str, Floats]) -> tuple[Floats, Floats]:
    if (
        len(found) != 2
        or {each.ndim for each in found.values()} not in ({2}, {3})
        or not found["b"].size
    ):
        raise ModelFileError(f"the adapter needs two matrices, A and B, for {name}")
    return found["a"], found["b"]


def read_lora(path: Path, architecture: Architecture) -> dict[str, Factors]:
    """Reads a llama.cpp adapter file, and returns the factors by GGUF name."""
    with GGUFFile(path) as file:
        settings = Settings(file.metadata)
        kind = settings.text("general.type", ""), settings.text("adapter.type", "")
        if kind != ("adapter", "lora"):
            raise ModelFileError("this is not a LoRA adapter")
        if (made_for := settings.text("general.architecture")) != architecture.name:
            raise ModelFileError(f"the adapter is for {made_for}, not {architecture.name}")
        if "adapter.alora.invocation_tokens" in settings:
            raise UnsupportedError("activated LoRA is not supported; llamacy has plain LoRA")
        found: dict[str, dict[str, Floats]] = defaultdict(dict)
        for name in file.tensors:
            if not name.endswith((".lora_a", ".lora_b")):
                raise UnsupportedError(f"the tensor {name} is not one of LoRA's A and B")
            found[name[:-7]][name[-1]] = dequantize(file.read(name))
    # llama.cpp's converter may copy the base model's settings, and writes these even if empty.
    empty = [key for key, value in file.metadata.items() if isinstance(value, str) and not value]
    own = rf"adapter\.(type|lora\.(alpha|task_name))|{re.escape(made_for)}\..*"
    warn_of(path, [key for key in unknown_gguf_keys(file.metadata, own) if key not in empty])
    alpha = settings.number("adapter.lora.alpha", 0, zero=True)
    pairs = {name: checked_pair(name, matrices) for name, matrices in found.items()}
    return {name: Factors(a, b, lora_scale(alpha, b.shape[-1])) for name, (a, b) in pairs.items()}


def write_lora(path: Path, architecture: str, factors: Mapping[str, Factors]) -> None:
    """Writes a llama.cpp adapter file, given the factors by the name of their weight.

    The file has only one alpha. If no alpha gives every pair its scale, the scales are multiplied
    into the B matrices instead.
    """
    first = next(iter(factors.values()))
    alpha = first.scale * first.rank
    if any(lora_scale(alpha, pair.rank) != pair.scale for pair in factors.values()):
        alpha = 0
    metadata = {
        "general.architecture": architecture,
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": np.float32(alpha),
    }
    tensors = [
        PendingTensor(
            f"{name}.lora_{letter}", "f32", matrix.shape, partial(quantize, matrix, "f32")
        )
        for name, pair in factors.items()
        for letter, matrix in zip("ab", pair[:2] if alpha else pair.folded(), strict=True)
    ]
    write_gguf(path, metadata, tensors, lambda done, total: None)


def read_control_vector(path: Path, n_layer: int, n_embd: int) -> Floats:
    """Reads llama.cpp's control vector as `[n_layer, n_embd]`, with zeros for layers it lacks."""
    rows = np.zeros((n_layer, n_embd), np.float32)
    with GGUFFile(path) as file:
        if (
            Settings(file.metadata).text("general.architecture") != "controlvector"
            or not file.tensors
        ):
            raise ModelFileError("this is not a control vector")
        for name, entry in file.tensors.items():
            layer = re.fullmatch(r"direction\.(\d{1,9})", name)
            if not layer or int(layer[1]) >= n_layer or entry.shape != (n_embd,):
                raise ModelFileError(
                    f"{name} {entry.shape} does not fit a model of {n_layer} layers of {n_embd}"
                )
            rows[int(layer[1])] = dequantize(file.read(name))
    warn_of(path, unknown_gguf_keys(file.metadata, r"controlvector\.(model_hint|layer_count)"))
    if not np.isfinite(rows).all():
        raise ModelFileError("the control vector holds NaN or infinity")
    return rows
