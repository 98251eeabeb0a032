"""Granite: Llama with four scales."""

from llamacy._support.settings import Settings
from llamacy.architectures.llama import convert_basics
from llamacy.modeling import blocks
from llamacy.modeling.architecture import Decoder
from llamacy.modeling.conversion import (
    Conversion,
    Metadata,
    pair_neighbours,
)
from llamacy.modeling.rope import Rope
from llamacy.modeling.tracer import Tracer, scaled
from llamacy.tensor import Tensor


def convert_settings(config: Settings) -> Metadata:
    return convert_basics(config) | {
        "attention.scale": config.number("attention_multiplier", 1),
        "embedding_scale": config.number("embedding_multiplier", 1),
        "residual_scale": config.number("residual_multiplier", 1),
        "logit_scale": config.number("logits_scaling", 1),
    }


class Granite(Decoder):
    name = "granite"
    conversion = Conversion(
        model_types=("granite",), settings=convert_settings, order_rows=pair_neighbours
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.heads = blocks.Heads.read(settings)
        self.n_ff = settings.integer("feed_forward_length")
        self.eps = blocks.rms_epsilon(settings)
        self.rope = Rope.read(settings, self.heads.size, interleaved=True)
        # Granite's files use this key to say whether there is any RoPE.
        self.rotated = settings.flag("rope.scaling.finetuned", True)
        # For these three, 0 means the usual value.
        self.embedding_scale = settings.number("embedding_scale", 0, zero=True) or 1
        self.residual_scale = settings.number("residual_scale", 0, zero=True) or 1
        self.attention_scale = settings.number("attention.scale", 0, zero=True) or None
        self.logit_divisor = settings.number("logit_scale")

    def decoder(self, t: Tracer) -> Tensor:
        table = t.rope_table(self.rope)
        rope = table if self.rotated else None
        x = scaled(t.token_embeddings(), self.embedding_scale)
        x = t.mark("embed", x)  # [n_tokens, n_embd]
        for layer in t.layers(self.n_layer):
            normed = layer.rms_norm("attn_norm", x, self.eps)
            q, k, v = blocks.qkv(layer, normed, self.heads)  # [n_tokens, n_q or n_kv * head size]
            heads = layer.attention(q, k, v, self.heads.size, rope=rope, scale=self.attention_scale)
            x, heads = layer.wanted(x), layer.wanted(heads)
            attended = layer.linear("attn_output", heads, self.n_embd)  # [n_tokens, n_embd]
            x = x + layer.mark("attn", scaled(attended, self.residual_scale))

            normed = layer.rms_norm("ffn_norm", x, self.eps)
            fed = blocks.gated_ffn(layer, normed, self.n_ff, "silu")
            x = layer.output(x + layer.mark("ffn", scaled(fed, self.residual_scale)))
        return x

    def final_norm(self, t: Tracer, x: Tensor) -> Tensor:
        return t.rms_norm("output_norm", x, self.eps)

    def head(self, t: Tracer, x: Tensor) -> Tensor:
        return scaled(t.logits(x), 1 / self.logit_divisor)
