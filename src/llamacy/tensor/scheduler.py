"""Planning a graph's memory, and running it."""

from collections.abc import Sequence
from typing import NamedTuple

from numpy.typing import ArrayLike

from llamacy import _arguments, _native
from llamacy._arguments import Floats
from llamacy._cpu import default_threads, new_pool
from llamacy._resource import Resource
from llamacy.tensor import types
from llamacy.tensor.backend import Backend, checked_backend
from llamacy.tensor.graph import Graph, dense_array


def thread_count(name: str, count: int | None) -> int:
    if count is None:
        return default_threads()
    return _arguments.integer(name, count, 1, _native.MAX_THREADS)


def _lowered(graph: Graph) -> _native.Graph:
    if not isinstance(graph, Graph):
        raise TypeError(f"expected a Graph, not {type(graph).__name__}")
    return graph._lower()


class GraphAllocator(Resource):
    """The plan of a graph's arena, for inputs of these shapes.

    Intermediate values that are never needed at the same time share memory.
    """

    _handle: _native.Plan

    def __init__(self, graph: Graph, /, **shapes: Sequence[int]) -> None:
        self._handle = _native.Plan(_lowered(graph), graph._symbol_values(shapes))

    @property
    def size(self) -> int:
        """In bytes. Inputs, constants and outputs are not in the arena."""
        return self._handle.size

    def _describe(self) -> str:
        return f"{self.size} bytes"


class Split(NamedTuple):
    """Consecutive ops that run on one backend."""

    backend: str
    ops: tuple[str, ...]


class Scheduler(Resource):
    """Runs graphs, and owns their arena. An op runs on the first of `backends` that has it."""

    _handle: _native.Scheduler

    def __init__(self, backends: Sequence[Backend], *, n_threads: int | None = None) -> None:
        self.backends = tuple(map(checked_backend, backends))
        if not self.backends:
            raise ValueError("a scheduler needs a backend")
        self._n_threads = thread_count("n_threads", n_threads)
        self._handle = _native.Scheduler(self.backends[0]._handle)
        self._pool = new_pool()

    def reserve(self, graph: Graph, /, **shapes: Sequence[int]) -> None:
        """Take the arena for inputs of these shapes now, and not in the first run."""
        self._handle.reserve(_lowered(graph), graph._symbol_values(shapes))

    def run(self, graph: Graph, /, **inputs: ArrayLike) -> dict[str, Floats]:
        """Compute the graph's outputs, by name, from its inputs."""
        self._check_open()
        lowered, program = _lowered(graph), graph._program
        kinds = {name: program.shapes[value].type for name, value in program.inputs.items()}
        arrays = {
            name: dense_array(values, kinds.get(name) == types.I32.id)
            for name, values in inputs.items()
        }
        symbols = graph._symbol_values({name: array.shape for name, array in arrays.items()})
        outputs = graph._empty_outputs(symbols)
        call = _native.Call(self._pool, self._n_threads)
        self._handle.run(lowered, symbols, [arrays[name] for name in kinds], outputs.values(), call)
        return outputs

    def splits(self, graph: Graph) -> list[Split]:
        """Where the graph's ops run. The CPU has every op, so that is one split."""
        self._check_open()
        return [Split(self.backends[0].name, graph.ops)]

    @property
    def size(self) -> int:
        """The bytes of arena and working memory that it holds."""
        return self._handle.size

    def close(self) -> None:
        super().close()
        self._pool.close()

    def _describe(self) -> str:
        return f"{', '.join(backend.name for backend in self.backends)}; {self.size} bytes"
