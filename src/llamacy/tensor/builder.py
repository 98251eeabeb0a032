"""The inside of a Graph: its program, as it is built, optimised and lowered."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from llamacy import _native
from llamacy._support import arguments
from llamacy._support.arguments import Floats
from llamacy._support.resource import check_open
from llamacy.gguf import types
from llamacy.gguf.array import QuantizedArray
from llamacy.tensor.backend import Backend
from llamacy.tensor.fusion import fuse
from llamacy.tensor.ordering import ordered
from llamacy.tensor.placement import lower
from llamacy.tensor.program import Constant, Node, Program, Shape
from llamacy.tensor.quantized import packed_shape, upload

Rows: TypeAlias = int | str | None


def dense_array(values: ArrayLike, integers: bool) -> NDArray[Any]:
    """Returns a contiguous matrix: float32 rows, or a column of int32 indices."""
    if integers:
        return arguments.ids("indices", values).reshape(-1, 1)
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


class Builder:
    """Builds the program of a Graph, in which each tensor is a value, identified by a number.

    The engine checks each op as it is added, and infers the shapes of its results.
    """

    def __init__(self) -> None:
        self.program = Program()
        self.symbols: list[str | None] = []  # the names of the row counts that are left open
        self._checker = _native.Graph()
        self._lowered: dict[str | None, _native.Graph] = {}  # by device

    @property
    def closed(self) -> bool:
        return self._checker.closed

    def close(self) -> None:
        self._checker.close()
        self._lowered = {}
        self.program = replace(self.program, constants={})

    def shape(self, value: int) -> Shape:
        check_open(self, "Graph")
        return self.program.shapes[value]

    def _record_shape(self, value: int) -> int:
        self.program.shapes[value] = Shape(*self._checker.shape(value))
        self._lowered = {}
        return value

    def input(self, name: str, shape: Sequence[Rows], dtype: DTypeLike) -> int:
        """Adds an input, with the arguments of `Graph.input`."""
        _check_name(name, self.program.inputs, "input")
        if np.dtype(dtype) == np.int32 and len(shape) == 1:
            kind, rows, cols = types.I32, shape[0], 1
        elif np.dtype(dtype) == np.float32 and len(shape) in (1, 2):
            kind, rows = types.F32, shape[0] if len(shape) == 2 else 1
            cols = arguments.integer("the length of a row", shape[-1], 1)
        else:
            raise ValueError("an input is a float32 matrix or vector, or an int32 vector")
        symbols = self.symbols
        if rows is None or isinstance(rows, str):
            symbols = symbols if rows in symbols else [*symbols, rows]
            rows = -1 - symbols.index(rows)
        else:
            rows = arguments.integer("the number of rows", rows)
        value = self._record_shape(self._checker.input(Shape(kind.id, False, rows, cols)))
        self.symbols = symbols
        self.program.inputs[name] = value
        return value

    def _add_constant(self, constant: Constant) -> int:
        value = self._record_shape(self._checker.placeholder(constant.shape))
        self.program.constants[value] = constant
        return value

    def constant(self, values: ArrayLike | QuantizedArray) -> int:
        """Adds a copy of an array, which goes to whichever backend its ops run on."""
        if isinstance(values, QuantizedArray):
            shape, data = packed_shape(types.supported(values.type), values.shape), values.data
        else:
            array = np.asarray(values)
            data = dense_array(array, array.dtype.kind in "iu" and array.ndim == 1)
            shape = Shape(
                (types.I32 if data.dtype == np.int32 else types.F32).id, False, *data.shape
            )
        return self._add_constant(Constant(shape).holding(upload(shape, data)))

    def weight(self, constant: Constant) -> int:
        """Adds a constant that stays on its backend, so that its ops run there."""
        value = self._add_constant(constant)
        self.program.pinned.add(value)
        return value

    def apply(self, op: str, /, **given: Any) -> tuple[int, ...]:
        """Adds an op, given its operands and attributes by name, and returns its results.

        An operand that is None is left out.
        """
        names = _native.OPS[op].operands
        operands = {k: v for k, v in given.items() if k in names and v is not None}
        attributes = {k: v for k, v in given.items() if k not in names}
        results = self._checker.apply(op, operands, attributes, False)
        self.program.nodes.append(Node(op, operands, attributes, results))
        return tuple(map(self._record_shape, results))

    def output(self, name: str, value: int) -> None:
        """Makes a value an output. One that is already an output, input or constant is copied."""
        program = self.program
        _check_name(name, program.outputs, "output")
        if value in (*program.outputs.values(), *program.inputs.values(), *program.constants):
            (value,) = self.apply("copy", x=value)
        program.outputs[name] = value
        self._lowered = {}

    def optimised(self) -> Program:
        """Returns the program as it runs. Tests turn fusion off with LLAMACY_FUSION=0."""
        check_open(self, "Graph")
        program = ordered(self.program)
        return program if os.environ.get("LLAMACY_FUSION") == "0" else fuse(program)

    def lowered(self, device: Backend | None) -> _native.Graph:
        """Returns the engine's form of the graph, for the CPU and perhaps a device."""
        name = device.name if device else None
        lowered = self._lowered.get(name)
        if lowered is None:
            lowered = self._lowered[name] = lower(self.optimised(), device)
            # Another thread may have closed the graph meanwhile.
            if self.closed:
                self.close()
                check_open(self, "Graph")
        return lowered

    def symbol_values(self, shapes: Mapping[str, Sequence[int]]) -> list[int]:
        """Returns the row counts that inputs of these shapes give the graph's symbols."""
        check_open(self, "Graph")
        program = self.program
        if shapes.keys() != program.inputs.keys():
            raise TypeError(f"the graph's inputs are {list(program.inputs)}, not {list(shapes)}")
        counts: dict[int, int] = {}
        for name, value in program.inputs.items():
            declared, shape = program.shapes[value], tuple(shapes[name])
            if len(shape) == 1:
                shape = (*shape, 1) if declared.type == types.I32.id else (1, *shape)
            rows = declared.rows
            if rows < 0 and shape:
                rows = counts.setdefault(-1 - rows, arguments.integer("a row count", shape[0]))
            if shape != (rows, declared.cols):
                raise ValueError(f"{name} must have shape {(rows, declared.cols)}, not {shape}")
        return [counts[symbol] for symbol in range(len(counts))]

    def empty_outputs(self, symbols: Sequence[int]) -> dict[str, Floats]:
        """Allocates an array for each output, by name, given the row count of each symbol."""
        program, outputs = self.program, {}
        for name, value in program.outputs.items():
            _, _, rows, cols = program.shapes[value]
            outputs[name] = np.empty((symbols[-1 - rows] if rows < 0 else rows, cols), np.float32)
        return outputs
