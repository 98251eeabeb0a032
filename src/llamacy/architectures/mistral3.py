"""Ministral 3 and Mistral Small 3, for text: Llama, with queries that grow in very long texts."""

from llamacy._support.settings import Settings
from llamacy.architectures import llama
from llamacy.modeling import blocks
from llamacy.modeling.architecture import Decoder
from llamacy.modeling.conversion import (
    OTHER_PARTS,
    TEXT_PART,
    Conversion,
    Metadata,
    pair_neighbours,
)
from llamacy.modeling.rope import Rope
from llamacy.modeling.tracer import Tracer
from llamacy.tensor import Tensor
from llamacy.tensor.graph import apply


def convert_settings(config: Settings) -> Metadata:
    config.require("model_type", "ministral3", "mistral")
    metadata = llama.convert_settings(config)
    if config.text("model_type") == "ministral3":
        rope = config.section("rope_parameters")
        metadata["attention.temperature_scale"] = rope.number("llama_4_scaling_beta", zero=True)
        period = rope.integer("original_max_position_embeddings")
        metadata["rope.scaling.original_context_length"] = period
    return metadata


class Mistral3(Decoder):
    name = "mistral3"
    conversion = Conversion(
        model_types=("mistral3", "ministral3"),
        settings=convert_settings,
        defaults={"tie_word_embeddings": True},
        prefix=TEXT_PART,
        ignored=OTHER_PARTS,
        order_rows=pair_neighbours,
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.heads = blocks.Heads.read(settings)
        self.n_ff = settings.integer("feed_forward_length")
        self.eps = blocks.rms_epsilon(settings)
        self.rope = Rope.read(settings, self.heads.size, interleaved=True)
        self.windows = blocks.sliding_windows(settings, self.n_layer)
        self.growth = settings.number("attention.temperature_scale", 0, zero=True)
        self.period = settings.integer("rope.scaling.original_context_length", self.n_ctx_train)

    def decoder(self, t: Tracer) -> Tensor:
        rope = t.rope_table(self.rope)
        factors = apply(  # [n_tokens, 1]
            "position_scale",
            positions=t.indices("positions"),
            period=self.period,
            strength=self.growth,
        )
        x = t.mark("embed", t.token_embeddings())  # [n_tokens, n_embd]
        for layer in t.layers(self.n_layer):
            normed = layer.rms_norm("attn_norm", x, self.eps)
            q, k, v = blocks.qkv(layer, normed, self.heads)  # [n_tokens, n_q or n_kv * head size]
            if self.growth:
                q = blocks.scale_parts(q, factors)
            heads = layer.attention(
                q, k, v, self.heads.size, rope=rope, window=self.windows[layer.index]
            )
            x, heads = layer.wanted(x), layer.wanted(heads)
            attended = layer.linear("attn_output", heads, self.n_embd)  # [n_tokens, n_embd]
            x = x + layer.mark("attn", attended)

            normed = layer.rms_norm("ffn_norm", x, self.eps)
            fed = blocks.gated_ffn(layer, normed, self.n_ff, "silu")
            x = layer.output(x + layer.mark("ffn", fed))
        return x

    def final_norm(self, t: Tracer, x: Tensor) -> Tensor:
        return t.rms_norm("output_norm", x, self.eps)
