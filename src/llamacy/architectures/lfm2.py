"""LFM2: a short gated convolution in most layers, and attention in the rest."""

from llamacy._support.settings import Settings
from llamacy.modeling import blocks
from llamacy.modeling.architecture import Decoder
from llamacy.modeling.conversion import (
    DECODER_NAMES,
    OTHER_PARTS,
    TEXT_PART,
    Conversion,
    LazyTensors,
    Metadata,
    convert_dimensions,
    layer_types,
    only_where,
    reshape,
    respelled,
)
from llamacy.modeling.layer import Layer, RopeTable
from llamacy.modeling.recurrent import read_taps, short_conv
from llamacy.modeling.rope import Rope
from llamacy.modeling.rope_conversion import convert_rope
from llamacy.modeling.tracer import Tracer
from llamacy.tensor import Tensor


def convert_layers(config: Settings, kinds: list[str]) -> Metadata:
    """Returns the sizes that every LFM has, given the kind of each layer."""
    metadata = convert_dimensions(respelled(config, rms_norm_eps="norm_eps"))
    attends = [kind != "conv" for kind in kinds]
    return metadata | {
        "attention.head_count_kv": only_where(metadata["attention.head_count_kv"], attends),
        "shortconv.l_cache": config.integer("conv_L_cache", 3),
    }


def convert_basics(config: Settings) -> Metadata:
    """Returns the sizes and the RoPE of LFM2, with or without experts."""
    attending = config.numbers("full_attn_idxs") if "full_attn_idxs" in config else None
    kinds = ("conv", "full_attention")
    listed = layer_types(config, kinds, lambda i: kinds[attending is None or i in attending])
    metadata = convert_layers(config, listed)
    return metadata | convert_rope(config, metadata["attention.key_length"])


def convert_settings(config: Settings) -> Metadata:
    config = respelled(config, intermediate_size="block_ff_dim")
    n_ff = config.integer("intermediate_size")
    if config.flag("block_auto_adjust_ff_dim", True):
        n_ff = int(2 * n_ff / 3)
        if "block_ffn_dim_multiplier" in config:
            n_ff = int(config.number("block_ffn_dim_multiplier") * n_ff)
            n_ff += -n_ff % config.integer("block_multiple_of", 256)
    return convert_basics(config) | {"feed_forward_length": n_ff}


def adjust(tensors: LazyTensors, config: Settings) -> None:
    reshape(tensors, "shortconv.conv.weight", config.integer("hidden_size"), -1)


_NAMES = DECODER_NAMES | {
    "model.embedding_norm": "token_embd_norm",
    "model.layers.{}.operator_norm": "blk.{}.attn_norm",
    "model.layers.{}.self_attn.q_layernorm": "blk.{}.attn_q_norm",
    "model.layers.{}.self_attn.k_layernorm": "blk.{}.attn_k_norm",
    "model.layers.{}.self_attn.out_proj": "blk.{}.attn_output",
    "model.layers.{}.conv.in_proj": "blk.{}.shortconv.in_proj",
    "model.layers.{}.conv.conv": "blk.{}.shortconv.conv",
    "model.layers.{}.conv.out_proj": "blk.{}.shortconv.out_proj",
    "model.layers.{}.ffn_norm": "blk.{}.ffn_norm",
    "model.layers.{}.feed_forward.w1": "blk.{}.ffn_gate",
    "model.layers.{}.feed_forward.w2": "blk.{}.ffn_down",
    "model.layers.{}.feed_forward.w3": "blk.{}.ffn_up",
}


class Lfm2(Decoder):
    name = "lfm2"
    conversion = Conversion(
        model_types=("lfm2", "lfm2_vl"),
        inert=r"block_\w+|conv_(dim\w*|use_xavier_init)|num_heads|use_(pos_enc|expert_bias)",
        settings=convert_settings,
        names=_NAMES,
        defaults={
            "norm_eps": 1e-5,
            "rope_theta": 1e6,
            "tie_word_embeddings": True,
            "block_ffn_dim_multiplier": 1.0,
        },
        prefix=TEXT_PART,
        ignored=OTHER_PARTS,
        adjust=adjust,
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.heads = blocks.Heads.read(settings)
        self.attends = blocks.by_layer(settings, "attention.head_count_kv")
        self.n_taps = read_taps(settings, "shortconv.l_cache")
        self.n_ff = settings.integer("feed_forward_length")
        self.eps = blocks.rms_epsilon(settings)
        self.rope = Rope.read(settings, self.heads.size)

    def decoder(self, t: Tracer) -> Tensor:
        rope = t.rope_table(self.rope)
        x = t.mark("embed", t.token_embeddings())  # [n_tokens, n_embd]
        for layer in t.layers(self.n_layer):
            normed = layer.rms_norm("attn_norm", x, self.eps)
            if self.attends[layer.index]:
                heads = layer.wanted(self.attention(layer, normed, rope))
                mixed = layer.linear("attn_output", heads, self.n_embd)
            else:
                mixed = short_conv(layer, normed, self.n_taps)
            x = layer.wanted(x) + layer.mark("attn", mixed)

            fed = self.feed_forward(layer, layer.rms_norm("ffn_norm", x, self.eps))
            x = layer.output(x + layer.mark("ffn", fed))
        return x

    def attention(self, layer: Layer, x: Tensor, rope: RopeTable, window: int = 0) -> Tensor:
        q, k, v = blocks.qkv(layer, x, self.heads)  # [n_tokens, n_q or n_kv * head size]
        q = layer.rms_norm("attn_q_norm", q, self.eps, width=self.heads.size)
        k = layer.rms_norm("attn_k_norm", k, self.eps, width=self.heads.size)
        has_gates = layer.has("attn_gate.weight")  # as LFM3's layers may
        gates = layer.linear("attn_gate", x, self.heads.n_q) if has_gates else None
        return layer.attention(q, k, v, self.heads.size, rope=rope, window=window, gates=gates)

    def feed_forward(self, layer: Layer, x: Tensor) -> Tensor:
        return blocks.gated_ffn(layer, x, self.n_ff, "silu")

    def final_norm(self, t: Tracer, x: Tensor) -> Tensor:
        # Despite its name in GGUF, it follows the last layer.
        return t.rms_norm("token_embd_norm", x, self.eps)
