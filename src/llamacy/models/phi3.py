"""Phi-3 and Phi-4, which stack Q, K and V in one matrix, and the gate and up in another."""

from llamacy import tensor as lt
from llamacy._settings import Settings
from llamacy.models import layers
from llamacy.models.architecture import Architecture
from llamacy.models.conversion import DECODER_NAMES, Conversion, Metadata, convert_dimensions
from llamacy.models.network import Network
from llamacy.models.rope import convert_rope
from llamacy.tensor import Tensor


def decoder(net: Network) -> Tensor:
    rope, windows, n_ff = layers.rope(net), layers.windows(net), net.size.n_ff

    def feed(layer: int, x: Tensor) -> Tensor:
        gate, up = layers.split(net, net.linear(f"blk.{layer}.ffn_up", x, 2 * n_ff), n_ff, n_ff)
        return net.linear(f"blk.{layer}.ffn_down", lt.silu(gate) * up, net.size.n_embd)

    return layers.decoder_layers(
        net,
        net.token_embeddings(),
        lambda layer, x: layers.attention(net, layer, x, rope, window=windows[layer]),
        feed,
    )


def convert_settings(config: Settings) -> Metadata:
    config.require("hidden_act", "silu")
    metadata = convert_dimensions(config)
    metadata["attention.sliding_window"] = config.integer("sliding_window", 0, least=0)
    return metadata | convert_rope(config, metadata["attention.key_length"], partial=True)


_NAMES = DECODER_NAMES | {
    "model.layers.{}.self_attn.qkv_proj": "blk.{}.attn_qkv",
    "model.layers.{}.mlp.gate_up_proj": "blk.{}.ffn_up",
}

ARCHITECTURE = Architecture(
    "phi3", Conversion(convert_settings, _NAMES, {"rms_norm_eps": 1e-5}), decoder
)
