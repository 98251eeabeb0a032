"""GGUF's tensor types, and which of them the engine runs."""

from typing import NamedTuple

from llamacy import _native
from llamacy.errors import UnsupportedError


class TensorType(NamedTuple):
    id: int
    name: str
    block_length: int
    block_bytes: int

    def row_bytes(self, length: int) -> int:
        return length // self.block_length * self.block_bytes


F32 = TensorType(0, "f32", 1, 4)
F16 = TensorType(1, "f16", 1, 2)
I32 = TensorType(26, "i32", 1, 4)
BF16 = TensorType(30, "bf16", 1, 2)

# Known here so that loading a model does not wait for the `gguf` package to import.
_COMMON = (
    F32,
    F16,
    BF16,
    I32,
    TensorType(2, "q4_0", 32, 18),
    TensorType(6, "q5_0", 32, 22),
    TensorType(8, "q8_0", 32, 34),
    TensorType(12, "q4_k", 256, 144),
    TensorType(13, "q5_k", 256, 176),
    TensorType(14, "q6_k", 256, 210),
)
_BY_ID = {kind.id: kind for kind in _COMMON}
SUPPORTED = {_BY_ID[number].name: _BY_ID[number] for number in _native.packed_types()}


def _unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(f"{what} is not supported; llamacy has {', '.join(SUPPORTED).upper()}")


def by_id(number: int) -> TensorType:
    """Any type that GGUF defines, whether or not the engine runs it."""
    if number in _BY_ID:
        return _BY_ID[number]
    from gguf import GGML_QUANT_SIZES

    for kind, sizes in GGML_QUANT_SIZES.items():
        if kind == number:
            return TensorType(number, kind.name.lower(), *sizes)
    raise _unsupported(f"tensor type {number}")


def supported(name: str) -> TensorType:
    if not isinstance(name, str):
        raise TypeError(f"a tensor type is a name such as 'q8_0', not {type(name).__name__}")
    if name.lower() not in SUPPORTED:
        raise _unsupported(f"tensor type {name.upper()}")
    return SUPPORTED[name.lower()]
