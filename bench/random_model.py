"""Write a float16 model with random weights, for timing what no small published model has.

"dense" is four layers of SmolLM2-1.7B's widths, and "experts" four of a Qwen3 mixture.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np

from llamacy.gguf.writer import PendingTensor, write_gguf
from llamacy.tensor import QuantizedArray, quantize

N_VOCAB, N_LAYER, HEAD_SIZE = 8192, 4, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("dense", "experts"))
    parser.add_argument("path", type=Path)
    options = parser.parse_args()

    dense = options.kind == "dense"
    name, width, n_ff, stack = (
        ("llama", 2048, 8192, ()) if dense else ("qwen3moe", 1024, 768, (32,))
    )
    settings = {
        "vocab_size": N_VOCAB,
        "block_count": N_LAYER,
        "context_length": 8192,
        "embedding_length": width,
        "feed_forward_length": n_ff,
        "attention.head_count": width // HEAD_SIZE,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    layer: dict[str, tuple[int, ...]] = {
        f"attn_{part}": (width, width) for part in ("q", "k", "v", "output")
    }
    layer |= {"attn_norm": (width,), "ffn_norm": (width,)}
    for part, matrix in (("gate", (n_ff, width)), ("up", (n_ff, width)), ("down", (width, n_ff))):
        layer[f"ffn_{part}{'' if dense else '_exps'}"] = (*stack, *matrix)
    if not dense:
        settings |= {"expert_count": 32, "expert_used_count": 4, "expert_feed_forward_length": n_ff}
        layer |= {
            "ffn_gate_inp": (32, width),
            "attn_q_norm": (HEAD_SIZE,),
            "attn_k_norm": (HEAD_SIZE,),
        }
    shapes = {f"blk.{i}.{part}": shape for i in range(N_LAYER) for part, shape in layer.items()}
    shapes |= {"token_embd": (N_VOCAB, width), "output_norm": (width,)}
    random = np.random.default_rng(0)

    def make(shape: tuple[int, ...], kind: str, size: float) -> QuantizedArray:
        return quantize(random.standard_normal(shape, np.float32) * size + (len(shape) == 1), kind)

    tensors = []
    for part, shape in shapes.items():
        kind = "f32" if len(shape) == 1 or part.endswith("_inp") else "f16"
        # Large embeddings keep tokens apart, so that they choose different experts.
        size = 1 if part == "token_embd" else 0.02
        tensors.append(
            PendingTensor(f"{part}.weight", kind, shape, partial(make, shape, kind, size))
        )
    metadata = {"general.architecture": name, "tokenizer.ggml.model": "none"}
    write_gguf(
        options.path,
        metadata | {f"{name}.{k}": v for k, v in settings.items()},
        tensors,
        lambda *_: None,
    )


if __name__ == "__main__":
    main()
