"""Nemotron-H, whose layers are each just Mamba-2, attention without RoPE, or a feed-forward."""

from llamacy._support.settings import Settings
from llamacy.errors import ModelFileError
from llamacy.modeling import blocks
from llamacy.modeling.architecture import Decoder
from llamacy.modeling.conversion import (
    Conversion,
    Metadata,
    convert_dimensions,
    convert_mamba,
    layer_types,
    only_where,
    require_unclamped_steps,
    respelled,
)
from llamacy.modeling.layer import Layer
from llamacy.modeling.recurrent import StateSpace
from llamacy.modeling.tracer import Tracer
from llamacy.tensor import Tensor

_KINDS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}


def layer_kinds(config: Settings) -> list[str]:
    """Returns each layer's kind, from a list or from the older pattern of letters."""
    pattern = [_KINDS.get(letter, letter) for letter in config.text("hybrid_override_pattern", "")]
    listed = config.raw("layers_block_type") or config.raw("layer_types") or pattern
    if not isinstance(listed, list) or not listed:
        raise ModelFileError("the config must list its layers in layers_block_type")
    counted = Settings({"layer_types": listed, "num_hidden_layers": len(listed)})
    return layer_types(counted, list(_KINDS.values()), str)


def convert_settings(config: Settings) -> Metadata:
    kinds = layer_kinds(config)
    config = respelled(
        config.changed(num_hidden_layers=len(kinds)),
        rms_norm_eps="layer_norm_epsilon",
        n_groups="mamba_n_groups",
        conv_kernel="mamba_d_conv",
        time_step_limit="mamba_dt_limit",
    )
    config.require("mlp_hidden_act", "relu2")
    config.require("mamba_hidden_act", "silu")
    require_unclamped_steps(config)
    metadata, n_heads = convert_dimensions(config), config.integer("mamba_num_heads")
    attends = [kind == "full_attention" for kind in kinds]
    feeds = [kind in ("mlp", "moe") for kind in kinds]
    return metadata | {
        "attention.layer_norm_epsilon": metadata["attention.layer_norm_rms_epsilon"],
        "attention.head_count_kv": only_where(metadata["attention.head_count_kv"], attends),
        "feed_forward_length": only_where(metadata["feed_forward_length"], feeds),
        "ssm.conv_kernel": config.integer("conv_kernel", 4),
        "ssm.state_size": config.integer("ssm_state_size", 128),
        "ssm.group_count": config.integer("n_groups", 8),
        "ssm.time_step_rank": n_heads,
        "ssm.inner_size": n_heads * config.integer("mamba_head_dim", 64),
    }


_NAMES = {
    "model.embeddings": "token_embd",
    "model.layers.{}.norm": "blk.{}.attn_norm",
    "model.layers.{}.mixer.q_proj": "blk.{}.attn_q",
    "model.layers.{}.mixer.k_proj": "blk.{}.attn_k",
    "model.layers.{}.mixer.v_proj": "blk.{}.attn_v",
    "model.layers.{}.mixer.o_proj": "blk.{}.attn_output",
    "model.layers.{}.mixer.in_proj": "blk.{}.ssm_in",
    "model.layers.{}.mixer.conv1d": "blk.{}.ssm_conv1d",
    "model.layers.{}.mixer.norm": "blk.{}.ssm_norm",
    "model.layers.{}.mixer.out_proj": "blk.{}.ssm_out",
    "model.layers.{}.mixer.up_proj": "blk.{}.ffn_up",
    "model.layers.{}.mixer.down_proj": "blk.{}.ffn_down",
    "model.norm_f": "output_norm",
    "lm_head": "output",
}
_PARAMETERS = {
    "model.layers.{}.mixer.A_log": "blk.{}.ssm_a",
    "model.layers.{}.mixer.D": "blk.{}.ssm_d",
    "model.layers.{}.mixer.dt_bias": "blk.{}.ssm_dt.bias",
}


# These concern training, transformers' kernels, or experts in a model that has none.
_INERT = (
    r"chunk_size|expand|mamba_ssm_cache_dtype|use_mamba_kernels|time_step_(floor|max|min|rank)"
    r"|rescale_prenorm_residual|residual_in_fp32|mtp_\w+|num_nextn_predict_layers|moe_\w+"
    r"|\w*experts\w*|n_group|topk_group|norm_topk_prob|routed_scaling_factor|norm_eps"
    r"|rope_theta|partial_rotary_factor"
)


class NemotronH(Decoder):
    name = "nemotron_h"
    conversion = Conversion(
        model_types=("nemotron_h",),
        inert=_INERT,
        accepts=lambda config: "moe" not in layer_kinds(config),
        settings=convert_settings,
        names=_NAMES,
        parameters=_PARAMETERS,
        defaults={"head_dim": 128, "num_key_value_heads": 8, "layer_norm_epsilon": 1e-5},
        prefix=r"backbone\.",
        ignored=r"mtp\..*",  # It only guesses further tokens, and transformers leaves it out too.
        amend=convert_mamba,
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.n_layer -= settings.integer("nextn_predict_layers", 0, least=0, most=self.n_layer - 1)
        self.heads = blocks.Heads.read(settings)
        self.attends = blocks.by_layer(settings, "attention.head_count_kv")
        self.n_ff = blocks.by_layer(settings, "feed_forward_length")
        self.state_space = StateSpace.read(settings)
        has_rms = "attention.layer_norm_rms_epsilon" in settings
        self.eps = blocks.rms_epsilon(settings) if has_rms else blocks.layer_norm_epsilon(settings)
        for key in ("rope.dimension_count", "rope.freq_base"):
            settings.raw(key)  # llama.cpp's converter writes these, though there is no RoPE.

    def decoder(self, t: Tracer) -> Tensor:
        t.keep_layers_from(self.n_layer)
        x = t.mark("embed", t.token_embeddings())  # [n_tokens, n_embd]
        for layer in t.layers(self.n_layer):
            if self.n_ff[layer.index]:
                x = layer.wanted(x)
                fed = self.feed_forward(layer, layer.rms_norm("attn_norm", x, self.eps))
                x = layer.output(x + layer.mark("ffn", fed))
                continue
            normed = layer.rms_norm("attn_norm", x, self.eps)
            if self.attends[layer.index]:
                q, k, v = blocks.qkv(layer, normed, self.heads)
                heads = layer.attention(q, k, v, self.heads.size)  # [n_tokens, n_q * head size]
                mixed = layer.linear("attn_output", layer.wanted(heads), self.n_embd)
            else:
                mixed = self.state_space.mamba2(layer, normed, self.eps)
            x = layer.output(layer.wanted(x) + layer.mark("attn", mixed))
        return x

    def feed_forward(self, layer: Layer, x: Tensor) -> Tensor:
        return blocks.ffn(layer, x, self.n_ff[layer.index], "relu_squared")

    def final_norm(self, t: Tracer, x: Tensor) -> Tensor:
        return t.rms_norm("output_norm", x, self.eps)
