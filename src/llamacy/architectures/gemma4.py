"""Gemma 4, for text.

Its windowed and global layers have heads of different sizes. The smaller models give each layer an
embedding of its own, and their later layers read earlier ones' keys and values. One has experts.
"""

import math

import numpy as np

from llamacy import _native
from llamacy import tensor as lt
from llamacy._support.settings import Settings
from llamacy.architectures import gemma2
from llamacy.errors import ModelFileError, UnsupportedError
from llamacy.modeling import blocks
from llamacy.modeling.architecture import Decoder
from llamacy.modeling.conversion import (
    OTHER_PARTS,
    TEXT_PART,
    Conversion,
    Metadata,
    convert_dimensions,
    convert_windows,
)
from llamacy.modeling.experts import Experts
from llamacy.modeling.layer import Layer, RopeTable
from llamacy.modeling.rope import Rope
from llamacy.modeling.rope_conversion import convert_two_ropes
from llamacy.modeling.scope import columns, scaled
from llamacy.modeling.tracer import Tracer
from llamacy.tensor import Tensor
from llamacy.tensor.graph import apply


def _global_heads(config: Settings, windowed: list[bool]) -> tuple[int, int]:
    """Returns the head size and the key heads of the global layers, from either form of config."""
    n_kv = config.integer("num_key_value_heads")
    if "per_layer_config" not in config:
        if config.flag("attention_k_eq_v", False):
            n_kv = config.integer("num_global_key_value_heads", n_kv)
        return config.integer("global_head_dim", 512, most=_native.MAX_HEAD_SIZE), n_kv
    given = config.section("per_layer_config")
    by_layer = {key.lstrip("0"): given.section(key) for key in given.values}
    own = [by_layer.get(str(layer).lstrip("0"), Settings({})) for layer in range(len(windowed))]
    last = own[-1]
    if last.values.keys() - {"head_dim", "num_key_value_heads"} or any(
        each.values != ({} if has_window else last.values)
        for each, has_window in zip(own, windowed, strict=True)
    ):
        raise UnsupportedError("per_layer_config may only give all the global layers other heads")
    size = last.integer("head_dim", config.integer("head_dim"), most=_native.MAX_HEAD_SIZE)
    return size, last.integer("num_key_value_heads", n_kv)


def convert_settings(config: Settings) -> Metadata:
    config.require("hidden_activation", "gelu_pytorch_tanh")
    config.require("use_bidirectional_attention", "vision", False)
    metadata = convert_dimensions(config) | convert_windows(config, lambda layer: (layer + 1) % 6)
    n_layer, local_size = metadata["block_count"], metadata["attention.key_length"]
    windowed = metadata.setdefault("attention.sliding_window_pattern", [False] * n_layer)
    windowed[-1] = False  # transformers makes the last layer global.
    size, n_kv = _global_heads(config, windowed)
    n_shared = config.integer("num_kv_shared_layers", 0, least=0, most=n_layer - 1)
    is_wide = config.flag("use_double_wide_mlp", False) & (np.arange(n_layer) >= n_layer - n_shared)
    has_inputs = "unified" not in config.text("model_type")
    metadata |= convert_two_ropes(config, size, 10000) | {
        "feed_forward_length": (metadata["feed_forward_length"] * (1 + is_wide)).astype(np.int32),
        "attention.head_count_kv": np.where(
            windowed, metadata["attention.head_count_kv"], n_kv
        ).astype(np.int32),
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.key_length_swa": local_size,
        "attention.value_length_swa": local_size,
        "rope.dimension_count_swa": local_size,
        "attention.shared_kv_layers": n_shared,
        "embedding_length_per_layer_input": config.integer(
            "hidden_size_per_layer_input", 256 * has_inputs, least=0
        ),
        "final_logit_softcapping": config.number("final_logit_softcapping", 0, zero=True),
    }
    if config.flag("enable_moe_block", False):
        metadata["expert_count"] = config.integer("num_experts")
        metadata["expert_used_count"] = config.integer("top_k_experts")
        metadata["expert_feed_forward_length"] = config.integer("moe_intermediate_size")
    return metadata


_NAMES = gemma2.NAMES | {
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "model.layers.{}.per_layer_input_gate": "blk.{}.inp_gate",
    "model.layers.{}.per_layer_projection": "blk.{}.proj",
    "model.layers.{}.post_per_layer_input_norm": "blk.{}.post_norm",
    "model.layers.{}.router.proj": "blk.{}.ffn_gate_inp",
    "model.layers.{}.pre_feedforward_layernorm_2": "blk.{}.pre_ffw_norm_2",
    "model.layers.{}.post_feedforward_layernorm_1": "blk.{}.post_ffw_norm_1",
    "model.layers.{}.post_feedforward_layernorm_2": "blk.{}.post_ffw_norm_2",
}
_PARAMETERS = {
    "model.layers.{}.layer_scalar": "blk.{}.layer_output_scale.weight",
    "model.layers.{}.router.scale": "blk.{}.ffn_gate_inp.scale",
    "model.layers.{}.router.per_expert_scale": "blk.{}.ffn_down_exps.scale",
    "model.layers.{}.experts.gate_up_proj": "blk.{}.ffn_gate_up_exps.weight",
    "model.layers.{}.experts.down_proj": "blk.{}.ffn_down_exps.weight",
}
_GLOBAL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
_DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 512,
    "tie_word_embeddings": True,
    "rope_parameters": {"full_attention": _GLOBAL_ROPE},
}


class Gemma4(Decoder):
    name = "gemma4"
    conversion = Conversion(
        model_types=("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"),
        inert=r"attention_k_eq_v|vocab_size_per_layer_input|per_layer_config\..*|(num_)?global_\w+",
        settings=convert_settings,
        names=_NAMES,
        parameters=_PARAMETERS,
        defaults=_DEFAULTS,
        prefix=TEXT_PART,
        ignored=OTHER_PARTS,
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        layers = range(self.n_layer)
        self.windows = blocks.sliding_windows(settings, self.n_layer, period=6)
        # These two are by whether a layer has the window.
        self.heads = {
            local: blocks.Heads.read(
                settings, [i for i in layers if bool(self.windows[i]) == local] or [0], suffix
            )
            for local, suffix in ((False, ""), (True, "_swa"))
        }
        self.ropes = {
            False: Rope.read(settings, self.heads[False].size),
            True: Rope.read(
                settings,
                self.heads[True].size,
                unscaled_base=settings.number("rope.freq_base_swa", 10000),
                width_key="rope.dimension_count_swa",
            ),
        }
        self.n_ff = blocks.by_layer(settings, "feed_forward_length")
        self.eps = blocks.rms_epsilon(settings)
        n_shared = settings.integer("attention.shared_kv_layers", 0, least=0, most=self.n_layer - 1)
        self.n_caching = self.n_layer - n_shared
        # By window, the last layer that has keys and values of its own.
        self.owners = {self.windows[layer]: layer for layer in range(self.n_caching)}
        if self.owners.keys() != set(self.windows):
            raise ModelFileError("a layer that shares keys has no earlier one of its kind to read")
        self.n_layer_input = settings.integer("embedding_length_per_layer_input", 0, least=0)
        has_experts = settings.integer("expert_count", 0, least=0)
        self.experts = Experts.read(settings) if has_experts else None
        self.logit_cap = settings.number("final_logit_softcapping", 0, zero=True)

    def decoder(self, t: Tracer) -> Tensor:
        ropes = {local: t.rope_table(rope) for local, rope in self.ropes.items()}
        x = t.mark("embed", t.token_embeddings(math.sqrt(self.n_embd)))  # [n_tokens, n_embd]
        inputs = self.layer_inputs(t, x) if self.n_layer_input else None
        for layer in t.layers(self.n_layer, n_caching=self.n_caching):
            normed = layer.rms_norm("attn_norm", x, self.eps)
            heads = self.attention(layer, normed, ropes[bool(self.windows[layer.index])])
            x, heads = layer.wanted(x), layer.wanted(heads)
            attended = layer.linear("attn_output", heads, self.n_embd)  # [n_tokens, n_embd]
            attended = layer.rms_norm("post_attention_norm", attended, self.eps)
            x = x + layer.mark("attn", attended)

            normed = layer.rms_norm("ffn_norm", x, self.eps)
            fed = blocks.gated_ffn(layer, normed, self.n_ff[layer.index], "gelu_tanh")
            if self.experts and layer.has("ffn_gate_inp.weight"):
                fed = layer.rms_norm("post_ffw_norm_1", fed, self.eps)
                fed = fed + self.mixture(layer, x, self.experts)
            x = x + layer.mark("ffn", layer.rms_norm("post_ffw_norm", fed, self.eps))

            if inputs is not None:
                width = self.n_layer_input
                own = columns(layer.wanted(inputs), layer.index * width, width)
                gated = apply("gelu_tanh", x=layer.linear("inp_gate", x, width)) * own
                x = x + layer.rms_norm(
                    "post_norm", layer.linear("proj", gated, self.n_embd), self.eps
                )
            if (scale := layer.on_host.optional("layer_output_scale.weight", 1)) is not None:
                x = blocks.scale_parts(x, scale)
            x = layer.output(x)
        return x

    def layer_inputs(self, t: Tracer, x: Tensor) -> Tensor:
        """Returns the layers' own embeddings: `[n_tokens, n_layer * n_layer_input]`."""
        size, width = self.n_layer_input, self.n_layer * self.n_layer_input
        rows = t.look_up("per_layer_token_embd.weight", t.declared.n_vocab, width)
        projected = scaled(t.linear("per_layer_model_proj", x, width), 1 / math.sqrt(self.n_embd))
        projected = t.rms_norm("per_layer_proj_norm", projected, self.eps, width=size)
        return scaled(scaled(rows, math.sqrt(size)) + projected, math.sqrt(0.5))

    def attention(self, layer: Layer, x: Tensor, rope: RopeTable) -> Tensor:
        window = self.windows[layer.index]
        heads = self.heads[bool(window)]
        if layer.index >= self.n_caching:
            for name in ("attn_k", "attn_v", "attn_k_norm"):
                layer.ignore(f"{name}.weight")
            q = layer.linear("attn_q", x, heads.n_q * heads.size)
            q = layer.rms_norm("attn_q_norm", q, self.eps, width=heads.size)
            return layer.shared_attention(q, self.owners[window], scale=1)
        if layer.has("attn_k.weight") and not layer.has("attn_v.weight"):
            q = layer.linear("attn_q", x, heads.n_q * heads.size)
            k = v = layer.linear("attn_k", x, heads.n_kv * heads.size)
        else:
            q, k, v = blocks.qkv(layer, x, heads)  # [n_tokens, n_q or n_kv * head size]
        q = layer.rms_norm("attn_q_norm", q, self.eps, width=heads.size)
        k = layer.rms_norm("attn_k_norm", k, self.eps, width=heads.size)
        v = layer.unweighted_norm(v, self.eps, width=heads.size)
        return layer.attention(q, k, v, heads.size, rope=rope, window=window, scale=1)

    def mixture(self, layer: Layer, x: Tensor, experts: Experts) -> Tensor:
        """Returns what the experts add. They and their router each have a norm of their own."""
        normed = lt.rms_norm(x, layer.weight("ffn_gate_inp.scale", self.n_embd), eps=self.eps)
        routed = experts.route(scaled(experts.scores(layer, normed), 1 / math.sqrt(self.n_embd)))
        normed = layer.rms_norm("pre_ffw_norm_2", x, self.eps)
        mixed = experts.gated_ffn(layer, normed, "gelu_tanh", routed)
        return layer.rms_norm("post_ffw_norm_2", mixed, self.eps)

    def final_norm(self, t: Tracer, x: Tensor) -> Tensor:
        return t.rms_norm("output_norm", x, self.eps)

    def head(self, t: Tracer, x: Tensor) -> Tensor:
        return blocks.soft_cap(t.logits(x), self.logit_cap)
