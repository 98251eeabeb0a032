"""The frequencies of rotary position embeddings, rounded as transformers rounds them."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from llamacy._support.arguments import Floats
from llamacy._support.exact import exp, log
from llamacy._support.settings import Settings
from llamacy._support.warn import warn
from llamacy.errors import ModelFileError, UnsupportedError

SCALINGS = "linear, llama3, longrope, proportional and yarn"


@functools.lru_cache(maxsize=16)
def rope_periods(base: float, width: int) -> Floats:
    """Returns the reciprocal of each pair's unscaled frequency."""
    exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
    log_base = log(base)
    return np.array([exp(log_base * exponent) for exponent in exponents.tolist()], np.float32)


def yarn_magnitude(factor: float, strength: float = 1) -> float:
    return 1 + 0.1 * strength * log(factor) if factor > 1 else 1


def _yarn(
    settings: Settings, base: float, periods: Floats, factor: float, truncates: bool
) -> Floats:
    """Fast pairs keep their frequency, slow ones are stretched, and a ramp lies between."""
    scaling, width = settings.under("rope.scaling"), 2 * len(periods)
    trained = scaling.integer("original_context_length", settings.integer("context_length"))

    def pair_that_turns(turns: float) -> float:
        return width * log(trained / (turns * 2 * math.pi)) / (2 * log(base))

    low = pair_that_turns(scaling.number("yarn_beta_fast", 32))
    high = pair_that_turns(scaling.number("yarn_beta_slow", 1))
    if scaling.flag("yarn_truncate", truncates):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, width - 1)
    ramp = (np.arange(len(periods), dtype=np.float32) - low) / (high - low or 0.001)
    kept = 1 - np.clip(ramp, 0, 1)
    return np.asarray(1 / (factor * periods) * (1 - kept) + 1 / periods * kept, np.float32)


def _frequencies(
    settings: Settings, width: int, unscaled_base: float | None, truncates: bool
) -> tuple[Floats, float]:
    """Returns each pair's angle for one position, and the factor on cosines and sines."""
    base = unscaled_base or settings.number("rope.freq_base", 10000)
    if width % 2 or base <= 1:
        raise ModelFileError(f"RoPE cannot have {width} dimensions and a base of {base}")
    if unscaled_base:
        return np.asarray(1 / rope_periods(base, width), np.float32), 1
    scaling = settings.under("rope.scaling")
    kind = scaling.text("type", "linear")
    legacy_factor = settings.number("rope.scale_linear", 1, zero=True)
    factor = scaling.number("factor", legacy_factor, zero=True) or 1
    periods, magnitude = rope_periods(base, width), scaling.number("attn_factor", 1)
    # LongRoPE's factors are tensors.
    if kind in ("none", "linear", "longrope"):
        return np.asarray(1 / periods / (factor if kind == "linear" else 1), np.float32), magnitude
    if kind != "yarn":
        raise UnsupportedError(f"RoPE scaling {kind!r} is not supported; llamacy has {SCALINGS}")
    scaling.require("yarn_ext_factor", 1, -1)
    usual = yarn_magnitude(factor)
    if strength := scaling.number("yarn_log_multiplier", 0, zero=True):
        usual /= yarn_magnitude(factor, strength)
    # llama.cpp's converter writes this from a setting that transformers applies, or from one that
    # it ignores. Published models have it at the usual magnitude or its reciprocal.
    given = scaling.number("yarn_attn_factor", usual)
    if min(abs(given / usual - 1), abs(given * usual - 1)) > 1e-3:
        warn(f"{scaling.prefix}yarn_attn_factor = {given:.4g} is not applied, as in llama.cpp")
    # That converter once wrote OLMo 3's whole magnitude as the further factor.
    is_whole = settings.prefix == "olmo2." and abs(magnitude / usual - 1) < 1e-6
    return _yarn(settings, base, periods, factor, truncates), usual * (1 if is_whole else magnitude)


@dataclass(frozen=True, eq=False)
class Rope:
    """A rotary position embedding. It turns the first `2 * n_pairs` dimensions of a head."""

    frequencies: Floats  # each pair's angle for one position
    magnitude: float  # the factor on the cosines and sines
    interleaved: bool  # a pair is (2i, 2i + 1), and not (i, i + n_pairs)
    is_scaled: bool = True  # whether any tensor of divisors in the file applies to it

    @classmethod
    def read(
        cls,
        settings: Settings,
        head_size: int,
        *,
        interleaved: bool = False,
        unscaled_base: float | None = None,
        width_key: str = "rope.dimension_count",
        truncates: bool = True,
    ) -> "Rope":
        """Reads the `rope.*` settings. An `unscaled_base` replaces the file's base and scaling.

        `truncates` is whether YaRN's ramp starts and ends at whole pairs, if the file does not say.
        """
        width = settings.integer(width_key, head_size, least=2, most=head_size)
        frequencies, magnitude = _frequencies(settings, width, unscaled_base, truncates)
        return cls(frequencies, magnitude, interleaved, unscaled_base is None)
