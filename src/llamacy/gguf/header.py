"""The header of a GGUF file: metadata, then a directory of tensors."""

import math
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from llamacy import _native
from llamacy.errors import ModelFileError, UnsupportedError
from llamacy.gguf import types

MAX_KEYS = MAX_ARRAYS = 1 << 16
MAX_TENSORS = 1 << 18
MAX_STRINGS = 1 << 23
MAX_HEADER_BYTES = 1 << 29
MAX_NESTING = 4
MAX_DIMENSIONS = 4

_STRING, _ARRAY = 8, 9
# The `struct` format of each of GGUF's scalar value types, by its number.
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_LENGTH = struct.Struct("<Q")
_READ_AHEAD = 1 << 20


@dataclass(frozen=True)
class TensorEntry:
    """A tensor's entry in the directory of a GGUF file.

    Attributes:
        name: Its name, such as "blk.0.attn_q.weight".
        kind: Its tensor type.
        shape: Its shape in NumPy order, which is the reverse of the file's.
        offset: Where its data begins, in bytes from the start of the file.
    """

    name: str
    kind: types.TensorType
    shape: tuple[int, ...]
    offset: int

    @property
    def nbytes(self) -> int:
        """The size of the tensor's data, in bytes."""
        return self.kind.row_bytes(math.prod(self.shape))


def _describe_other_format(start: bytes) -> str:
    """Returns the error message for a file that is not GGUF, given its first bytes."""
    text = start.lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if not start:
        return "the file is empty"
    if text.startswith((b"<!doctype", b"<html", b"<?xml", b"<head")):
        return "this is an HTML page, not a GGUF file; download the raw file instead"
    if text.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not a GGUF file; run `git lfs pull`"
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        return "this is the old GGML format; convert it to GGUF"
    if start[8:10] == b'{"':
        return "this is a safetensors file; give the folder that holds it and its config.json"
    return f"this is not a GGUF file: it starts with {start[:8]!r}"


class _Reader:
    """Parses a header, and checks each size against the limits before it reads that much."""

    def __init__(self, file: _native.File, file_size: int) -> None:
        self.file = file
        self.file_size = file_size
        self.data = bytearray()
        self.position = 0
        self.n_strings_left, self.n_arrays_left = MAX_STRINGS, MAX_ARRAYS
        self.read_up_to(min(file_size, _READ_AHEAD))

    def read_up_to(self, end: int) -> None:
        if end <= len(self.data):
            return
        if end > self.file_size:
            raise ModelFileError("the file is truncated or damaged: it ends inside its header")
        if end > MAX_HEADER_BYTES:
            raise ModelFileError(f"the header is larger than the limit of {MAX_HEADER_BYTES} bytes")
        more = bytearray(min(end + _READ_AHEAD, self.file_size) - len(self.data))
        self.file.read(len(self.data), more)
        self.data += more

    def take(self, size: int) -> bytearray:
        self.position += size
        self.read_up_to(self.position)
        return self.data[self.position - size : self.position]

    def scalar(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize(code)))[0]

    def count(self, code: str, what: str, most: int) -> int:
        count: int = self.scalar(code)
        if count > most:
            raise ModelFileError(f"the file declares {count} {what}; the limit is {most}")
        return count

    def strings(self, count: int) -> list[str]:
        self.n_strings_left -= count
        if self.n_strings_left < 0:
            raise ModelFileError(f"the header holds more than the limit of {MAX_STRINGS} strings")
        strings: list[str] = []
        while len(strings) < count:
            self.read_up_to(self.position + 8)
            self.read_up_to(self.position + 8 + _LENGTH.unpack_from(self.data, self.position)[0])
            self.position = _native.read_strings(self.data, self.position, count, strings)
        return strings

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _SCALARS:
            return self.scalar(_SCALARS[kind])
        if kind == _STRING:
            return self.strings(1)[0]
        if kind != _ARRAY:
            raise ModelFileError(f"the metadata has a value of unknown type {kind}")
        if depth == MAX_NESTING:
            raise ModelFileError(f"arrays are nested deeper than the limit of {MAX_NESTING}")
        element, count = self.scalar("I"), self.scalar("Q")
        if element == _STRING:
            return tuple(self.strings(count))
        if element in _SCALARS:
            dtype = np.dtype("<" + _SCALARS[element])
            return np.frombuffer(bytes(self.take(count * dtype.itemsize)), dtype)
        self.n_arrays_left -= count
        if self.n_arrays_left < 0:
            raise ModelFileError(f"arrays hold more than the limit of {MAX_ARRAYS} other arrays")
        return tuple(self.value(element, depth + 1) for _ in range(count))

    def check_magic_and_version(self) -> None:
        if self.data[:4] != b"GGUF":
            raise ModelFileError(_describe_other_format(bytes(self.data[:256])))
        self.position = 4
        version = self.scalar("I")
        if version and not version & 0xFFFF:
            raise ModelFileError("this GGUF file is big-endian; llamacy reads little-endian ones")
        if version not in (2, 3):
            raise ModelFileError(f"this is GGUF version {version}; llamacy reads versions 2 and 3")

    def tensor(self) -> tuple[str, types.TensorType, tuple[int, ...], int]:
        """Reads a tensor's name, type, shape, and offset from the start of the data section."""
        name = self.value(_STRING)
        n_dimensions = self.count("I", f"dimensions for {name}", MAX_DIMENSIONS)
        shape = tuple(reversed([self.scalar("Q") for _ in range(n_dimensions)]))
        try:
            kind = types.by_id(self.scalar("I"))
        except UnsupportedError as error:
            raise UnsupportedError(f"{name}: {error}") from None
        if not shape or 0 in shape or shape[-1] % kind.block_length:
            raise ModelFileError(f"{name} cannot have shape {shape} and type {kind.name}")
        return name, kind, shape, self.scalar("Q")


def _check_extents(entries: list[TensorEntry], file_size: int) -> None:
    """Checks that the tensors do not overlap, and that they end within the file."""
    end = 0
    for entry in sorted(entries, key=lambda entry: entry.offset):
        if entry.offset < end:
            raise ModelFileError(f"{entry.name} overlaps another tensor")
        end = entry.offset + entry.nbytes
    if end > file_size:
        raise ModelFileError(
            f"the file is truncated: it has {file_size} bytes, and its tensors need {end}"
        )


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, TensorEntry]
    number_types: dict[str, str]  # the NumPy type code of each scalar in the metadata, by key


def read_header(file: _native.File, size: int) -> Header:
    """Reads and checks the header of a file of `size` bytes."""
    reader = _Reader(file, size)
    reader.check_magic_and_version()
    n_tensors = reader.count("Q", "tensors", MAX_TENSORS)
    metadata, number_types = {}, {}
    for _ in range(reader.count("Q", "metadata keys", MAX_KEYS)):
        key = reader.value(_STRING)
        if key in metadata:
            raise ModelFileError(f"the metadata key {key!r} appears twice")
        metadata[key] = reader.value(value_type := reader.scalar("I"))
        if value_type in _SCALARS:
            number_types[key] = _SCALARS[value_type]
    listed = [reader.tensor() for _ in range(n_tensors)]

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise ModelFileError(f"general.alignment must be a power of two, not {alignment!r}")
    start = -(-reader.position // alignment) * alignment
    entries = {}
    for name, kind, shape, offset in listed:
        if name in entries:
            raise ModelFileError(f"the tensor {name} appears twice")
        entries[name] = TensorEntry(name, kind, shape, start + offset)
    _check_extents(list(entries.values()), size)
    return Header(metadata, entries, number_types)
