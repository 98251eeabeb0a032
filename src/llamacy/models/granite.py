"""Granite: Llama with four scales."""

from llamacy._settings import Settings
from llamacy.models import layers
from llamacy.models.architecture import Architecture
from llamacy.models.conversion import Conversion, Metadata, pair_neighbours
from llamacy.models.llama import convert_basics
from llamacy.models.network import Network
from llamacy.tensor import Tensor


def decoder(net: Network) -> Tensor:
    def scale(key: str, default: float = 1) -> float:
        return net.settings.number(key, default, zero=True) or default

    rope = layers.rope(net, interleaved=True)
    # Granite's files use this key to say whether there is any RoPE.
    rotated = net.settings.flag("rope.scaling.finetuned", True)
    return layers.decoder_layers(
        net,
        net.scaled(net.token_embeddings(), scale("embedding_scale")),
        lambda layer, x: layers.attention(
            net, layer, x, rope if rotated else None, scale=scale("attention.scale", 0)
        ),
        layers.swiglu(net),
        lambda layer, part, x: net.scaled(x, scale("residual_scale")),
    )


def head(net: Network, x: Tensor) -> Tensor:
    return net.scaled(net.head(x), 1 / net.settings.number("logit_scale"))


def convert_settings(config: Settings) -> Metadata:
    return convert_basics(config) | {
        "attention.scale": config.number("attention_multiplier", 1),
        "embedding_scale": config.number("embedding_multiplier", 1),
        "residual_scale": config.number("residual_multiplier", 1),
        "logit_scale": config.number("logits_scaling", 1),
    }


ARCHITECTURE = Architecture(
    "granite", Conversion(convert_settings, order_rows=pair_neighbours), decoder, head=head
)
