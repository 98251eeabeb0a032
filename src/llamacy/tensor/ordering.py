"""Ordering the nodes of a graph that has gradients, so that few values are alive at once.

A forward node runs only when a backward one needs it. The values in `Program.recomputed` are not
kept for the backward nodes, but computed again from those that are: activation checkpointing.
"""

from dataclasses import replace

from llamacy.tensor.program import Node, Program


class _Order:
    """Collects the nodes in their new order. Forward nodes are known by their old indices."""

    def __init__(self, program: Program) -> None:
        self.program = replace(program, shapes=dict(program.shapes))
        self.forward = program.nodes[: program.n_forward]
        self.producers = {value: n for n, node in enumerate(self.forward) for value in node.results}
        self.unscheduled = dict(self.producers)
        self.outputs = [value for value in program.outputs.values() if value in self.unscheduled]
        self.copies: dict[int, int] = {}
        self.nodes: list[Node] = []

    def schedule(self, value: int) -> None:
        """Appends the forward nodes that a value needs, other than those already appended."""
        chosen, stack = set(), [value]
        while stack:
            if (n := self.unscheduled.get(stack.pop())) is not None:
                chosen.add(n)
                stack += self.forward[n].operands.values()
                for result in self.forward[n].results:
                    del self.unscheduled[result]
        if not chosen:
            return
        self.nodes += [self.forward[n] for n in sorted(chosen)]
        # An output runs as soon as its operands are ready, so that it does not keep them alive.
        for output in self.outputs:
            if output in self.unscheduled and self.unscheduled.keys().isdisjoint(
                self.producer(output).operands.values()
            ):
                self.schedule(output)

    def producer(self, value: int) -> Node:
        return self.forward[self.producers[value]]

    def for_backward(self, value: int) -> int:
        """Returns what a backward node reads for a value: itself, or a recomputed copy."""
        if value not in self.producers:
            return value
        if value not in self.program.recomputed:
            self.schedule(value)
            return value
        if value not in self.copies:
            node, shapes = self.producer(value), self.program.shapes
            for result in node.results:
                self.copies[result] = copy = len(shapes) + 1  # values are numbered from 1
                shapes[copy] = shapes[result]
            self.add_backward(
                node._replace(results=tuple(self.copies[each] for each in node.results))
            )
        return self.copies[value]

    def add_backward(self, node: Node) -> None:
        """Appends a backward or recomputed node, after whatever its operands need."""
        operands = {name: self.for_backward(value) for name, value in node.operands.items()}
        self.nodes.append(node._replace(operands=operands))


def ordered(program: Program) -> Program:
    """Returns the program with its nodes reordered, or as it is if it has no gradients."""
    if program.n_forward is None:
        return program
    order = _Order(program)
    for node in program.with_nodes(program.nodes[program.n_forward :]).nodes:
        order.add_backward(node)
    for value in order.outputs:
        order.schedule(value)
    return order.program.with_nodes(order.nodes)
