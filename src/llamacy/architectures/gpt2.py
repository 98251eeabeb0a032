"""GPT-2: learnt positions, layer norms, and feed-forward layers with no gate."""

import numpy as np

from llamacy._support.settings import Settings
from llamacy.modeling import blocks
from llamacy.modeling.architecture import Decoder
from llamacy.modeling.conversion import (
    Conversion,
    LazyTensors,
    Metadata,
    convert_dimensions,
    respelled,
)
from llamacy.modeling.tracer import Tracer
from llamacy.tensor import Tensor


def convert_settings(config: Settings) -> Metadata:
    config.require("activation_function", "gelu_new", "gelu_pytorch_tanh")
    config.require("scale_attn_weights", True)
    config.require("scale_attn_by_inverse_layer_idx", False)
    config = respelled(
        config.changed(intermediate_size=4 * config.integer("n_embd")),
        hidden_size="n_embd",
        num_hidden_layers="n_layer",
        num_attention_heads="n_head",
        intermediate_size="n_inner",
        max_position_embeddings="n_positions",
    )
    return convert_dimensions(config, "layer_norm_epsilon")


def transpose_matrices(tensors: LazyTensors, config: Settings) -> None:
    for name, tensor in tensors.items():
        if name.startswith("blk.") and len(tensor.shape) == 2:
            tensors[name] = tensor.changed(np.transpose, tensor.shape[::-1])


_NAMES = {
    "wte": "token_embd",
    "wpe": "position_embd",
    "h.{}.ln_1": "blk.{}.attn_norm",
    "h.{}.attn.c_attn": "blk.{}.attn_qkv",
    "h.{}.attn.c_proj": "blk.{}.attn_output",
    "h.{}.ln_2": "blk.{}.ffn_norm",
    "h.{}.mlp.c_fc": "blk.{}.ffn_up",
    "h.{}.mlp.c_proj": "blk.{}.ffn_down",
    "ln_f": "output_norm",
    "lm_head": "output",
}


class GPT2(Decoder):
    name = "gpt2"
    conversion = Conversion(
        model_types=("gpt2",),
        inert=r"n_ctx|n_special|predict_special_tokens|reorder_and_upcast_attn|summary_\w+",
        settings=convert_settings,
        names=_NAMES,
        defaults={"layer_norm_epsilon": 1e-5, "tie_word_embeddings": True},
        stem="transformer.",
        prefix=r"transformer\.",
        ignored=r".*\.attn\.(masked_)?bias",
        adjust=transpose_matrices,
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.heads = blocks.Heads.read(settings)
        self.n_ff = settings.integer("feed_forward_length")
        self.eps = blocks.layer_norm_epsilon(settings)

    def decoder(self, t: Tracer) -> Tensor:
        x = t.token_embeddings() + t.position_embeddings(self.n_ctx_train)
        x = t.mark("embed", x)  # [n_tokens, n_embd]
        for layer in t.layers(self.n_layer):
            normed = layer.layer_norm("attn_norm", x, self.eps)
            q, k, v = blocks.qkv(layer, normed, self.heads)  # [n_tokens, n_q or n_kv * head size]
            heads = layer.attention(q, k, v, self.heads.size)
            x, heads = layer.wanted(x), layer.wanted(heads)
            attended = layer.linear("attn_output", heads, self.n_embd)  # [n_tokens, n_embd]
            x = x + layer.mark("attn", attended)

            normed = layer.layer_norm("ffn_norm", x, self.eps)
            fed = blocks.ffn(layer, normed, self.n_ff, "gelu_tanh")
            x = layer.output(x + layer.mark("ffn", fed))
        return x

    def final_norm(self, t: Tracer, x: Tensor) -> Tensor:
        return t.layer_norm("output_norm", x, self.eps)
