"""LFM2 with a mixture of experts in all but its first layers."""

from dataclasses import replace

from llamacy._support.settings import Settings
from llamacy.architectures import lfm2
from llamacy.modeling.conversion import Metadata
from llamacy.modeling.experts import SIGMOID, Experts
from llamacy.modeling.layer import Layer
from llamacy.tensor import Tensor


def convert_settings(config: Settings) -> Metadata:
    return lfm2.convert_basics(config) | {
        "leading_dense_block_count": config.integer("num_dense_layers", 2, least=0),
        "expert_count": config.integer("num_experts"),
        "expert_used_count": config.integer("num_experts_per_tok"),
        "expert_feed_forward_length": config.integer("moe_intermediate_size"),
        "expert_gating_func": SIGMOID,
        "expert_weights_norm": config.flag("norm_topk_prob", True),
        "expert_weights_scale": config.number("routed_scaling_factor", 1),
    }


_NAMES = {
    "model.layers.{}.feed_forward.gate": "blk.{}.ffn_gate_inp",
    "model.layers.{}.feed_forward.experts.{}.w1": "blk.{}.ffn_gate_exps.{}",
    "model.layers.{}.feed_forward.experts.{}.w2": "blk.{}.ffn_down_exps.{}",
    "model.layers.{}.feed_forward.experts.{}.w3": "blk.{}.ffn_up_exps.{}",
}
_PARAMETERS = {
    "model.layers.{}.feed_forward.expert_bias": "blk.{}.exp_probs_b.bias",
    "model.layers.{}.feed_forward.experts.gate_up_proj": "blk.{}.ffn_gate_up_exps.weight",
    "model.layers.{}.feed_forward.experts.down_proj": "blk.{}.ffn_down_exps.weight",
}


class Lfm2MoE(lfm2.Lfm2):
    name = "lfm2moe"
    conversion = replace(
        lfm2.Lfm2.conversion,
        model_types=("lfm2_moe",),
        settings=convert_settings,
        names={**lfm2.Lfm2.conversion.names, **_NAMES},
        parameters=_PARAMETERS,
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.require("expert_gating_func", SIGMOID)
        self.n_dense = settings.integer("leading_dense_block_count", 0, least=0)
        self.experts = Experts.read(settings)
        self.expert_scale = settings.number("expert_weights_scale", 0, zero=True) or 1

    def feed_forward(self, layer: Layer, x: Tensor) -> Tensor:
        if layer.index < self.n_dense:
            return super().feed_forward(layer, x)
        routed = self.experts.route_by_sigmoid(layer, x, self.expert_scale, eps=1e-6)
        return self.experts.gated_ffn(layer, x, "silu", routed)
