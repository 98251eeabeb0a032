"""Write a model with random weights, for timing what no small published model has."""

import argparse
import functools
import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from model_shapes import OUTLINES
from numpy.typing import NDArray
from tokenizers.pre_tokenizers import ByteLevel

from llamacy.gguf.file_types import FILE_TYPES, tensor_types
from llamacy.gguf.writer import PendingTensor, write_gguf
from llamacy.tensor import QuantizedArray, quantize

# A large tensor is made of pieces of this many weights, drawn from a pool that is quantised once.
PIECE, N_PIECES = 256, 1 << 16
RANDOM = np.random.default_rng(0)


@functools.cache
def pool(kind: str, std: float) -> NDArray[np.uint8]:
    values = RANDOM.standard_normal((N_PIECES, PIECE), np.float32) * std
    if kind == "mxfp4":
        return np.asarray(gguf.quants.quantize(values, gguf.GGMLQuantizationType.MXFP4))
    return quantize(values, kind).data


def make(name: str, kind: str, shape: tuple[int, ...], has_experts: bool) -> QuantizedArray:
    if len(shape) == 1:
        # Most vectors are the weights of norms, which lie around 1. Gemma 4 relies on those of its
        # heads to scale the scores.
        mean = {"ssm_a": -0.2, "attn_q_norm": 0.1, "ffn_gate_inp_shexp": 0}.get(
            name.removesuffix(".weight").rpartition(".")[2], float(name.endswith(".weight"))
        )
        return quantize(RANDOM.standard_normal(shape, np.float32) * 0.02 + mean, kind)
    # Large embeddings keep tokens apart, so that they choose different experts.
    is_large = name.endswith("conv1d.weight") or (has_experts and name == "token_embd.weight")
    pieces = RANDOM.integers(N_PIECES, size=math.prod(shape) // PIECE)
    return QuantizedArray(kind, shape, pool(kind, 1 if is_large else 0.02)[pieces])


def vocabulary(size: int) -> dict[str, Any]:
    """Returns the metadata of a tokenizer that has a token for each byte, and unused others."""
    spellings = sorted(ByteLevel.alphabet())
    tokens = [*spellings, "th", *(f"<unused{index}>" for index in range(size - 257))]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.merges": ["t h"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=OUTLINES, help="see model_shapes.py")
    parser.add_argument("path", type=Path)
    parser.add_argument(
        "--type",
        choices=[*FILE_TYPES, "mxfp4"],
        default="f16",
        help="mxfp4 is for the experts, with q8_0 for the rest, as gpt-oss is published",
    )
    options = parser.parse_args()

    architecture, settings, layers, outer = OUTLINES[options.kind]()
    shapes = outer | {
        f"blk.{index}.{part}": shape
        for index, layer in enumerate(layers)
        for part, shape in layer.items()
    }
    kinds = tensor_types(shapes, len(layers), options.type.replace("mxfp4", "q8_0"))
    tensors = []
    for name, shape in shapes.items():
        kind = "mxfp4" if options.type == "mxfp4" and len(shape) == 3 else str(kinds[name])
        made = functools.partial(make, name, kind, shape, "expert_count" in settings)
        tensors.append(PendingTensor(name, kind, shape, made))
    n_vocab = outer["token_embd.weight"][0]
    settings |= {"vocab_size": n_vocab, "block_count": len(layers)}
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    metadata |= {"general.architecture": architecture} | vocabulary(n_vocab)
    write_gguf(options.path, metadata, tensors, lambda *_: None)


if __name__ == "__main__":
    main()
