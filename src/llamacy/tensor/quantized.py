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

# Each with the magnitude at which it, or its float16 scale, would become infinite.
_WRITABLE = {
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
# Rows are quantised in pieces of about this many values, which keeps the temporaries small.
_PIECE = 1 << 18


def packed_shape(kind: types.TensorType, shape: tuple[int, ...]) -> Shape:
    return Shape(kind.id, True, math.prod(shape[:-1]), shape[-1])


def upload(shape: Shape, data: NDArray[Any]) -> _native.Tensor:
    """A tensor in a buffer of its own."""
    (tensor,), _ = place(Backend("cpu"), [shape])
    tensor.fill(data, new_pool(), 1)
    return tensor


def quantize(values: ArrayLike, type: str) -> QuantizedArray:
    """Round to a tensor type, as llama.cpp's tools do."""
    from concurrent.futures import ThreadPoolExecutor

    import gguf

    kind = types.supported(type)
    if kind.name not in _WRITABLE:
        raise UnsupportedError(f"llamacy quantises to {', '.join(_WRITABLE)}; not to {type}")
    array = np.asarray(values)
    check_shape(array.shape, kind)
    rows = array.reshape(-1, array.shape[-1])
    data = np.empty((len(rows), kind.row_bytes(rows.shape[1])), np.uint8)
    step = max(1, _PIECE // rows.shape[1])

    def round_piece(first: int) -> None:
        piece, out = (
            np.ascontiguousarray(rows[first : first + step], "f4"),
            data[first : first + step],
        )
        if np.abs(piece).max() >= _WRITABLE[kind.name]:
            raise OverflowError(f"the value {np.abs(piece).max()} is too large for {kind.name}")
        if kind.name.endswith("_k"):
            if np.isnan(piece).any():
                raise OverflowError(f"{kind.name} cannot hold NaN")
            _native.round_to_type(kind.id, piece, out)
        else:
            out[:] = gguf.quantize(piece, gguf.GGMLQuantizationType(kind.id)).view(np.uint8)

    with ThreadPoolExecutor(default_threads()) as threads:
        list(threads.map(round_piece, range(0, len(rows), step)))
    return QuantizedArray(kind.name, array.shape, data)


def dequantize(array: QuantizedArray) -> Floats:
    """The float32 values that the engine's kernels stand for."""
    if not isinstance(array, QuantizedArray):
        raise TypeError(f"expected a QuantizedArray, not {array.__class__.__name__}")
    values = np.empty(array.shape, np.float32)
    upload(packed_shape(types.supported(array.type), array.shape), array.data).read(values)
    return values
