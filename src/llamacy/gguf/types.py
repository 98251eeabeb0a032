"""GGUF's tensor types, and which of them the engine runs."""

from typing import NamedTuple

from llamacy import _native
from llamacy.errors import UnsupportedError


class TensorType(NamedTuple):
    """One of GGUF's tensor types, which stores a row as a series of blocks.

    Attributes:
        id: Its number in GGUF.
        name: Its name in lower case, such as "q4_0".
        block_length: The number of values in a block.
        block_bytes: The size of a block, in bytes.
    """

    id: int
    name: str
    block_length: int
    block_bytes: int

    def row_bytes(self, length: int) -> int:
        """Returns the bytes that `length` values take, which must be a whole number of blocks."""
        return length // self.block_length * self.block_bytes


# Each row has the fields of a TensorType, the size of any codebook, and whether devices run it.
_ENGINE_TYPES = _native.packed_types()
SUPPORTED = {row[1]: TensorType(*row[:4]) for row in _ENGINE_TYPES}
F32, F16 = SUPPORTED["f32"], SUPPORTED["f16"]
I32 = TensorType(_native.I32, "i32", 1, 4)
ON_DEVICES = {row[0] for row in _ENGINE_TYPES if row[5]}
_BY_ID = {kind.id: kind for kind in (*SUPPORTED.values(), I32)}
_lacking_codebooks = {row[1] for row in _ENGINE_TYPES if row[4]}


def _load_codebook(kind: TensorType) -> None:
    """Gives the engine a type's codebook from the gguf package, packed for lc_set_codebook."""
    import gguf.quants

    quant = getattr(gguf.quants, kind.name.upper())
    quant.init_grid()
    entries = quant.grid.reshape(quant.grid_shape)
    ranks = (entries[..., None] > quant.grid_map).sum(-1)
    shifts = [0, 8, 4, 12, 2, 10, 6, 14][: ranks.shape[1]]
    _native.set_codebook(kind.id, (ranks << shifts).sum(-1).astype("u2"))
    _lacking_codebooks.discard(kind.name)


def _unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(f"{what} is not supported; llamacy has {', '.join(SUPPORTED).upper()}")


def by_id(number: int) -> TensorType:
    """Returns the tensor type with this GGUF number, whether or not the engine runs it."""
    if number in _BY_ID:
        return _BY_ID[number]
    from gguf import GGML_QUANT_SIZES

    for kind, sizes in GGML_QUANT_SIZES.items():
        if kind == number:
            return TensorType(number, kind.name.lower(), *sizes)
    raise _unsupported(f"tensor type {number}")


def supported(name: str) -> TensorType:
    """Returns the tensor type with this name, which must be one that the engine runs.

    The first call for a type that has a codebook also loads that into the engine.
    """
    if not isinstance(name, str):
        raise TypeError(f"a tensor type is a name such as 'q8_0', not {type(name).__name__}")
    if name.lower() not in SUPPORTED:
        raise _unsupported(f"tensor type {name.upper()}")
    kind = SUPPORTED[name.lower()]
    if kind.name in _lacking_codebooks:
        _load_codebook(kind)
    return kind
