"""An open GGUF file."""

import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from llamacy import _native
from llamacy._support import arguments
from llamacy._support.arguments import PathLike
from llamacy._support.resource import Resource
from llamacy.errors import ModelFileError, UnsupportedError
from llamacy.gguf.array import QuantizedArray
from llamacy.gguf.header import TensorEntry, read_header


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Puts `path` before the message of any ModelFileError or UnsupportedError in the block."""
    try:
        yield
    except (ModelFileError, UnsupportedError) as error:
        if not str(error).startswith(str(path)):
            error.args = (f"{path}: {error}",)
        raise


class GGUFFile(Resource[_native.File]):
    """The GGUF file at `path`, open for reading. Opening it reads only the header.

    Attributes:
        metadata: The values by key. An array of numbers is a NumPy array, and any other a tuple.
        tensors: The type, shape and offset of each tensor, by name.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = arguments.path(path)
        status = self.path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ModelFileError(f"{self.path} is not a regular file")
        self._handle = _native.File(os.open(self.path, os.O_RDONLY))
        try:
            with naming(self.path):
                metadata, entries, self._number_types = read_header(self._handle, status.st_size)
        except BaseException:
            self.close()
            raise
        self.metadata: Mapping[str, Any] = MappingProxyType(metadata)
        self.tensors: Mapping[str, TensorEntry] = MappingProxyType(entries)

    def read(self, name: str) -> QuantizedArray:
        """Reads the tensor with this `name`, in the type that the file stores it in."""
        entry = self.tensors[name]
        data = np.empty(entry.nbytes, np.uint8)
        self._handle.read(entry.offset, data)
        return QuantizedArray(entry.kind.name, entry.shape, data)

    def _describe(self) -> str:
        return f"{self.path}, {len(self.tensors)} tensors"


def typed_metadata(file: GGUFFile) -> dict[str, Any]:
    """Returns the metadata with each number in the type that the file has, to be written again."""
    codes = file._number_types  # noqa: SLF001
    return {
        key: np.dtype(codes[key]).type(value) if key in codes else value
        for key, value in file.metadata.items()
    }
