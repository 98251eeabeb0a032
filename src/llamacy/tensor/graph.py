"""Graphs and their tensors, as users see them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from llamacy._support.resource import Resource, handle_of
from llamacy.gguf import types
from llamacy.gguf.array import QuantizedArray
from llamacy.tensor.autodiff import differentiate
from llamacy.tensor.builder import Builder, Rows


@dataclass(frozen=True, eq=False)
class Tensor:
    """A matrix in a graph, which has no contents until the graph runs.

    Graphs and ops make these. `graph` is the one that it belongs to, and `value` its number there.
    """

    graph: "Graph"
    value: int

    @property
    def shape(self) -> tuple[Rows, int]:
        """The rows and columns. The row count is None or a name where an input left it open."""
        builder = handle_of(self.graph)
        _, _, rows, cols = builder.shape(self.value)
        return builder.symbols[-1 - rows] if rows < 0 else rows, cols

    def __add__(self, other: "Tensor") -> "Tensor":
        return apply("add", a=self, b=_checked(other))

    def __mul__(self, other: "Tensor") -> "Tensor":
        return apply("mul", a=self, b=_checked(other))

    def __repr__(self) -> str:
        return f"<llamacy Tensor: {'closed' if self.graph.closed else self.shape}>"


def _checked(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a tensor of the graph, not {type(tensor).__name__}")
    return tensor


def _value_in(graph: "Graph", tensor: Tensor) -> int:
    if _checked(tensor).graph is not graph:
        raise ValueError("the tensor belongs to another graph")
    return tensor.value


def apply_all(op: str, /, **given: Any) -> list[Tensor]:
    """Adds an op to the graph of its operands, and returns its results.

    Operands and attributes have the names that csrc/graph/schema.def gives them.
    """
    tensors = {name: each for name, each in given.items() if isinstance(each, Tensor)}
    graph = next(iter(tensors.values())).graph
    for name, tensor in tensors.items():
        given[name] = _value_in(graph, tensor)
    return [Tensor(graph, value) for value in handle_of(graph).apply(op, **given)]


def apply(op: str, /, **given: Any) -> Tensor:
    """Does what `apply_all` does, for an op with one result."""
    (result,) = apply_all(op, **given)
    return result


class Graph(Resource[Builder]):
    """A computation graph: tensors and the ops between them, which a Scheduler runs.

    Each op's shapes are checked as it is added. Printing a graph lists its ops after fusion.
    """

    def __init__(self) -> None:
        self._handle = Builder()

    def input(self, name: str, shape: Sequence[Rows], dtype: DTypeLike = "float32") -> Tensor:
        """Declares an array that each run must be given.

        Args:
            name: The keyword under which a run takes it.
            shape: `(rows, cols)` or `(cols,)` for float32, and `(rows,)` for int32. `rows` may be
                None or a name, to be fixed by each run. Inputs that use the same one must then
                have the same number of rows.
            dtype: "float32" or "int32".
        """
        return Tensor(self, self._handle.input(name, shape, dtype))

    def constant(self, values: ArrayLike | QuantizedArray) -> Tensor:
        """Copies `values` into the graph: floats, a vector of integer indices, or a weight."""
        return Tensor(self, self._handle.constant(values))

    def output(self, name: str, tensor: Tensor) -> None:
        """Makes each run return `tensor` under `name`."""
        self._handle.output(name, _value_in(self, tensor))

    def gradients(
        self, y: Tensor, variables: Sequence[Tensor], *, seed: Tensor | None = None
    ) -> list[Tensor]:
        """Adds the ops that compute gradients, and returns a tensor for each variable.

        Args:
            y: The tensor whose sum is differentiated.
            variables: Float32 inputs or results, to differentiate with respect to.
            seed: A tensor of the shape of `y`. With it, the sum is that of `y * seed`.
        """
        builder = self._handle
        shape = builder.shape(_value_in(self, y))
        if isinstance(variables, Tensor):
            raise TypeError("variables must be a list of tensors")
        values = [_value_in(self, variable) for variable in variables]
        for value in values:
            if value in builder.program.constants or builder.shape(value).type != types.F32.id:
                raise ValueError(
                    "a gradient is with respect to a float32 input or result, not a constant"
                )
        if seed is None:
            # tanh makes any infinity finite, so that its product with 0 is 0.
            zeros = apply("scale", x=apply("tanh", x=y), factor=0)
            seed = zeros + self.constant(np.ones(shape.cols))
        if builder.shape(_value_in(self, seed)) != shape:
            raise ValueError(f"the seed must be float32 of shape {y.shape}, not {seed.shape}")
        return [
            Tensor(self, each) for each in differentiate(builder, {y.value: seed.value}, values)
        ]

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the inputs, in the order in which they were declared."""
        return tuple(self._handle.program.inputs)

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of the outputs, in the order in which they were declared."""
        return tuple(self._handle.program.outputs)

    @property
    def ops(self) -> tuple[str, ...]:
        """The ops as they run, after fusion."""
        return tuple(node.op for node in self._handle.optimised().nodes)

    def __str__(self) -> str:
        builder = self._handle
        return repr(self) if self.closed else builder.optimised().listing(builder.symbols)

    def _describe(self) -> str:
        return f"{len(self._handle.program.nodes)} ops, {list(self.inputs)} -> {list(self.outputs)}"
