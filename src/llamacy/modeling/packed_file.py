"""The file behind `Model(mmap=True)`: a model's tensors as the kernels read them.

    the tensors, side by side, in the layout of csrc/quant/types.h
    uint64 [n_tensors]: their checksums, from which the model's fingerprint is made
    32 bytes: the SHA-256 of the version and of the tensors' names and shapes
    uint32: the version
    8 bytes: MAGIC

What identifies the file is at its end, so one that has been cut short is not taken for whole.
"""

import hashlib
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from llamacy import _native
from llamacy._support.arguments import PathLike
from llamacy._support.files import cached, replacing
from llamacy._support.progress import Report
from llamacy._support.resource import handle_of
from llamacy.errors import ModelFileError
from llamacy.gguf.shards import Shards
from llamacy.modeling.weights import Weights

MAGIC = b"LLAMACYP"
# Increase this whenever the layout of any type changes. A file of another version is not used.
VERSION = 1
# Linux can map a file in huge pages, which speeds up generation, where it was written in such.
_HUGE_PAGE = 2 << 20
_N_TRIES = 5


def _ending(weights: Weights) -> bytes:
    shapes = [(name, *map(int, weights.constants[name].shape)) for name in weights.entries]
    digest = hashlib.sha256(ascii((VERSION, shapes)).encode()).digest()
    return digest + struct.pack("<I", VERSION) + MAGIC


def _write(weights: Weights, shards: Shards, report: Report, path: Path) -> None:
    """Packs one tensor at a time, so the model need not fit in memory."""
    with replacing(path) as partial_path, partial_path.open("wb", _HUGE_PAGE) as file:

        @contextmanager
        def appended(name: str) -> Iterator[_native.Tensor]:
            shape = weights.constants[name].shape
            buffer = _native.Buffer(handle_of(weights.offload.host), _native.tensor_size(shape))
            yield _native.Tensor(buffer, 0, shape)
            packed: Any = _native.BufferBytes(buffer)
            rest = memoryview(packed)
            while rest:
                rest = rest[file.write(rest[: _HUGE_PAGE - file.tell() % _HUGE_PAGE]) :]

        checksums = weights.pack(shards, report, appended).values()
        file.write(struct.pack(f"<{len(checksums)}Q", *checksums) + _ending(weights))
    # Changing it in place would pull the weights from under the processes that use them.
    # Windows refuses that by itself, and would not delete a file that is read-only.
    if sys.platform != "win32":
        with suppress(FileNotFoundError):
            path.chmod(0o444)


def _map(weights: Weights, path: Path) -> bool:
    """Gives the weights the file's tensors, and returns False if the file is not whole."""
    constants = [weights.constants[name] for name in weights.entries]
    sizes = [_native.tensor_size(constant.shape) for constant in constants]
    size, ending, host = sum(sizes), _ending(weights), weights.offload.host
    tail = bytearray(8 * len(sizes) + len(ending))
    descriptor = os.open(path, os.O_RDONLY)
    with closing(_native.File(descriptor)) as file:
        if os.fstat(descriptor).st_size != size + len(tail):
            return False
        file.read(size, tail)
        if not tail.endswith(ending):
            return False
        with closing(_native.Buffer(handle_of(host), size, file)) as buffer:
            offset = 0
            for constant, own_size in zip(constants, sizes, strict=True):
                constant.tensor = _native.Tensor(buffer, offset, constant.shape)
                offset += own_size
    checksums = struct.unpack_from(f"<{len(sizes)}Q", tail)
    weights.checksums = dict(zip(weights.entries, checksums, strict=True))
    weights.sizes[host.name] = size
    return True


def map_weights(weights: Weights, shards: Shards, source: PathLike, report: Report) -> None:
    """Maps the weights from the cache folder, where they are first written if need be."""
    inputs, write = [file.path for file in shards.files], partial(_write, weights, shards, report)
    for _ in range(_N_TRIES):
        path = cached(source, "mapped", _ending(weights).hex(), inputs, write, ".packed")
        with suppress(FileNotFoundError):  # Another process may delete it at any moment.
            if _map(weights, path):
                return
            path.unlink()
    raise ModelFileError(f"{path} is changed or deleted as soon as it has been written")
