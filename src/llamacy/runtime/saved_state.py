"""Saved state: a header, the engine's sequences (csrc/state/saved.c), and a SHA-256 of both."""

import hashlib
import struct
from typing import Any

from llamacy.errors import StateError
from llamacy.runtime.executor import Executor

_MAGIC = b"LLAMACYS"
_VERSION = 2
# The magic, the version, the model's fingerprint, and the adapters' hash.
_HEADER = struct.Struct("<8sI32sQ")
_CHECKSUM_SIZE = 32


def size(executor: Executor, seq_id: int) -> int:
    """Returns the length of the state of one sequence, or of all if `seq_id` is negative."""
    return _HEADER.size + executor.native.state_size(seq_id) + _CHECKSUM_SIZE


def save(executor: Executor, seq_id: int) -> memoryview:
    """Returns the state of one sequence, or of all if `seq_id` is negative."""
    data = memoryview(bytearray(size(executor, seq_id)))
    fingerprint = bytes.fromhex(executor.model.fingerprint)
    _HEADER.pack_into(data, 0, _MAGIC, _VERSION, fingerprint, executor.adapters.hash)
    executor.native.write_state(seq_id, data[_HEADER.size : -_CHECKSUM_SIZE])
    data[-_CHECKSUM_SIZE:] = hashlib.sha256(data[:-_CHECKSUM_SIZE]).digest()
    return data


def check_magic(start: bytes) -> None:
    """Raises StateError unless these bytes could be the start of saved state."""
    if not _MAGIC.startswith(start[: len(_MAGIC)]):
        raise StateError("this is not llamacy's saved state")


def load(executor: Executor, seq_id: int, given: Any) -> None:
    """Checks saved state, and loads it as sequence `seq_id`, or as all if that is negative."""
    data = memoryview(given).cast("B")
    check_magic(bytes(data[: len(_MAGIC)]))
    if len(data) < _HEADER.size + _CHECKSUM_SIZE:
        raise StateError("the state is truncated")
    _, version, fingerprint, adapter_hash = _HEADER.unpack_from(data)
    if not 1 <= version <= _VERSION:
        raise StateError(f"the state has format {version}, and this llamacy reads 1 to {_VERSION}")
    if hashlib.sha256(data[:-_CHECKSUM_SIZE]).digest() != data[-_CHECKSUM_SIZE:]:
        raise StateError("the state is truncated or damaged")
    if fingerprint.hex() != executor.model.fingerprint:
        raise StateError("the state is from another model")
    if adapter_hash != executor.adapters.hash:
        raise StateError("the state was saved with other adapters or another control vector")
    sequences = data[_HEADER.size : -_CHECKSUM_SIZE]
    if version == 1:
        from llamacy.runtime.state_format_1 import upgraded

        sequences = upgraded(sequences, executor.definition)
    executor.native.read_state(seq_id, sequences)
