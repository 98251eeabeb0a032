"""Reverse-mode differentiation: a pass that appends to a graph the ops of its gradients."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from llamacy import _native
from llamacy.errors import UnsupportedError
from llamacy.tensor.builder import Builder
from llamacy.tensor.program import ACTIVATION_OPS, Node, numbered


class _Term(NamedTuple):
    """A product that has not been added to the graph yet."""

    a: int
    b: int
    transpose_a: bool = False


class _Totals:
    """Each value's gradient so far. A product waits for another, as one op adds two to a total."""

    def __init__(self, builder: Builder, seeds: Mapping[int, int]) -> None:
        self._builder = builder
        self._sums = dict(seeds)
        self._waiting: dict[int, _Term] = {}

    def _add_terms(self, value: int, *terms: _Term) -> None:
        def depth(term: _Term) -> int:
            return 0 if term.transpose_a else self._builder.shape(term.a).cols

        # A deep term goes last, to hide the writing of the result.
        a, b, transpose_a = zip(*sorted(terms, key=depth), strict=True)
        given = numbered("a", a) | numbered("b", b) | numbered("transpose_a", transpose_a)
        (self._sums[value],) = self._builder.apply("product", addend=self._sums.get(value), **given)

    def get(self, value: int) -> int | None:
        if value in self._waiting:
            self._add_terms(value, self._waiting.pop(value))
        return self._sums.get(value)

    def get_or_zeros(self, value: int) -> int:
        return self.get(value) or self._builder.apply("scale", x=value, factor=0)[0]

    def take(self, value: int) -> int | None:
        return self.get(value) and self._sums.pop(value)

    def add(self, value: int, share: int | _Term) -> None:
        if not isinstance(share, _Term):
            if value in self._sums:
                (share,) = self._builder.apply("add", a=self._sums[value], b=share)
            self._sums[value] = share
        elif share.transpose_a:
            # A weight's gradient does not wait: it would keep its operands to the end.
            self._add_terms(value, share)
        elif value in self._waiting:
            self._add_terms(value, self._waiting.pop(value), share)
        else:
            self._waiting[value] = share


class _Backward:
    """A forward node, with the gradients of its results."""

    def __init__(self, builder: Builder, node: Node, wanted: set[int], totals: _Totals) -> None:
        self.builder = builder
        self.node = node
        self.operands = node.operands
        self.gradients = [totals.get_or_zeros(value) for value in node.results]
        self.gradient = self.gradients[0]
        self.totals = totals
        self._wanted = wanted

    def wants(self, name: str) -> bool:
        return self.operands.get(name) in self._wanted

    def op(self, op: str, /, **given: Any) -> int:
        return self.builder.apply(op, **given)[0]

    def width(self, name: str) -> int:
        return self.builder.shape(self.operands[name]).cols

    def summed_for(self, name: str, gradient: int) -> int:
        """Sums a gradient over its rows, if the operand was one row that served them all."""
        if self.builder.shape(gradient) == self.builder.shape(self.operands[name]):
            return gradient
        return self.op("sum_rows", x=gradient, width=self.width(name))


# A rule gives operands' names, each with its share of the gradient. Shares that nothing wants are
# dropped later, as unused.
_Shares: TypeAlias = Iterator[tuple[str, int | _Term]]


def _linear(s: _Backward) -> _Shares:
    yield "x", s.op(s.node.op, x=s.gradient, **s.node.attributes)


def _add(s: _Backward) -> _Shares:
    yield "a", s.gradient
    if s.wants("b"):
        yield "b", s.summed_for("b", s.gradient)


def _mul(s: _Backward) -> _Shares:
    yield "a", s.op("mul", a=s.gradient, b=s.operands["b"])
    if s.wants("b"):
        yield "b", s.summed_for("b", s.op("mul", a=s.gradient, b=s.operands["a"]))


def _activation(s: _Backward) -> _Shares:
    yield "x", s.op("activation_backward", **s.operands, gradient=s.gradient, activation=s.node.op)


def _norm(s: _Backward) -> _Shares:
    x, weight, settings = s.operands["x"], s.operands["weight"], s.node.attributes
    centered = s.node.op == "layer_norm"
    yield (
        "x",
        s.op(
            "norm_backward", x=x, weight=weight, gradient=s.gradient, centered=centered, **settings
        ),
    )
    if s.wants("weight"):
        ones = s.builder.constant(np.ones(s.width("weight")))
        unweighted = s.op(s.node.op, x=x, weight=ones, **settings)
        yield "weight", s.summed_for("weight", s.op("mul", a=s.gradient, b=unweighted))
    if s.wants("bias"):
        yield "bias", s.summed_for("bias", s.gradient)


def _matmul(s: _Backward) -> _Shares:
    yield "x", _Term(s.gradient, s.operands["weight_0"])


def _product(s: _Backward) -> _Shares:
    """Takes only what a forward pass has: terms of the form a @ b.T, and no addend."""
    n_terms = len(s.operands) // 2
    if "addend" in s.operands or s.node.attributes != numbered("transpose_b", [True] * n_terms):
        raise UnsupportedError("there are no gradients of gradients")
    for term in range(n_terms):
        a, b = f"a_{term}", f"b_{term}"
        yield b, _Term(s.gradient, s.operands[a], transpose_a=True)
        yield a, _Term(s.gradient, s.operands[b])


def _take_rows(s: _Backward) -> _Shares:
    # Adding to the total here saves two passes over a table that may be large.
    table, indices = s.operands["table"], s.operands["indices"]
    total = s.totals.take(table)
    yield (
        "table",
        s.op("add_rows", table=total or table, indices=indices, x=s.gradient, keep=bool(total)),
    )


def _split(s: _Backward) -> _Shares:
    yield "x", s.op("join", **numbered("part", s.gradients))


def _rope(s: _Backward) -> _Shares:
    negate_sines = s.builder.constant(np.repeat([1.0, -1.0], s.width("table") // 2))
    backwards = s.op("mul", a=s.operands["table"], b=negate_sines)
    yield "x", s.op("rope", x=s.gradient, table=backwards, **s.node.attributes)


def _attention(s: _Backward) -> _Shares:
    op = "attention_backward"
    settings = {k: v for k, v in s.node.attributes.items() if k in _native.OPS[op].attributes}
    gradients = s.builder.apply(op, **s.operands, gradient=s.gradient, **settings)
    yield from zip("qkv", gradients, strict=True)


def _cross_entropy(s: _Backward) -> _Shares:
    yield "logits", s.op("cross_entropy_backward", **s.operands, gradient=s.gradient)


_RULES: dict[str, Callable[[_Backward], _Shares]] = {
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
    """Returns the gradient of an objective for each variable.

    `seeds` maps some values to the gradient of the objective with respect to each.
    """
    program, nodes = builder.program, list(builder.program.nodes)
    totals = _Totals(builder, seeds)
    wanted = set(variables)
    for node in nodes:
        if not wanted.isdisjoint(node.operands.values()):
            wanted.update(node.results)
    program.n_forward = program.n_forward or len(nodes)
    for node in reversed(nodes):
        if wanted.isdisjoint(node.operands.values()) or not any(map(totals.get, node.results)):
            continue
        if node.op not in _RULES:
            raise UnsupportedError(f"the op {node.op} has no gradient")
        for name, share in _RULES[node.op](_Backward(builder, node, wanted, totals)):
            if node.operands[name] in wanted:
                totals.add(node.operands[name], share)
    return [totals.get_or_zeros(variable) for variable in variables]
