"""Gemma 2: a norm after each part too, a window in every other layer, and soft caps."""

import math

import numpy as np

from llamacy._support.settings import Settings
from llamacy.modeling import blocks
from llamacy.modeling.architecture import Decoder
from llamacy.modeling.conversion import (
    DECODER_NAMES,
    Conversion,
    LazyTensors,
    Metadata,
    convert_dimensions,
    convert_windows,
)
from llamacy.modeling.rope import Rope
from llamacy.modeling.rope_conversion import convert_rope
from llamacy.modeling.tracer import Tracer
from llamacy.tensor import Tensor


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


def add_one_to_norms(tensors: LazyTensors, config: Settings) -> None:
    for name, tensor in tensors.items():
        if name.endswith("norm.weight"):
            tensors[name] = tensor.changed(lambda values: values.astype(np.float32) + 1)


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


def attention_scale(settings: Settings, heads: blocks.Heads, is_27b: bool) -> float:
    """Reads the factor on the scores. llama.cpp's files leave it out, and 27B's is unusual."""
    width = settings.integer("embedding_length") / heads.n_q if is_27b else heads.size
    return settings.number("attention.scale", 1 / math.sqrt(width))


class Gemma2(Decoder):
    name = "gemma2"
    conversion = Conversion(
        model_types=("gemma2",),
        inert=r"hidden_act|sliding_window_size",
        settings=convert_settings,
        names=NAMES,
        defaults=DEFAULTS | _CAPS,
        adjust=add_one_to_norms,
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.heads = blocks.Heads.read(settings)
        self.n_ff = settings.integer("feed_forward_length")
        self.eps = blocks.rms_epsilon(settings)
        self.rope = Rope.read(settings, self.heads.size)
        self.windows = blocks.sliding_windows(settings, self.n_layer, period=2, default=4096)
        self.scale = attention_scale(settings, self.heads, is_27b=self.n_layer == 46)
        self.cap = settings.number("attn_logit_softcapping", 50, zero=True)
        self.logit_cap = settings.number("final_logit_softcapping", 30, zero=True)

    def decoder(self, t: Tracer) -> Tensor:
        rope = t.rope_table(self.rope)
        x = t.mark("embed", t.token_embeddings(math.sqrt(self.n_embd)))  # [n_tokens, n_embd]
        for layer in t.layers(self.n_layer):
            normed = layer.rms_norm("attn_norm", x, self.eps)
            q, k, v = blocks.qkv(layer, normed, self.heads)  # [n_tokens, n_q or n_kv * head size]
            window = self.windows[layer.index]
            heads = layer.attention(
                q, k, v, self.heads.size, rope=rope, window=window, scale=self.scale, cap=self.cap
            )
            x, heads = layer.wanted(x), layer.wanted(heads)
            attended = layer.linear("attn_output", heads, self.n_embd)  # [n_tokens, n_embd]
            attended = layer.rms_norm("post_attention_norm", attended, self.eps)
            x = x + layer.mark("attn", attended)

            normed = layer.rms_norm("ffn_norm", x, self.eps)
            fed = blocks.gated_ffn(layer, normed, self.n_ff, "gelu_tanh")
            fed = layer.rms_norm("post_ffw_norm", fed, self.eps)
            x = layer.output(x + layer.mark("ffn", fed))
        return x

    def final_norm(self, t: Tracer, x: Tensor) -> Tensor:
        return t.rms_norm("output_norm", x, self.eps)

    def head(self, t: Tracer, x: Tensor) -> Tensor:
        return blocks.soft_cap(t.logits(x), self.logit_cap)
