"""Building a graph."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from llamacy import _arguments, _native
from llamacy._arguments import Floats
from llamacy._resource import Resource
from llamacy.tensor import types
from llamacy.tensor.autodiff import differentiate
from llamacy.tensor.backend import Backend
from llamacy.tensor.fusion import fuse
from llamacy.tensor.ordering import ordered
from llamacy.tensor.placement import lower
from llamacy.tensor.program import Node, Program, Shape
from llamacy.tensor.quantized import QuantizedArray, packed_shape, upload

Rows: TypeAlias = int | str | None


@dataclass(frozen=True, eq=False)
class Tensor:
    """A matrix in a graph. It has no contents until the graph runs."""

    graph: "Graph"
    value: int

    @property
    def shape(self) -> tuple[Rows, int]:
        """The row count is None or a name where the input that it follows left it open."""
        shape = self._shape
        return self.graph._symbols[-1 - shape.rows] if shape.rows < 0 else shape.rows, shape.cols

    @property
    def _shape(self) -> Shape:
        self.graph._check_open()
        return self.graph._program.shapes[self.value]

    def __add__(self, other: "Tensor") -> "Tensor":
        return self.graph._apply("add", (self, other))

    def __mul__(self, other: "Tensor") -> "Tensor":
        return self.graph._apply("mul", (self, other))

    def __repr__(self) -> str:
        return f"<llamacy Tensor: {'closed' if self.graph.closed else self.shape}>"


def dense_array(values: ArrayLike, integers: bool) -> NDArray[Any]:
    """A contiguous matrix: float32 rows, or a column of int32 indices."""
    if integers:
        return _arguments.ids("indices", values).reshape(-1, 1)
    array = np.asarray(values)
    if array.dtype.kind not in "fiub":
        raise TypeError(f"expected an array of numbers, not of {array.dtype}")
    if array.ndim not in (1, 2):
        raise ValueError(f"expected a vector or a matrix, not shape {array.shape}")
    return np.ascontiguousarray(np.atleast_2d(array), np.float32)


def _check_name(name: str, taken: dict[str, int], what: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"an {what}'s name must be a string, not {type(name).__name__}")
    if name in taken:
        raise ValueError(f"the graph already has an {what} named {name!r}")


class Graph(Resource):
    """Owns tensors and the ops between them. Each op's shapes are checked as it is added."""

    _handle: _native.Graph

    def __init__(self) -> None:
        self._handle = _native.Graph()
        self._program = Program()
        self._symbols: list[str | None] = []
        self._lowered: dict[str | None, _native.Graph] = {}  # by device

    def input(self, name: str, shape: Sequence[Rows], dtype: DTypeLike = "float32") -> Tensor:
        """Declare float32 `(rows, cols)` or `(cols,)`, or int32 `(rows,)`.

        `rows` may be None or a name, to be fixed by each run. Inputs that use the same one must
        then have the same number of rows.
        """
        _check_name(name, self._program.inputs, "input")
        if np.dtype(dtype) == np.int32 and len(shape) == 1:
            kind, rows, cols = types.I32, shape[0], 1
        elif np.dtype(dtype) == np.float32 and len(shape) in (1, 2):
            kind, rows = types.F32, shape[0] if len(shape) == 2 else 1
            cols = _arguments.integer("the length of a row", shape[-1], 1)
        else:
            raise ValueError("an input is a float32 matrix or vector, or an int32 vector")
        symbols = self._symbols
        if rows is None or isinstance(rows, str):
            symbols = symbols if rows in symbols else [*symbols, rows]
            rows = -1 - symbols.index(rows)
        else:
            rows = _arguments.integer("the number of rows", rows)
        tensor = self._track(self._handle.input(Shape(kind.id, False, rows, cols)))
        self._symbols = symbols
        self._program.inputs[name] = tensor.value
        return tensor

    def constant(self, values: ArrayLike | QuantizedArray) -> Tensor:
        """Copy an array into the graph: floats, a vector of integer indices, or a weight."""
        if isinstance(values, QuantizedArray):
            shape = packed_shape(types.supported(values.type), values.shape)
            return self._adopt(upload(shape, values.data), anchored=False)
        values = np.asarray(values)
        array = dense_array(values, values.dtype.kind in "iu" and values.ndim == 1)
        kind = types.I32 if array.dtype == np.int32 else types.F32
        return self._adopt(upload(Shape(kind.id, False, *array.shape), array), anchored=False)

    def output(self, name: str, tensor: Tensor) -> None:
        """Have each run return `tensor` under `name`."""
        _check_name(name, self._program.outputs, "output")
        value, program = self._value_of(tensor), self._program
        if value in (*program.outputs.values(), *program.inputs.values(), *program.constants):
            tensor = self._apply("copy", (tensor,))
        self._program.outputs[name] = tensor.value
        self._lowered = {}

    def gradients(
        self, y: Tensor, variables: Sequence[Tensor], *, seed: Tensor | None = None
    ) -> list[Tensor]:
        """The gradients of the sum of `y`, or of `y * seed`, with respect to float32 tensors.

        They are tensors of this graph, to be made outputs or to be used further.
        """
        self._value_of(y)
        if isinstance(variables, Tensor):
            raise TypeError("variables must be a list of tensors")
        for variable in variables:
            if (
                self._value_of(variable) in self._program.constants
                or variable._shape.type != types.F32.id
            ):
                raise ValueError(
                    "a gradient is with respect to a float32 input or result, not a constant"
                )
        if seed is None:
            seed = self._apply("scale", (y,), (0,)) + self.constant(np.ones(y.shape[1]))
        if self._program.shapes[self._value_of(seed)] != y._shape:
            raise ValueError(f"the seed must be float32 of shape {y.shape}, not {seed.shape}")
        return differentiate(self, [(y, seed)], variables)

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(self._program.inputs)

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(self._program.outputs)

    @property
    def ops(self) -> tuple[str, ...]:
        """The ops as they run, after fusion."""
        return tuple(node.op for node in self._optimised().nodes)

    def __str__(self) -> str:
        return repr(self) if self.closed else self._optimised().listing(self._symbols)

    def close(self) -> None:
        super().close()
        self._lowered = {}
        self._program = replace(self._program, constants={})

    def _track(self, value: int) -> Tensor:
        self._program.shapes[value] = Shape(*self._handle.shape(value))
        self._lowered = {}
        return self._tensor(value)

    def _tensor(self, value: int) -> Tensor:
        return Tensor(self, value)

    def _adopt(self, constant: _native.Tensor, *, anchored: bool = True) -> Tensor:
        tensor = self._track(self._handle.constant(constant))
        self._program.constants[tensor.value] = constant
        if anchored:
            self._program.anchors.add(tensor.value)
        return tensor

    def _value_of(self, tensor: Tensor) -> int:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"expected a tensor of the graph, not {type(tensor).__name__}")
        if tensor.graph is not self:
            raise ValueError("the tensor belongs to another graph")
        return tensor.value

    def _apply_all(
        self, op: str, operands: Sequence[Tensor | None], params: tuple[float, ...] = ()
    ) -> list[Tensor]:
        values = tuple(None if tensor is None else self._value_of(tensor) for tensor in operands)
        results = self._handle.apply(op, values, params, False)
        self._program.nodes.append(Node(op, values, params, results))
        return list(map(self._track, results))

    def _apply(
        self, op: str, operands: Sequence[Tensor | None], params: tuple[float, ...] = ()
    ) -> Tensor:
        return self._apply_all(op, operands, params)[0]

    def _optimised(self) -> Program:
        """With LLAMACY_FUSION=0, a test can show that fusion keeps bits."""
        self._check_open()
        program = ordered(self._program)
        return program if os.environ.get("LLAMACY_FUSION") == "0" else fuse(program)

    def _lower(self, device: Backend | None) -> _native.Graph:
        name = device.name if device else None
        lowered = self._lowered.get(name)
        if lowered is None:
            lowered = self._lowered[name] = lower(self._optimised(), device)
            # Another thread may have closed the graph meanwhile.
            if self.closed:
                self.close()
                self._check_open()
        return lowered

    def _symbol_values(self, shapes: Mapping[str, Sequence[int]]) -> list[int]:
        """The row counts that inputs of these shapes give the graph's symbols."""
        self._check_open()
        program = self._program
        if shapes.keys() != program.inputs.keys():
            raise TypeError(f"the graph's inputs are {list(program.inputs)}, not {list(shapes)}")
        counts: dict[int, int] = {}
        for name, value in program.inputs.items():
            declared, shape = program.shapes[value], tuple(shapes[name])
            if len(shape) == 1:
                shape = (*shape, 1) if declared.type == types.I32.id else (1, *shape)
            rows = declared.rows
            if rows < 0 and shape:
                rows = counts.setdefault(-1 - rows, _arguments.integer("a row count", shape[0]))
            if shape != (rows, declared.cols):
                raise ValueError(f"{name} must have shape {(rows, declared.cols)}, not {shape}")
        return [counts[symbol] for symbol in range(len(counts))]

    def _empty_outputs(self, symbols: Sequence[int]) -> dict[str, Floats]:
        program, outputs = self._program, {}
        for name, value in program.outputs.items():
            _, _, rows, cols = program.shapes[value]
            outputs[name] = np.empty((symbols[-1 - rows] if rows < 0 else rows, cols), np.float32)
        return outputs

    def _describe(self) -> str:
        program = self._program
        return f"{len(program.nodes)} ops, {list(program.inputs)} -> {list(program.outputs)}"
