"""BERT, DistilBERT, RoBERTa and XLM-RoBERTa, with any head. A norm follows each part."""

from llamacy._support.settings import Settings
from llamacy.errors import ModelFileError
from llamacy.modeling import blocks
from llamacy.modeling.architecture import Encoder
from llamacy.modeling.conversion import (
    Conversion,
    LazyTensors,
    Metadata,
    convert_dimensions,
    respelled,
)
from llamacy.modeling.tracer import Tracer
from llamacy.tensor import Tensor
from llamacy.tensor.graph import apply


def _unused_positions(config: Settings) -> int:
    """RoBERTa's positions start after the padding token's id."""
    if config.text("model_type") in ("bert", "distilbert"):
        return 0
    return config.integer("pad_token_id", 1, least=0) + 1


def convert_settings(config: Settings) -> Metadata:
    if config.text("model_type") == "distilbert":
        config = respelled(
            config,
            hidden_size="dim",
            num_hidden_layers="n_layers",
            num_attention_heads="n_heads",
            intermediate_size="hidden_dim",
            hidden_act="activation",
        )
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


NAMES = {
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
    "classifier.out_proj": "cls.output",
    "cls.predictions.transform.dense": "mlm.dense",
    "cls.predictions.transform.LayerNorm": "mlm.norm",
    "cls.predictions.decoder": "output",
    "cls.predictions": "output",
    "lm_head.dense": "mlm.dense",
    "lm_head.layer_norm": "mlm.norm",
    "lm_head.decoder": "output",
    "lm_head": "output",
}
_DISTILLED_NAMES = {
    "transformer.layer.{}.attention.q_lin": "blk.{}.attn_q",
    "transformer.layer.{}.attention.k_lin": "blk.{}.attn_k",
    "transformer.layer.{}.attention.v_lin": "blk.{}.attn_v",
    "transformer.layer.{}.attention.out_lin": "blk.{}.attn_output",
    "transformer.layer.{}.sa_layer_norm": "blk.{}.attn_output_norm",
    "transformer.layer.{}.ffn.lin1": "blk.{}.ffn_up",
    "transformer.layer.{}.ffn.lin2": "blk.{}.ffn_down",
    "transformer.layer.{}.output_layer_norm": "blk.{}.layer_output_norm",
    "pre_classifier": "cls",
    "vocab_transform": "mlm.dense",
    "vocab_layer_norm": "mlm.norm",
    "vocab_projector": "output",
}


class Bert(Encoder):
    name = "bert"
    conversion = Conversion(
        model_types=("bert", "distilbert", "roberta", "xlm-roberta"),
        inert=r"directionality|pooler_\w+|sinusoidal_pos_embds|tie_weights_|output_past",
        settings=convert_settings,
        names=_DISTILLED_NAMES | NAMES,
        defaults={"layer_norm_eps": 1e-12, "tie_word_embeddings": True},
        prefix=r"(bert|distilbert|roberta)\.",
        ignored=r".*embeddings\.(position|token_type)_ids|cls\.seq_relationship\..*",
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
        bias = self.position_bias(t)
        for layer in t.layers(self.n_layer):
            q, k, v = blocks.qkv(layer, x, self.heads)  # [n_tokens, n_q * head size]
            heads = layer.attention(q, k, v, self.heads.size, bias=bias)
            x, heads = layer.wanted(x), layer.wanted(heads)
            x = x + layer.mark("attn", layer.linear("attn_output", heads, self.n_embd))
            x = layer.layer_norm("attn_output_norm", x, self.eps)

            x = x + layer.mark("ffn", blocks.ffn(layer, x, self.n_ff, "gelu"))
            x = layer.output(layer.layer_norm("layer_output_norm", x, self.eps))
        return x

    def position_bias(self, t: Tracer) -> Tensor | None:
        return None

    def classifier(self, t: Tracer, x: Tensor) -> Tensor:
        if t.has("cls.weight"):
            # DistilBERT's files differ from the others' only in having no token types.
            activation = (
                "relu" if self.name == "bert" and not t.has("token_types.weight") else "tanh"
            )
            x = apply(activation, x=t.linear("cls", x, t.rows_of("cls.weight")))
        return super().classifier(t, x) if t.has("cls.output.weight") else x

    def mask_head(self, t: Tracer, x: Tensor) -> Tensor:
        x = apply("gelu", x=t.linear("mlm.dense", x, self.n_embd))
        return t.logits(t.layer_norm("mlm.norm", x, self.eps))
