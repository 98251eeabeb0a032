"""Reverse-mode differentiation: a pass that appends to a graph the ops of its gradients."""

from collections.abc import Mapping, Sequence

from llamacy.errors import UnsupportedError
from llamacy.gguf import types
from llamacy.tensor.backward import Accumulator, Backward
from llamacy.tensor.builder import Builder
from llamacy.tensor.gradient_rules import RULES


def differentiate(
    builder: Builder, seeds: Mapping[int, int], variables: Sequence[int]
) -> list[int]:
    """Appends the backward ops, and returns the value that holds each variable's gradient.

    `seeds` maps some values to the gradient of the objective with respect to each.
    """
    program, nodes = builder.program, list(builder.program.nodes)
    accumulator = Accumulator(builder, seeds)
    requires_grad = set(variables)
    for node in nodes:
        if not requires_grad.isdisjoint(node.operands.values()):
            requires_grad.update(v for v in node.results if program.shapes[v].type == types.F32.id)
    program.n_forward = program.n_forward or len(nodes)
    for node in reversed(nodes):
        if requires_grad.isdisjoint(node.operands.values()):
            continue
        if all(accumulator.get(value) is None for value in node.results):
            continue
        if node.op not in RULES:
            raise UnsupportedError(f"the op {node.op} has no gradient")
        back = Backward(builder, node, requires_grad, accumulator)
        for name, contribution in RULES[node.op](back):
            if node.operands[name] in requires_grad:
                accumulator.add(node.operands[name], contribution)
    return [accumulator.get_or_zeros(variable) for variable in variables]
