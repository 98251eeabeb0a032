"""nomic-bert: BERT with RoPE and gated feed-forward layers."""

from llamacy._support.settings import Settings
from llamacy.architectures.bert import Bert
from llamacy.modeling import blocks
from llamacy.modeling.conversion import (
    Conversion,
    Metadata,
    convert_dimensions,
    respelled,
)
from llamacy.modeling.rope import Rope
from llamacy.modeling.rope_conversion import convert_rope
from llamacy.modeling.tracer import Tracer
from llamacy.tensor import Tensor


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


class NomicBert(Bert):
    name = "nomic-bert"
    conversion = Conversion(
        model_types=("nomic_bert",),
        settings=convert_settings,
        names=_NAMES,
        defaults={"layer_norm_eps": 1e-12, "max_position_embeddings": 2048, "rope_theta": 1000},
        prefix=r"(nomic_)?bert\.",
        ignored=r"(cls|pooler)\..*",
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.rope = Rope.read(settings, self.heads.size)

    def encoder(self, t: Tracer) -> Tensor:
        rope = t.rope_table(self.rope)
        x = t.add_token_types(t.token_embeddings())
        x = t.mark("embed", t.layer_norm("token_embd_norm", x, self.eps))  # [n_tokens, n_embd]
        for layer in t.layers(self.n_layer):
            q, k, v = blocks.qkv(layer, x, self.heads)  # [n_tokens, n_q * head size]
            heads = layer.attention(q, k, v, self.heads.size, rope=rope)
            x, heads = layer.wanted(x), layer.wanted(heads)
            x = x + layer.mark("attn", layer.linear("attn_output", heads, self.n_embd))
            x = layer.layer_norm("attn_output_norm", x, self.eps)

            x = x + layer.mark("ffn", blocks.gated_ffn(layer, x, self.n_ff, "silu"))
            x = layer.output(layer.layer_norm("layer_output_norm", x, self.eps))
        return x
