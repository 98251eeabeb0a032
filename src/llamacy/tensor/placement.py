"""Choosing where each op runs, and lowering a program to the engine's form."""

from contextlib import closing
from functools import cache

import numpy as np

from llamacy import _native
from llamacy._support.cpu import new_pool
from llamacy.gguf import types
from llamacy.tensor.backend import Backend, place
from llamacy.tensor.program import Node, Program, Shape


def device_takes(shape: Shape) -> bool:
    """Says whether the devices' kernels can read a tensor of this shape's type."""
    return not shape.packed or shape.type in types.ON_DEVICES


def _on_device(node: Node, program: Program, previous_on_device: bool) -> bool:
    if "group" in node.attributes:
        return (node.attributes["group"], node.attributes["slot"]) in program.device_slots
    values = node.operands.values()
    if not _native.OPS[node.op].on_devices:
        return False
    if not all(device_takes(program.shapes[value]) for value in values):
        return False
    weights = [program.constants[value] for value in values if value in program.pinned]
    if weights:
        return all(weight.tensor.on_device for weight in weights)
    # An op with no weights stays on the previous op's backend, which saves a copy. In a graph with
    # no weights at all, the device runs whatever it can.
    return previous_on_device or not program.pinned


def nodes_on_device(program: Program, device: Backend | None) -> list[bool]:
    """Returns, for each node, whether it runs on the device."""
    chosen = [program.starts_on_device]
    for node in program.nodes:
        chosen.append(device is not None and _on_device(node, program, chosen[-1]))
    return chosen[1:]


def _copy_to(tensor: _native.Tensor, shape: Shape, backend: Backend) -> _native.Tensor:
    data = np.empty(shape.rows * types.by_id(shape.type).row_bytes(shape.cols), np.uint8)
    tensor.restore(data)
    (copy,), _ = place(backend, [shape])
    with closing(new_pool()) as pool:
        copy.fill(data, pool, 1)
    return copy


def lower(program: Program, device: Backend | None) -> _native.Graph:
    """Returns the program as a native graph, with each op placed on the CPU or on `device`.

    A constant that is not where its op runs is copied there, once.
    """
    graph = _native.Graph()
    numbers = {value: graph.input(program.shapes[value]) for value in program.inputs.values()}

    @cache
    def constant(value: int, on_device: bool) -> int:
        tensor = program.constants[value].tensor
        if tensor.on_device != on_device:
            backend = device if device and on_device else Backend("cpu")
            tensor = _copy_to(tensor, program.shapes[value], backend)
        return graph.constant(tensor)

    for node, on_device in zip(program.nodes, nodes_on_device(program, device), strict=True):
        operands = {
            name: constant(value, on_device) if value in program.constants else numbers[value]
            for name, value in node.operands.items()
        }
        results = graph.apply(node.op, operands, node.attributes, on_device)
        numbers.update(zip(node.results, results, strict=True))
    for value in program.outputs.values():
        graph.output(numbers[value])
    return graph
