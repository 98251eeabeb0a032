"""Rewrites that save passes over memory and barriers. None of them changes a bit of any result.

Each rule looks at the last node of a pattern, and leaves the earlier ones to be dropped as unused.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from llamacy.tensor.program import ACTIVATIONS, Node, Program

_Makers: TypeAlias = Mapping[int | None, Node]
_Rule: TypeAlias = Callable[[Node, _Makers, Program], Node | None]
_Values: TypeAlias = tuple[int | None, ...]
_MOST_WEIGHTS = 3


class _Product(NamedTuple):
    """A matmul node, by name."""

    x: int | None
    norm: int | None
    residual: int | None
    weights: _Values
    biases: _Values
    epsilon: float
    gated: float
    activation: float

    @classmethod
    def of(cls, node: Node) -> "_Product":
        operands = node.operands + (None,) * 5
        count = _MOST_WEIGHTS - operands[3:6].count(None)
        weights, biases = operands[3 : 3 + count], operands[6 : 6 + count]
        return cls._make((*operands[:3], weights, biases, *(node.params or (0, 0, 0))))

    def node(self, results: tuple[int, ...]) -> Node:
        operands = [*self[:3], *(*self.weights, None, None)[:_MOST_WEIGHTS], *self.biases]
        while operands[-1] is None:
            operands.pop()
        return Node("matmul", tuple(operands), self[5:], results)


def _share_inputs(program: Program) -> Program:
    """Products of one input become one node, which quantises that input once."""
    nodes: list[Node] = []
    growing: dict[int | None, int] = {}
    for node in program.nodes:
        place = growing.get(node.operands[0]) if node.op == "matmul" else None
        if place is not None and len(nodes[place].results) < _MOST_WEIGHTS:
            first, second = _Product.of(nodes[place]), _Product.of(node)
            both = first._replace(
                weights=first.weights + second.weights, biases=first.biases + second.biases
            )
            nodes[place] = both.node(nodes[place].results + node.results)
            continue
        if node.op == "matmul":
            growing[node.operands[0]] = len(nodes)
        nodes.append(node)
    return program.with_nodes(nodes)


def _made_by(op: str, value: int | None, private: _Makers) -> Node | None:
    return private[value] if value in private and private[value].op == op else None


def _lone_product(value: int | None, private: _Makers) -> _Product | None:
    """The product that makes this value alone, and has no residual yet."""
    node = _made_by("matmul", value, private)
    return (
        _Product.of(node) if node and node.operands[2] is None and len(node.results) == 1 else None
    )


def _bias(node: Node, private: _Makers, program: Program) -> Node | None:
    if node.op != "add" or not (product := _lone_product(node.operands[0], private)):
        return None
    bias = node.operands[1]
    if bias not in program.constants or program.shapes[bias].rows != 1 or product.biases != (None,):
        return None
    return product._replace(biases=(bias,)).node(node.results)


def _gate(node: Node, private: _Makers, program: Program) -> Node | None:
    activation = private.get(node.operands[0]) if node.op == "mul" else None
    if not activation or activation.op not in ACTIVATIONS[1:]:
        return None
    gate, up = activation.operands[0], node.operands[1]
    product = _made_by("matmul", up, private)
    if not product or gate not in private or product.results != (gate, up):
        return None
    gated = _Product.of(product)._replace(gated=True, activation=ACTIVATIONS.index(activation.op))
    return gated.node(node.results)


def _activation(node: Node, private: _Makers, program: Program) -> Node | None:
    product = _lone_product(node.operands[0], private) if node.op in ACTIVATIONS[1:] else None
    if not product or product.activation:
        return None
    return product._replace(activation=ACTIVATIONS.index(node.op)).node(node.results)


def _residual(node: Node, private: _Makers, program: Program) -> Node | None:
    if node.op != "add" or not (product := _lone_product(node.operands[1], private)):
        return None
    made = private[node.operands[1]].results[0]
    if product.gated or program.shapes[made] != program.shapes[node.results[0]]:
        return None
    return product._replace(residual=node.operands[0]).node(node.results)


def _norm(node: Node, private: _Makers, program: Program) -> Node | None:
    if node.op != "matmul" or not (norm := _made_by("rms_norm", node.operands[0], private)):
        return None
    x, weight = norm.operands
    if x is None or weight is None or program.shapes[x].cols != program.shapes[weight].cols:
        return None
    return _Product.of(node)._replace(x=x, norm=weight, epsilon=norm.params[0]).node(node.results)


def _rope(node: Node, private: _Makers, program: Program) -> Node | None:
    if node.op != "attention":
        return None
    q, k = (_made_by("rope", value, private) for value in node.operands[:2])
    if not q or not k or (q.operands[1], q.params) != (k.operands[1], k.params):
        return None
    if q.params[0] != node.params[0]:
        return None
    return node._replace(
        operands=(
            q.operands[0],
            k.operands[0],
            node.operands[2],
            q.operands[1],
            *node.operands[4:],
        ),
        params=q.params + node.params[2:],
    )


def _same_shapes(node: Node, program: Program) -> bool:
    return len({program.shapes[value] for value in node.operands if value is not None}) == 1


def _slope_factor(node: Node, private: _Makers, program: Program) -> Node | None:
    product = (
        _made_by("mul", node.operands[1], private) if node.op == "activation_backward" else None
    )
    if not product or not _same_shapes(product, program):
        return None
    return node._replace(operands=(node.operands[0], *product.operands))


def _activated_factors(program: Program) -> Program:
    """Even if the activation has other uses: working it out again is cheaper than reading it."""
    makers = {node.results[0]: node for node in program.nodes if node.op in ACTIVATIONS[1:]}

    def rewritten(node: Node) -> Node:
        if node.op == "mul" and _same_shapes(node, program):
            for made, other in (node.operands, node.operands[::-1]):
                if made in makers:
                    kind = ACTIVATIONS.index(makers[made].op)
                    return Node("mul", (makers[made].operands[0], other), (kind,), node.results)
        return node

    return program.with_nodes(map(rewritten, program.nodes))


def _rewritten(program: Program, *rules: _Rule) -> Program:
    private = program.private_values()
    for rule in rules:
        nodes = [rule(node, private, program) or node for node in program.nodes]
        if nodes != program.nodes:
            program = program.with_nodes(nodes)
            private = program.private_values()
    return program


def fuse(program: Program) -> Program:
    program = _share_inputs(_rewritten(program.with_nodes(program.nodes), _bias))
    rules = _gate, _activation, _residual, _norm, _rope, _slope_factor
    return _activated_factors(_rewritten(program, *rules))
