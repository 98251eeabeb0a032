"""Llama, and the models of its shape: Mistral, Mixtral, SmolLM and others."""

from llamacy._support.settings import Settings
from llamacy.modeling import blocks
from llamacy.modeling.architecture import Decoder
from llamacy.modeling.conversion import (
    DECODER_NAMES,
    STACKED_EXPERTS,
    Conversion,
    Metadata,
    convert_dimensions,
    convert_windows,
    pair_neighbours,
)
from llamacy.modeling.experts import Experts
from llamacy.modeling.rope import Rope
from llamacy.modeling.rope_conversion import convert_rope
from llamacy.modeling.tracer import Tracer
from llamacy.tensor import Tensor


def convert_basics(config: Settings) -> Metadata:
    """Returns the sizes and RoPE settings of any model whose feed-forward layers use SiLU."""
    config.require("hidden_act", "silu")
    metadata = convert_dimensions(config)
    return metadata | convert_rope(config, metadata["attention.key_length"])


def convert_settings(config: Settings) -> Metadata:
    kind = config.text("model_type")
    # Mistral has a window unless its config says null.
    defaults: dict[str, Metadata] = {
        "mistral": {"sliding_window": 4096},
        "ministral": {"sliding_window": 4096},
        "mixtral": {"rope_theta": 1e6, "rms_norm_eps": 1e-5},
    }
    config = config.with_defaults(defaults.get(kind, {}))
    metadata = convert_basics(config)
    if kind != "llama" and config.raw("sliding_window"):
        metadata |= convert_windows(config, lambda layer: True)
    if kind == "mixtral":
        metadata["expert_count"] = config.integer("num_local_experts", 8)
        metadata["expert_used_count"] = config.integer("num_experts_per_tok", 2)
    return metadata


_NAMES = DECODER_NAMES | {
    "model.layers.{}.block_sparse_moe.gate": "blk.{}.ffn_gate_inp",
    "model.layers.{}.block_sparse_moe.experts.{}.w1": "blk.{}.ffn_gate_exps.{}",
    "model.layers.{}.block_sparse_moe.experts.{}.w2": "blk.{}.ffn_down_exps.{}",
    "model.layers.{}.block_sparse_moe.experts.{}.w3": "blk.{}.ffn_up_exps.{}",
    # transformers' own name for the router, which its adapters have.
    "model.layers.{}.mlp.gate": "blk.{}.ffn_gate_inp",
}


class Llama(Decoder):
    name = "llama"
    conversion = Conversion(
        model_types=("llama", "mistral", "ministral", "mixtral"),
        settings=convert_settings,
        names=_NAMES,
        parameters=STACKED_EXPERTS,
        order_rows=pair_neighbours,
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.heads = blocks.Heads.read(settings)
        self.n_ff = settings.integer("feed_forward_length")
        self.eps = blocks.rms_epsilon(settings)
        self.rope = Rope.read(settings, self.heads.size, interleaved=True)
        self.windows = blocks.sliding_windows(settings, self.n_layer)
        has_experts = settings.integer("expert_count", 0, least=0)
        self.experts = Experts.read(settings, self.n_ff) if has_experts else None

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
            if self.experts:
                fed = self.experts.gated_ffn(layer, normed, "silu")
            else:
                fed = blocks.gated_ffn(layer, normed, self.n_ff, "silu")
            x = layer.output(x + layer.mark("ffn", fed))
        return x

    def final_norm(self, t: Tracer, x: Tensor) -> Tensor:
        return t.rms_norm("output_norm", x, self.eps)
