"""Converting between floats and GGUF's tensor types."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from llamacy import _native
from llamacy._support.arguments import Floats
from llamacy._support.cpu import default_threads, new_pool
from llamacy.errors import UnsupportedError
from llamacy.gguf import types
from llamacy.gguf.array import QuantizedArray, check_shape
from llamacy.tensor.backend import Backend, place
from llamacy.tensor.program import Shape

# The types that can be written, each with the magnitude at which a value, or its block's float16
# scale, would become infinite.
_OVERFLOW_AT = {
    "f32": math.inf,
    "f16": 65520,
    "bf16": math.inf,
    "q8_0": 65520 * 127,
    "q6_k": 65520 * 128 * 16,
    "q5_k": 65520 * 32,
    "q5_1": 65520,
    "q5_0": 65520 * 16,
    "q4_k": 65520 * 32,
    "q4_1": 65520,
    "q4_0": 65520 * 8,
}
# Rows are quantised in chunks of about this many values, which keeps the temporaries small.
_CHUNK_VALUES = 1 << 18


def packed_shape(kind: types.TensorType, shape: tuple[int, ...]) -> Shape:
    """Returns the Shape of a weight packed in panels, with all axes but the last as its rows."""
    return Shape(kind.id, True, math.prod(shape[:-1]), shape[-1])


def upload(shape: Shape, data: NDArray[Any]) -> _native.Tensor:
    """Returns a new tensor on the CPU, in a buffer of its own, filled from `data`."""
    (tensor,), _ = place(Backend("cpu"), [shape])
    tensor.fill(data, new_pool(), 1)
    return tensor


def quantize(values: ArrayLike, type: str) -> QuantizedArray:
    """Rounds an array of floats to a tensor type, as llama.cpp's tools do.

    A value that is too large for the type raises OverflowError.

    Args:
        values: The array, `[..., n]`, where `n` is a multiple of the type's block length: 256 for
            the K types, 32 for the other quantised ones, and 1 for floats.
        type: "f32", "f16", "bf16", "q8_0", "q5_0", "q5_1", "q4_0", "q4_1", "q4_k", "q5_k" or
            "q6_k".
    """
    from concurrent.futures import ThreadPoolExecutor

    import gguf

    kind = types.supported(type)
    if kind.name not in _OVERFLOW_AT:
        raise UnsupportedError(f"llamacy quantises to {', '.join(_OVERFLOW_AT)}; not to {type}")
    array = np.asarray(values)
    check_shape(array.shape, kind)
    rows = array.reshape(-1, array.shape[-1])
    data = np.empty((len(rows), kind.row_bytes(rows.shape[1])), np.uint8)
    step = max(1, _CHUNK_VALUES // rows.shape[1])

    def quantize_chunk(first: int) -> None:
        chunk = np.ascontiguousarray(rows[first : first + step], "f4")
        out = data[first : first + step]
        largest = np.fmax.reduce(np.abs(chunk), axis=None)  # which a NaN does not hide
        if largest >= _OVERFLOW_AT[kind.name]:
            raise OverflowError(f"the value {largest} is too large for {kind.name}")
        if kind.name.endswith("_k"):
            if np.isnan(chunk).any():
                raise OverflowError(f"{kind.name} cannot hold NaN")
            _native.round_to_type(kind.id, chunk, out)
        else:
            out[:] = gguf.quantize(chunk, gguf.GGMLQuantizationType(kind.id)).view(np.uint8)

    with ThreadPoolExecutor(default_threads()) as threads:
        list(threads.map(quantize_chunk, range(0, len(rows), step)))
    return QuantizedArray(kind.name, array.shape, data)


def dequantize(array: QuantizedArray) -> Floats:
    """Returns the values of a quantised `array` in float32, as the engine's kernels read them."""
    if not isinstance(array, QuantizedArray):
        raise TypeError(f"expected a QuantizedArray, not {array.__class__.__name__}")
    values = np.empty(array.shape, np.float32)
    upload(packed_shape(types.supported(array.type), array.shape), array.data).read(values)
    return values
