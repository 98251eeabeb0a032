"""Qwen3.5 with a mixture of experts in each layer, beside a shared expert that has a gate."""

from dataclasses import replace

from llamacy._support.settings import Settings
from llamacy.architectures import qwen35
from llamacy.modeling import blocks
from llamacy.modeling.conversion import Metadata, respelled
from llamacy.modeling.experts import Experts
from llamacy.modeling.layer import Layer
from llamacy.tensor import Tensor
from llamacy.tensor.graph import apply


def convert_settings(config: Settings) -> Metadata:
    n_ff = config.integer("moe_intermediate_size")
    return qwen35.convert_settings(respelled(config, intermediate_size="moe_intermediate_size")) | {
        "expert_count": config.integer("num_experts"),
        "expert_used_count": config.integer("num_experts_per_tok"),
        "expert_feed_forward_length": n_ff,
        "expert_shared_feed_forward_length": config.integer("shared_expert_intermediate_size"),
    }


class Qwen35MoE(qwen35.Qwen35):
    name = "qwen35moe"
    conversion = replace(
        qwen35.Qwen35.conversion,
        model_types=("qwen3_5_moe", "qwen3_5_moe_text"),
        settings=convert_settings,
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.experts = Experts.read(settings)
        self.n_shared_ff = settings.integer("expert_shared_feed_forward_length", self.n_ff)

    def feed_forward(self, layer: Layer, x: Tensor) -> Tensor:
        shared = blocks.gated_ffn(layer, x, self.n_shared_ff, "silu", "_shexp")
        gate = apply("sigmoid", x=layer.linear("ffn_gate_inp_shexp", x, 1))  # [n_tokens, 1]
        return blocks.scale_parts(shared, gate) + self.experts.gated_ffn(layer, x, "silu")
