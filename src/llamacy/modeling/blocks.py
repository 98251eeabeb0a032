"""The blocks that several families share, each with the settings that it reads."""

from dataclasses import dataclass

import numpy as np

from llamacy import _native
from llamacy._support.settings import Settings
from llamacy.errors import ModelFileError, UnsupportedError
from llamacy.modeling.tracer import Layer, scaled
from llamacy.tensor import Tensor
from llamacy.tensor.graph import apply, apply_all
from llamacy.tensor.program import numbered


def rms_epsilon(settings: Settings) -> float:
    return settings.number("attention.layer_norm_rms_epsilon", zero=True)


def layer_norm_epsilon(settings: Settings) -> float:
    return settings.number("attention.layer_norm_epsilon", zero=True)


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


@dataclass(frozen=True)
class Heads:
    """The attention heads of a layer. Each of the `n_kv` key heads serves some of the `n_q`."""

    n_q: int
    n_kv: int
    size: int

    @classmethod
    def read(cls, settings: Settings) -> "Heads":
        n_q = settings.integer("attention.head_count", most=_native.MAX_HEADS)
        n_kv = settings.integer("attention.head_count_kv", n_q)
        usual_size = settings.integer("embedding_length") // n_q
        size = settings.integer("attention.key_length", usual_size, most=_native.MAX_HEAD_SIZE)
        if n_q % n_kv:
            raise ModelFileError(f"{n_q} heads cannot share {n_kv} key heads evenly")
        if settings.integer("attention.value_length", size) != size:
            raise UnsupportedError("keys and values of different lengths are not supported")
        return cls(n_q, n_kv, size)


def split(x: Tensor, *widths: int) -> list[Tensor]:
    """Cuts the columns of x into two or three parts."""
    return apply_all("split", x=x, **numbered("width", widths))


def qkv(layer: Layer, x: Tensor, heads: Heads) -> list[Tensor]:
    """Returns q, `[n_tokens, n_q * size]`, and k and v, `[n_tokens, n_kv * size]`.

    The file has attn_q, attn_k and attn_v; or attn_qkv, which is all of q's rows, then k's and v's.
    """
    widths = [count * heads.size for count in (heads.n_q, heads.n_kv, heads.n_kv)]
    if layer.has("attn_qkv.weight"):
        return split(layer.linear("attn_qkv", x, sum(widths)), *widths)
    return [layer.linear(f"attn_{part}", x, n) for part, n in zip("qkv", widths, strict=True)]


def ffn(layer: Layer, x: Tensor, n_ff: int, activation: str) -> Tensor:
    """Returns `ffn_down(activation(ffn_up(x)))`, in the shape of x.

    The activation is "silu", "gelu" (the exact one), "gelu_tanh", "relu" or "tanh".
    """
    hidden = apply(activation, x=layer.linear("ffn_up", x, n_ff))  # [n_tokens, n_ff]
    return layer.linear("ffn_down", hidden, x.shape[1])


def gated_ffn(layer: Layer, x: Tensor, n_ff: int, activation: str) -> Tensor:
    """Returns `ffn_down(activation(ffn_gate(x)) * ffn_up(x))`, in the shape of x."""
    gate = apply(activation, x=layer.linear("ffn_gate", x, n_ff))  # [n_tokens, n_ff]
    return layer.linear("ffn_down", gate * layer.linear("ffn_up", x, n_ff), x.shape[1])


@dataclass(frozen=True)
class Experts:
    """A mixture of `count` gated feed-forward layers, of which each token uses `n_used`."""

    count: int
    n_used: int
    n_ff: int
    normalize: bool  # whether the shares of the chosen experts add up to 1

    @classmethod
    def read(cls, settings: Settings, usual_n_ff: int) -> "Experts":
        count = settings.integer("expert_count", most=_native.MAX_EXPERTS)
        return cls(
            count=count,
            n_used=settings.integer("expert_used_count", most=count),
            n_ff=settings.integer("expert_feed_forward_length", usual_n_ff),
            normalize=settings.flag("expert_weights_norm", True),
        )


def expert_ffn(layer: Layer, x: Tensor, experts: Experts, activation: str) -> Tensor:
    """Returns the weighted sum of each token's chosen experts, in the shape of x."""
    count, n_ff, n_embd = experts.count, experts.n_ff, x.shape[1]
    scores = layer.linear("ffn_gate_inp", x, count)  # [n_tokens, count]
    chosen, shares = apply_all(  # [n_tokens, n_used]
        "route", scores=scores, n_used=experts.n_used, normalize=experts.normalize
    )
    return apply(
        "expert_ffn",
        x=x,
        experts=chosen,
        shares=shares,
        gate=layer.weight("ffn_gate_exps.weight", count, n_ff, n_embd),
        up=layer.weight("ffn_up_exps.weight", count, n_ff, n_embd),
        down=layer.weight("ffn_down_exps.weight", count, n_embd, n_ff),
        activation=activation,
    )


def soft_cap(x: Tensor, cap: float) -> Tensor:
    """Returns `cap * tanh(x / cap)`, or x if the cap is 0."""
    return scaled(apply("tanh", x=scaled(x, 1 / cap)), cap) if cap else x
