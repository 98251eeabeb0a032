"""Where and how a graph runs."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from llamacy import _arguments, _native
from llamacy._arguments import Floats
from llamacy._cpu import default_threads, new_pool
from llamacy._resource import Resource
from llamacy.errors import UnsupportedError
from llamacy.tensor import types
from llamacy.tensor.graph import Graph, dense_array
from llamacy.tensor.program import Shape


def devices() -> list[str]:
    """The names that `Backend` and `Model(device=...)` take."""
    return ["cpu"]


def thread_count(name: str, count: int | None) -> int:
    if count is None:
        return default_threads()
    return _arguments.integer(name, count, 1, _native.MAX_THREADS)


class Backend(Resource):
    """A device that holds tensors and runs ops."""

    _handle: _native.Backend

    def __init__(self, name: str = "cpu") -> None:
        self._handle = _native.Backend(name)
        self.name = name

    def _describe(self) -> str:
        return self.name


def _symbol_values(graph: Graph, shapes: Mapping[str, tuple[int, ...]]) -> list[int]:
    """The row counts that inputs of these (rows, cols) give the graph's symbols."""
    program = graph._program
    if shapes.keys() != program.inputs.keys():
        raise TypeError(f"the graph's inputs are {list(program.inputs)}, not {list(shapes)}")
    counts: dict[int, int] = {}
    for name, value in program.inputs.items():
        declared = program.shapes[value]
        rows = declared.rows
        if rows < 0:
            rows = counts.setdefault(-1 - rows, shapes[name][0])
        if shapes[name] != (rows, declared.cols):
            raise ValueError(f"{name} must have shape {(rows, declared.cols)}, not {shapes[name]}")
    return [counts[symbol] for symbol in range(len(counts))]


def empty_result(shape: Shape, symbols: Sequence[int]) -> Floats:
    rows = symbols[-1 - shape.rows] if shape.rows < 0 else shape.rows
    return np.empty((rows, shape.cols), np.float32)


class Scheduler(Resource):
    """Runs graphs, and owns the arena that their intermediate values live in."""

    _handle: _native.Scheduler

    def __init__(self, backends: Sequence[Backend], *, n_threads: int | None = None) -> None:
        self.backends = tuple(backends)
        if not self.backends or not all(isinstance(each, Backend) for each in self.backends):
            raise ValueError("a scheduler needs a list of backends")
        if len(self.backends) > 1:
            raise UnsupportedError("a scheduler runs on one backend")
        self._n_threads = thread_count("n_threads", n_threads)
        self._pool = new_pool()
        self._handle = _native.Scheduler(self.backends[0]._handle)

    def run(self, graph: Graph, /, **inputs: ArrayLike) -> dict[str, Floats]:
        """Compute the graph's outputs, by name, from its inputs."""
        self._check_open()
        lowered, program = graph._lower(), graph._program
        indices = {
            name
            for name, value in program.inputs.items()
            if program.shapes[value].type == types.I32.id
        }
        arrays = {name: dense_array(values, name in indices) for name, values in inputs.items()}
        symbols = _symbol_values(graph, {name: array.shape for name, array in arrays.items()})
        outputs = {
            name: empty_result(program.shapes[value], symbols)
            for name, value in program.outputs.items()
        }
        ordered = [arrays[name] for name in program.inputs]
        self._handle.run(lowered, symbols, ordered, outputs.values(), self._pool, self._n_threads)
        return outputs

    def close(self) -> None:
        super().close()
        self._pool.close()

    def _describe(self) -> str:
        return ", ".join(backend.name for backend in self.backends)
