"""Granite: Llama with four scales. Granite 4.0 is this too, where it has no Mamba or experts."""

from llamacy._support.settings import Settings
from llamacy.architectures.llama import convert_basics
from llamacy.modeling import blocks
from llamacy.modeling.architecture import Decoder
from llamacy.modeling.conversion import (
    DECODER_NAMES,
    Conversion,
    Metadata,
    layer_types,
    pair_neighbours,
)
from llamacy.modeling.rope import Rope
from llamacy.modeling.scope import scaled
from llamacy.modeling.tracer import Tracer
from llamacy.tensor import Tensor


def attending_layers(config: Settings) -> list[bool]:
    """Says of each layer of a Granite 4.0 whether it has attention, or else Mamba-2."""
    kinds = ("linear_attention", "full_attention")
    return [kind == kinds[1] for kind in layer_types(config, kinds, lambda layer: kinds[0])]


def expert_count(config: Settings) -> int:
    return config.integer("num_local_experts", 8, least=0)


def is_dense(config: Settings) -> bool:
    is_older = config.text("model_type") == "granite"
    return is_older or (all(attending_layers(config)) and not expert_count(config))


def convert_settings(config: Settings) -> Metadata:
    config.require("normalization_function", "rmsnorm")
    metadata = convert_basics(config)
    if config.text("model_type") != "granite":
        metadata["feed_forward_length"] = config.integer("shared_intermediate_size", 1024)
        metadata["rope.scaling.finetuned"] = config.raw("position_embedding_type") == "rope"
    return metadata | {
        "attention.scale": config.number("attention_multiplier", 1),
        "embedding_scale": config.number("embedding_multiplier", 1),
        "residual_scale": config.number("residual_multiplier", 1),
        "logit_scale": config.number("logits_scaling", 1),
    }


# Granite 4.0, whose files say whether it has a RoPE, has these in place of the usual three.
_JOINED = {
    "model.layers.{}.shared_mlp.input_linear": "blk.{}.ffn_gate_up",
    "model.layers.{}.shared_mlp.output_linear": "blk.{}.ffn_down",
}


class Granite(Decoder):
    name = "granite"
    conversion = Conversion(
        model_types=("granite", "granitemoehybrid"),
        inert=r"mamba_\w+|time_step_\w+|num_experts_per_tok",
        accepts=is_dense,
        settings=convert_settings,
        names=DECODER_NAMES | _JOINED,
        absent=lambda settings, _: () if "rope.scaling.finetuned" in settings else _JOINED,
        order_rows=pair_neighbours,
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
        # llama.cpp's converter gives a dense Granite 4.0 the sizes of layers that it does not have.
        for key in ("conv_kernel", "state_size", "group_count", "time_step_rank", "inner_size"):
            settings.raw(f"ssm.{key}")
        settings.raw("expert_shared_feed_forward_length")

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
