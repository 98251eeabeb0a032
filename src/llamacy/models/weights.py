"""A model's tensors, in one buffer."""

import re
from contextlib import closing

import numpy as np

from llamacy import _native
from llamacy._arguments import Floats
from llamacy._cpu import default_threads, new_pool
from llamacy._progress import Report
from llamacy.errors import ModelFileError, UnsupportedError
from llamacy.tensor import Backend, GGUFFile, dequantize, types
from llamacy.tensor.gguf_header import TensorEntry
from llamacy.tensor.program import Shape
from llamacy.tensor.quantized import packed_shape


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


def _order_of_use(entry: TensorEntry) -> tuple[int, int]:
    """A kernel prefetches past the end of its weight, so the next one to run should lie there."""
    layer = re.match(r"blk\.(\d{1,9})\.(\w+)", entry.name)
    if not layer:
        return 2**31, 0
    parts = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    return int(layer[1]), parts.index(layer[2]) if layer[2] in parts else -1


class Weights:
    """Empty until `load`, so that their shapes can be checked first."""

    def __init__(self, file: GGUFFile, backend: Backend) -> None:
        self.entries = file.tensors
        ordered = sorted(self.entries.values(), key=_order_of_use)
        tensors, self.nbytes = backend._place(map(_layout, ordered))
        self.tensors = {entry.name: tensor for entry, tensor in zip(ordered, tensors, strict=True)}

    def load(self, file: GGUFFile, report: Report) -> None:
        done, total = 0, sum(entry.nbytes for entry in self.entries.values())
        n_threads = default_threads()
        with closing(new_pool()) as pool:
            for entry in sorted(self.entries.values(), key=lambda entry: entry.offset):
                tensor = self.tensors[entry.name]
                if len(entry.shape) == 1 and entry.kind != types.F32:
                    tensor.fill(dequantize(file.read(entry.name)), pool, 1)
                else:
                    tensor.load(file._handle, entry.offset, entry.nbytes, pool, n_threads)
                done += entry.nbytes
                report(done, total)

    def read(self, name: str) -> Floats:
        values = np.empty(self.entries[name].shape, np.float32)
        self.tensors[name].read(values)
        return values

    def close(self) -> None:
        for tensor in self.tensors.values():
            tensor.close()
