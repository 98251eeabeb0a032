"""Gemma 3, for text: Gemma 2 with head norms, and a RoPE of their own for the windowed layers."""

import math

from llamacy._support.settings import Settings
from llamacy.architectures import gemma2
from llamacy.modeling import blocks
from llamacy.modeling.architecture import Decoder
from llamacy.modeling.conversion import (
    OTHER_PARTS,
    TEXT_PART,
    Conversion,
    Metadata,
)
from llamacy.modeling.rope import Rope
from llamacy.modeling.rope_conversion import convert_two_ropes
from llamacy.modeling.tracer import Tracer
from llamacy.tensor import Tensor


def convert_settings(config: Settings) -> Metadata:
    metadata = gemma2.convert_gemma(config, config.integer("sliding_window_pattern", 6))
    local_base = config.number("rope_local_base_freq", 10000)
    return metadata | convert_two_ropes(config, metadata["attention.key_length"], local_base)


def looks_both_ways(config: Settings) -> bool:
    return config.raw("use_bidirectional_attention") is True


_DEFAULTS = {"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6}


class Gemma3(Decoder):
    name = "gemma3"
    conversion = Conversion(
        model_types=("gemma3_text", "gemma3"),
        accepts=lambda config: not looks_both_ways(config),
        settings=convert_settings,
        names=gemma2.NAMES,
        defaults=gemma2.DEFAULTS | _DEFAULTS,
        prefix=TEXT_PART,
        ignored=OTHER_PARTS,
        adjust=gemma2.add_one_to_norms,
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.heads = blocks.Heads.read(settings)
        self.n_ff = settings.integer("feed_forward_length")
        self.eps = blocks.rms_epsilon(settings)
        self.global_rope = Rope.read(settings, self.heads.size)
        local_base = settings.number("rope.freq_base_swa", 10000)
        self.local_rope = Rope.read(settings, self.heads.size, unscaled_base=local_base)
        self.windows = blocks.sliding_windows(settings, self.n_layer, period=6)
        self.scale = gemma2.attention_scale(settings, self.heads, is_27b=self.n_layer == 62)
        self.logit_cap = settings.number("final_logit_softcapping", 0, zero=True)

    def decoder(self, t: Tracer) -> Tensor:
        global_rope, local_rope = t.rope_table(self.global_rope), t.rope_table(self.local_rope)
        x = t.mark("embed", t.token_embeddings(math.sqrt(self.n_embd)))  # [n_tokens, n_embd]
        for layer in t.layers(self.n_layer):
            normed = layer.rms_norm("attn_norm", x, self.eps)
            q, k, v = blocks.qkv(layer, normed, self.heads)  # [n_tokens, n_q or n_kv * head size]
            q = layer.rms_norm("attn_q_norm", q, self.eps, width=self.heads.size)
            k = layer.rms_norm("attn_k_norm", k, self.eps, width=self.heads.size)
            window = self.windows[layer.index]
            rope = local_rope if window else global_rope
            heads = layer.attention(
                q, k, v, self.heads.size, rope=rope, window=window, scale=self.scale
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
