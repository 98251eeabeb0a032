"""An array in one of GGUF's tensor types."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from llamacy.gguf import types


@dataclass(frozen=True, eq=False)
class QuantizedArray:
    """An array in one of GGUF's tensor types, held as the bytes that a file stores.

    Args:
        type: The name of the tensor type, such as "q4_0" or "f16".
        shape: The shape of the values, in NumPy order. The last axis must be a multiple of the
            type's block length.
        data: The bytes, as an array or a buffer. They are kept as a uint8 array of shape
            `[*shape[:-1], bytes per row]`.
    """

    type: str
    shape: tuple[int, ...]
    data: NDArray[np.uint8]

    def __post_init__(self) -> None:
        kind, shape = types.supported(self.type), tuple(int(size) for size in self.shape)
        check_shape(shape, kind)
        data = self.data if isinstance(self.data, np.ndarray) else np.frombuffer(self.data, "u1")
        data = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        if data.size != kind.row_bytes(math.prod(shape)):
            raise ValueError(f"{data.size} bytes are not a {kind.name} array of shape {shape}")
        object.__setattr__(self, "type", kind.name)
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "data", data.reshape(*shape[:-1], -1))

    def __repr__(self) -> str:
        return f"QuantizedArray(type={self.type!r}, shape={self.shape}, {self.data.size} bytes)"


def check_shape(shape: tuple[int, ...], kind: types.TensorType) -> None:
    """Raises ValueError unless the shape is not empty, and its rows are whole blocks of `kind`."""
    if not shape or min(shape) < 1 or shape[-1] % kind.block_length:
        raise ValueError(
            f"{kind.name} needs rows whose length is a multiple of {kind.block_length}, "
            f"not shape {shape}"
        )
