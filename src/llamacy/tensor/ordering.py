"""Ordering a graph that has gradients, so that it holds few values at once.

A forward node waits until a backward one needs it. The values in `Program.recomputed` are not kept
for the backward nodes: those get copies, made again from the values that are kept.
"""

from dataclasses import replace

from llamacy.tensor.program import Node, Program


class _Order:
    def __init__(self, program: Program) -> None:
        self.program = replace(program, shapes=dict(program.shapes))
        self.forward = program.nodes[: program.n_forward]
        self.waiting = {value: n for n, node in enumerate(self.forward) for value in node.results}
        self.makers = dict(self.waiting)
        self.outputs = [value for value in program.outputs.values() if value in self.waiting]
        self.copies: dict[int, int] = {}
        self.nodes: list[Node] = []

    def compute(self, value: int) -> None:
        chosen, stack = set(), [value]
        while stack:
            if (n := self.waiting.get(stack.pop())) is not None:
                chosen.add(n)
                stack += self.forward[n].operands.values()
                for result in self.forward[n].results:
                    del self.waiting[result]
        self.nodes += [self.forward[n] for n in sorted(chosen)]
        # An output that is ready goes at once, and so does not keep its operands.
        for output in self.outputs if chosen else ():
            if output in self.waiting and self.waiting.keys().isdisjoint(
                self.maker(output).operands.values()
            ):
                self.compute(output)

    def maker(self, value: int) -> Node:
        return self.forward[self.makers[value]]

    def for_backward(self, value: int) -> int:
        if value not in self.makers:
            return value
        if value not in self.program.recomputed:
            self.compute(value)
            return value
        if value not in self.copies:
            node, shapes = self.maker(value), self.program.shapes
            for result in node.results:
                self.copies[result] = copy = len(shapes) + 1  # values are numbered from 1
                shapes[copy] = shapes[result]
            self.add(node._replace(results=tuple(self.copies[each] for each in node.results)))
        return self.copies[value]

    def add(self, node: Node) -> None:
        operands = {name: self.for_backward(value) for name, value in node.operands.items()}
        self.nodes.append(node._replace(operands=operands))


def ordered(program: Program) -> Program:
    if program.n_forward is None:
        return program
    order = _Order(program)
    for node in program.with_nodes(program.nodes[program.n_forward :]).nodes:
        order.add(node)
    for value in order.outputs:
        order.compute(value)
    return order.program.with_nodes(order.nodes)
