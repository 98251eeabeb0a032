"""T5 and Flan-T5."""

import functools
import math

import numpy as np

from llamacy import tensor as lt
from llamacy._exact import log
from llamacy._settings import Settings
from llamacy.errors import ModelFileError
from llamacy.models import layers
from llamacy.models.architecture import Architecture
from llamacy.models.conversion import (
    Conversion,
    Metadata,
    convert_dimensions,
    respelled,
)
from llamacy.models.dimensions import MAX_LAYERS
from llamacy.models.network import Network
from llamacy.tensor import Tensor

MAX_DISTANCE = 1 << 14


@functools.lru_cache(maxsize=8)
def _buckets(count: int, reach: int) -> list[int]:
    """For each distance up to `reach`: exact for half, then logarithmic, as transformers rounds."""
    exact, f32 = count // 2, np.float32
    if not 0 < exact < reach:
        raise ModelFileError(f"{count} buckets cannot cover distances up to {reach}")
    shares = (
        f32(log(float(f32(n) / exact))) / f32(log(reach / exact)) for n in range(exact, reach + 1)
    )
    return [*range(exact), *(min(exact + int(s * f32(count - exact)), count - 1) for s in shares)]


def _position_bias(net: Network, stack: str) -> Tensor:
    count = net.settings.integer("attention.relative_buckets_count")
    reach = net.settings.integer("attention.relative_max_distance", 128, most=MAX_DISTANCE)
    table = net.weight(f"{stack}blk.0.attn_rel_b.weight", count, net.size.n_head)
    past = _buckets(count // 2 if stack == "enc." else count, reach)
    future = [count // 2 + bucket if stack == "enc." else 0 for bucket in past[1:]]
    return lt.take_rows(table, net.graph.constant([*past[::-1], *future]))


def _cross_attention(net: Network, layer: int, x: Tensor) -> Tensor:
    size, name = net.size, f"dec.blk.{layer}.cross_attn"
    q = net.linear(f"{name}_q", net.norm(f"{name}_norm", x), size.n_head * size.head_size)
    heads = net.op("cross_attention", q, params=(size.head_size, False, layer, 1))
    return net.linear(f"{name}_o", heads, size.n_embd)


def _stack(net: Network, stack: str, n_layer: int) -> Tensor:
    x, bias = net.mark("embed", net.token_embeddings()), _position_bias(net, stack)
    for layer in range(n_layer):
        block = f"{stack}blk.{layer}"
        normed = net.norm(f"{block}.attn_norm", x)
        heads = layers.attention(net, layer, normed, scale=1, bias=bias, stack=stack)
        x = x + net.mark(
            f"layer.{layer}.attn", net.linear(f"{block}.attn_o", heads, net.size.n_embd)
        )
        if stack == "dec.":
            x = x + net.mark(f"layer.{layer}.cross", _cross_attention(net, layer, x))
        gated = net.has(f"{block}.ffn_gate.weight")
        normed = net.norm(f"{block}.ffn_norm", x)
        fed = layers.feed_forward(net, block, normed, "gelu_tanh" if gated else "relu", gated=gated)
        x = net.layer_output(layer, x + net.mark(f"layer.{layer}.ffn", fed))
    return x


def encoder(net: Network) -> Tensor:
    size, n_layer = net.size, net.settings.integer("block_count", most=MAX_LAYERS)
    x = net.mark("final_norm", net.norm("enc.output_norm", _stack(net, "enc.", n_layer)))
    for layer in range(size.n_layer):
        width = size.n_kv_head * size.head_size
        k, v = (net.linear(f"dec.blk.{layer}.cross_attn_{part}", x, width) for part in "kv")
        net.graph._apply_all("store_source", (None, k, v), (size.head_size, False, layer))
    return x


def decoder(net: Network) -> Tensor:
    # Some checkpoints have a position bias for cross-attention, which no library applies.
    net.used.add("dec.blk.0.cross_attn_rel_b.weight")
    return net.wanted(_stack(net, "dec.", net.size.n_layer))


def head(net: Network, x: Tensor) -> Tensor:
    """llama.cpp's files do not say whether to scale. The original T5 does, and ties its head."""
    scaled = net.settings.flag("scale_decoder_outputs", not net.has("output.weight"))
    return net.head(net.scaled(x, 1 / math.sqrt(net.size.n_embd) if scaled else 1))


def convert_settings(config: Settings) -> Metadata:
    config.require("feed_forward_proj", "relu", "gated-gelu")
    config.require(
        "dense_act_fn", "gelu_new" if config.raw("feed_forward_proj") == "gated-gelu" else "relu"
    )
    config = respelled(
        config,
        hidden_size="d_model",
        num_hidden_layers="num_layers",
        num_attention_heads="num_heads",
        head_dim="d_kv",
        intermediate_size="d_ff",
        max_position_embeddings="n_positions",
        rms_norm_eps="layer_norm_epsilon",
    )
    return convert_dimensions(config) | {
        "decoder_block_count": config.integer("num_decoder_layers", config.integer("num_layers")),
        "decoder_start_token_id": config.integer("decoder_start_token_id", 0, least=0),
        "attention.relative_buckets_count": config.integer("relative_attention_num_buckets", 32),
        "attention.relative_max_distance": config.integer("relative_attention_max_distance", 128),
        "scale_decoder_outputs": config.flag(
            "scale_decoder_outputs", config.flag("tie_word_embeddings", True)
        ),
    }


def _names(stack: str, *parts: dict[str, str]) -> dict[str, str]:
    return {
        f"{stack}.block.{{}}.layer.{index}.{module}": f"{stack[:3]}.blk.{{}}.{name}"
        for index, part in enumerate(parts)
        for module, name in part.items()
    } | {
        f"{stack}.final_layer_norm": f"{stack[:3]}.output_norm",
        f"{stack}.embed_tokens": "token_embd",
    }


def _attention_names(module: str, name: str) -> dict[str, str]:
    parts = {part: part for part in "qkvo"} | {"relative_attention_bias": "rel_b"}
    return {f"{module}.{k}": f"{name}_{v}" for k, v in parts.items()} | {
        "layer_norm": f"{name}_norm"
    }


_SELF, _CROSS = (
    _attention_names("SelfAttention", "attn"),
    _attention_names("EncDecAttention", "cross_attn"),
)
_FEED = {
    "layer_norm": "ffn_norm",
    "DenseReluDense.wi": "ffn_up",
    "DenseReluDense.wi_0": "ffn_gate",
    "DenseReluDense.wi_1": "ffn_up",
    "DenseReluDense.wo": "ffn_down",
}
_NAMES = {
    "shared": "token_embd",
    "lm_head": "output",
    **_names("encoder", _SELF, _FEED),
    **_names("decoder", _SELF, _CROSS, _FEED),
}

ARCHITECTURE = Architecture(
    "t5",
    Conversion(convert_settings, _NAMES, {"n_positions": 512, "tie_word_embeddings": True}),
    decoder,
    encoder,
    final_norm="dec.output_norm",
    head=head,
)
