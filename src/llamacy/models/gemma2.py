"""Gemma 2: norms after each part too, a window in every other layer, and soft caps."""

import math

import numpy as np

from llamacy._settings import Settings
from llamacy.models import layers
from llamacy.models.architecture import Architecture
from llamacy.models.conversion import (
    DECODER_NAMES,
    Conversion,
    Metadata,
    Sources,
    convert_dimensions,
    convert_windows,
)
from llamacy.models.network import Network
from llamacy.models.rope import convert_rope
from llamacy.tensor import Tensor


def gemma_layers(net: Network, attend: layers.Sublayer) -> Tensor:
    after = {"attn": "post_attention_norm", "ffn": "post_ffw_norm"}
    return layers.decoder_layers(
        net,
        net.token_embeddings(math.sqrt(net.size.n_embd)),
        attend,
        lambda layer, x: layers.feed_forward(net, f"blk.{layer}", x, "gelu_tanh", gated=True),
        lambda layer, part, x: net.norm(f"blk.{layer}.{after[part]}", x),
    )


def attention_scale(net: Network, layers_of_27b: int) -> float:
    """llama.cpp's files leave it out, and the 27B models are the exception to its usual value."""
    size = net.size
    width = size.n_embd / size.n_head if size.n_layer == layers_of_27b else size.head_size
    return net.settings.number("attention.scale", 1 / math.sqrt(width))


def decoder(net: Network) -> Tensor:
    rope, windows = layers.rope(net), layers.windows(net, period=2, default=4096)
    scale, cap = (
        attention_scale(net, 46),
        net.settings.number("attn_logit_softcapping", 50, zero=True),
    )
    return gemma_layers(
        net,
        lambda layer, x: layers.attention(
            net, layer, x, rope, window=windows[layer], scale=scale, cap=cap
        ),
    )


def head(net: Network, x: Tensor, usual_cap: float = 30) -> Tensor:
    cap = net.settings.number("final_logit_softcapping", usual_cap, zero=True)
    return net.scaled(net.op("tanh", net.scaled(net.head(x), 1 / cap)), cap) if cap else net.head(x)


def convert_gemma(config: Settings, period: int) -> Metadata:
    config.require("hidden_activation", "gelu_pytorch_tanh", "gelu_new")
    config.require("use_bidirectional_attention", False)
    return convert_dimensions(config) | {
        "attention.sliding_window": 0,
        **convert_windows(config, lambda layer: (layer + 1) % period),
        "attention.scale": 1 / math.sqrt(config.number("query_pre_attn_scalar")),
        "final_logit_softcapping": config.number("final_logit_softcapping", 0, zero=True),
    }


def convert_settings(config: Settings) -> Metadata:
    metadata = convert_gemma(config, 2)
    metadata["attn_logit_softcapping"] = config.number("attn_logit_softcapping", 0, zero=True)
    return metadata | convert_rope(config, metadata["attention.key_length"])


def add_one_to_norms(sources: Sources, config: Settings) -> None:
    for name, source in sources.items():
        if name.endswith("norm.weight"):
            sources[name] = source.changed(lambda values: values.astype(np.float32) + 1)


NAMES = DECODER_NAMES | {
    "model.layers.{}.post_attention_layernorm": "blk.{}.post_attention_norm",
    "model.layers.{}.pre_feedforward_layernorm": "blk.{}.ffn_norm",
    "model.layers.{}.post_feedforward_layernorm": "blk.{}.post_ffw_norm",
}
DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_CAPS = {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}

ARCHITECTURE = Architecture(
    "gemma2",
    Conversion(convert_settings, NAMES, DEFAULTS | _CAPS, adjust=add_one_to_norms),
    decoder,
    head=head,
)
