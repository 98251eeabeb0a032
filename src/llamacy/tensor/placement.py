"""Choosing where each op runs, and lowering a program to the engine's form."""

from contextlib import closing
from functools import cache

import numpy as np

from llamacy import _native
from llamacy._cpu import new_pool
from llamacy.tensor import types
from llamacy.tensor.backend import Backend
from llamacy.tensor.program import Node, Program, Shape

_CACHED_OPS = ("attention", "store_source", "cross_attention")
_LAYER = 2  # among their parameters
_DEVICE_OPS = _native.device_ops()


def device_takes(shape: Shape) -> bool:
    return not shape.packed or shape.type in types.ON_DEVICES


def _on_device(node: Node, program: Program, follows: bool) -> bool:
    if node.op in _CACHED_OPS:
        return node.params[_LAYER] >= program.n_host_layers
    values = [value for value in node.operands if value is not None]
    if node.op not in _DEVICE_OPS or not all(device_takes(program.shapes[v]) for v in values):
        return False
    anchors = [program.constants[value].on_device for value in values if value in program.anchors]
    # With no weights to follow, staying put saves a copy.
    return all(anchors) if anchors else follows or not program.anchors


def sides(program: Program, device: Backend | None) -> list[bool]:
    """For each node, whether it runs on the device."""
    chosen = [program.n_host_layers == 0]
    for node in program.nodes:
        chosen.append(device is not None and _on_device(node, program, chosen[-1]))
    return chosen[1:]


def _copied(tensor: _native.Tensor, shape: Shape, backend: Backend) -> _native.Tensor:
    data = np.empty(shape.rows * types.by_id(shape.type).row_bytes(shape.cols), np.uint8)
    tensor.restore(data)
    (copy,), _ = backend._place([shape])
    with closing(new_pool()) as pool:
        copy.fill(data, pool, 1)
    return copy


def lower(program: Program, device: Backend | None) -> _native.Graph:
    """A constant that is not where its op runs is copied there, once."""
    graph = _native.Graph()
    numbers = {value: graph.input(program.shapes[value]) for value in program.inputs.values()}

    @cache
    def constant(value: int, on_device: bool) -> int:
        tensor = program.constants[value]
        if tensor.on_device != on_device:
            backend = device if device and on_device else Backend("cpu")
            tensor = _copied(tensor, program.shapes[value], backend)
        return graph.constant(tensor)

    for node, on_device in zip(program.nodes, sides(program, device), strict=True):
        operands = [
            None if v is None else constant(v, on_device) if v in program.constants else numbers[v]
            for v in node.operands
        ]
        results = graph.apply(node.op, operands, node.params, on_device)
        numbers.update(zip(node.results, results, strict=True))
    for value in program.outputs.values():
        graph.output(numbers[value])
    return graph
