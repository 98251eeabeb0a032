"""GPT-2."""

from functools import partial

import numpy as np

from llamacy._settings import Settings
from llamacy.models import layers
from llamacy.models.architecture import Architecture
from llamacy.models.conversion import Conversion, Metadata, Sources, convert_dimensions, respelled
from llamacy.models.network import Network
from llamacy.tensor import Tensor


def decoder(net: Network) -> Tensor:
    return layers.decoder_layers(
        net,
        net.token_embeddings() + net.position_embeddings(),
        partial(layers.attention, net),
        lambda layer, x: layers.feed_forward(net, f"blk.{layer}", x, "gelu_tanh", gated=False),
    )


def convert_settings(config: Settings) -> Metadata:
    config.require("activation_function", "gelu_new", "gelu_pytorch_tanh")
    config.require("scale_attn_weights", True)
    config.require("scale_attn_by_inverse_layer_idx", False)
    config = respelled(
        Settings({**config.values, "intermediate_size": 4 * config.integer("n_embd")}),
        hidden_size="n_embd",
        num_hidden_layers="n_layer",
        num_attention_heads="n_head",
        intermediate_size="n_inner",
        max_position_embeddings="n_positions",
    )
    return convert_dimensions(config, "layer_norm_epsilon")


def transpose_matrices(sources: Sources, config: Settings) -> None:
    for name, source in sources.items():
        if name.startswith("blk.") and len(source.shape) == 2:
            sources[name] = source.changed(np.transpose, source.shape[::-1])


_NAMES = {
    "wte": "token_embd",
    "wpe": "position_embd",
    "h.{}.ln_1": "blk.{}.attn_norm",
    "h.{}.attn.c_attn": "blk.{}.attn_qkv",
    "h.{}.attn.c_proj": "blk.{}.attn_output",
    "h.{}.ln_2": "blk.{}.ffn_norm",
    "h.{}.mlp.c_fc": "blk.{}.ffn_up",
    "h.{}.mlp.c_proj": "blk.{}.ffn_down",
    "ln_f": "output_norm",
    "lm_head": "output",
}

ARCHITECTURE = Architecture(
    "gpt2",
    Conversion(
        convert_settings,
        _NAMES,
        {"layer_norm_epsilon": 1e-5, "tie_word_embeddings": True},
        prefix=r"transformer\.",
        ignored=r".*\.attn\.(masked_)?bias",
        adjust=transpose_matrices,
    ),
    decoder,
    centered_norms=True,
)
