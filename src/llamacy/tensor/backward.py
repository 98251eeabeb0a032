"""What a gradient rule works with: a forward node, and the gradients so far."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from llamacy import _native
from llamacy.tensor.builder import Builder
from llamacy.tensor.program import Node, numbered


class PendingProduct(NamedTuple):
    """A contribution `a @ b` to a gradient, or `a.T @ b`, that is not yet an op of the graph."""

    a: int
    b: int
    transpose_a: bool = False


class Accumulator:
    """The gradient of each value, summed over the contributions so far.

    One `product` op can add two matrix products to a sum, so a product is held back until a second
    arrives or the gradient is read.
    """

    def __init__(self, builder: Builder, seeds: Mapping[int, int]) -> None:
        self._builder = builder
        self._sums = dict(seeds)
        self._pending: dict[int, PendingProduct] = {}

    def _add_products(self, value: int, *terms: PendingProduct) -> None:
        def inner_size(term: PendingProduct) -> int:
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

    def add(self, value: int, contribution: int | PendingProduct) -> None:
        if not isinstance(contribution, PendingProduct):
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


class Backward:
    """What a gradient rule is given: a forward node, and the gradients of its results."""

    def __init__(
        self, builder: Builder, node: Node, requires_grad: set[int], accumulator: Accumulator
    ) -> None:
        self.builder = builder
        self.node = node
        self.operands = node.operands
        # Indices, such as those of the experts that a token chose, have no gradient.
        self.gradients = [accumulator.get_or_zeros(v) for v in node.results if v in requires_grad]
        self.gradient = self.gradients[0]
        self.accumulator = accumulator
        self._requires_grad = requires_grad

    def requires_grad(self, name: str) -> bool:
        return self.operands.get(name) in self._requires_grad

    def op(self, op: str, /, **given: Any) -> int:
        return self.builder.apply(op, **given)[0]

    def backward_op(self, op: str, /, **given: Any) -> tuple[int, ...]:
        """Adds an op with the gradient, and whatever it shares by name with the forward node."""
        schema = _native.OPS[op]
        forward = self.operands | self.node.attributes
        shared = {k: v for k, v in forward.items() if k in (*schema.operands, *schema.attributes)}
        return self.builder.apply(op, **shared | {"gradient": self.gradient} | given)

    def width(self, name: str) -> int:
        return self.builder.shape(self.operands[name]).cols

    def unbroadcast(self, name: str, gradient: int) -> int:
        """Sums a gradient over its rows, if the operand `name` was one row that was broadcast."""
        if self.builder.shape(gradient) == self.builder.shape(self.operands[name]):
            return gradient
        return self.op("sum_rows", x=gradient, width=self.width(name))
