"""Planning a graph's memory, and running it."""

from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from numpy.typing import ArrayLike

from llamacy import _native
from llamacy._support.arguments import Floats
from llamacy._support.cpu import new_pool, thread_count
from llamacy._support.resource import Resource, check_open, handle_of
from llamacy.errors import UnsupportedError
from llamacy.gguf import types
from llamacy.tensor.backend import Backend, checked_backend, is_device
from llamacy.tensor.builder import Builder, dense_array
from llamacy.tensor.graph import Graph
from llamacy.tensor.placement import nodes_on_device


def _builder(graph: Graph) -> Builder:
    if not isinstance(graph, Graph):
        raise TypeError(f"expected a Graph, not {type(graph).__name__}")
    return handle_of(graph)


class GraphAllocator(Resource[_native.Plan]):
    """The plan of a graph's arena, the memory that holds its intermediate values.

    Values that are never needed at the same time share memory.

    Args:
        graph: The graph to plan, as it runs on the CPU.
        **shapes: The shape of each input, by name.
    """

    def __init__(self, graph: Graph, /, **shapes: Sequence[int]) -> None:
        self._handle = _native.Plan(
            _builder(graph).lowered(None), _builder(graph).symbol_values(shapes)
        )

    @property
    def size(self) -> int:
        """The size of the arena in bytes. Inputs, constants and outputs are not in it."""
        return self._handle.size

    def _describe(self) -> str:
        return f"{self.size} bytes"


class Split(NamedTuple):
    """Consecutive ops that run on one backend."""

    backend: str
    ops: tuple[str, ...]


class Scheduler(Resource[_native.Scheduler]):
    """Runs graphs on the CPU and at most one device, and owns their working memory.

    Args:
        backends: The backends, in order of preference. An op runs on the first that has it.
        n_threads: The threads for the CPU's ops; by default `cpu_info().n_threads`.
    """

    def __init__(self, backends: Sequence[Backend], *, n_threads: int | None = None) -> None:
        self.backends = tuple(map(checked_backend, backends))
        if not self.backends:
            raise ValueError("a scheduler needs a backend")
        self._n_threads = thread_count("n_threads", n_threads)
        if len({backend.name for backend in self.backends if is_device(backend)}) > 1:
            raise UnsupportedError("a scheduler takes one device and the CPU")
        self._device = self.backends[0] if is_device(self.backends[0]) else None
        hosts = [backend for backend in self.backends if not is_device(backend)]
        self._has_host = bool(hosts)
        self._handle = _native.Scheduler(
            handle_of((hosts or [Backend("cpu")])[0]),
            handle_of(self._device) if self._device else None,
        )
        self._pool = new_pool()

    def _lower(self, graph: Graph) -> _native.Graph:
        if not self._has_host:
            device = self.backends[0].name
            for split in self.splits(graph):
                if split.backend == "cpu":
                    raise UnsupportedError(
                        f"{device} cannot run this {split.ops[0]}; add Backend('cpu')"
                    )
        return _builder(graph).lowered(self._device)

    def reserve(self, graph: Graph, /, **shapes: Sequence[int]) -> None:
        """Allocates the arena of `graph` ahead of its first run, given its inputs' `shapes`."""
        self._handle.reserve(self._lower(graph), _builder(graph).symbol_values(shapes))

    def run(self, graph: Graph, /, **inputs: ArrayLike) -> dict[str, Floats]:
        """Runs `graph` on its `inputs`, given by name, and returns its outputs by name.

        Each output is a new float32 array, `[rows, cols]`.
        """
        check_open(self)
        lowered, program = self._lower(graph), _builder(graph).program
        kinds = {name: program.shapes[value].type for name, value in program.inputs.items()}
        arrays = {
            name: dense_array(values, kinds.get(name) == types.I32.id)
            for name, values in inputs.items()
        }
        symbols = _builder(graph).symbol_values(
            {name: array.shape for name, array in arrays.items()}
        )
        outputs = _builder(graph).empty_outputs(symbols)
        call = _native.Call(self._pool, self._n_threads)
        self._handle.run(lowered, symbols, [arrays[name] for name in kinds], outputs.values(), call)
        return outputs

    def splits(self, graph: Graph) -> list[Split]:
        """Returns the ops of `graph` in order, grouped by the backend that runs them.

        Values are copied between one split and the next.
        """
        check_open(self)
        program, names = _builder(graph).optimised(), ("cpu", self.backends[0].name)
        placed = zip(nodes_on_device(program, self._device), program.nodes, strict=True)
        return [
            Split(names[on_device], tuple(node.op for _, node in nodes))
            for on_device, nodes in groupby(placed, itemgetter(0))
        ]

    @property
    def size(self) -> int:
        """The bytes of arenas and working memory that the scheduler holds."""
        return self._handle.size(False) + self._handle.size(True)

    def close(self) -> None:
        super().close()
        self._pool.close()

    def _describe(self) -> str:
        return f"{', '.join(backend.name for backend in self.backends)}; {self.size} bytes"


def pool_of(scheduler: Scheduler) -> _native.Pool:
    """Returns a scheduler's threads, which the context that holds it shares."""
    return scheduler._pool  # noqa: SLF001
