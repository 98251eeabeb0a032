"""GPT-NeoX and Pythia: layer norms, a partial RoPE, and feed-forward layers beside attention."""

from typing import Any

from numpy.typing import NDArray

from llamacy._support.settings import Settings
from llamacy.errors import ModelFileError
from llamacy.modeling import blocks
from llamacy.modeling.architecture import Decoder
from llamacy.modeling.conversion import Conversion, Metadata, convert_dimensions, respelled
from llamacy.modeling.rope import Rope
from llamacy.modeling.rope_conversion import convert_rope
from llamacy.modeling.tracer import Tracer
from llamacy.tensor import Tensor


def convert_settings(config: Settings) -> Metadata:
    config.require("hidden_act", "gelu")
    config = respelled(config, rope_theta="rotary_emb_base", partial_rotary_factor="rotary_pct")
    metadata = convert_dimensions(config, "layer_norm_eps")
    metadata["use_parallel_residual"] = config.flag("use_parallel_residual", True)
    return metadata | convert_rope(config, metadata["attention.key_length"], partial=True)


def group_qkv(name: str, values: NDArray[Any], settings: Settings) -> NDArray[Any]:
    """Puts all of Q's rows first, then K's and V's. A checkpoint has the three for each head."""
    if ".attn_qkv." not in name:
        return values
    heads = blocks.Heads.read(settings)
    if len(values) != 3 * heads.n_q * heads.size:
        raise ModelFileError(
            f"{name} has {len(values)} rows, which are not Q, K and V "
            f"for {heads.n_q} heads of {heads.size}"
        )
    by_head = values.reshape(heads.n_q, 3, heads.size, *values.shape[1:])
    return by_head.swapaxes(0, 1).reshape(values.shape)


_NAMES = {
    "embed_in": "token_embd",
    "layers.{}.input_layernorm": "blk.{}.attn_norm",
    "layers.{}.attention.query_key_value": "blk.{}.attn_qkv",
    "layers.{}.attention.dense": "blk.{}.attn_output",
    "layers.{}.post_attention_layernorm": "blk.{}.ffn_norm",
    "layers.{}.mlp.dense_h_to_4h": "blk.{}.ffn_up",
    "layers.{}.mlp.dense_4h_to_h": "blk.{}.ffn_down",
    "final_layer_norm": "output_norm",
    "embed_out": "output",
    "lm_head": "output",  # the module's name in transformers 5, and so in adapters made with it
}


class GPTNeoX(Decoder):
    name = "gptneox"
    conversion = Conversion(
        model_types=("gpt_neox",),
        settings=convert_settings,
        names=_NAMES,
        defaults={"layer_norm_eps": 1e-5, "rotary_emb_base": 10000, "rotary_pct": 0.25},
        stem="gpt_neox.",
        prefix=r"gpt_neox\.",
        ignored=r".*\.attention\.(bias|masked_bias)",
        order_rows=group_qkv,
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.heads = blocks.Heads.read(settings)
        self.n_ff = settings.integer("feed_forward_length")
        self.eps = blocks.layer_norm_epsilon(settings)
        self.rope = Rope.read(settings, self.heads.size)
        self.parallel = settings.flag("use_parallel_residual", True)

    def decoder(self, t: Tracer) -> Tensor:
        rope = t.rope_table(self.rope)
        x = t.mark("embed", t.token_embeddings())  # [n_tokens, n_embd]
        for layer in t.layers(self.n_layer):
            normed = layer.layer_norm("attn_norm", x, self.eps)
            q, k, v = blocks.qkv(layer, normed, self.heads)  # [n_tokens, n_q * head size]
            heads = layer.attention(q, k, v, self.heads.size, rope=rope)
            before, heads = layer.wanted(x), layer.wanted(heads)
            attended = layer.linear("attn_output", heads, self.n_embd)  # [n_tokens, n_embd]
            x = before + layer.mark("attn", attended)

            normed = layer.layer_norm("ffn_norm", before if self.parallel else x, self.eps)
            fed = blocks.ffn(layer, normed, self.n_ff, "gelu")
            x = layer.output(x + layer.mark("ffn", fed))
        return x

    def final_norm(self, t: Tracer, x: Tensor) -> Tensor:
        return t.layer_norm("output_norm", x, self.eps)
