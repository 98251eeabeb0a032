"""SmolLM3: Llama with no RoPE in some layers."""

import numpy as np

from llamacy._settings import Settings
from llamacy.models import layers
from llamacy.models.architecture import Architecture
from llamacy.models.conversion import Conversion, Metadata, convert_windows, pair_neighbours
from llamacy.models.llama import convert_basics
from llamacy.models.network import Network
from llamacy.tensor import Tensor


def decoder(net: Network) -> Tensor:
    rope, windows = layers.rope(net, interleaved=True), layers.windows(net)
    rotated = (np.arange(net.size.n_layer) + 1) % 4
    if "attention.rope_pattern" in net.settings:
        rotated = net.settings.numbers("attention.rope_pattern", net.size.n_layer)

    def attend(layer: int, x: Tensor) -> Tensor:
        return layers.attention(
            net, layer, x, rope if rotated[layer] else None, window=windows[layer]
        )

    return layers.decoder_layers(net, net.token_embeddings(), attend, layers.swiglu(net))


def convert_settings(config: Settings) -> Metadata:
    metadata = convert_basics(config)
    n_layer = metadata["block_count"]
    rotated = (np.arange(n_layer) + 1) % config.integer("no_rope_layer_interval", 4)
    if "no_rope_layers" in config:
        rotated = config.numbers("no_rope_layers", n_layer)
    if config.flag("use_sliding_window", False):
        metadata |= convert_windows(config, lambda layer: not rotated[layer])
    return metadata | {"attention.rope_pattern": list(map(bool, rotated))}


ARCHITECTURE = Architecture(
    "smollm3",
    Conversion(
        convert_settings,
        defaults={"rope_theta": 2e6, "tie_word_embeddings": True},
        order_rows=pair_neighbours,
    ),
    decoder,
)
