"""The ways in which one model's graphs differ."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from llamacy.tensor import Graph
from llamacy.tensor.program import Constant

_MOST_GRAPHS = 32


class LowRank(NamedTuple):
    """What an adapter adds to a weight is B @ A. For the embeddings, A is stored transposed."""

    a: Constant
    b: Constant
    rank: int


@dataclass(frozen=True, eq=False)
class LoRAWeights:
    """Never changes, so holding one is a snapshot."""

    pairs: Mapping[str, LowRank]
    fingerprint: bytes
    sizes: Mapping[str, int]  # by backend

    @cached_property
    def ranks(self) -> set[int]:
        return {pair.rank for pair in self.pairs.values()}


class Variant(NamedTuple):
    """Scales, vectors and the like are inputs of the graph, so changing them needs no new one."""

    encoding: bool = False  # with no cache and no logits
    from_embeddings: bool = False
    embeddings: bool = False
    pooled: bool = False  # with the hidden states of all the tokens
    head: str = ""  # if it is only a head, which one; see `Definition.trace_head`
    capture: tuple[str, ...] = ()
    n_keys: int = 0  # the room in a captured attention pattern
    patch: tuple[str, ...] = ()
    steered_layers: tuple[int, ...] = ()
    loras: tuple[LoRAWeights, ...] = ()
    loras_by_row: bool = False  # whether an input says which rows each adapter applies to


class _GraphKey(NamedTuple):
    """A variant that does not keep its adapters alive."""

    rest: Variant
    loras: "tuple[weakref.ref[LoRAWeights], ...]"

    @classmethod
    def of(cls, variant: Variant) -> "_GraphKey":
        rest = variant._replace(loras=()) if variant.loras else variant
        return cls(rest, tuple(map(weakref.ref, variant.loras)))


class GraphCache:
    """Graphs by variant. Threads may share it: at worst, two of them trace the same one."""

    def __init__(self) -> None:
        self._graphs: dict[_GraphKey, Graph] = {}

    def get(self, variant: Variant, trace: Callable[[Variant], Graph]) -> Graph:
        graph = self._graphs.get(_GraphKey.of(variant))
        if graph is None:
            self.put(variant, graph := trace(variant))
        return graph

    def put(self, variant: Variant, graph: Graph) -> None:
        """Adds a graph, and lets go of the oldest and of those whose adapters are gone."""
        usable = [item for item in self._graphs.items() if all(ref() for ref in item[0].loras)]
        self._graphs = dict([*usable, (_GraphKey.of(variant), graph)][-_MOST_GRAPHS:])

    def keep_only(self, loras: set[LoRAWeights]) -> None:
        """Lets go of the graphs that use other adapters, and so of those adapters' memory."""
        self._graphs = {
            key: graph
            for key, graph in self._graphs.items()
            if all(ref() in loras for ref in key.loras)
        }

    def clear(self) -> None:
        graphs, self._graphs = self._graphs, {}
        for graph in graphs.values():
            graph.close()


def scale_input(lora: int, rank: int) -> str:
    return f"lora {lora} scale {rank}"


def rows_input(lora: int, symbol: int | str) -> str:
    return f"lora {lora} {symbol}"


def control_input(layer: int) -> str:
    return f"control {layer}"
