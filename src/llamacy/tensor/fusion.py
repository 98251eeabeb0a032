"""Rewrites that save passes over memory and barriers. None of them changes a bit of any result.

Each rule looks at the last node of a pattern, and leaves the earlier ones to be dropped as unused.
"""

from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import TypeAlias

from llamacy import _native
from llamacy.tensor.program import ACTIVATION_OPS, Node, Program

_MOST_WEIGHTS = sum(name.startswith("weight_") for name in _native.OPS["matmul"].operands)


def _ops_taking(operand: str) -> set[str]:
    return {name for name, op in _native.OPS.items() if operand in op.operands}


_TAKE_A_NORM, _TAKE_A_RESIDUAL = _ops_taking("norm"), _ops_taking("residual")


class _Uses:
    """Which node makes each value of a program, and which values can be fused away."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.makers = {value: node for node in program.nodes for value in node.results}
        self.counts = program.use_counts()

    def sole_maker(self, value: int | None, *ops: str) -> Node | None:
        """Returns the maker of a value that has one use, if it is one of these ops."""
        if value is None or self.counts[value] != 1:
            return None
        node = self.makers.get(value)
        return node if node and node.op in ops else None

    def unfinished(self, value: int, *ops: str) -> Node | None:
        """Does the same for a node that has only this result, and no residual yet."""
        node = self.sole_maker(value, *ops)
        return node if node and len(node.results) == 1 and "residual" not in node.operands else None

    @cached_property
    def counts_as_x(self) -> Counter[int]:
        """How often each value is the `x` of an op that could apply a norm to it."""
        return Counter(node.operands["x"] for node in self.program.nodes if node.op in _TAKE_A_NORM)

    def same_shapes(self, *values: int) -> bool:
        return len({self.program.shapes[value] for value in values}) == 1


_Rule: TypeAlias = Callable[[Node, _Uses], Node | None]


def _bias(node: Node, uses: _Uses) -> Node | None:
    """add(matmul, a constant row)"""
    product, bias = uses.unfinished(node.operands["a"], "matmul"), node.operands["b"]
    is_row = bias in uses.program.constants and uses.program.shapes[bias].rows == 1
    if not product or not is_row or "bias_0" in product.operands:
        return None
    return product.changed(node.results, {"bias_0": bias})


def _share_inputs(program: Program) -> Program:
    """Makes one node of the products of one input, so that the input is quantised once."""
    nodes: list[Node] = []
    growing: dict[int, int] = {}  # by input, the index of its latest node
    for node in program.nodes:
        if node.op == "matmul":
            at = growing.get(node.operands["x"])
            if at is not None and (count := len(nodes[at].results)) < _MOST_WEIGHTS:
                own = {k.replace("_0", f"_{count}"): v for k, v in node.operands.items()}
                nodes[at] = nodes[at].changed(nodes[at].results + node.results, own)
                continue
            growing[node.operands["x"]] = len(nodes)
        nodes.append(node)
    return program.with_nodes(nodes)


def _gate(node: Node, uses: _Uses) -> Node | None:
    """mul(activation(gate), up), where one matmul makes both"""
    activation = uses.sole_maker(node.operands["a"], *ACTIVATION_OPS)
    product = uses.sole_maker(up := node.operands["b"], "matmul")
    if not activation or not product or product.results != (activation.operands["x"], up):
        return None
    if uses.counts[activation.operands["x"]] != 1:
        return None
    return product.changed(node.results, {}, gated=True, activation=activation.op)


def _activation(node: Node, uses: _Uses) -> Node | None:
    """activation(matmul)"""
    product = uses.unfinished(node.operands["x"], "matmul")
    if not product or "activation" in product.attributes:
        return None
    return product.changed(node.results, {}, activation=node.op)


def _residual(node: Node, uses: _Uses) -> Node | None:
    """add(residual, a matmul, a post-norm or the experts)"""
    maker = uses.unfinished(node.operands["b"], *_TAKE_A_RESIDUAL)
    if not maker or "gated" in maker.attributes or not uses.same_shapes(*node.operands.values()):
        return None
    return maker.changed(node.results, {"residual": node.operands["a"]})


def _is_plain_norm(norm: Node | None, width: int, uses: _Uses) -> bool:
    """Says whether a node is rms_norm over parts of this width, and nothing more."""
    if not norm or norm.op != "rms_norm" or norm.operands.keys() != {"x", "weight"}:
        return False
    return uses.program.shapes[norm.operands["weight"]].cols == width


def _norm(node: Node, uses: _Uses) -> Node | None:
    """matmul(rms_norm) or expert_ffn(rms_norm), if every use of the norm is such a one"""
    x = node.operands["x"]
    norm = uses.makers.get(x)
    if not norm or uses.counts_as_x[x] != uses.counts[x]:
        return None
    if not _is_plain_norm(norm, uses.program.shapes[x].cols, uses):
        return None
    operands = {"x": norm.operands["x"], "norm": norm.operands["weight"]}
    return node.changed(node.results, operands, **norm.attributes)


def _makers_of_heads(node: Node, uses: _Uses, op: str) -> dict[str, Node]:
    """Returns the makers of q and of any k, if those are all this op with the same attributes."""
    makers: dict[str, Node] = {}
    for name in filter(node.operands.__contains__, "qk"):
        maker = uses.sole_maker(node.operands[name], op)
        if not maker or maker.attributes != makers.get("q", maker).attributes:
            return {}
        makers[name] = maker
    return makers


def _rope(node: Node, uses: _Uses) -> Node | None:
    """attention(rope(q), rope(k))"""
    ropes = _makers_of_heads(node, uses, "rope")
    tables = {rope.operands["table"] for rope in ropes.values()}
    if len(tables) != 1 or ropes["q"].attributes["head_size"] != node.attributes["head_size"]:
        return None
    operands = {name: rope.operands["x"] for name, rope in ropes.items()} | {"table": tables.pop()}
    return node.changed(node.results, operands, **ropes["q"].attributes)


def _head_norms(node: Node, uses: _Uses) -> Node | None:
    """attention(rms_norm(q), rms_norm(k)), with a norm for each head"""
    norms, head_size = _makers_of_heads(node, uses, "rms_norm"), node.attributes["head_size"]
    if not norms or not all(_is_plain_norm(norm, head_size, uses) for norm in norms.values()):
        return None
    operands = {name: norm.operands["x"] for name, norm in norms.items()}
    operands |= {f"{name}_norm": norm.operands["weight"] for name, norm in norms.items()}
    return node.changed(node.results, operands, **norms["q"].attributes)


def _slope_factor(node: Node, uses: _Uses) -> Node | None:
    """activation_backward(x, mul(gradient, factor))"""
    product = uses.sole_maker(node.operands["gradient"], "mul")
    if not product or not uses.same_shapes(*product.operands.values()):
        return None
    operands = {"gradient": product.operands["a"], "factor": product.operands["b"]}
    return node.changed(node.results, operands)


def _activated_factor(node: Node, uses: _Uses) -> Node | None:
    """mul(activation(a), b), even if the activation has other uses: reading it would cost more"""
    a, b = node.operands["a"], node.operands["b"]
    for first, second in ((a, b), (b, a)) if uses.same_shapes(a, b) else ():
        if (maker := uses.makers.get(first)) and maker.op in ACTIVATION_OPS:
            operands = {"a": maker.operands["x"], "b": second}
            return node.changed(node.results, operands, activation=maker.op)
    return None


def _rewritten(program: Program, *rules: tuple[_Rule, set[str] | frozenset[str]]) -> Program:
    """Applies each rule in turn, to the nodes of the ops that it comes with."""
    uses = _Uses(program)
    for rule, ops in rules:
        nodes = [(node.op in ops and rule(node, uses)) or node for node in program.nodes]
        if nodes != program.nodes:
            program = program.with_nodes(nodes)
            uses = _Uses(program)
    return program


def fuse(program: Program) -> Program:
    return _rewritten(
        _share_inputs(_rewritten(program.with_nodes(program.nodes), (_bias, {"add"}))),
        (_gate, {"mul"}),
        (_activation, ACTIVATION_OPS),
        (_residual, {"add"}),
        (_norm, _TAKE_A_NORM),
        (_rope, {"attention"}),
        (_head_norms, {"attention"}),
        (_slope_factor, {"activation_backward"}),
        (_activated_factor, {"mul"}),
    )
