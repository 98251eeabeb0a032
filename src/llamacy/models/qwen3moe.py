"""Qwen3 with mixtures of experts."""

from llamacy._settings import Settings
from llamacy.models import layers, qwen2
from llamacy.models.architecture import Architecture
from llamacy.models.conversion import (
    DECODER_NAMES,
    Conversion,
    Metadata,
    convert_windows,
    respelled,
    stack_experts,
)
from llamacy.models.llama import convert_basics
from llamacy.models.network import Network
from llamacy.tensor import Tensor


def decoder(net: Network) -> Tensor:
    def feed(layer: int, x: Tensor) -> Tensor:
        if net.has(f"blk.{layer}.ffn_gate_inp.weight"):
            return layers.experts(net, layer, x)
        return layers.swiglu(net)(layer, x)

    return qwen2.decoder(net, head_norms=True, feed=feed)


def convert_settings(config: Settings) -> Metadata:
    metadata = convert_basics(config) | {
        "expert_count": respelled(config, num_experts="num_local_experts").integer(
            "num_experts", 128
        ),
        "expert_used_count": config.integer("num_experts_per_tok", 8),
        "expert_feed_forward_length": config.integer("moe_intermediate_size", 768),
        "expert_weights_norm": config.flag("norm_topk_prob", False),
    }
    if config.flag("use_sliding_window", False):
        metadata |= convert_windows(config, lambda layer: True)
    return metadata


_NAMES = DECODER_NAMES | {
    "model.layers.{}.mlp.gate": "blk.{}.ffn_gate_inp",
    "model.layers.{}.mlp.experts.{}.gate_proj": "blk.{}.ffn_gate_exps.{}",
    "model.layers.{}.mlp.experts.{}.up_proj": "blk.{}.ffn_up_exps.{}",
    "model.layers.{}.mlp.experts.{}.down_proj": "blk.{}.ffn_down_exps.{}",
}

ARCHITECTURE = Architecture(
    "qwen3moe",
    Conversion(convert_settings, _NAMES, {"sliding_window": 4096}, adjust=stack_experts),
    decoder,
)
