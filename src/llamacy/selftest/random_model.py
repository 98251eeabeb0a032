"""Writing a model with random weights, which has the same bytes on every machine."""

import functools
import hashlib
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamacy._support.arguments import Floats
from llamacy.gguf.file_types import tensor_types
from llamacy.gguf.writer import PendingTensor, write_gguf
from llamacy.selftest.outlines import Outline
from llamacy.tensor import QuantizedArray, quantize

# A matrix is made of pieces of this many weights, drawn from a pool that is quantised once.
_PIECE, _N_PIECES = 256, 1 << 12


def noise(label: str, count: int) -> NDArray[np.uint32]:
    """Returns random integers that depend only on the label."""
    return np.frombuffer(hashlib.shake_128(label.encode()).digest(4 * count), "<u4")


def _normal(label: str, count: int, deviation: float) -> Floats:
    """The sum of four bytes is nearly normal, and is exact on every machine."""
    sums = noise(label, count).view(np.uint8).reshape(-1, 4).sum(1, np.int32)
    return np.asarray((sums - 510) * (deviation / 148), np.float32)


@functools.cache
def _pool(kind: str, deviation: float) -> NDArray[np.uint8]:
    values = _normal("pool", _N_PIECES * _PIECE, deviation).reshape(-1, _PIECE)
    if kind == "mxfp4":
        import gguf

        return np.asarray(gguf.quants.quantize(values, gguf.GGMLQuantizationType.MXFP4))
    return quantize(values, kind).data


def _tensor(name: str, kind: str, shape: tuple[int, ...], has_experts: bool) -> QuantizedArray:
    if len(shape) == 1:
        # Most vectors are the weights of norms, which lie around 1. Gemma 4 relies on those of its
        # heads to scale the scores.
        mean = {"ssm_a": -0.2, "attn_q_norm": 0.1, "ffn_gate_inp_shexp": 0}.get(
            name.removesuffix(".weight").rpartition(".")[2], float(name.endswith(".weight"))
        )
        return quantize(_normal(name, shape[0], 0.02) + np.float32(mean), kind)
    # Large embeddings keep tokens apart, so that they choose different experts.
    is_large = name.endswith("conv1d.weight") or (has_experts and name == "token_embd.weight")
    pieces = noise(name, math.prod(shape) // _PIECE) % _N_PIECES
    return QuantizedArray(kind, shape, _pool(kind, 1 if is_large else 0.02)[pieces])


def _vocabulary(size: int) -> dict[str, Any]:
    """Returns the metadata of a tokenizer that has a token for each byte, and unused others."""
    from tokenizers.pre_tokenizers import ByteLevel

    spellings = sorted(ByteLevel.alphabet())
    tokens = [*spellings, "th", *(f"<unused{index}>" for index in range(size - 257))]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.merges": ["t h"],
    }


def write_random_model(path: Path, outline: Outline, file_type: str) -> Path:
    """Writes a GGUF file. A `file_type` of "mxfp4" is for the experts, with q8_0 for the rest."""
    architecture, settings, layers, outer = outline
    shapes = outer | {
        f"blk.{index}.{part}": shape
        for index, layer in enumerate(layers)
        for part, shape in layer.items()
    }
    kinds = tensor_types(shapes, len(layers), file_type.replace("mxfp4", "q8_0"))
    tensors = []
    for name, shape in shapes.items():
        kind = "mxfp4" if file_type == "mxfp4" and len(shape) == 3 else str(kinds[name])
        made = functools.partial(_tensor, name, kind, shape, "expert_count" in settings)
        tensors.append(PendingTensor(name, kind, shape, made))
    n_vocab = outer["token_embd.weight"][0]
    settings = settings | {"vocab_size": n_vocab, "block_count": len(layers)}
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    metadata |= {"general.architecture": architecture} | _vocabulary(n_vocab)
    write_gguf(path, metadata, tensors, lambda *_: None)
    return path
