"""RoPE's settings, from config.json to GGUF."""

import math
from typing import Any

import numpy as np

from llamacy._support.arguments import Floats
from llamacy._support.exact import log
from llamacy._support.settings import Settings
from llamacy.errors import UnsupportedError
from llamacy.modeling.rope import SCALINGS, rope_periods, yarn_magnitude


def _llama3_divisors(rope: Settings, periods: Floats, trained: int) -> Floats:
    factor = rope.number("factor")
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    turns = trained / (2 * math.pi * periods.astype(np.float64))
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else 1.0 * (turns >= low)
    return np.asarray(1 / ((1 - kept) / factor + kept), np.float32)


def _convert_yarn(rope: Settings, trained: int) -> dict[str, Any]:
    factor = rope.number("factor")
    magnitude = yarn_magnitude(factor)
    if all([rope.raw("mscale"), rope.raw("mscale_all_dim")]):
        magnitude = yarn_magnitude(factor, rope.number("mscale"))
        magnitude /= yarn_magnitude(factor, rope.number("mscale_all_dim"))
    return {
        "type": "yarn",
        "factor": factor,
        "original_context_length": trained,
        "yarn_beta_fast": rope.number("beta_fast", 32),
        "yarn_beta_slow": rope.number("beta_slow", 1),
        "yarn_truncate": rope.flag("truncate", True),
        "attn_factor": rope.number("attention_factor", magnitude) / yarn_magnitude(factor),
    }


def _convert_longrope(rope: Settings, trained: int, longest: int, width: int) -> dict[str, Any]:
    factor = rope.number("factor", longest / trained)
    magnitude = math.sqrt(1 + log(factor) / log(max(trained, 2))) if factor > 1 else 1
    return {
        "rope.scaling.attn_factor": rope.number("attention_factor", magnitude),
        "rope.scaling.original_context_length": trained,
        "rope_factors_long.weight": rope.numbers("long_factor", width // 2),
        "rope_factors_short.weight": rope.numbers("short_factor", width // 2),
    }


def convert_rope(
    config: Settings, head_size: int, *, partial: bool = False, given: Settings | None = None
) -> dict[str, Any]:
    """Returns the `rope.*` metadata for config.json's settings, in their old or new form.

    Only some architectures apply a `partial` rotation; transformers ignores it for the others.
    `given` stands for the config's `rope_parameters`, where those differ by the kind of layer.
    """
    rope = config.section("rope_scaling") if "rope_scaling" in config else given
    rope = rope or config.section("rope_parameters")
    base = rope.number("rope_theta", config.number("rope_theta", 10000))
    kind = rope.text("rope_type", rope.text("type", "default"))
    longest, original = (
        config.integer("max_position_embeddings"),
        "original_max_position_embeddings",
    )
    trained = config.integer(original, rope.integer(original, longest))
    share = rope.number("partial_rotary_factor", config.number("partial_rotary_factor", 1))
    width = int(head_size * min(share, 1)) if partial else head_size
    metadata: dict[str, Any] = {"rope.dimension_count": width, "rope.freq_base": base}
    if kind == "linear":
        metadata |= {"rope.scaling.type": "linear", "rope.scaling.factor": rope.number("factor")}
    elif kind in ("longrope", "su") or (kind == "yarn" and "long_factor" in rope):
        metadata |= _convert_longrope(rope, trained, longest, width)
    elif kind == "yarn":
        metadata |= {f"rope.scaling.{k}": v for k, v in _convert_yarn(rope, trained).items()}
    elif kind == "llama3":
        metadata["rope_freqs.weight"] = _llama3_divisors(rope, rope_periods(base, width), trained)
    elif kind == "proportional":
        # Only the fastest pairs turn. llama.cpp's files stop the others with a huge divisor.
        turns = np.arange(head_size // 2) < int(min(share, 1) * head_size // 2)
        divisors = np.where(turns, rope.number("factor", 1), 1e30)
        metadata["rope_freqs.weight"] = divisors.astype(np.float32)
    elif kind != "default":
        raise UnsupportedError(f"RoPE scaling {kind!r} is not supported; llamacy has {SCALINGS}")
    return metadata


def convert_two_ropes(config: Settings, head_size: int, local_base: float) -> dict[str, Any]:
    """Is `convert_rope` for a model whose windowed layers have an unscaled RoPE of their own.

    `head_size` is that of the other layers, and `local_base` serves if the config gives none.
    """
    by_kind = config.section("rope_parameters")
    local = by_kind.section("sliding_attention")
    local.require("rope_type", "default")
    full = convert_rope(config, head_size, given=by_kind.section("full_attention"))
    return full | {"rope.freq_base_swa": local.number("rope_theta", local_base)}
