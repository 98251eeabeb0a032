"""Rewriting the sequences of saved state from format 1 to format 2.

Format 1 had one shape of cache for every layer, and is little-endian:

    int32 kv_type, n_layers, n_heads, head_size
    uint32 n_sequences, n_tokens; and the sequences, just as format 2 has them
    for each distinct token: int32 id, int32 position, and then an entry for each layer and head

An encoder-decoder model has a uint64, then that many bytes in this form for the decoder, and then
the same form for the encoder's output. The engine checks the parts that are only copied here.
"""

import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llamacy import _native
from llamacy.errors import StateError
from llamacy.modeling.definition import Definition
from llamacy.modeling.state import Group

_SIZES, _COUNTS = struct.Struct("<4i"), struct.Struct("<2I")
_SEQUENCE = struct.Struct("<12xI8x")  # only its length is needed
_DECODER_SIZE = struct.Struct("<Q")
_GROUP = struct.Struct("<5i")
_TOKEN_BYTES = 8


class _Stage(NamedTuple):
    """The decoder's or the encoder's part of a state in format 1."""

    sizes: tuple[int, ...]
    tokens: bytes  # in format 2
    entries: NDArray[np.uint8]  # [n_tokens, n_layer, the bytes of a layer]

    def append_section(self, group: Group, out: bytearray) -> None:
        """Writes a state group's section in format 2, a token at a time to save memory."""
        kv_type, _, n_heads, head_size = self.sizes
        kind, n_slots = _native.GROUP_KINDS[group.key.kind], len(group.layers)
        out += _GROUP.pack(kind, kv_type, n_slots, n_heads, head_size) + b"\1" * len(self.entries)
        for by_layer in self.entries:
            out += by_layer[group.layers].tobytes()


def _read_stage(data: memoryview, n_layer: int) -> _Stage:
    sizes = _SIZES.unpack_from(data)
    if sizes[1] != n_layer:
        raise StateError("the state is of a model with other sizes")
    n_sequences, n_tokens = _COUNTS.unpack_from(data, _SIZES.size)
    end = _SIZES.size + _COUNTS.size
    for _ in range(n_sequences):
        end += _SEQUENCE.size + 4 * _SEQUENCE.unpack_from(data, end)[0]
    records = np.frombuffer(data, np.uint8, offset=end)
    width = len(records) // n_tokens if n_tokens else _TOKEN_BYTES
    if width < _TOKEN_BYTES:
        raise StateError("the state is damaged")
    records = records.reshape(n_tokens, width)
    tokens = bytes(data[_SIZES.size : end]) + records[:, :_TOKEN_BYTES].tobytes()
    shape = (n_tokens, n_layer, (width - _TOKEN_BYTES) // n_layer)
    return _Stage(sizes, tokens, records[:, _TOKEN_BYTES:].reshape(shape))


def upgraded(data: memoryview, definition: Definition) -> memoryview:
    """Returns the sequences of a state in format 1, rewritten in format 2."""
    n_layer, encoder = definition.architecture.n_layer, None
    try:
        if definition.is_encoder_decoder:
            end = _DECODER_SIZE.size + _DECODER_SIZE.unpack_from(data)[0]
            data, encoder = data[_DECODER_SIZE.size : end], _read_stage(data[end:], n_layer)
        decoder = _read_stage(data, n_layer)
    except (struct.error, ValueError):
        raise StateError("the state is damaged") from None
    out = bytearray(decoder.tokens + (encoder.tokens if encoder else _COUNTS.pack(0, 0)))
    for group in definition.declared.state.lasting_groups:
        stage = encoder if encoder and group.key.kind == "encoder output" else decoder
        stage.append_section(group, out)
    return memoryview(out)
