"""Rewrites that save passes over memory and barriers. None of them changes a bit of any result.

A matmul's operands are (x, norm weight, residual, *weights) and its parameters (epsilon, gated).
Each rule looks at the last node of a pattern, and leaves the earlier ones to be dropped as unused.
"""

from collections.abc import Callable, Mapping
from typing import TypeAlias

from llamacy.tensor.program import Node, Program

_Makers: TypeAlias = Mapping[int | None, Node]
_MOST_WEIGHTS = 3


def _share_inputs(program: Program) -> Program:
    """Products of one input become one node, which quantises that input once."""
    nodes: list[Node] = []
    growing: dict[int | None, int] = {}
    for node in program.nodes:
        place = growing.get(node.operands[0]) if node.op == "matmul" else None
        if place is not None and len(nodes[place].results) < _MOST_WEIGHTS:
            first = nodes[place]
            nodes[place] = first._replace(
                operands=first.operands + node.operands[3:], results=first.results + node.results
            )
            continue
        if node.op == "matmul":
            growing[node.operands[0]] = len(nodes)
        nodes.append(node)
    return program.with_nodes(nodes)


def _made_by(op: str, value: int | None, private: _Makers) -> Node | None:
    return private[value] if value in private and private[value].op == op else None


def _gate(node: Node, private: _Makers, program: Program) -> Node | None:
    if node.op != "mul" or not (silu := _made_by("silu", node.operands[0], private)):
        return None
    gate, up = silu.operands[0], node.operands[1]
    product = _made_by("matmul", up, private)
    if not product or gate not in private or product.results != (gate, up):
        return None
    return product._replace(params=(0, True), results=node.results)


def _residual(node: Node, private: _Makers, program: Program) -> Node | None:
    if node.op != "add" or not (product := _made_by("matmul", node.operands[1], private)):
        return None
    x, norm, residual, *weights = product.operands
    same_shape = program.shapes[product.results[0]] == program.shapes[node.results[0]]
    if len(weights) > 1 or residual is not None or not same_shape:
        return None
    return product._replace(operands=(x, norm, node.operands[0], *weights), results=node.results)


def _norm(node: Node, private: _Makers, program: Program) -> Node | None:
    if node.op != "matmul" or not (norm := _made_by("rms_norm", node.operands[0], private)):
        return None
    return node._replace(
        operands=norm.operands + node.operands[2:], params=norm.params + node.params[1:]
    )


def _rope(node: Node, private: _Makers, program: Program) -> Node | None:
    if node.op != "attention":
        return None
    q, k = (_made_by("rope", value, private) for value in node.operands[:2])
    if not q or not k or (q.operands[1], q.params) != (k.operands[1], k.params):
        return None
    if q.params[0] != node.params[0]:
        return None
    return node._replace(
        operands=(q.operands[0], k.operands[0], node.operands[2], q.operands[1]),
        params=q.params + node.params[2:],
    )


_RULES: tuple[Callable[[Node, _Makers, Program], Node | None], ...] = (
    _gate,
    _residual,
    _norm,
    _rope,
)


def fuse(program: Program) -> Program:
    program = _share_inputs(program.with_nodes(program.nodes))
    for rule in _RULES:
        private = program.private_values()
        program = program.with_nodes(rule(node, private, program) or node for node in program.nodes)
    return program
