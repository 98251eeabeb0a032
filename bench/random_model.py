"""Write a float16 model with random weights, for timing what no small published model has.

"dense" is four layers of SmolLM2-1.7B's widths, "experts" four of a Qwen3 mixture, and "gemma3"
six of Gemma 3 1B's, of which five have a sliding window.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from llamacy.gguf.writer import PendingTensor, write_gguf
from llamacy.tensor import QuantizedArray, quantize

N_VOCAB = 8192


class Preset(NamedTuple):
    architecture: str
    n_layer: int
    width: int
    n_ff: int
    n_head: int
    n_kv_head: int
    head_size: int
    n_expert: int = 0


PRESETS = {
    "dense": Preset("llama", 4, 2048, 8192, 32, 32, 64),
    "experts": Preset("qwen3moe", 4, 1024, 768, 16, 16, 64, n_expert=32),
    "gemma3": Preset("gemma3", 6, 1152, 6912, 4, 1, 256),
}


def settings_and_shapes(preset: Preset) -> tuple[dict[str, float], dict[str, tuple[int, ...]]]:
    """Returns a model's settings, and the shapes of the weights of one layer."""
    width, n_ff, size = preset.width, preset.n_ff, preset.head_size
    settings = {
        "vocab_size": N_VOCAB,
        "block_count": preset.n_layer,
        "context_length": 8192,
        "embedding_length": width,
        "feed_forward_length": n_ff,
        "attention.head_count": preset.n_head,
        "attention.head_count_kv": preset.n_kv_head,
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    layer: dict[str, tuple[int, ...]] = {
        "attn_q": (preset.n_head * size, width),
        "attn_k": (preset.n_kv_head * size, width),
        "attn_v": (preset.n_kv_head * size, width),
        "attn_output": (width, preset.n_head * size),
        "attn_norm": (width,),
        "ffn_norm": (width,),
    }
    stack, suffix = ((preset.n_expert,), "_exps") if preset.n_expert else ((), "")
    for part, matrix in (("gate", (n_ff, width)), ("up", (n_ff, width)), ("down", (width, n_ff))):
        layer[f"ffn_{part}{suffix}"] = (*stack, *matrix)
    if preset.architecture != "llama":
        layer |= {"attn_q_norm": (size,), "attn_k_norm": (size,)}
    if preset.n_expert:
        settings |= {"expert_count": preset.n_expert, "expert_used_count": 4}
        settings["expert_feed_forward_length"] = n_ff
        layer["ffn_gate_inp"] = (preset.n_expert, width)
    if preset.architecture == "gemma3":
        settings["attention.sliding_window"] = 512
        layer |= {"post_attention_norm": (width,), "post_ffw_norm": (width,)}
    return settings, layer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=PRESETS)
    parser.add_argument("path", type=Path)
    options = parser.parse_args()

    preset = PRESETS[options.kind]
    name, (settings, layer) = preset.architecture, settings_and_shapes(preset)
    shapes = {
        f"blk.{i}.{part}": shape for i in range(preset.n_layer) for part, shape in layer.items()
    }
    shapes |= {"token_embd": (N_VOCAB, preset.width), "output_norm": (preset.width,)}
    random = np.random.default_rng(0)

    def make(shape: tuple[int, ...], stored: str, std: float) -> QuantizedArray:
        # Vectors are the weights of norms, which lie around 1.
        mean = 1 if len(shape) == 1 else 0
        return quantize(random.standard_normal(shape, np.float32) * std + mean, stored)

    tensors = []
    for part, shape in shapes.items():
        stored = "f32" if len(shape) == 1 or part.endswith("_inp") else "f16"
        # Large embeddings keep tokens apart, so that they choose different experts.
        std = 1 if part == "token_embd" else 0.02
        tensors.append(
            PendingTensor(f"{part}.weight", stored, shape, partial(make, shape, stored, std))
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
