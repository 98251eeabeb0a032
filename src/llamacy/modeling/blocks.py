"""The blocks that several families share, each with the settings that it reads."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from llamacy import _native
from llamacy._support.arguments import INT32_MAX
from llamacy._support.settings import Settings
from llamacy.errors import ModelFileError, UnsupportedError
from llamacy.modeling.layer import Layer
from llamacy.modeling.scope import scaled
from llamacy.tensor import Tensor
from llamacy.tensor.graph import apply


def rms_epsilon(settings: Settings) -> float:
    return settings.number("attention.layer_norm_rms_epsilon", zero=True)


def layer_norm_epsilon(settings: Settings) -> float:
    return settings.number("attention.layer_norm_epsilon", zero=True)


def by_layer(settings: Settings, key: str, default: int | None = None) -> list[int]:
    """Returns a size, perhaps 0, for each block. The file has one for all, or an array."""
    n_blocks = settings.integer("block_count", most=_native.MAX_LAYERS)
    if not isinstance(settings.raw(key), np.ndarray):
        return [settings.integer(key, default, least=0)] * n_blocks
    sizes: list[int] = settings.integers(key, n_blocks).tolist()
    if not all(0 <= size <= INT32_MAX for size in sizes):
        raise ModelFileError(f"a size in {settings.prefix}{key} is out of range")
    return sizes


def sliding_windows(
    settings: Settings, n_layer: int, *, period: int = 0, default: int = 0
) -> list[int]:
    """Returns the sliding window of each layer, in tokens; 0 where a layer sees everything.

    Unless the file says otherwise, the window is `default` and the last layer of each `period`
    has none.
    """
    width = settings.integer("attention.sliding_window", default, least=0)
    key = "attention.sliding_window_pattern"
    if isinstance(settings.raw(key), np.ndarray):
        return [width if windowed else 0 for windowed in settings.numbers(key, n_layer)]
    period = settings.integer(key, period, least=0) or n_layer + 1
    return [width if (layer + 1) % period else 0 for layer in range(n_layer)]


def each_way(width: int) -> int:
    """Turns the whole width of an encoder's window into the `window` of `Layer.attention`."""
    return width // 2 + 1 if width else 0


class Heads(NamedTuple):
    """The attention heads of a layer. Each of the `n_kv` key heads serves some of the `n_q`."""

    n_q: int
    n_kv: int
    size: int

    @classmethod
    def read(cls, settings: Settings, layers: Iterable[int] = (), suffix: str = "") -> "Heads":
        """Reads the heads of these `layers`, or of all that have any, which must be alike.

        `suffix` ends the keys of the head's size.
        """
        n_q = settings.integer("attention.head_count", most=_native.MAX_HEADS)
        counts = by_layer(settings, "attention.head_count_kv", n_q)
        distinct = ({counts[layer] for layer in layers} or set(counts)) - {0}
        if len(distinct) > 1:
            raise UnsupportedError(f"the layers differ in their key heads: {sorted(distinct)}")
        n_kv = max(distinct, default=n_q)
        usual_size = settings.integer("embedding_length") // n_q
        size = settings.integer(
            f"attention.key_length{suffix}", usual_size, most=_native.MAX_HEAD_SIZE
        )
        if n_q % n_kv:
            raise ModelFileError(f"{n_q} heads cannot share {n_kv} key heads evenly")
        if settings.integer(f"attention.value_length{suffix}", size) != size:
            raise UnsupportedError("keys and values of different lengths are not supported")
        return cls(n_q, n_kv, size)


def qkv(layer: Layer, x: Tensor, heads: Heads) -> list[Tensor]:
    """Returns q, `[n_tokens, n_q * size]`, and k and v, `[n_tokens, n_kv * size]`.

    The file has attn_q, attn_k and attn_v; or attn_qkv, which is all of q's rows, then k's and v's.
    """
    width, kv_width = heads.n_q * heads.size, heads.n_kv * heads.size
    return layer.linears("attn_qkv", x, {"attn_q": width, "attn_k": kv_width, "attn_v": kv_width})


def ffn(layer: Layer, x: Tensor, n_ff: int, activation: str, suffix: str = "") -> Tensor:
    """Returns `ffn_down(activation(ffn_up(x)))`, in the shape of x. The names end in `suffix`.

    The activation is "silu", "gelu" (the exact one), "gelu_tanh", "relu", "relu_squared", "tanh" or
    "sigmoid".
    """
    hidden = apply(activation, x=layer.linear(f"ffn_up{suffix}", x, n_ff))  # [n_tokens, n_ff]
    return ffn_down(layer, hidden, x.shape[1], suffix)


def gated_ffn(layer: Layer, x: Tensor, n_ff: int, activation: str, suffix: str = "") -> Tensor:
    """Returns `ffn_down(activation(ffn_gate(x)) * ffn_up(x))`, and is otherwise as `ffn`."""
    gate = apply(activation, x=layer.linear(f"ffn_gate{suffix}", x, n_ff))  # [n_tokens, n_ff]
    hidden = gate * layer.linear(f"ffn_up{suffix}", x, n_ff)
    return ffn_down(layer, hidden, x.shape[1], suffix)


def ffn_down(layer: Layer, hidden: Tensor, width: int, suffix: str = "") -> Tensor:
    """Ends a feed-forward layer. Its neurons are "ffn.hidden", unless it is a shared expert."""
    hidden = hidden if suffix else layer.mark("ffn.hidden", hidden)
    return layer.linear(f"ffn_down{suffix}", hidden, width)


def scale_parts(x: Tensor, factors: Tensor) -> Tensor:
    """Multiplies each part of a row, such as a head, by its own column of `factors`."""
    return apply("scale_parts", x=x, factors=factors)


def soft_cap(x: Tensor, cap: float) -> Tensor:
    """Returns `cap * tanh(x / cap)`, or x if the cap is 0."""
    return scaled(apply("tanh", x=scaled(x, 1 / cap)), cap) if cap else x
