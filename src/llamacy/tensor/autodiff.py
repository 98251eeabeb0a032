"""Reverse-mode differentiation: a pass that appends to a graph the ops of its gradients."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from llamacy import _native
from llamacy.errors import UnsupportedError
from llamacy.tensor.builder import Builder
from llamacy.tensor.program import ACTIVATION_OPS, Node, numbered


class _PendingProduct(NamedTuple):
    """A contribution `a @ b` to a gradient, or `a.T @ b`, that is not yet an op of the graph."""

    a: int
    b: int
    transpose_a: bool = False


class _Accumulator:
    """The gradient of each value, summed over the contributions so far.

    One `product` op can add two matrix products to a sum, so a product is held back until a second
    arrives or the gradient is read.
    """

    def __init__(self, builder: Builder, seeds: Mapping[int, int]) -> None:
        self._builder = builder
        self._sums = dict(seeds)
        self._pending: dict[int, _PendingProduct] = {}

    def _add_products(self, value: int, *terms: _PendingProduct) -> None:
        def inner_size(term: _PendingProduct) -> int:
            return 0 if term.transpose_a else self._builder.shape(term.a).cols

        # The term with the longer inner dimension goes last, so that its arithmetic hides the
        # cost of writing the result.
        a, b, transpose_a = zip(*sorted(terms, key=inner_size), strict=True)
        given = numbered("a", a) | numbered("b", b) | numbered("transpose_a", transpose_a)
        (self._sums[value],) = self._builder.apply("product", addend=self._sums.get(value), **given)

    def get(self, value: int) -> int | None:
        """Returns the gradient of a value, or None if nothing has contributed to it."""
        if value in self._pending:
            self._add_products(value, self._pending.pop(value))
        return self._sums.get(value)

    def get_or_zeros(self, value: int) -> int:
        gradient = self.get(value)
        if gradient is None:
            (gradient,) = self._builder.apply("scale", x=value, factor=0)
        return gradient

    def pop(self, value: int) -> int | None:
        return None if self.get(value) is None else self._sums.pop(value)

    def add(self, value: int, contribution: int | _PendingProduct) -> None:
        if not isinstance(contribution, _PendingProduct):
            if value in self._sums:
                (contribution,) = self._builder.apply("add", a=self._sums[value], b=contribution)
            self._sums[value] = contribution
        elif contribution.transpose_a:
            # Holding back a weight's gradient would keep its operands alive until the end.
            self._add_products(value, contribution)
        elif value in self._pending:
            self._add_products(value, self._pending.pop(value), contribution)
        else:
            self._pending[value] = contribution


class _Backward:
    """What a gradient rule is given: a forward node, and the gradients of its results."""

    def __init__(
        self, builder: Builder, node: Node, requires_grad: set[int], accumulator: _Accumulator
    ) -> None:
        self.builder = builder
        self.node = node
        self.operands = node.operands
        self.gradients = [accumulator.get_or_zeros(value) for value in node.results]
        self.gradient = self.gradients[0]
        self.accumulator = accumulator
        self._requires_grad = requires_grad

    def requires_grad(self, name: str) -> bool:
        return self.operands.get(name) in self._requires_grad

    def op(self, op: str, /, **given: Any) -> int:
        return self.builder.apply(op, **given)[0]

    def width(self, name: str) -> int:
        return self.builder.shape(self.operands[name]).cols

    def unbroadcast(self, name: str, gradient: int) -> int:
        """Sums a gradient over its rows, if the operand `name` was one row that was broadcast."""
        if self.builder.shape(gradient) == self.builder.shape(self.operands[name]):
            return gradient
        return self.op("sum_rows", x=gradient, width=self.width(name))


# A rule yields operands' names, each with a contribution to that operand's gradient. The ops of
# contributions that nothing needs are dropped later, as unused.
_Contributions: TypeAlias = Iterator[tuple[str, int | _PendingProduct]]


def _linear(back: _Backward) -> _Contributions:
    yield "x", back.op(back.node.op, x=back.gradient, **back.node.attributes)


def _add(back: _Backward) -> _Contributions:
    yield "a", back.gradient
    if back.requires_grad("b"):
        yield "b", back.unbroadcast("b", back.gradient)


def _mul(back: _Backward) -> _Contributions:
    yield "a", back.op("mul", a=back.gradient, b=back.operands["b"])
    if back.requires_grad("b"):
        yield "b", back.unbroadcast("b", back.op("mul", a=back.gradient, b=back.operands["a"]))


def _activation(back: _Backward) -> _Contributions:
    x_gradient = back.op(
        "activation_backward", **back.operands, gradient=back.gradient, activation=back.node.op
    )
    yield "x", x_gradient


def _norm(back: _Backward) -> _Contributions:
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


def _matmul(back: _Backward) -> _Contributions:
    yield "x", _PendingProduct(back.gradient, back.operands["weight_0"])


def _product(back: _Backward) -> _Contributions:
    """Differentiates the products of a forward pass: terms of the form a @ b.T, and no addend."""
    n_terms = len(back.operands) // 2
    forward_attributes = numbered("transpose_b", [True] * n_terms)
    if "addend" in back.operands or back.node.attributes != forward_attributes:
        raise UnsupportedError("there are no gradients of gradients")
    for term in range(n_terms):
        a, b = f"a_{term}", f"b_{term}"
        yield b, _PendingProduct(back.gradient, back.operands[a], transpose_a=True)
        yield a, _PendingProduct(back.gradient, back.operands[b])


def _take_rows(back: _Backward) -> _Contributions:
    # Adding into the gradient so far saves two passes over a table that may be large.
    table, indices = back.operands["table"], back.operands["indices"]
    so_far = back.accumulator.pop(table)
    keep = so_far is not None
    target = so_far if keep else table
    yield "table", back.op("add_rows", table=target, indices=indices, x=back.gradient, keep=keep)


def _split(back: _Backward) -> _Contributions:
    yield "x", back.op("join", **numbered("part", back.gradients))


def _rope(back: _Backward) -> _Contributions:
    negate_sines = back.builder.constant(np.repeat([1.0, -1.0], back.width("table") // 2))
    inverse_table = back.op("mul", a=back.operands["table"], b=negate_sines)
    yield "x", back.op("rope", x=back.gradient, table=inverse_table, **back.node.attributes)


def _attention(back: _Backward) -> _Contributions:
    op = "attention_backward"
    settings = {k: v for k, v in back.node.attributes.items() if k in _native.OPS[op].attributes}
    gradients = back.builder.apply(op, **back.operands, gradient=back.gradient, **settings)
    yield from zip("qkv", gradients, strict=True)


def _cross_entropy(back: _Backward) -> _Contributions:
    yield "logits", back.op("cross_entropy_backward", **back.operands, gradient=back.gradient)


_RULES: dict[str, Callable[[_Backward], _Contributions]] = {
    **dict.fromkeys(("copy", "scale"), _linear),
    **dict.fromkeys(ACTIVATION_OPS, _activation),
    **dict.fromkeys(("rms_norm", "layer_norm"), _norm),
    "add": _add,
    "mul": _mul,
    "matmul": _matmul,
    "product": _product,
    "take_rows": _take_rows,
    "split": _split,
    "rope": _rope,
    "attention": _attention,
    "cross_entropy": _cross_entropy,
}


def differentiate(
    builder: Builder, seeds: Mapping[int, int], variables: Sequence[int]
) -> list[int]:
    """Appends the backward ops, and returns the value that holds each variable's gradient.

    `seeds` maps some values to the gradient of the objective with respect to each.
    """
    program, nodes = builder.program, list(builder.program.nodes)
    accumulator = _Accumulator(builder, seeds)
    requires_grad = set(variables)
    for node in nodes:
        if not requires_grad.isdisjoint(node.operands.values()):
            requires_grad.update(node.results)
    program.n_forward = program.n_forward or len(nodes)
    for node in reversed(nodes):
        if requires_grad.isdisjoint(node.operands.values()):
            continue
        if all(accumulator.get(value) is None for value in node.results):
            continue
        if node.op not in _RULES:
            raise UnsupportedError(f"the op {node.op} has no gradient")
        back = _Backward(builder, node, requires_grad, accumulator)
        for name, contribution in _RULES[node.op](back):
            if node.operands[name] in requires_grad:
                accumulator.add(node.operands[name], contribution)
    return [accumulator.get_or_zeros(variable) for variable in variables]
