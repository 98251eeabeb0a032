"""Granite 4.0-H: Granite with Mamba-2 in most layers, and perhaps experts beside a shared one."""

from dataclasses import replace

from llamacy._support.settings import Settings
from llamacy.architectures import granite
from llamacy.modeling import blocks
from llamacy.modeling.conversion import Metadata, convert_mamba, only_where, require_unclamped_steps
from llamacy.modeling.experts import Experts
from llamacy.modeling.recurrent import StateSpace
from llamacy.modeling.scope import scaled
from llamacy.modeling.tracer import Tracer
from llamacy.tensor import Tensor


def convert_settings(config: Settings) -> Metadata:
    require_unclamped_steps(config)
    metadata = granite.convert_settings(config)
    metadata |= {
        "attention.head_count_kv": only_where(
            metadata["attention.head_count_kv"], granite.attending_layers(config)
        ),
        "ssm.conv_kernel": config.integer("mamba_d_conv", 4),
        "ssm.state_size": config.integer("mamba_d_state", 256),
        "ssm.group_count": config.integer("mamba_n_groups", 1),
        "ssm.time_step_rank": config.integer("mamba_n_heads", 128),
        "ssm.inner_size": config.integer("mamba_expand", 2) * metadata["embedding_length"],
    }
    if count := granite.expert_count(config):
        metadata |= {
            "feed_forward_length": config.integer("intermediate_size"),
            "expert_count": count,
            "expert_used_count": config.integer("num_experts_per_tok", 2),
            "expert_shared_feed_forward_length": metadata["feed_forward_length"],
        }
    return metadata


_NAMES = {
    "model.layers.{}.mamba.in_proj": "blk.{}.ssm_in",
    "model.layers.{}.mamba.conv1d": "blk.{}.ssm_conv1d",
    "model.layers.{}.mamba.norm": "blk.{}.ssm_norm",
    "model.layers.{}.mamba.out_proj": "blk.{}.ssm_out",
    "model.layers.{}.block_sparse_moe.router.layer": "blk.{}.ffn_gate_inp",
    "model.layers.{}.block_sparse_moe.router": "blk.{}.ffn_gate_inp",
    "model.layers.{}.block_sparse_moe.input_linear": "blk.{}.ffn_gate_up_exps",
    "model.layers.{}.block_sparse_moe.output_linear": "blk.{}.ffn_down_exps",
}
_PARAMETERS = {
    "model.layers.{}.mamba.A_log": "blk.{}.ssm_a",
    "model.layers.{}.mamba.D": "blk.{}.ssm_d",
    "model.layers.{}.mamba.dt_bias": "blk.{}.ssm_dt.bias",
    "model.layers.{}.block_sparse_moe.experts.gate_up_proj": "blk.{}.ffn_gate_up_exps.weight",
    "model.layers.{}.block_sparse_moe.experts.down_proj": "blk.{}.ffn_down_exps.weight",
}


def rename(name: str, settings: Settings) -> str:
    """Beside experts, GGUF calls the dense feed-forward layer a shared expert."""
    is_dense = ".ffn_" in name and name.endswith(("_up.weight", "_down.weight"))
    return (
        name.replace(".weight", "_shexp.weight")
        if is_dense and settings.raw("expert_count")
        else name
    )


class GraniteHybrid(granite.Granite):
    name = "granitehybrid"
    conversion = replace(
        granite.Granite.conversion,
        model_types=("granitemoehybrid",),
        accepts=lambda config: not granite.is_dense(config),
        settings=convert_settings,
        names={**granite.Granite.conversion.names, **_NAMES},
        parameters=_PARAMETERS,
        rename=rename,
        amend=convert_mamba,
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.attends = blocks.by_layer(settings, "attention.head_count_kv")
        self.state_space = StateSpace.read(settings)
        has_experts = settings.integer("expert_count", 0, least=0)
        self.experts = Experts.read(settings, self.n_ff) if has_experts else None
        self.n_shared_ff = settings.integer("expert_shared_feed_forward_length", 0, least=0)

    def decoder(self, t: Tracer) -> Tensor:
        rope = t.rope_table(self.rope) if self.rotated else None
        x = scaled(t.token_embeddings(), self.embedding_scale)
        x = t.mark("embed", x)  # [n_tokens, n_embd]
        for layer in t.layers(self.n_layer):
            normed = layer.rms_norm("attn_norm", x, self.eps)
            if self.attends[layer.index]:
                q, k, v = blocks.qkv(layer, normed, self.heads)
                size, scale = self.heads.size, self.attention_scale
                heads = layer.attention(q, k, v, size, rope=rope, scale=scale)
                mixed = layer.linear("attn_output", layer.wanted(heads), self.n_embd)
            else:
                mixed = self.state_space.mamba2(layer, normed, self.eps)
            x = layer.wanted(x) + layer.mark("attn", scaled(mixed, self.residual_scale))

            normed = layer.rms_norm("ffn_norm", x, self.eps)
            if self.experts:
                fed = self.experts.gated_ffn(layer, normed, "silu")
                if self.n_shared_ff:
                    fed = fed + blocks.gated_ffn(layer, normed, self.n_shared_ff, "silu", "_shexp")
            else:
                fed = blocks.gated_ffn(layer, normed, self.n_ff, "silu")
            x = layer.output(x + layer.mark("ffn", scaled(fed, self.residual_scale)))
        return x
