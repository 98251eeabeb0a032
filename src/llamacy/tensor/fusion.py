"""Op fusion, which saves passes over memory and barriers, and changes no bit of any result.

Each rule looks at the last node of a pattern and returns its replacement, or None. The earlier
nodes are left to be dropped as unused.
"""

from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import TypeAlias

from llamacy import _native
from llamacy.tensor.program import ACTIVATION_OPS, Node, Program

_MAX_WEIGHTS = sum(name.startswith("weight_") for name in _native.OPS["matmul"].operands)


def _ops_taking(operand: str) -> set[str]:
    return {name for name, op in _native.OPS.items() if operand in op.operands}


_TAKE_A_NORM, _TAKE_A_RESIDUAL = _ops_taking("norm"), _ops_taking("residual")


class _Uses:
    """The node that produces each value of a program, and how often each value is used."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.producers = {value: node for node in program.nodes for value in node.results}
        self.counts = program.use_counts()

    def sole_producer(self, value: int | None, *ops: str) -> Node | None:
        """Returns the producer of a value that has one use, if it is one of these `ops`."""
        if value is None or self.counts[value] != 1:
            return None
        node = self.producers.get(value)
        return node if node and node.op in ops else None

    def extendable_producer(self, value: int, *ops: str) -> Node | None:
        """Returns the `sole_producer` of a value, if it has no other result and no residual."""
        node = self.sole_producer(value, *ops)
        return node if node and len(node.results) == 1 and "residual" not in node.operands else None

    @cached_property
    def counts_as_x(self) -> Counter[int]:
        """How often each value is the `x` of an op that could apply a norm to it."""
        return Counter(node.operands["x"] for node in self.program.nodes if node.op in _TAKE_A_NORM)

    def same_shapes(self, *values: int) -> bool:
        return len({self.program.shapes[value] for value in values}) == 1


_Rule: TypeAlias = Callable[[Node, _Uses], Node | None]


def _bias(node: Node, uses: _Uses) -> Node | None:
    """Fuses add(matmul, a constant row) into the matmul."""
    product, bias = uses.extendable_producer(node.operands["a"], "matmul"), node.operands["b"]
    is_row = bias in uses.program.constants and uses.program.shapes[bias].rows == 1
    if not product or not is_row or "bias_0" in product.operands:
        return None
    return product.changed(node.results, {"bias_0": bias})


def _merge_matmuls(program: Program) -> Program:
    """Merges the matmuls that have the same input, so that the input is quantised once."""
    nodes: list[Node] = []
    latest: dict[int, int] = {}  # by input, the index in `nodes` of its latest matmul
    for node in program.nodes:
        if node.op == "matmul":
            index = latest.get(node.operands["x"])
            if index is not None and (count := len(nodes[index].results)) < _MAX_WEIGHTS:
                renumbered = {k.replace("_0", f"_{count}"): v for k, v in node.operands.items()}
                nodes[index] = nodes[index].changed(nodes[index].results + node.results, renumbered)
                continue
            latest[node.operands["x"]] = len(nodes)
        nodes.append(node)
    return program.with_nodes(nodes)


def _gate(node: Node, uses: _Uses) -> Node | None:
    """Fuses mul(activation(gate), up) into the matmul that produces both gate and up."""
    activation = uses.sole_producer(node.operands["a"], *ACTIVATION_OPS)
    product = uses.sole_producer(up := node.operands["b"], "matmul")
    if not activation or not product or product.results != (activation.operands["x"], up):
        return None
    if uses.counts[activation.operands["x"]] != 1:
        return None
    return product.changed(node.results, {}, gated=True, activation=activation.op)


def _experts(node: Node, uses: _Uses) -> Node | None:
    """Fuses mix_experts(down(activation(gate(x)) * up(x))) into expert_ffn."""
    down = uses.sole_producer(node.operands["x"], "expert_matmul")
    hidden = down and uses.sole_producer(down.operands["x"], "mul")
    activation = hidden and uses.sole_producer(hidden.operands["a"], *ACTIVATION_OPS)
    if not (down and hidden and activation) or "scales" in node.operands:
        return None
    gate = uses.sole_producer(activation.operands["x"], "expert_matmul")
    up = uses.sole_producer(hidden.operands["b"], "expert_matmul")
    if not (gate and up) or gate.operands["x"] != up.operands["x"]:
        return None
    # expert_ffn has no biases or scales, which would be further operands.
    products, experts = {"gate": gate, "up": up, "down": down}, node.operands["experts"]
    if any(len(p.operands) > 3 or p.operands["experts"] != experts for p in products.values()):
        return None
    operands = node.operands | {name: p.operands["weight"] for name, p in products.items()}
    operands["x"] = gate.operands["x"]
    return Node("expert_ffn", operands, {"activation": activation.op}, node.results)


def _activation(node: Node, uses: _Uses) -> Node | None:
    """Fuses activation(matmul) into the matmul."""
    product = uses.extendable_producer(node.operands["x"], "matmul")
    if not product or "activation" in product.attributes:
        return None
    return product.changed(node.results, {}, activation=node.op)


def _residual(node: Node, uses: _Uses) -> Node | None:
    """Fuses add(residual, x) into the producer of x: a matmul, a post-norm or the experts."""
    producer = uses.extendable_producer(node.operands["b"], *_TAKE_A_RESIDUAL)
    if (
        not producer
        or "gated" in producer.attributes
        or not uses.same_shapes(*node.operands.values())
    ):
        return None
    return producer.changed(node.results, {"residual": node.operands["a"]})


def _is_plain_norm(norm: Node | None, width: int, uses: _Uses) -> bool:
    """Says whether a node is rms_norm over parts of this width, and nothing more."""
    if not norm or norm.op != "rms_norm" or norm.operands.keys() != {"x", "weight"}:
        return False
    return uses.program.shapes[norm.operands["weight"]].cols == width


def _norm(node: Node, uses: _Uses) -> Node | None:
    """Fuses an rms_norm into a matmul or expert_ffn that reads it, if all its readers are such."""
    x = node.operands["x"]
    norm = uses.producers.get(x)
    if not norm or uses.counts_as_x[x] != uses.counts[x]:
        return None
    if not _is_plain_norm(norm, uses.program.shapes[x].cols, uses):
        return None
    operands = {"x": norm.operands["x"], "norm": norm.operands["weight"]}
    return node.changed(node.results, operands, **norm.attributes)


def _qk_producers(node: Node, uses: _Uses, op: str) -> dict[str, Node]:
    """Returns the producers of q and any k, if all are this `op` with the same attributes."""
    producers: dict[str, Node] = {}
    for name in ("q", "k"):
        if name not in node.operands:
            continue
        producer = uses.sole_producer(node.operands[name], op)
        if not producer or producer.attributes != producers.get("q", producer).attributes:
            return {}
        producers[name] = producer
    return producers


def _rope(node: Node, uses: _Uses) -> Node | None:
    """Fuses attention(rope(q), rope(k)) into the attention."""
    ropes = _qk_producers(node, uses, "rope")
    tables = {rope.operands["table"] for rope in ropes.values()}
    if len(tables) != 1 or ropes["q"].attributes["head_size"] != node.attributes["head_size"]:
        return None
    operands = {name: rope.operands["x"] for name, rope in ropes.items()} | {"table": tables.pop()}
    return node.changed(node.results, operands, **ropes["q"].attributes)


def _head_norms(node: Node, uses: _Uses) -> Node | None:
    """Fuses attention(rms_norm(q), rms_norm(k)) into the attention, for norms over each head."""
    norms, head_size = _qk_producers(node, uses, "rms_norm"), node.attributes["head_size"]
    if not norms or not all(_is_plain_norm(norm, head_size, uses) for norm in norms.values()):
        return None
    operands = {name: norm.operands["x"] for name, norm in norms.items()}
    operands |= {f"{name}_norm": norm.operands["weight"] for name, norm in norms.items()}
    return node.changed(node.results, operands, **norms["q"].attributes)


def _mul_into_activation_backward(node: Node, uses: _Uses) -> Node | None:
    """Fuses activation_backward(x, mul(gradient, factor)) into one op."""
    product = uses.sole_producer(node.operands["gradient"], "mul")
    if not product or not uses.same_shapes(*product.operands.values()):
        return None
    operands = {"gradient": product.operands["a"], "factor": product.operands["b"]}
    return node.changed(node.results, operands)


def _activation_into_mul(node: Node, uses: _Uses) -> Node | None:
    """Fuses mul(activation(a), b) into the mul.

    It does so even if the activation has other uses, as reading it costs more than recomputing it.
    """
    a, b = node.operands["a"], node.operands["b"]
    if not uses.same_shapes(a, b):
        return None
    for first, second in ((a, b), (b, a)):
        if (producer := uses.producers.get(first)) and producer.op in ACTIVATION_OPS:
            operands = {"a": producer.operands["x"], "b": second}
            return node.changed(node.results, operands, activation=producer.op)
    return None


def _rewritten(program: Program, *rules: tuple[_Rule, set[str] | frozenset[str]]) -> Program:
    """Applies each rule in turn, to the nodes of the ops that it is paired with."""
    uses = _Uses(program)
    for rule, ops in rules:
        nodes = [(node.op in ops and rule(node, uses)) or node for node in program.nodes]
        if nodes != program.nodes:
            program = program.with_nodes(nodes)
            uses = _Uses(program)
    return program


def fuse(program: Program) -> Program:
    """Returns the program with its ops fused, and without those that no output needs."""
    program = program.with_nodes(program.nodes)
    program = _rewritten(program, (_bias, {"add"}), (_experts, {"mix_experts"}))
    return _rewritten(
        _merge_matmuls(program),
        (_gate, {"mul"}),
        (_activation, ACTIVATION_OPS),
        (_residual, {"add"}),
        (_norm, _TAKE_A_NORM),
        (_rope, {"attention"}),
        (_head_norms, {"attention"}),
        (_mul_into_activation_backward, {"activation_backward"}),
        (_activation_into_mul, {"mul"}),
    )
