"""The gradient of each op, as further ops."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from llamacy.errors import UnsupportedError
from llamacy.tensor.backward import Backward, PendingProduct
from llamacy.tensor.program import ACTIVATION_OPS, numbered

# A rule yields operands' names, each with a contribution to that operand's gradient. The ops of
# contributions that nothing needs are dropped later, as unused.
_Contributions: TypeAlias = Iterator[tuple[str, int | PendingProduct]]


def _linear(back: Backward) -> _Contributions:
    yield "x", back.op(back.node.op, x=back.gradient, **back.node.attributes)


def _add(back: Backward) -> _Contributions:
    yield "a", back.gradient
    if back.requires_grad("b"):
        yield "b", back.unbroadcast("b", back.gradient)


def _mul(back: Backward) -> _Contributions:
    yield "a", back.op("mul", a=back.gradient, b=back.operands["b"])
    if back.requires_grad("b"):
        yield "b", back.unbroadcast("b", back.op("mul", a=back.gradient, b=back.operands["a"]))


def _activation(back: Backward) -> _Contributions:
    x_gradient = back.op(
        "activation_backward", **back.operands, gradient=back.gradient, activation=back.node.op
    )
    yield "x", x_gradient


def _norm(back: Backward) -> _Contributions:
    x, weight, settings = back.operands["x"], back.operands["weight"], back.node.attributes
    centered = back.node.op == "layer_norm"
    x_gradient = back.op(
        "norm_backward", x=x, weight=weight, gradient=back.gradient, centered=centered, **settings
    )
    yield "x", x_gradient
    if back.requires_grad("weight"):
        ones = back.builder.constant(np.ones(back.width("weight")))
        unweighted = back.op(back.node.op, x=x, weight=ones, **settings)
        yield "weight", back.unbroadcast("weight", back.op("mul", a=back.gradient, b=unweighted))
    if back.requires_grad("bias"):
        yield "bias", back.unbroadcast("bias", back.gradient)


def _matmul(back: Backward) -> _Contributions:
    yield "x", PendingProduct(back.gradient, back.operands["weight_0"])


def _product(back: Backward) -> _Contributions:
    """Differentiates the products of a forward pass: terms of the form a @ b.T, and no addend."""
    n_terms = len(back.operands) // 2
    forward_attributes = numbered("transpose_b", [True] * n_terms)
    if "addend" in back.operands or back.node.attributes != forward_attributes:
        raise UnsupportedError("there are no gradients of gradients")
    for term in range(n_terms):
        a, b = f"a_{term}", f"b_{term}"
        yield b, PendingProduct(back.gradient, back.operands[a], transpose_a=True)
        yield a, PendingProduct(back.gradient, back.operands[b])


def _take_rows(back: Backward) -> _Contributions:
    # Adding into the gradient so far saves two passes over a table that may be large.
    table, indices = back.operands["table"], back.operands["indices"]
    so_far = back.accumulator.pop(table)
    keep = so_far is not None
    target = so_far if keep else table
    yield "table", back.op("add_rows", table=target, indices=indices, x=back.gradient, keep=keep)


def _split(back: Backward) -> _Contributions:
    yield "x", back.op("join", **numbered("part", back.gradients))


def _rope(back: Backward) -> _Contributions:
    negate_sines = back.builder.constant(np.repeat([1.0, -1.0], back.width("table") // 2))
    inverse_table = back.op("mul", a=back.operands["table"], b=negate_sines)
    yield "x", back.op("rope", x=back.gradient, table=inverse_table, **back.node.attributes)


def _attention(back: Backward) -> _Contributions:
    q, k, v = back.backward_op("attention_backward")
    if "sinks" in back.operands:
        widths = numbered("width", (back.width("q"), back.width("sinks")))
        q, sinks = back.builder.apply("split", x=q, **widths)
        yield "sinks", back.op("sum_rows", x=sinks, width=back.width("sinks"))
    yield from zip("qkv", (q, k, v), strict=True)


def _take_columns(back: Backward) -> _Contributions:
    yield "x", back.op("spread_columns", x=back.gradient, **back.node.attributes)


def _scale_parts(back: Backward) -> _Contributions:
    yield "x", back.op("scale_parts", x=back.gradient, factors=back.operands["factors"])
    width = back.width("x") // back.width("factors")
    dots = back.op("dot_parts", a=back.gradient, b=back.operands["x"], width=width)
    yield "factors", back.unbroadcast("factors", dots)


def _clamped_swiglu(back: Backward) -> _Contributions:
    yield from zip(("gate", "up"), back.backward_op("clamped_swiglu_backward"), strict=True)


def _route(back: Backward) -> _Contributions:
    experts, shares = back.node.results
    by_sigmoid = back.node.op == "sigmoid_route"
    (scores,) = back.backward_op(
        "route_backward", experts=experts, shares=shares, by_sigmoid=by_sigmoid
    )
    yield "scores", scores


def _expert_product(back: Backward) -> _Contributions:
    stack, width = back.builder.shape(back.operands["weight"]), back.node.attributes["width"]
    by_choice = back.op(
        "expert_product", **back.operands | {"x": back.gradient}, width=width, backward=True
    )
    is_shared = back.builder.shape(by_choice).cols != back.width("x")
    yield "x", back.op("sum_parts", x=by_choice, width=stack.cols) if is_shared else by_choice
    if back.requires_grad("weight"):
        sizes = {"n_experts": stack.rows // width, "n_inputs": stack.cols}
        yield "weight", back.backward_op("expert_gradient", **sizes)[0]


def _take_by_expert(back: Backward) -> _Contributions:
    yield "table", back.backward_op("add_by_expert")[0]


def _mix_experts(back: Backward) -> _Contributions:
    if "scales" not in back.operands:
        yield from zip(("x", "shares"), back.backward_op("mix_experts_backward"), strict=True)
        return
    shares = back.operands["shares"]
    lookup = {"table": back.operands["scales"], "experts": back.operands["experts"], "width": 1}
    scales = back.op("take_by_expert", **lookup)
    x, scaled = back.backward_op("mix_experts_backward", shares=back.op("mul", a=shares, b=scales))
    yield "x", x
    yield "shares", back.op("mul", a=scaled, b=scales)
    yield "scales", back.op("add_by_expert", **lookup, gradient=back.op("mul", a=scaled, b=shares))


def _causal_conv(back: Backward) -> _Contributions:
    gradient, attributes = back.gradient, back.node.attributes
    if (activation := attributes.get("activation", "identity")) != "identity":
        before = back.op("causal_conv", **back.operands, **attributes | {"activation": "identity"})
        gradient = back.op(
            "activation_backward", x=before, gradient=gradient, activation=activation
        )
    gradients = back.backward_op("causal_conv_backward", gradient=gradient)
    yield from zip(("x", "weight"), gradients, strict=True)
    if back.requires_grad("bias"):
        yield "bias", back.op("sum_rows", x=gradient, width=back.width("bias"))


def _recurrence(back: Backward) -> _Contributions:
    x, by_head = back.backward_op(f"{back.node.op}_backward", out=back.node.results[0])
    n_heads = back.width("steps")
    steps, log_decay, third = back.builder.apply(
        "split", x=by_head, **numbered("width", [n_heads] * 3)
    )
    yield "x", x
    yield "steps", steps
    yield "step_bias", back.op("sum_rows", x=steps, width=n_heads)
    yield "log_decay", back.op("sum_rows", x=log_decay, width=n_heads)
    if "rates" in back.operands:
        yield "rates", third
    else:
        yield "skip", back.op("sum_rows", x=third, width=n_heads)


def _cross_entropy(back: Backward) -> _Contributions:
    yield "logits", back.op("cross_entropy_backward", **back.operands, gradient=back.gradient)


RULES: dict[str, Callable[[Backward], _Contributions]] = {
    **dict.fromkeys(("copy", "scale"), _linear),
    **dict.fromkeys(ACTIVATION_OPS, _activation),
    **dict.fromkeys(("rms_norm", "layer_norm"), _norm),
    **dict.fromkeys(("route", "sigmoid_route"), _route),
    **dict.fromkeys(("delta_rule", "selective_scan"), _recurrence),
    "add": _add,
    "mul": _mul,
    "matmul": _matmul,
    "product": _product,
    "take_rows": _take_rows,
    "split": _split,
    "rope": _rope,
    "attention": _attention,
    "take_columns": _take_columns,
    "scale_parts": _scale_parts,
    "clamped_swiglu": _clamped_swiglu,
    "expert_product": _expert_product,
    "take_by_expert": _take_by_expert,
    "mix_experts": _mix_experts,
    "causal_conv": _causal_conv,
    "cross_entropy": _cross_entropy,
}
