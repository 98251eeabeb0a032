"""A graph as plain data, which passes rewrite."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from llamacy import _native
from llamacy.tensor import types

# In the order of lc_activation.
ACTIVATIONS = ("copy", "silu", "gelu", "gelu_tanh", "relu", "tanh")


class Shape(NamedTuple):
    """Negative `rows` stand for symbol number -1 - rows."""

    type: int
    packed: bool
    rows: int
    cols: int


class Node(NamedTuple):
    op: str
    operands: tuple[int | None, ...]
    params: tuple[float, ...]
    results: tuple[int, ...]


@dataclass
class Program:
    """Values are numbers. Nodes are in the order in which they run."""

    shapes: dict[int, Shape] = field(default_factory=dict)
    inputs: dict[str, int] = field(default_factory=dict)
    constants: dict[int, _native.Tensor] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    outputs: dict[str, int] = field(default_factory=dict)
    anchors: set[int] = field(default_factory=set)  # the constants that ops must come to
    n_host_layers: int = 0  # of the cache
    n_forward: int | None = None  # the nodes before the first of a gradient
    recomputed: set[int] = field(default_factory=set)  # see ordering.py

    def with_nodes(self, nodes: Iterable[Node]) -> "Program":
        """The same program over other nodes, less those whose results no output needs."""
        needed: set[int | None] = set(self.outputs.values())
        kept = []
        for node in reversed(list(nodes)):
            if not node.results or needed.intersection(node.results):
                needed.update(node.operands)
                kept.append(node)
        return replace(self, nodes=kept[::-1])

    def private_values(self) -> dict[int | None, Node]:
        """The values that have exactly one use, each with the node that makes it."""
        uses = Counter(operand for node in self.nodes for operand in node.operands)
        uses.update(self.outputs.values())
        return {value: node for node in self.nodes for value in node.results if uses[value] == 1}

    def listing(self, symbols: Sequence[str | None]) -> str:
        """A line for each node."""
        names = {value: name for name, value in (self.inputs | self.outputs).items()}

        def typed(value: int) -> str:
            kind, _, rows, cols = self.shapes[value]
            count = (symbols[-1 - rows] or "n") if rows < 0 else rows
            return f"{types.by_id(kind).name}[{count}, {cols}]"

        def label(value: int | None) -> str:
            if value is None:
                return "-"
            return typed(value) if value in self.constants else names.get(value, f"%{value}")

        return "\n".join(
            f"{', '.join(f'{label(value)}: {typed(value)}' for value in node.results)} = "
            f"{node.op}({', '.join(map(label, node.operands))})"
            for node in self.nodes
        )
