"""Phi-3 and Phi-4, which stack Q, K and V in one matrix, and the gate and up in another."""

from llamacy import tensor as lt
from llamacy._support.settings import Settings
from llamacy.modeling import blocks
from llamacy.modeling.architecture import Decoder
from llamacy.modeling.conversion import (
    DECODER_NAMES,
    Conversion,
    Metadata,
    convert_dimensions,
)
from llamacy.modeling.rope import Rope
from llamacy.modeling.rope_conversion import convert_rope
from llamacy.modeling.scope import split
from llamacy.modeling.tracer import Tracer
from llamacy.tensor import Tensor


def convert_settings(config: Settings) -> Metadata:
    config.require("hidden_act", "silu")
    metadata = convert_dimensions(config)
    metadata["attention.sliding_window"] = config.integer("sliding_window", 0, least=0)
    return metadata | convert_rope(config, metadata["attention.key_length"], partial=True)


_NAMES = DECODER_NAMES | {
    "model.layers.{}.self_attn.qkv_proj": "blk.{}.attn_qkv",
    "model.layers.{}.mlp.gate_up_proj": "blk.{}.ffn_up",
}


class Phi3(Decoder):
    name = "phi3"
    conversion = Conversion(
        model_types=("phi3",),
        settings=convert_settings,
        names=_NAMES,
        defaults={"rms_norm_eps": 1e-5},
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.heads = blocks.Heads.read(settings)
        self.n_ff = settings.integer("feed_forward_length")
        self.eps = blocks.rms_epsilon(settings)
        self.rope = Rope.read(settings, self.heads.size)
        self.windows = blocks.sliding_windows(settings, self.n_layer)

    def decoder(self, t: Tracer) -> Tensor:
        rope = t.rope_table(self.rope)
        x = t.mark("embed", t.token_embeddings())  # [n_tokens, n_embd]
        for layer in t.layers(self.n_layer):
            normed = layer.rms_norm("attn_norm", x, self.eps)
            q, k, v = blocks.qkv(layer, normed, self.heads)  # [n_tokens, n_q or n_kv * head size]
            heads = layer.attention(
                q, k, v, self.heads.size, rope=rope, window=self.windows[layer.index]
            )
            x, heads = layer.wanted(x), layer.wanted(heads)
            attended = layer.linear("attn_output", heads, self.n_embd)  # [n_tokens, n_embd]
            x = x + layer.mark("attn", attended)

            normed = layer.rms_norm("ffn_norm", x, self.eps)
            both = layer.linear("ffn_up", normed, 2 * self.n_ff)
            gate, up = split(both, self.n_ff, self.n_ff)  # [n_tokens, n_ff]
            fed = blocks.ffn_down(layer, lt.silu(gate) * up, self.n_embd)
            x = layer.output(x + layer.mark("ffn", fed))
        return x

    def final_norm(self, t: Tracer, x: Tensor) -> Tensor:
        return t.rms_norm("output_norm", x, self.eps)
