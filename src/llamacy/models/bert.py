"""BERT, RoBERTa and XLM-RoBERTa, with or without a classifier."""

from functools import partial

from llamacy._settings import Settings
from llamacy.models import layers
from llamacy.models.architecture import Architecture
from llamacy.models.conversion import Conversion, Metadata, Sources, convert_dimensions
from llamacy.models.network import Network
from llamacy.tensor import Tensor


def encoder(net: Network) -> Tensor:
    return layers.encoder_layers(
        net,
        net.token_embeddings() + net.position_embeddings(),
        partial(layers.attention, net),
        lambda layer, x: layers.feed_forward(net, f"blk.{layer}", x, "gelu", gated=False),
    )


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


def adjust(sources: Sources, config: Settings) -> None:
    if (table := sources.get("position_embd.weight")) and (first := _unused_positions(config)):
        shape = (table.shape[0] - first, *table.shape[1:])
        sources["position_embd.weight"] = table.changed(lambda values: values[first:], shape)
    # The pooler serves only a classifier of whole texts.
    if "cls.output.weight" not in sources or "cls.weight" not in sources:
        for name in [name for name in sources if name.startswith("cls.")]:
            del sources[name]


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

ARCHITECTURE = Architecture(
    "bert",
    Conversion(
        convert_settings,
        _NAMES,
        {"layer_norm_eps": 1e-12},
        prefix=r"(bert|roberta)\.",
        ignored=r".*embeddings\.(position|token_type)_ids|(cls|lm_head)\..*",
        adjust=adjust,
    ),
    encoder=encoder,
    centered_norms=True,
)
