"""The frequencies of rotary position embeddings, rounded as transformers rounds them."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from llamacy._arguments import Floats
from llamacy._exact import exp, log
from llamacy._settings import Settings
from llamacy.errors import ModelFileError, UnsupportedError

_SCALINGS = "linear, llama3, longrope and yarn"


class Rotation(NamedTuple):
    """How a model turns its keys, a row for each layer. Pairs adjoin if `interleaved`."""

    frequencies: Floats
    interleaved: bool


@functools.lru_cache(maxsize=16)
def _periods(base: float, width: int) -> Floats:
    exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
    log_base = log(base)
    return np.array([exp(log_base * exponent) for exponent in exponents.tolist()], np.float32)


def _yarn_magnitude(factor: float, strength: float = 1) -> float:
    return 1 + 0.1 * strength * log(factor) if factor > 1 else 1


def _yarn(settings: Settings, base: float, periods: Floats, factor: float) -> Floats:
    """Fast pairs keep their frequency, slow ones are stretched, and a ramp lies between."""
    scaling, width = settings.under("rope.scaling"), 2 * len(periods)
    trained = scaling.integer("original_context_length", settings.integer("context_length"))

    def pair_that_turns(turns: float) -> float:
        return width * log(trained / (turns * 2 * math.pi)) / (2 * log(base))

    low = pair_that_turns(scaling.number("yarn_beta_fast", 32))
    high = pair_that_turns(scaling.number("yarn_beta_slow", 1))
    if scaling.flag("yarn_truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, width - 1)
    ramp = (np.arange(len(periods), dtype=np.float32) - low) / (high - low or 0.001)
    kept = 1 - np.clip(ramp, 0, 1)
    return np.asarray(1 / (factor * periods) * (1 - kept) + 1 / periods * kept, np.float32)


def rope_frequencies(
    settings: Settings, head_size: int, unscaled_base: float | None = None
) -> tuple[Floats, float]:
    """Each pair's angle for one position, and the factor on cosines and sines."""
    width = settings.integer("rope.dimension_count", head_size, least=2, most=head_size)
    base = unscaled_base or settings.number("rope.freq_base", 10000)
    if width % 2 or base <= 1:
        raise ModelFileError(f"RoPE cannot have {width} dimensions and a base of {base}")
    if unscaled_base:
        return np.asarray(1 / _periods(base, width), np.float32), 1
    scaling = settings.under("rope.scaling")
    kind = scaling.text("type", "linear")
    legacy_factor = settings.number("rope.scale_linear", 1, zero=True)
    factor = scaling.number("factor", legacy_factor, zero=True) or 1
    periods, magnitude = _periods(base, width), scaling.number("attn_factor", 1)
    # LongRoPE's factors are tensors.
    if kind in ("none", "linear", "longrope"):
        return np.asarray(1 / periods / (factor if kind == "linear" else 1), np.float32), magnitude
    if kind != "yarn":
        raise UnsupportedError(f"RoPE scaling {kind!r} is not supported; llamacy has {_SCALINGS}")
    scaling.require("yarn_ext_factor", 1, -1)
    magnitude *= scaling.number("yarn_attn_factor", _yarn_magnitude(factor))
    return _yarn(settings, base, periods, factor), magnitude


def _llama3_divisors(rope: Settings, periods: Floats, trained: int) -> Floats:
    factor = rope.number("factor")
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    turns = trained / (2 * math.pi * periods.astype(np.float64))
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else 1.0 * (turns >= low)
    return np.asarray(1 / ((1 - kept) / factor + kept), np.float32)


def _convert_yarn(rope: Settings, trained: int) -> dict[str, Any]:
    factor = rope.number("factor")
    magnitude = _yarn_magnitude(factor)
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        magnitude = _yarn_magnitude(factor, rope.number("mscale"))
        magnitude /= _yarn_magnitude(factor, rope.number("mscale_all_dim"))
    return {
        "type": "yarn",
        "factor": factor,
        "original_context_length": trained,
        "yarn_beta_fast": rope.number("beta_fast", 32),
        "yarn_beta_slow": rope.number("beta_slow", 1),
        "yarn_truncate": rope.flag("truncate", True),
        "attn_factor": rope.number("attention_factor", magnitude) / _yarn_magnitude(factor),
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


def convert_rope(config: Settings, head_size: int, *, partial: bool = False) -> dict[str, Any]:
    """From config.json's settings, in their old or new form. Only some architectures apply a
    `partial` rotation; transformers ignores it for the others."""
    rope = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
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
        metadata["rope_freqs.weight"] = _llama3_divisors(rope, _periods(base, width), trained)
    elif kind != "default":
        raise UnsupportedError(f"RoPE scaling {kind!r} is not supported; llamacy has {_SCALINGS}")
    return metadata
