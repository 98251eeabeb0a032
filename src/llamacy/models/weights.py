"""A model's tensors."""

from contextlib import closing
from dataclasses import replace

import numpy as np

from llamacy import _native
from llamacy._arguments import Floats
from llamacy._cpu import default_threads, new_pool
from llamacy._progress import Report
from llamacy.errors import ModelFileError, UnsupportedError
from llamacy.models.offload import Offload
from llamacy.tensor import QuantizedArray, dequantize, quantize, types
from llamacy.tensor.gguf_header import TensorEntry
from llamacy.tensor.gguf_shards import Shards
from llamacy.tensor.program import Shape
from llamacy.tensor.quantized import packed_shape

EMBEDDINGS, HEAD = "token_embd.weight", "output.weight"
# llama.cpp's tools store a matrix of one row as a vector.
_MATRICES = ("token_types.weight", "cls.output.weight")


def _layout(entry: TensorEntry) -> Shape:
    """Matrices are packed for the kernels; vectors are plain float32."""
    try:
        shape = Shape(*packed_shape(types.supported(entry.kind.name), entry.shape))
        _native.tensor_size(shape)
    except UnsupportedError as error:
        raise UnsupportedError(f"{entry.name}: {error}") from None
    except ValueError as error:
        raise ModelFileError(f"{entry.name}: {error}") from None
    return shape if len(entry.shape) > 1 else Shape(types.F32.id, False, 1, shape.cols)


class Weights:
    """Empty until `load`, so that their shapes can be checked first."""

    def __init__(self, shards: Shards, offload: Offload) -> None:
        self.entries = dict(shards.tensors)
        for name in _MATRICES:
            if name in self.entries and len(shape := self.entries[name].shape) == 1:
                self.entries[name] = replace(self.entries[name], shape=(1, *shape))
        self.offload = offload
        self.tensors, self.sizes = offload.place({n: _layout(e) for n, e in self.entries.items()})

    def load(self, shards: Shards, report: Report) -> None:
        done, total = 0, sum(entry.nbytes for entry in self.entries.values())
        n_threads = default_threads()
        with closing(new_pool()) as pool:
            for name, entry in self.entries.items():
                tensor, file = self.tensors[name], shards.holders[name]
                if len(entry.shape) == 1 and entry.kind != types.F32:
                    tensor.fill(dequantize(file.read(name)), pool, 1)
                else:
                    tensor.load(file._handle, entry.offset, entry.nbytes, pool, n_threads)
                done += entry.nbytes
                report(done, total)

    def read(self, name: str) -> Floats:
        values = np.empty(self.entries[name].shape, np.float32)
        self.tensors[name].read(values)
        return values

    def stored_type(self, name: str) -> str:
        """The type that `restore` gives: the file's, but for a quantised vector."""
        entry = self.entries[name]
        return entry.kind.name if len(entry.shape) > 1 or entry.kind.block_length == 1 else "f32"

    def restore(self, name: str) -> QuantizedArray:
        entry = self.entries[name]
        if len(entry.shape) == 1:
            return quantize(self.read(name), self.stored_type(name))
        data = np.empty(entry.nbytes, np.uint8)
        self.tensors[name].restore(data)
        return QuantizedArray(entry.kind.name, entry.shape, data)

    def close(self) -> None:
        for tensor in self.tensors.values():
            tensor.close()
        self.offload.close()
