"""Saved state: a header, the engine's sequences (csrc/memory/state.c), and a SHA-256 of both."""

import hashlib
import struct
from typing import Any

from llamacy import _native
from llamacy.errors import StateError

_MAGIC = b"LLAMACYS"
_VERSION = 1
# Magic, version, the model's fingerprint, and the adapters' origin.
_HEADER = struct.Struct("<8sI32sQ")
_CHECKSUM_SIZE = 32


def size(handle: _native.Context, seq_id: int) -> int:
    return _HEADER.size + handle.state_size(seq_id) + _CHECKSUM_SIZE


def take(handle: _native.Context, seq_id: int, fingerprint: str, origin: int) -> memoryview:
    data = memoryview(bytearray(size(handle, seq_id)))
    _HEADER.pack_into(data, 0, _MAGIC, _VERSION, bytes.fromhex(fingerprint), origin)
    handle.write_state(seq_id, data[_HEADER.size : -_CHECKSUM_SIZE])
    data[-_CHECKSUM_SIZE:] = hashlib.sha256(data[:-_CHECKSUM_SIZE]).digest()
    return data


def check_magic(start: bytes) -> None:
    if not _MAGIC.startswith(start[: len(_MAGIC)]):
        raise StateError("this is not llamacy's saved state")


def sequences_of(given: Any, fingerprint: str, origin: int) -> memoryview:
    """The engine's part, once all that surrounds it has been checked."""
    data = memoryview(given).cast("B")
    check_magic(bytes(data[: len(_MAGIC)]))
    if len(data) < _HEADER.size + _CHECKSUM_SIZE:
        raise StateError("the state is truncated")
    _, version, model, adapters = _HEADER.unpack_from(data)
    if version != _VERSION:
        raise StateError(f"the state has format {version}, and this llamacy reads {_VERSION}")
    if hashlib.sha256(data[:-_CHECKSUM_SIZE]).digest() != data[-_CHECKSUM_SIZE:]:
        raise StateError("the state is truncated or damaged")
    if model.hex() != fingerprint:
        raise StateError("the state is from another model")
    if adapters != origin:
        raise StateError("the state was saved with other adapters or another control vector")
    return data[_HEADER.size : -_CHECKSUM_SIZE]
