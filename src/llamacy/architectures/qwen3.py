"""Qwen3: Qwen2 with a norm on each query and key head."""

from llamacy._support.settings import Settings
from llamacy.architectures.qwen2 import convert_settings
from llamacy.modeling import blocks
from llamacy.modeling.architecture import Decoder
from llamacy.modeling.conversion import (
    Conversion,
)
from llamacy.modeling.rope import Rope
from llamacy.modeling.tracer import Tracer
from llamacy.tensor import Tensor


class Qwen3(Decoder):
    name = "qwen3"
    conversion = Conversion(
        model_types=("qwen3",),
        inert=r"layer_types|max_window_layers|sliding_window",
        settings=convert_settings,
        defaults={"sliding_window": 4096, "head_dim": 128},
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
            q = layer.rms_norm("attn_q_norm", q, self.eps, width=self.heads.size)
            k = layer.rms_norm("attn_k_norm", k, self.eps, width=self.heads.size)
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
