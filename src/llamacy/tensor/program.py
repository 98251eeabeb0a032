"""A graph as plain data, which passes rewrite."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from llamacy import _native
from llamacy.gguf import types

_Item = TypeVar("_Item")

# The activations that are also ops, under the same names.
ACTIVATION_OPS = frozenset(_native.ACTIVATIONS) & _native.OPS.keys()


class Shape(NamedTuple):
    """The type and size of a matrix. Negative `rows` stand for symbol number -1 - rows."""

    type: int
    packed: bool
    rows: int
    cols: int


@dataclass(eq=False)
class Constant:
    """A matrix that graphs share. A model's weights get their tensors only after tracing."""

    shape: Shape
    tensor: _native.Tensor = field(init=False, repr=False)

    def holding(self, tensor: _native.Tensor) -> "Constant":
        """Sets the constant's tensor, and returns the constant."""
        self.tensor = tensor
        return self

    def close(self) -> None:
        if hasattr(self, "tensor"):
            self.tensor.close()


def numbered(name: str, items: Iterable[_Item]) -> dict[str, _Item]:
    """Spells out a list of operands or attributes as the schema does: name_0, name_1 and so on."""
    return {f"{name}_{index}": item for index, item in enumerate(items)}


class Node(NamedTuple):
    """One op of a program, with its operands and attributes named as in csrc/graph/schema.def.

    An absent operand, or an attribute that is 0, may be left out.
    """

    op: str
    operands: dict[str, int]
    attributes: dict[str, Any]
    results: tuple[int, ...]

    def changed(
        self, results: tuple[int, ...], operands: dict[str, int], **attributes: Any
    ) -> "Node":
        """Returns the op with other results, and with these operands and attributes too."""
        return Node(self.op, self.operands | operands, self.attributes | attributes, results)


@dataclass
class Program:
    """A graph's values, each identified by a number, and its nodes in the order that they run."""

    shapes: dict[int, Shape] = field(default_factory=dict)
    inputs: dict[str, int] = field(default_factory=dict)
    constants: dict[int, Constant] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    outputs: dict[str, int] = field(default_factory=dict)
    # placement.py reads these: the constants that stay on their backend so that their ops run
    # there, the (group, slot) pairs of state that are on the device, and where the first ops run
    # if they have no weights.
    pinned: set[int] = field(default_factory=set)
    device_slots: set[tuple[int, int]] = field(default_factory=set)
    starts_on_device: bool = True
    # ordering.py reads these: the number of nodes before the first backward one, and the values
    # that are recomputed for the backward pass instead of being kept.
    n_forward: int | None = None
    recomputed: set[int] = field(default_factory=set)

    def with_nodes(self, nodes: Iterable[Node]) -> "Program":
        """Returns the same program over other nodes, less those that no output needs."""
        needed = set(self.outputs.values())
        kept = []
        for node in reversed(list(nodes)):
            if not node.results or not needed.isdisjoint(node.results):
                needed.update(node.operands.values())
                kept.append(node)
        return replace(self, nodes=kept[::-1])

    def use_counts(self) -> Counter[int]:
        """Counts the times that each value is an operand or an output."""
        uses = Counter(value for node in self.nodes for value in node.operands.values())
        uses.update(self.outputs.values())
        return uses

    def listing(self, symbols: Sequence[str | None]) -> str:
        """Returns a line for each node. Optional operands are shown with their names."""
        names = {value: name for name, value in (self.inputs | self.outputs).items()}

        def typed(value: int) -> str:
            kind, _, rows, cols = self.shapes[value]
            count = (symbols[-1 - rows] or "n") if rows < 0 else rows
            return f"{types.by_id(kind).name}[{count}, {cols}]"

        def label(value: int) -> str:
            return typed(value) if value in self.constants else names.get(value, f"%{value}")

        def line(node: Node) -> str:
            schema = _native.OPS[node.op]
            results = ", ".join(f"{label(value)}: {typed(value)}" for value in node.results)
            operands = ", ".join(
                ("" if name in schema.required else f"{name}=") + label(node.operands[name])
                for name in schema.operands
                if name in node.operands
            )
            return f"{results} = {node.op}({operands})".removeprefix(" = ")

        return "\n".join(map(line, self.nodes))
