"""Qwen3.5 and its later versions: a gated delta net in most layers, or else gated attention."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamacy._support.settings import Settings
from llamacy.errors import ModelFileError
from llamacy.modeling import blocks
from llamacy.modeling.architecture import Decoder
from llamacy.modeling.conversion import (
    DECODER_NAMES,
    EXPERT_NAMES,
    OTHER_PARTS,
    STACKED_EXPERTS,
    TEXT_PART,
    Conversion,
    LazyTensors,
    Metadata,
    convert_dimensions,
    convert_state_space,
    layer_types,
)
from llamacy.modeling.layer import Layer, RopeTable
from llamacy.modeling.recurrent import StateSpace
from llamacy.modeling.rope import Rope
from llamacy.modeling.rope_conversion import convert_rope
from llamacy.modeling.scope import columns
from llamacy.modeling.tracer import Tracer
from llamacy.tensor import Tensor
from llamacy.tensor.graph import apply


def convert_settings(config: Settings) -> Metadata:
    config.require("hidden_act", "silu")
    config.require("attn_output_gate", True)
    metadata = convert_dimensions(config)
    interval = config.integer("full_attention_interval", 4)
    kinds = ("full_attention", "linear_attention")
    listed = layer_types(config, kinds, lambda layer: kinds[bool((layer + 1) % interval)])
    n_heads = config.integer("linear_num_value_heads")
    metadata |= convert_rope(config, metadata["attention.key_length"], partial=True)
    # RoPE's pairs take turns at an image's time, row and column. For text, all are the position.
    sections = np.bincount(np.arange(metadata["rope.dimension_count"] // 2) % 3, minlength=4)
    return metadata | {
        "rope.dimension_sections": sections.astype(np.int32),
        "full_attention_interval": interval,
        "attention.recurrent_layers": [kind == kinds[1] for kind in listed],
        "ssm.conv_kernel": config.integer("linear_conv_kernel_dim"),
        "ssm.state_size": config.integer("linear_key_head_dim"),
        "ssm.group_count": config.integer("linear_num_key_heads"),
        "ssm.time_step_rank": n_heads,
        "ssm.inner_size": n_heads * config.integer("linear_value_head_dim"),
    }


def _cycle_heads(name: str, values: NDArray[Any], first: int, ssm: StateSpace) -> NDArray[Any]:
    """Reorders the value heads, which are the rows from `first` on.

    transformers has those of one key head together. In GGUF they take the key heads in turn.
    """
    heads = values[first:]
    if len(heads) not in (ssm.n_heads, ssm.width):
        raise ModelFileError(f"{name} has shape {values.shape}, which does not fit its heads")
    grouped = heads.reshape(ssm.n_key_heads, ssm.n_heads // ssm.n_key_heads, -1)
    return np.concatenate([values[:first], grouped.swapaxes(0, 1).reshape(heads.shape)])


def order_rows(name: str, values: NDArray[Any], settings: Settings) -> NDArray[Any]:
    ssm, part = StateSpace.read(settings), re.sub(r"^\w+\.\d+\.|\.(weight|bias)$", "", name)
    if part in ("attn_qkv", "ssm_conv1d"):
        return _cycle_heads(name, values, ssm.conv_width - ssm.width, ssm)
    by_head = ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt")
    return _cycle_heads(name, values, 0, ssm) if part in by_head else values


def order_columns(name: str, values: NDArray[Any], settings: Settings) -> NDArray[Any]:
    if not name.endswith(".ssm_out.weight"):
        return values
    return _cycle_heads(name, values.T, 0, StateSpace.read(settings)).T


def adjust(tensors: LazyTensors, config: Settings) -> None:
    convert_state_space(tensors, config.integer("linear_conv_kernel_dim"))
    for name, tensor in tensors.items():
        if name.endswith("norm.weight") and ".ssm_norm." not in name:
            tensors[name] = tensor.changed(lambda values: values.astype(np.float32) + 1)


def append_mtp(tensors: LazyTensors, metadata: Metadata) -> None:
    """Numbers the blocks of multi-token prediction after the model's own, as llama.cpp does."""
    n_layer, indices = metadata["block_count"], set()
    for name in [name for name in tensors if name.startswith("mtp.")]:
        _, index, rest = name.split(".", 2)
        indices.add(index)
        tensors[f"blk.{n_layer + int(index)}.{rest}"] = tensors.pop(name)
    if indices:
        metadata["block_count"] += len(indices)
        metadata["nextn_predict_layers"] = len(indices)
        metadata["attention.recurrent_layers"] += [False] * len(indices)


def _with_mtp(names: dict[str, str]) -> dict[str, str]:
    return names | {
        name.replace("model.", "mtp."): gguf_name.replace("blk.", "mtp.")
        for name, gguf_name in names.items()
        if name.startswith("model.layers.")
    }


_NAMES = {
    **DECODER_NAMES,
    **EXPERT_NAMES,
    "model.layers.{}.post_attention_layernorm": "blk.{}.post_attention_norm",
    "model.layers.{}.linear_attn.in_proj_qkv": "blk.{}.attn_qkv",
    "model.layers.{}.linear_attn.in_proj_z": "blk.{}.attn_gate",
    "model.layers.{}.linear_attn.in_proj_a": "blk.{}.ssm_alpha",
    "model.layers.{}.linear_attn.in_proj_b": "blk.{}.ssm_beta",
    "model.layers.{}.linear_attn.conv1d": "blk.{}.ssm_conv1d",
    "model.layers.{}.linear_attn.norm": "blk.{}.ssm_norm",
    "model.layers.{}.linear_attn.out_proj": "blk.{}.ssm_out",
    "model.layers.{}.mlp.shared_expert_gate": "blk.{}.ffn_gate_inp_shexp",
    "model.layers.{}.mlp.shared_expert.gate_proj": "blk.{}.ffn_gate_shexp",
    "model.layers.{}.mlp.shared_expert.up_proj": "blk.{}.ffn_up_shexp",
    "model.layers.{}.mlp.shared_expert.down_proj": "blk.{}.ffn_down_shexp",
    "mtp.fc": "mtp.0.nextn.eh_proj",
    "mtp.pre_fc_norm_embedding": "mtp.0.nextn.enorm",
    "mtp.pre_fc_norm_hidden": "mtp.0.nextn.hnorm",
    "mtp.norm": "mtp.0.nextn.shared_head_norm",
}
_PARAMETERS = STACKED_EXPERTS | {
    "model.layers.{}.linear_attn.A_log": "blk.{}.ssm_a",
    "model.layers.{}.linear_attn.dt_bias": "blk.{}.ssm_dt.bias",
}
_DEFAULTS = {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}


class Qwen35(Decoder):
    name = "qwen35"
    conversion = Conversion(
        model_types=("qwen3_5", "qwen3_5_text"),
        inert=r"mtp_\w+|mamba_ssm_dtype|mlp_only_layers",
        settings=convert_settings,
        names=_with_mtp(_NAMES),
        parameters=_with_mtp(_PARAMETERS),
        defaults=_DEFAULTS,
        prefix=TEXT_PART,
        ignored=OTHER_PARTS,
        order_rows=order_rows,
        order_columns=order_columns,
        adjust=adjust,
        amend=append_mtp,
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        n_blocks = self.n_layer
        self.n_layer -= settings.integer("nextn_predict_layers", 0, least=0, most=n_blocks - 1)
        self.heads = blocks.Heads.read(settings)
        self.n_ff = settings.integer("feed_forward_length", 0, least=0)
        self.eps = blocks.rms_epsilon(settings)
        self.rope = Rope.read(settings, self.heads.size)
        settings.raw("rope.dimension_sections")  # They differ only for images.
        self.state_space = StateSpace.read(settings)
        interval = settings.integer("full_attention_interval", 4)
        self.is_recurrent = [bool((layer + 1) % interval) for layer in range(n_blocks)]
        if (key := "attention.recurrent_layers") in settings:
            self.is_recurrent = settings.numbers(key, n_blocks).astype(bool).tolist()

    def decoder(self, t: Tracer) -> Tensor:
        t.keep_layers_from(self.n_layer)
        rope = t.rope_table(self.rope)
        x = t.mark("embed", t.token_embeddings())  # [n_tokens, n_embd]
        for layer in t.layers(self.n_layer):
            x = self.block(layer, x, rope, self.is_recurrent[layer.index])
        return x

    def block(self, layer: Layer, x: Tensor, rope: RopeTable, is_recurrent: bool) -> Tensor:
        normed = layer.rms_norm("attn_norm", x, self.eps)
        if is_recurrent:
            mixed = self.state_space.delta_net(layer, normed, self.eps)
        else:
            mixed = self.gated_attention(layer, normed, rope)
        x = layer.wanted(x) + layer.mark("attn", mixed)

        fed = self.feed_forward(layer, layer.rms_norm("post_attention_norm", x, self.eps))
        return layer.output(x + layer.mark("ffn", fed))

    def mtp_head(self, t: Tracer) -> tuple[Tensor, Tensor] | None:
        layer = Layer(t, self.n_layer, drops_rows=True)
        if not layer.has("nextn.enorm.weight"):
            return None
        # The block may have its own embeddings, final norm and head, or else shares the model's.
        table, norm, head = (
            f"{layer.prefix}nextn.{name}"
            for name in ("embed_tokens.weight", "shared_head_norm", "shared_head_head")
        )
        n_vocab = t.declared.n_vocab
        tokens = t.look_up(table, n_vocab, self.n_embd) if t.has(table) else t.token_embeddings()
        hidden = t.input("hidden", ("tokens", self.n_embd))
        both = apply(
            "join",
            part_0=layer.rms_norm("nextn.enorm", tokens, self.eps),
            part_1=layer.rms_norm("nextn.hnorm", hidden, self.eps),
        )  # [n_tokens, 2 * n_embd]
        x = layer.linear("nextn.eh_proj", both, self.n_embd)
        x = self.block(layer, x, t.rope_table(self.rope), is_recurrent=False)
        x = t.rms_norm(norm if t.has(f"{norm}.weight") else "output_norm", x, self.eps)
        return x, t.linear(head, x, n_vocab) if t.has(f"{head}.weight") else t.logits(x)

    def gated_attention(self, layer: Layer, x: Tensor, rope: RopeTable) -> Tensor:
        size, n_q, n_kv = self.heads.size, self.heads.n_q, self.heads.n_kv
        widths = {"attn_q": 2 * n_q * size, "attn_k": n_kv * size, "attn_v": n_kv * size}
        both, k, v = layer.linears("attn_qkv", x, widths)
        # Each head has its query, and then its gate.
        q, gate = (columns(both, first, size, 2 * size) for first in (0, size))
        q = layer.rms_norm("attn_q_norm", q, self.eps, width=size)
        k = layer.rms_norm("attn_k_norm", k, self.eps, width=size)
        heads = layer.attention(q, k, v, size, rope=rope, gates=gate)  # [n_tokens, n_q * size]
        return layer.linear("attn_output", heads, self.n_embd)

    def feed_forward(self, layer: Layer, x: Tensor) -> Tensor:
        return blocks.gated_ffn(layer, x, self.n_ff, "silu")

    def final_norm(self, t: Tracer, x: Tensor) -> Tensor:
        return t.rms_norm("output_norm", x, self.eps)
