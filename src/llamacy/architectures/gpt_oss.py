"""gpt-oss: attention with sinks, and experts with biases and a clamped gate, often in MXFP4."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamacy._support.settings import Settings
from llamacy.errors import ModelFileError
from llamacy.modeling import blocks
from llamacy.modeling.architecture import Decoder
from llamacy.modeling.conversion import (
    DECODER_NAMES,
    Conversion,
    LazyTensor,
    LazyTensors,
    Metadata,
    convert_dimensions,
    convert_windows,
    gate_and_up,
    respelled,
)
from llamacy.modeling.experts import Experts
from llamacy.modeling.layer import Layer
from llamacy.modeling.rope import Rope
from llamacy.modeling.rope_conversion import convert_rope
from llamacy.modeling.tracer import Tracer
from llamacy.tensor import QuantizedArray, Tensor, dequantize
from llamacy.tensor.graph import apply

# GGUF has no keys for these.
_ALPHA, _LIMIT = 1.702, 7.0


def convert_settings(config: Settings) -> Metadata:
    config.require("swiglu_alpha", _ALPHA)
    config.require("swiglu_limit", _LIMIT)
    metadata = convert_dimensions(config) | convert_windows(config, lambda layer: layer % 2 == 0)
    config = respelled(config, num_local_experts="num_experts")
    return (
        metadata
        | convert_rope(config, metadata["attention.key_length"])
        | {
            "expert_count": config.integer("num_local_experts"),
            "expert_used_count": config.integer("num_experts_per_tok", 4),
            "expert_feed_forward_length": metadata["feed_forward_length"],
        }
    )


def order_rows(name: str, values: NDArray[Any], settings: Settings) -> NDArray[Any]:
    """Puts the gates' rows before up's in an adapter's B. The weights are reordered by `adjust`."""
    if not name.endswith("ffn_gate_up_exps.weight"):
        return values
    return np.concatenate([values[..., 0::2, :], values[..., 1::2, :]], axis=-2)


def _mxfp4_blocks(codes: LazyTensor, scales: LazyTensor, rows: slice) -> QuantizedArray:
    """A checkpoint's bytes have two neighbouring codes each. GGUF's have codes 16 apart."""
    pairs = codes.read()[:, rows]  # [experts, rows, blocks, 16]
    each = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*pairs.shape[:-1], 32)
    parts = scales.read()[:, rows, :, None], each[..., :16] | each[..., 16:] << 4
    shape = (*pairs.shape[:2], 32 * pairs.shape[2])
    return QuantizedArray("mxfp4", shape, np.concatenate(parts, axis=-1))


def _dequantized(stored: Callable[[], QuantizedArray]) -> NDArray[Any]:
    return dequantize(stored())


def _outputs(values: NDArray[Any], rows: slice) -> NDArray[Any]:
    """Takes some outputs of a bias or a weight. They are last in a checkpoint, and GGUF's rows."""
    return np.moveaxis(values[..., rows], -1, 1)


def _take_outputs(name: str, tensors: LazyTensors, rows: slice) -> LazyTensor:
    tensor, scales = tensors[name], tensors.get(name.replace(".blocks", ".scales"))
    if not name.endswith(".blocks"):
        if len(tensor.shape) < 2:
            raise ModelFileError(f"{name} cannot have shape {tensor.shape}")
        shape = _outputs(np.broadcast_to(0, tensor.shape), rows).shape
        return tensor.changed(partial(_outputs, rows=rows), shape)
    if not scales or (tensor.type, scales.type, len(scales.shape)) != ("u8", "u8", 3):
        raise ModelFileError(f"{name} needs its scales, and both must be bytes")
    if tensor.shape != (*scales.shape, 16):
        raise ModelFileError(f"{name} has shape {tensor.shape}, and its scales {scales.shape}")
    n_experts, n_rows, n_blocks = scales.shape
    stored = partial(_mxfp4_blocks, tensor, scales, rows)
    shape = (n_experts, len(range(n_rows)[rows]), 32 * n_blocks)
    return LazyTensor("mxfp4", shape, partial(_dequantized, stored), stored)


def adjust(tensors: LazyTensors, config: Settings) -> None:
    """Converts the experts, whose gates and ups take turns in one tensor."""
    given = {name: tensors.pop(name) for name in list(tensors) if "_exps." in name}
    for name in given:
        if name.endswith(".scales"):
            continue
        stem = name.rpartition(".")[0] + (".bias" if name.endswith(".bias") else ".weight")
        names = gate_and_up(stem) or (stem,)
        for first, each in enumerate(names):
            tensors[each] = _take_outputs(name, given, slice(first, None, len(names)))


_PARAMETERS = {
    "model.layers.{}.self_attn.sinks": "blk.{}.attn_sinks.weight",
    **{
        f"model.layers.{{}}.mlp.experts.{part}_proj{theirs}": f"blk.{{}}.ffn_{part}_exps.{ours}"
        for part in ("gate_up", "down")
        for theirs, ours in (
            ("", "transposed"),
            ("_bias", "bias"),
            ("_blocks", "blocks"),
            ("_scales", "scales"),
        )
    },
}
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class GptOss(Decoder):
    name = "gpt-oss"
    conversion = Conversion(
        model_types=("gpt_oss",),
        inert=r"hidden_act|experts_per_token|initial_context_length",
        settings=convert_settings,
        names=DECODER_NAMES
        | {
            "model.layers.{}.post_attention_layernorm": "blk.{}.post_attention_norm",
            "model.layers.{}.mlp.router": "blk.{}.ffn_gate_inp",
        },
        parameters=_PARAMETERS,
        defaults={
            "head_dim": 64,
            "sliding_window": 128,
            "rms_norm_eps": 1e-5,
            "rope_theta": 150000.0,
            "rope_parameters": _YARN,
        },
        order_rows=order_rows,
        adjust=adjust,
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.heads = blocks.Heads.read(settings)
        self.eps = blocks.rms_epsilon(settings)
        self.rope = Rope.read(settings, self.heads.size, truncates=False)
        self.windows = blocks.sliding_windows(settings, self.n_layer, period=2)
        self.experts = Experts.read(settings, settings.integer("feed_forward_length"))

    def decoder(self, t: Tracer) -> Tensor:
        rope = t.rope_table(self.rope)
        x = t.mark("embed", t.token_embeddings())  # [n_tokens, n_embd]
        for layer in t.layers(self.n_layer):
            normed = layer.rms_norm("attn_norm", x, self.eps)
            q, k, v = blocks.qkv(layer, normed, self.heads)  # [n_tokens, n_q or n_kv * head size]
            sinks = layer.on_host.weight("attn_sinks.weight", self.heads.n_q)
            window = self.windows[layer.index]
            heads = layer.attention(q, k, v, self.heads.size, rope=rope, window=window, sinks=sinks)
            x, heads = layer.wanted(x), layer.wanted(heads)
            attended = layer.linear("attn_output", heads, self.n_embd)  # [n_tokens, n_embd]
            x = x + layer.mark("attn", attended)

            fed = self.mixture(layer, layer.rms_norm("post_attention_norm", x, self.eps))
            x = layer.output(x + layer.mark("ffn", fed))
        return x

    def mixture(self, layer: Layer, x: Tensor) -> Tensor:
        choices, shares = self.experts.route(self.experts.scores(layer, x))
        gate, up = layer.on_host.expert_gate_and_up(x, choices, self.experts.n_ff)
        hidden = apply("clamped_swiglu", gate=gate, up=up, alpha=_ALPHA, limit=_LIMIT)
        return self.experts.down(layer.on_host, hidden, choices, shares, self.n_embd)

    def final_norm(self, t: Tracer, x: Tensor) -> Tensor:
        return t.rms_norm("output_norm", x, self.eps)
