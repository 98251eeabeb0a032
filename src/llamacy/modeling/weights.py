"""A model's tensors."""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace

import numpy as np

from llamacy import _native
from llamacy._support.arguments import Floats
from llamacy._support.cpu import default_threads, new_pool
from llamacy._support.progress import Report
from llamacy._support.resource import handle_of
from llamacy.errors import ModelFileError, UnsupportedError
from llamacy.gguf import types
from llamacy.gguf.header import TensorEntry
from llamacy.gguf.shards import Shards
from llamacy.modeling.offload import Offload
from llamacy.tensor import QuantizedArray, dequantize, quantize
from llamacy.tensor.program import Constant, Shape
from llamacy.tensor.quantized import packed_shape

EMBEDDINGS, HEAD = "token_embd.weight", "output.weight"


def _layout(entry: TensorEntry, flat: bool = False) -> Shape:
    """Chooses how a tensor is held: a matrix packed for the kernels, a vector as plain float32.

    A `flat` one counts as a vector, whatever its shape.
    """
    try:
        shape = packed_shape(types.supported(entry.kind.name), entry.shape)
        _native.tensor_size(shape)
    except UnsupportedError as error:
        raise UnsupportedError(f"{entry.name}: {error}") from None
    except ValueError as error:
        raise ModelFileError(f"{entry.name}: {error}") from None
    is_matrix = len(entry.shape) > 1 and not flat
    return shape if is_matrix else Shape(types.F32.id, False, 1, math.prod(entry.shape))


class Weights:
    """A file's tensors. Tracing declares each one, and then they are loaded or mapped."""

    def __init__(self, shards: Shards, offload: Offload) -> None:
        self.entries = dict(shards.tensors)
        for entry in self.entries.values():
            _layout(entry)  # an unsupported type is reported before any other fault of the file
        self.offload = offload
        self.constants: dict[str, Constant] = {}
        self.on_device: set[str] = set()
        self.sizes: Counter[str] = Counter()  # bytes by backend
        self.checksums: dict[str, int] = {}

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.entries:
            raise ModelFileError(f"the tensor {name} is missing")
        return self.entries[name].shape

    def declare(
        self, name: str, shape: tuple[int, ...], on_device: bool, flat: bool = False
    ) -> Constant:
        """Checks a tensor's shape, and notes where it is used."""
        found = self.shape(name)
        # llama.cpp's tools store a matrix of one row as a vector.
        if shape == (1, *found):
            self.entries[name] = replace(self.entries[name], shape=shape)
        elif found != shape:
            raise ModelFileError(f"{name} has shape {found}, but the settings imply {shape}")
        if name not in self.constants:
            self.constants[name] = Constant(_layout(self.entries[name], flat))
        if on_device:
            self.on_device.add(name)
        return self.constants[name]

    def load(self, shards: Shards, report: Report) -> None:
        """Takes memory for the tensors, which all must have been declared, and reads them."""
        self.sizes = self.offload.allocate(
            (self.constants[name], name in self.on_device) for name in self.entries
        )
        self.checksums = self.pack(
            shards, report, lambda name: nullcontext(self.constants[name].tensor)
        )

    def pack(
        self,
        shards: Shards,
        report: Report,
        target: Callable[[str], AbstractContextManager[_native.Tensor]],
    ) -> dict[str, int]:
        """Reads each tensor, in the file's order, into its target. It returns their checksums."""
        done, total = 0, sum(entry.nbytes for entry in self.entries.values())
        n_threads, checksums = default_threads(), {}
        with closing(new_pool()) as pool:
            for name, entry in self.entries.items():
                with target(name) as tensor:
                    if not self.constants[name].shape.packed and entry.kind != types.F32:
                        tensor.fill(dequantize(shards.read(name)), pool, 1)
                    else:
                        file = handle_of(shards.holders[name])
                        tensor.load(file, entry.offset, entry.nbytes, pool, n_threads)
                    checksums[name] = tensor.checksum
                done += entry.nbytes
                report(done, total)
        return checksums

    def read(self, name: str) -> Floats:
        values = np.empty(self.entries[name].shape, np.float32)
        self.constants[name].tensor.read(values)
        return values

    def stored_type(self, name: str) -> str:
        """Returns the type that `restore` gives: the file's own, or f32 for a quantised vector."""
        kind = self.entries[name].kind
        return kind.name if self.constants[name].shape.packed or kind.block_length == 1 else "f32"

    def restore(self, name: str) -> QuantizedArray:
        entry = self.entries[name]
        if not self.constants[name].shape.packed:
            return quantize(self.read(name), self.stored_type(name))
        data = np.empty(entry.nbytes, np.uint8)
        self.constants[name].tensor.restore(data)
        return QuantizedArray(entry.kind.name, entry.shape, data)

    def close(self) -> None:
        for constant in self.constants.values():
            constant.close()
        self.offload.close()
