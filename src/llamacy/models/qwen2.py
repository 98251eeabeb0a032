"""Qwen2 and Qwen2.5."""

from llamacy._settings import Settings
from llamacy.models import layers
from llamacy.models.architecture import Architecture
from llamacy.models.conversion import Conversion, Metadata, convert_windows
from llamacy.models.llama import convert_basics
from llamacy.models.network import Network
from llamacy.tensor import Tensor


def decoder(
    net: Network, *, head_norms: bool = False, feed: layers.Sublayer | None = None
) -> Tensor:
    rope, windows = layers.rope(net), layers.windows(net)

    def attend(layer: int, x: Tensor) -> Tensor:
        return layers.attention(net, layer, x, rope, window=windows[layer], head_norms=head_norms)

    return layers.decoder_layers(net, net.token_embeddings(), attend, feed or layers.swiglu(net))


def convert_settings(config: Settings) -> Metadata:
    metadata = convert_basics(config)
    if config.flag("use_sliding_window", False):
        first = config.integer("max_window_layers", 28, least=0)
        metadata |= convert_windows(config, lambda layer: layer >= first)
    return metadata


ARCHITECTURE = Architecture(
    "qwen2", Conversion(convert_settings, defaults={"sliding_window": 4096}), decoder
)
