"""Nemotron-H with ungated experts beside a shared one, as in Nemotron 3."""

from dataclasses import replace

from llamacy._support.settings import Settings
from llamacy.architectures import nemotron_h
from llamacy.modeling import blocks
from llamacy.modeling.conversion import Metadata
from llamacy.modeling.experts import Experts
from llamacy.modeling.layer import Layer
from llamacy.tensor import Tensor
from llamacy.tensor.graph import apply


def convert_settings(config: Settings) -> Metadata:
    config.require("n_group", 1)
    return nemotron_h.convert_settings(config) | {
        "expert_count": config.integer("n_routed_experts"),
        "expert_used_count": config.integer("num_experts_per_tok"),
        "expert_feed_forward_length": config.integer("moe_intermediate_size"),
        "expert_shared_feed_forward_length": config.integer("moe_shared_expert_intermediate_size"),
        "expert_weights_norm": config.flag("norm_topk_prob", True),
        "expert_weights_scale": config.number("routed_scaling_factor", 1),
        "moe_latent_size": config.integer("moe_latent_size", 0, least=0),
    }


_NAMES = {
    "model.layers.{}.mixer.gate": "blk.{}.ffn_gate_inp",
    "model.layers.{}.mixer.experts.{}.up_proj": "blk.{}.ffn_up_exps.{}",
    "model.layers.{}.mixer.experts.{}.down_proj": "blk.{}.ffn_down_exps.{}",
    "model.layers.{}.mixer.shared_experts.up_proj": "blk.{}.ffn_up_shexp",
    "model.layers.{}.mixer.shared_experts.down_proj": "blk.{}.ffn_down_shexp",
    "model.layers.{}.mixer.fc1_latent_proj": "blk.{}.ffn_latent_down",
    "model.layers.{}.mixer.fc2_latent_proj": "blk.{}.ffn_latent_up",
}
_PARAMETERS = {
    "model.layers.{}.mixer.gate.e_score_correction_bias": "blk.{}.exp_probs_b.bias",
    "model.layers.{}.mixer.experts.up_proj": "blk.{}.ffn_up_exps.weight",
    "model.layers.{}.mixer.experts.down_proj": "blk.{}.ffn_down_exps.weight",
}
_DENSE = nemotron_h.NemotronH.conversion


class NemotronHMoE(nemotron_h.NemotronH):
    name = "nemotron_h_moe"
    conversion = replace(
        _DENSE,
        accepts=lambda config: "moe" in nemotron_h.layer_kinds(config),
        settings=convert_settings,
        names={**_DENSE.names, **_NAMES},
        parameters={**_DENSE.parameters, **_PARAMETERS},
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        for key in ("expert_group_count", "expert_group_used_count", "expert_shared_count"):
            settings.integer(key, 1, most=1)
        self.experts = Experts.read(settings)
        self.expert_scale = settings.number("expert_weights_scale", 0, zero=True) or 1
        self.n_shared_ff = settings.integer("expert_shared_feed_forward_length")
        self.n_latent = settings.integer("moe_latent_size", 0, least=0)

    def feed_forward(self, layer: Layer, x: Tensor) -> Tensor:
        if not layer.has("ffn_gate_inp.weight"):
            return super().feed_forward(layer, x)
        experts, host = self.experts, layer.on_host
        choices, shares = experts.route_by_sigmoid(layer, x, self.expert_scale, eps=1e-20)
        # The experts may work in a narrower space than the model's.
        inner = layer.linear("ffn_latent_down", x, self.n_latent) if self.n_latent else x
        up = host.expert_linear("ffn_up_exps", inner, choices, experts.n_ff, inner.shape[1])
        mixed = experts.down(host, apply("relu_squared", x=up), choices, shares, inner.shape[1])
        if self.n_latent:
            mixed = layer.linear("ffn_latent_up", mixed, self.n_embd)
        return mixed + blocks.ffn(layer, x, self.n_shared_ff, "relu_squared", "_shexp")
