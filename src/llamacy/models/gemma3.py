"""Gemma 3, for text: Gemma 2 with head norms, and a RoPE of their own for the windowed layers."""

from functools import partial

from llamacy._settings import Settings
from llamacy.models import gemma2, layers
from llamacy.models.architecture import Architecture
from llamacy.models.conversion import Conversion, Metadata
from llamacy.models.network import Network
from llamacy.models.rope import convert_rope
from llamacy.tensor import Tensor


def decoder(net: Network) -> Tensor:
    windows, scale = layers.windows(net, period=6), gemma2.attention_scale(net, 62)
    far = layers.rope(net)
    near = layers.rope(net, unscaled_base=net.settings.number("rope.freq_base_swa", 10000))

    def attend(layer: int, x: Tensor) -> Tensor:
        rope = near if windows[layer] else far
        return layers.attention(
            net, layer, x, rope, window=windows[layer], head_norms=True, scale=scale
        )

    return gemma2.gemma_layers(net, attend)


def convert_settings(config: Settings) -> Metadata:
    metadata = gemma2.convert_gemma(config, config.integer("sliding_window_pattern", 6))
    by_kind = config.section("rope_parameters")
    near = by_kind.section("sliding_attention")
    near.require("rope_type", "default")
    base = near.number("rope_theta", config.number("rope_local_base_freq", 10000))
    far = Settings({**config.values, "rope_parameters": by_kind.raw("full_attention")})
    return (
        metadata
        | convert_rope(far, metadata["attention.key_length"])
        | {"rope.freq_base_swa": base}
    )


_DEFAULTS = {"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6}

ARCHITECTURE = Architecture(
    "gemma3",
    Conversion(
        convert_settings,
        gemma2.NAMES,
        gemma2.DEFAULTS | _DEFAULTS,
        prefix=r"(model\.)?language_model\.",
        ignored=r"(model\.)?(vision_tower|multi_modal_projector)\..*",
        adjust=gemma2.add_one_to_norms,
    ),
    decoder,
    head=partial(gemma2.head, usual_cap=0),
)
