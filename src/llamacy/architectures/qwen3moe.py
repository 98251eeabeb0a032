"""Qwen3 with a mixture of experts in some or all of its layers."""

from llamacy._support.settings import Settings
from llamacy.architectures.llama import convert_basics
from llamacy.modeling import blocks
from llamacy.modeling.architecture import Decoder
from llamacy.modeling.conversion import (
    DECODER_NAMES,
    EXPERT_NAMES,
    STACKED_EXPERTS,
    Conversion,
    Metadata,
    convert_windows,
    respelled,
)
from llamacy.modeling.experts import Experts
from llamacy.modeling.rope import Rope
from llamacy.modeling.tracer import Tracer
from llamacy.tensor import Tensor


def convert_settings(config: Settings) -> Metadata:
    metadata = convert_basics(config) | {
        "expert_count": respelled(config, num_experts="num_local_experts").integer(
            "num_experts", 128
        ),
        "expert_used_count": config.integer("num_experts_per_tok", 8),
        "expert_feed_forward_length": config.integer("moe_intermediate_size", 768),
        "expert_weights_norm": config.flag("norm_topk_prob", False),
    }
    if config.flag("use_sliding_window", False):
        metadata |= convert_windows(config, lambda layer: True)
    return metadata


class Qwen3MoE(Decoder):
    name = "qwen3moe"
    conversion = Conversion(
        model_types=("qwen3_moe",),
        inert=r"layer_types|max_window_layers|sliding_window|decoder_sparse_step|mlp_only_layers",
        settings=convert_settings,
        names=DECODER_NAMES | EXPERT_NAMES,
        parameters=STACKED_EXPERTS,
        defaults={"sliding_window": 4096},
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.heads = blocks.Heads.read(settings)
        self.n_ff = settings.integer("feed_forward_length")
        self.eps = blocks.rms_epsilon(settings)
        self.rope = Rope.read(settings, self.heads.size)
        self.windows = blocks.sliding_windows(settings, self.n_layer)
        has_experts = settings.integer("expert_count", 0, least=0)
        self.experts = Experts.read(settings, self.n_ff) if has_experts else None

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
            if self.experts and layer.has("ffn_gate_inp.weight"):
                fed = self.experts.gated_ffn(layer, normed, "silu")
            else:
                fed = blocks.gated_ffn(layer, normed, self.n_ff, "silu")
            x = layer.output(x + layer.mark("ffn", fed))
        return x

    def final_norm(self, t: Tracer, x: Tensor) -> Tensor:
        return t.rms_norm("output_norm", x, self.eps)
