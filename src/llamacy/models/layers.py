"""The layers that architectures are made of."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from llamacy import tensor as lt
from llamacy.models.dimensions import MAX_LAYERS
from llamacy.models.network import Network, Rope
from llamacy.models.rope import rope_frequencies
from llamacy.tensor import Tensor

# From a layer's number and its input.
Sublayer: TypeAlias = Callable[[int, Tensor], Tensor]

MAX_EXPERTS = 4096


def rope(net: Network, *, interleaved: bool = False, unscaled_base: float | None = None) -> Rope:
    frequencies, magnitude = rope_frequencies(net.settings, net.size.head_size, unscaled_base)
    name = "rope_freqs.weight" if net.has("rope_freqs.weight") else None
    if net.has("rope_factors_long.weight") or net.settings.raw("rope.scaling.type") == "longrope":
        names = ("rope_factors_short.weight", "rope_factors_long.weight")
        name = names[net.long_rope]
        net.weight(names[not net.long_rope], len(frequencies))
        if not net.long_rope:
            net.n_positions = net.settings.integer("rope.scaling.original_context_length")
    divisors = net.weight(name, len(frequencies)) if name else None
    operands = net.indices("positions"), net.graph.constant(frequencies), divisors
    return Rope(
        net.op("rope_table", *operands, params=(magnitude,)), interleaved, frequencies, name
    )


def windows(net: Network, *, period: int = 0, default: int = 0) -> list[int]:
    """Each layer's, or 0. The last layer of each `period` has none."""
    width = net.settings.integer("attention.sliding_window", default, least=0)
    key, n_layer = "attention.sliding_window_pattern", net.size.n_layer
    if isinstance(net.settings.raw(key), np.ndarray):
        return [width if windowed else 0 for windowed in net.settings.numbers(key, n_layer)]
    period = net.settings.integer(key, period, least=0) or MAX_LAYERS + 1
    return [width if (layer + 1) % period else 0 for layer in range(n_layer)]


def split(net: Network, x: Tensor, *widths: int) -> list[Tensor]:
    return net.graph._apply_all("split", (x,), widths)


def attention(
    net: Network,
    layer: int,
    x: Tensor,
    rope: Rope | None = None,
    *,
    window: int = 0,
    head_norms: bool = False,
    scale: float | None = None,
    cap: float = 0,
    bias: Tensor | None = None,
    stack: str = "",
) -> Tensor:
    """The heads' results, before the output projection."""
    size, name = net.size, f"{stack}blk.{layer}.attn"
    widths = [heads * size.head_size for heads in (size.n_head, size.n_kv_head, size.n_kv_head)]
    if net.has(f"{name}_qkv.weight"):
        q, k, v = split(net, net.linear(f"{name}_qkv", x, sum(widths)), *widths)
    else:
        q, k, v = (net.linear(f"{name}_{p}", x, n) for p, n in zip("qkv", widths, strict=True))
    if head_norms:
        q = net.norm(f"{name}_q_norm", q, size.head_size)
        k = net.norm(f"{name}_k_norm", k, size.head_size)
    heads = (size.head_size, bool(rope and rope.interleaved))
    if rope:
        net.ropes[layer] = rope
        q, k = (net.op("rope", each, rope.table, params=heads) for each in (q, k))
    scale = scale or 1 / math.sqrt(size.head_size)
    params = (*heads, layer, scale, window, cap)
    return net.op("attention", q, k, v, *((None, bias) if bias else ()), params=params)


def feed_forward(net: Network, block: str, x: Tensor, activation: str, *, gated: bool) -> Tensor:
    n_ff = net.size.n_ff
    hidden = net.op(activation, net.linear(f"{block}.ffn_{'gate' if gated else 'up'}", x, n_ff))
    if gated:
        hidden = hidden * net.linear(f"{block}.ffn_up", x, n_ff)
    return net.linear(f"{block}.ffn_down", hidden, net.size.n_embd)


def swiglu(net: Network) -> Sublayer:
    return lambda layer, x: feed_forward(net, f"blk.{layer}", x, "silu", gated=True)


def experts(net: Network, layer: int, x: Tensor) -> Tensor:
    count = net.settings.integer("expert_count", most=MAX_EXPERTS)
    n_used = net.settings.integer("expert_used_count", most=count)
    n_ff, name = (
        net.settings.integer("expert_feed_forward_length", net.size.n_ff),
        f"blk.{layer}.ffn",
    )
    return net.op(
        "experts",
        x,
        net.linear(f"{name}_gate_inp", x, count),
        net.weight(f"{name}_gate_exps.weight", count, n_ff, net.size.n_embd),
        net.weight(f"{name}_up_exps.weight", count, n_ff, net.size.n_embd),
        net.weight(f"{name}_down_exps.weight", count, net.size.n_embd, n_ff),
        params=(n_used, net.settings.flag("expert_weights_norm", True)),
    )


def decoder_layers(
    net: Network,
    x: Tensor,
    attend: Sublayer,
    feed: Sublayer,
    finish: Callable[[int, str, Tensor], Tensor] = lambda layer, part, x: x,
) -> Tensor:
    """With a norm before each part. `finish` changes what "attn" and "ffn" add to the residual."""
    x = net.mark("embed", x)
    for layer in range(net.size.n_layer):
        heads = attend(layer, net.norm(f"blk.{layer}.attn_norm", x))
        if layer == net.size.n_layer - 1:
            x, heads = net.wanted(x), net.wanted(heads)
        attended = net.linear(f"blk.{layer}.attn_output", heads, net.size.n_embd)
        x = x + net.mark(f"layer.{layer}.attn", finish(layer, "attn", attended))
        fed = finish(layer, "ffn", feed(layer, net.norm(f"blk.{layer}.ffn_norm", x)))
        x = net.layer_output(layer, x + net.mark(f"layer.{layer}.ffn", fed))
    return x


def encoder_layers(net: Network, x: Tensor, attend: Sublayer, feed: Sublayer) -> Tensor:
    """With token types, and a norm after each part, as in BERT."""
    if net.has("token_types.weight"):
        net.n_token_types = net.rows_of("token_types.weight")
        table = net.weight("token_types.weight", net.n_token_types, net.size.n_embd)
        x = x + lt.take_rows(table, net.indices("token_types"))
    x = net.mark("embed", net.norm("token_embd_norm", x))
    for layer in range(net.size.n_layer):
        attended = net.linear(f"blk.{layer}.attn_output", attend(layer, x), net.size.n_embd)
        x = net.norm(f"blk.{layer}.attn_output_norm", x + net.mark(f"layer.{layer}.attn", attended))
        x = x + net.mark(f"layer.{layer}.ffn", feed(layer, x))
        x = net.layer_output(layer, net.norm(f"blk.{layer}.layer_output_norm", x))
    return x
