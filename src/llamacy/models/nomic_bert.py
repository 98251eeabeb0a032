"""nomic-bert: BERT with RoPE and gated feed-forward layers."""

from llamacy._settings import Settings
from llamacy.models import layers
from llamacy.models.architecture import Architecture
from llamacy.models.conversion import Conversion, Metadata, convert_dimensions, respelled
from llamacy.models.network import Network
from llamacy.models.rope import convert_rope
from llamacy.tensor import Tensor


def encoder(net: Network) -> Tensor:
    rope = layers.rope(net)
    return layers.encoder_layers(
        net,
        net.token_embeddings(),
        lambda layer, x: layers.attention(net, layer, x, rope),
        layers.swiglu(net),
    )


def convert_settings(config: Settings) -> Metadata:
    """The published checkpoints spell their settings as GPT-2 does, and transformers as BERT."""
    config.require("hidden_act", "silu")
    config.require("activation_function", "swiglu")
    config.require("rotary_emb_fraction", 1)
    config.require("rotary_emb_scale_base")
    for key in (
        "causal",
        "prenorm",
        "parallel_block",
        "rotary_emb_interleaved",
        "moe_every_n_layers",
    ):
        config.require(key, False)
    config = respelled(
        config,
        hidden_size="n_embd",
        num_hidden_layers="n_layer",
        num_attention_heads="n_head",
        intermediate_size="n_inner",
        layer_norm_eps="layer_norm_epsilon",
        max_position_embeddings="max_trained_positions",
        rope_theta="rotary_emb_base",
    )
    metadata = convert_dimensions(config, "layer_norm_eps") | {"attention.causal": False}
    return metadata | convert_rope(config, metadata["attention.key_length"])


_NAMES = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.token_type_embeddings": "token_types",
    "emb_ln": "token_embd_norm",
    "encoder.layers.{}.attn.Wqkv": "blk.{}.attn_qkv",
    "encoder.layers.{}.attn.out_proj": "blk.{}.attn_output",
    "encoder.layers.{}.norm1": "blk.{}.attn_output_norm",
    "encoder.layers.{}.mlp.fc11": "blk.{}.ffn_up",
    "encoder.layers.{}.mlp.fc12": "blk.{}.ffn_gate",
    "encoder.layers.{}.mlp.fc2": "blk.{}.ffn_down",
    "encoder.layers.{}.norm2": "blk.{}.layer_output_norm",
}

ARCHITECTURE = Architecture(
    "nomic-bert",
    Conversion(
        convert_settings,
        _NAMES,
        {"layer_norm_eps": 1e-12, "max_position_embeddings": 2048, "rope_theta": 1000},
        prefix=r"(nomic_)?bert\.",
        ignored=r"(cls|pooler)\..*|.*rotary_emb\.inv_freq",
    ),
    encoder=encoder,
    centered_norms=True,
)
