"""Llama, and the models of its shape: Mistral, Mixtral, SmolLM and others."""

from functools import partial

from llamacy._settings import Settings
from llamacy.models import layers
from llamacy.models.architecture import Architecture
from llamacy.models.conversion import (
    DECODER_NAMES,
    Conversion,
    Metadata,
    convert_dimensions,
    convert_windows,
    pair_neighbours,
    stack_experts,
)
from llamacy.models.network import Network
from llamacy.models.rope import convert_rope
from llamacy.tensor import Tensor


def decoder(net: Network) -> Tensor:
    rope, windows = layers.rope(net, interleaved=True), layers.windows(net)
    mixture = net.settings.integer("expert_count", 0, least=0)
    return layers.decoder_layers(
        net,
        net.token_embeddings(),
        lambda layer, x: layers.attention(net, layer, x, rope, window=windows[layer]),
        partial(layers.experts, net) if mixture else layers.swiglu(net),
    )


def convert_basics(config: Settings) -> Metadata:
    """The sizes and RoPE settings of any model with these feed-forward layers."""
    config.require("hidden_act", "silu")
    metadata = convert_dimensions(config)
    return metadata | convert_rope(config, metadata["attention.key_length"])


def convert_settings(config: Settings) -> Metadata:
    kind = config.text("model_type")
    # Mistral has a window unless its config says null.
    defaults: dict[str, Metadata] = {
        "mistral": {"sliding_window": 4096},
        "ministral": {"sliding_window": 4096},
        "mixtral": {"rope_theta": 1e6, "rms_norm_eps": 1e-5},
    }
    config = Settings({**defaults.get(kind, {}), **config.values})
    metadata = convert_basics(config)
    if kind != "llama" and config.raw("sliding_window"):
        metadata |= convert_windows(config, lambda layer: True)
    if kind == "mixtral":
        metadata["expert_count"] = config.integer("num_local_experts", 8)
        metadata["expert_used_count"] = config.integer("num_experts_per_tok", 2)
    return metadata


_NAMES = DECODER_NAMES | {
    "model.layers.{}.block_sparse_moe.gate": "blk.{}.ffn_gate_inp",
    "model.layers.{}.block_sparse_moe.experts.{}.w1": "blk.{}.ffn_gate_exps.{}",
    "model.layers.{}.block_sparse_moe.experts.{}.w2": "blk.{}.ffn_down_exps.{}",
    "model.layers.{}.block_sparse_moe.experts.{}.w3": "blk.{}.ffn_up_exps.{}",
}

ARCHITECTURE = Architecture(
    "llama",
    Conversion(convert_settings, _NAMES, order_rows=pair_neighbours, adjust=stack_experts),
    decoder,
)
