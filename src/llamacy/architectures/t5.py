"""T5 and Flan-T5: an encoder, and a decoder that attends to its output."""

import math
from collections.abc import Collection

from llamacy import _native
from llamacy._support.settings import Settings
from llamacy.modeling import blocks, relative_bias
from llamacy.modeling.architecture import Decoder, Encoder
from llamacy.modeling.conversion import (
    Conversion,
    Metadata,
    convert_dimensions,
    respelled,
)
from llamacy.modeling.layer import Layer
from llamacy.modeling.scope import scaled
from llamacy.modeling.tracer import Tracer
from llamacy.tensor import Tensor

MAX_DISTANCE = 1 << 14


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


def absent(settings: Settings, weights: Collection[str]) -> list[str]:
    """A gated layer has wi_0 and wi_1 in place of wi. The two stacks' embeddings are `shared`."""
    ending = ".wi" if "enc.blk.0.ffn_gate.weight" in weights else ".wi_1"
    return [name for name in _NAMES if name.endswith((ending, ".embed_tokens"))]


class T5(Encoder, Decoder):
    name = "t5"
    conversion = Conversion(
        model_types=("t5",),
        inert=r"is_gated_act|output_past",
        settings=convert_settings,
        names=_NAMES,
        absent=absent,
        defaults={"n_positions": 512, "tie_word_embeddings": True},
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.heads = blocks.Heads.read(settings)
        self.n_ff = settings.integer("feed_forward_length")
        self.eps = blocks.rms_epsilon(settings)
        self.n_encoder_layer = self.n_layer
        self.n_layer = settings.integer(
            "decoder_block_count", self.n_layer, most=_native.MAX_LAYERS
        )
        self.n_buckets = settings.integer("attention.relative_buckets_count")
        self.reach = settings.integer("attention.relative_max_distance", 128, most=MAX_DISTANCE)
        key = "scale_decoder_outputs"
        self.scales_outputs = settings.flag(key, False) if key in settings else None

    def _stack(self, t: Tracer, stack: str, n_layer: int) -> Tensor:
        size = self.heads.size
        x = t.mark("embed", t.token_embeddings())  # [n_tokens, n_embd]
        table = Layer(t, 0, stack).weight("attn_rel_b.weight", self.n_buckets, self.heads.n_q)
        bias = relative_bias.by_distance(table, self.reach, both_ways=stack == "enc.")
        for layer in t.layers(n_layer, stack):
            normed = layer.rms_norm("attn_norm", x, self.eps)
            q, k, v = blocks.qkv(layer, normed, self.heads)  # [n_tokens, n_q * head size]
            heads = layer.attention(q, k, v, size, scale=1, bias=bias)
            x = x + layer.mark("attn", layer.linear("attn_o", heads, self.n_embd))

            if stack == "dec.":
                normed = layer.rms_norm("cross_attn_norm", x, self.eps)
                q = layer.linear("cross_attn_q", normed, self.heads.n_q * size)
                heads = layer.cross_attention(q, self.heads.n_kv, size, scale=1)
                x = x + layer.mark("cross", layer.linear("cross_attn_o", heads, self.n_embd))

            normed = layer.rms_norm("ffn_norm", x, self.eps)
            if layer.has("ffn_gate.weight"):
                fed = blocks.gated_ffn(layer, normed, self.n_ff, "gelu_tanh")
            else:
                fed = blocks.ffn(layer, normed, self.n_ff, "relu")
            x = layer.output(x + layer.mark("ffn", fed))
        return x

    def encoder(self, t: Tracer) -> Tensor:
        x = self._stack(t, "enc.", self.n_encoder_layer)
        x = t.mark("final_norm", t.rms_norm("enc.output_norm", x, self.eps))
        width = self.heads.n_kv * self.heads.size
        for layer in t.layers(self.n_layer, "dec."):
            k, v = (layer.linear(f"cross_attn_{part}", x, width) for part in "kv")
            layer.store_encoder_output(k, v, self.heads.size)
        return x

    def decoder(self, t: Tracer) -> Tensor:
        # Some checkpoints have a position bias for cross-attention, which no library applies.
        Layer(t, 0, "dec.").ignore("cross_attn_rel_b.weight")
        return self._stack(t, "dec.", self.n_layer)

    def final_norm(self, t: Tracer, x: Tensor) -> Tensor:
        return t.rms_norm("dec.output_norm", x, self.eps)

    def head(self, t: Tracer, x: Tensor) -> Tensor:
        # llama.cpp's files do not say whether to scale. The original T5 does, and ties its head.
        tied = not t.has("output.weight")
        scales = tied if self.scales_outputs is None else self.scales_outputs
        return t.logits(scaled(x, 1 / math.sqrt(self.n_embd)) if scales else x)
