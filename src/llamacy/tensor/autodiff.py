"""Reverse-mode differentiation: a pass that appends to a graph the ops of its gradients."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from llamacy.errors import UnsupportedError
from llamacy.tensor.program import ACTIVATIONS, Node

if TYPE_CHECKING:
    from llamacy.tensor.graph import Graph, Tensor


class _Term(NamedTuple):
    """A product that has not been added to the graph yet."""

    a: "Tensor"
    b: "Tensor"
    turn_a: bool = False


class _Totals:
    """Each value's gradient so far. A product waits for another, as one op adds two to a total."""

    def __init__(self, seeds: Iterable[tuple["Tensor", "Tensor"]]) -> None:
        self._sums = {tensor.value: seed for tensor, seed in seeds}
        self._waiting: dict[int, _Term] = {}

    def _add_terms(self, value: int, *terms: _Term) -> None:
        # A long term goes last, to hide the writing of the result.
        ordered = sorted(terms, key=lambda term: 0 if term.turn_a else term.a.shape[1])
        operands = [factor for term in ordered for factor in term[:2]]
        turns = tuple(turn for term in ordered for turn in (term.turn_a, False))
        self._sums[value] = terms[0].a.graph._apply(
            "product", (self._sums.get(value), *operands), turns
        )

    def get(self, value: int) -> "Tensor | None":
        if value in self._waiting:
            self._add_terms(value, self._waiting.pop(value))
        return self._sums.get(value)

    def take(self, value: int) -> "Tensor | None":
        return self.get(value) and self._sums.pop(value)

    def add(self, value: int, share: "Tensor | _Term") -> None:
        if not isinstance(share, _Term):
            self._sums[value] = self._sums[value] + share if value in self._sums else share
        elif share.turn_a:
            # A weight's gradient does not wait: it would keep its operands to the end.
            self._add_terms(value, share)
        elif value in self._waiting:
            self._add_terms(value, self._waiting.pop(value), share)
        else:
            self._waiting[value] = share


class _Step(NamedTuple):
    """A node, with the gradients of its results."""

    graph: "Graph"
    node: Node
    incoming: list["Tensor"]
    wanted: set[int | None]
    totals: _Totals

    def operand(self, index: int) -> "Tensor":
        value = self.node.operands[index]
        assert value is not None
        return self.graph._tensor(value)

    def wants(self, index: int) -> bool:
        return index < len(self.node.operands) and self.node.operands[index] in self.wanted

    def op(self, name: str, *operands: "Tensor", params: tuple[float, ...] = ()) -> "Tensor":
        return self.graph._apply(name, operands, params)

    def summed_for(self, index: int, gradient: "Tensor") -> "Tensor":
        """For an operand that may have served every row."""
        shape = self.operand(index).shape
        return (
            gradient
            if gradient.shape == shape
            else self.op("sum_rows", gradient, params=(shape[1],))
        )


# Gives each wanted operand's index and its share of the gradient. Others are dropped as unused.
_Shares: TypeAlias = Iterator[tuple[int, "Tensor | _Term"]]


def _zeros_like(x: "Tensor") -> "Tensor":
    return x.graph._apply("scale", (x,), (0,))


def _linear(s: _Step) -> _Shares:
    yield 0, s.op(s.node.op, s.incoming[0], params=s.node.params)


def _add(s: _Step) -> _Shares:
    yield 0, s.incoming[0]
    if s.wants(1):
        yield 1, s.summed_for(1, s.incoming[0])


def _mul(s: _Step) -> _Shares:
    yield 0, s.incoming[0] * s.operand(1)
    if s.wants(1):
        yield 1, s.summed_for(1, s.incoming[0] * s.operand(0))


def _activation(s: _Step) -> _Shares:
    kind = ACTIVATIONS.index(s.node.op)
    yield 0, s.op("activation_backward", s.operand(0), s.incoming[0], params=(kind,))


def _norm(s: _Step) -> _Shares:
    x, weight, (gradient,) = s.operand(0), s.operand(1), s.incoming
    params = (s.node.params[0], s.node.op == "layer_norm")
    yield 0, s.op("norm_backward", x, weight, gradient, params=params)
    if s.wants(1):
        unweighted = s.op(
            s.node.op, x, s.graph.constant(np.ones(weight.shape[1])), params=s.node.params
        )
        yield 1, s.summed_for(1, gradient * unweighted)
    if s.wants(2):
        yield 2, s.summed_for(2, gradient)


def _matmul(s: _Step) -> _Shares:
    yield 0, _Term(s.incoming[0], s.operand(3))


def _product(s: _Step) -> _Shares:
    if s.node.operands[0] is not None or s.node.params not in ((0, 1), (0, 1, 0, 1)):
        raise UnsupportedError("there are no gradients of gradients")
    for x in range(1, len(s.node.operands), 2):
        yield x + 1, _Term(s.incoming[0], s.operand(x), True)
        yield x, _Term(s.incoming[0], s.operand(x + 1))


def _take_rows(s: _Step) -> _Shares:
    # Adding to the total here saves two passes over a table that may be large.
    table = s.operand(0)
    total = s.totals.take(table.value)
    yield (
        0,
        s.op("add_rows", total or table, s.operand(1), s.incoming[0], params=(total is not None,)),
    )


def _split(s: _Step) -> _Shares:
    yield 0, s.op("join", *s.incoming)


def _rope(s: _Step) -> _Shares:
    table = s.operand(1)
    backwards = table * s.graph.constant(np.repeat([1.0, -1.0], table.shape[1] // 2))
    yield 0, s.op("rope", s.incoming[0], backwards, params=s.node.params)


def _attention(s: _Step) -> _Shares:
    operands = (*map(s.operand, range(3)), s.incoming[0])
    yield from enumerate(s.graph._apply_all("attention_backward", operands, s.node.params))


def _cross_entropy(s: _Step) -> _Shares:
    yield 0, s.op("cross_entropy_backward", s.operand(0), s.operand(1), s.incoming[0])


_RULES: dict[str, Callable[[_Step], _Shares]] = {
    **dict.fromkeys(("copy", "scale"), _linear),
    **dict.fromkeys(ACTIVATIONS[1:], _activation),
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
    graph: "Graph", seeds: Iterable[tuple["Tensor", "Tensor"]], variables: Sequence["Tensor"]
) -> list["Tensor"]:
    """`seeds` are some tensors, each with the gradient of the objective with respect to it."""
    program, nodes = graph._program, list(graph._program.nodes)
    totals = _Totals(seeds)
    wanted: set[int | None] = {variable.value for variable in variables}
    for node in nodes:
        if wanted.intersection(node.operands):
            wanted.update(node.results)
    program.n_forward = program.n_forward or len(nodes)
    for node in reversed(nodes):
        if not wanted.intersection(node.operands) or not any(map(totals.get, node.results)):
            continue
        if node.op not in _RULES:
            raise UnsupportedError(f"the op {node.op} has no gradient")
        incoming = [
            totals.get(value) or _zeros_like(graph._tensor(value)) for value in node.results
        ]
        for index, share in _RULES[node.op](_Step(graph, node, incoming, wanted, totals)):
            if (value := node.operands[index]) is not None and value in wanted:
                totals.add(value, share)
    return [totals.get(variable.value) or _zeros_like(variable) for variable in variables]
