"""The tensor layer: the objects that the engine itself runs on, usable with no language model."""

from llamacy.gguf.array import QuantizedArray
from llamacy.gguf.file import GGUFFile
from llamacy.tensor.backend import Backend, Buffer, Event
from llamacy.tensor.graph import Graph, Tensor
from llamacy.tensor.ops import (
    add,
    cross_entropy,
    gelu,
    layer_norm,
    matmul,
    mul,
    rms_norm,
    silu,
    take_rows,
)
from llamacy.tensor.quantized import dequantize, quantize
from llamacy.tensor.scheduler import GraphAllocator, Scheduler

__all__ = [
    "Backend",
    "Buffer",
    "Event",
    "GGUFFile",
    "Graph",
    "GraphAllocator",
    "QuantizedArray",
    "Scheduler",
    "Tensor",
    "add",
    "cross_entropy",
    "dequantize",
    "gelu",
    "layer_norm",
    "matmul",
    "mul",
    "quantize",
    "rms_norm",
    "silu",
    "take_rows",
]
