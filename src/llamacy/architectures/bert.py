"""BERT, RoBERTa and XLM-RoBERTa, with or without a classifier. A norm follows each part."""

from llamacy._support.settings import Settings
from llamacy.errors import ModelFileError
from llamacy.modeling import blocks
from llamacy.modeling.architecture import Encoder
from llamacy.modeling.conversion import (
    Conversion,
    LazyTensors,
    Metadata,
    convert_dimensions,
)
from llamacy.modeling.tracer import Tracer
from llamacy.tensor import Tensor


def _unused_positions(config: Settings) -> int:
    """RoBERTa's positions start after the padding token's id."""
    return (
        0 if config.text("model_type") == "bert" else config.integer("pad_token_id", 1, least=0) + 1
    )


def convert_settings(config: Settings) -> Metadata:
    config.require("hidden_act", "gelu")
    config.require("position_embedding_type", "absolute")
    config.require("is_decoder", False)
    metadata = convert_dimensions(config, "layer_norm_eps")
    metadata["context_length"] -= _unused_positions(config)
    return metadata | {"attention.causal": False}


def adjust(tensors: LazyTensors, config: Settings) -> None:
    if (table := tensors.get("position_embd.weight")) and (first := _unused_positions(config)):
        if first >= table.shape[0]:
            raise ModelFileError(f"pad_token_id leaves none of the {table.shape[0]} positions")
        shape = (table.shape[0] - first, *table.shape[1:])
        tensors["position_embd.weight"] = table.changed(lambda values: values[first:], shape)


_NAMES = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
    "encoder.layer.{}.attention.self.query": "blk.{}.attn_q",
    "encoder.layer.{}.attention.self.key": "blk.{}.attn_k",
    "encoder.layer.{}.attention.self.value": "blk.{}.attn_v",
    "encoder.layer.{}.attention.output.dense": "blk.{}.attn_output",
    "encoder.layer.{}.attention.output.LayerNorm": "blk.{}.attn_output_norm",
    "encoder.layer.{}.intermediate.dense": "blk.{}.ffn_up",
    "encoder.layer.{}.output.dense": "blk.{}.ffn_down",
    "encoder.layer.{}.output.LayerNorm": "blk.{}.layer_output_norm",
    "pooler.dense": "cls",
    "classifier.dense": "cls",
    "classifier": "cls.output",
    "classifier.out_proj": "cls.output",
}


class Bert(Encoder):
    name = "bert"
    conversion = Conversion(
        model_types=("bert", "roberta", "xlm-roberta"),
        inert=r"directionality|pooler_\w+",
        settings=convert_settings,
        names=_NAMES,
        defaults={"layer_norm_eps": 1e-12},
        prefix=r"(bert|roberta)\.",
        ignored=r".*embeddings\.(position|token_type)_ids|(cls|lm_head)\..*",
        adjust=adjust,
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.heads = blocks.Heads.read(settings)
        self.n_ff = settings.integer("feed_forward_length")
        self.eps = blocks.layer_norm_epsilon(settings)

    def encoder(self, t: Tracer) -> Tensor:
        x = t.add_token_types(t.token_embeddings() + t.position_embeddings(self.n_ctx_train))
        x = t.mark("embed", t.layer_norm("token_embd_norm", x, self.eps))  # [n_tokens, n_embd]
        for layer in t.layers(self.n_layer):
            q, k, v = blocks.qkv(layer, x, self.heads)  # [n_tokens, n_q * head size]
            heads = layer.attention(q, k, v, self.heads.size)
            x = x + layer.mark("attn", layer.linear("attn_output", heads, self.n_embd))
            x = layer.layer_norm("attn_output_norm", x, self.eps)

            x = x + layer.mark("ffn", blocks.ffn(layer, x, self.n_ff, "gelu"))
            x = layer.output(layer.layer_norm("layer_output_norm", x, self.eps))
        return x
