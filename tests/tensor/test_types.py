import gguf
import numpy as np
import pytest

import llamacy
from llamacy import tensor as lt
from llamacy.tensor import types

from reference import tiny
from support import assert_same_bits


def test_the_tests_cover_every_type_of_the_engine():
    assert {name.upper() for name in types.SUPPORTED} == set(tiny.TYPES)


@pytest.mark.parametrize("kind", gguf.GGMLQuantizationType, ids=lambda kind: kind.name)
def test_sizes_are_those_of_gguf(kind):
    ours = types.by_id(kind)
    assert (ours.name.upper(), *ours[2:]) == (kind.name, *gguf.GGML_QUANT_SIZES[kind])


@pytest.mark.parametrize("kind", tiny.TYPES)
@pytest.mark.parametrize("rows", [1, 33, 700])
def test_dequantises_as_gguf_does(kind, rows):
    data = tiny.weight_bytes("w", kind, rows, 768)
    array = lt.QuantizedArray(kind, (rows, 768), data)
    assert_same_bits(lt.dequantize(array), tiny.dequantize(data, kind))
    picked = [rows - 1, 0, rows // 2]
    assert_same_bits(lt.take_rows(array, picked), tiny.dequantize(data, kind)[picked])


def test_every_float16_reads_exactly():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(256, 256)
    values = lt.dequantize(lt.QuantizedArray("f16", halves.shape, halves))
    np.testing.assert_array_equal(values, halves.astype(np.float32))


@pytest.mark.parametrize(
    ("kind", "error"), [("f16", 1e-3), ("bf16", 8e-3), ("q8_0", 9e-3), ("q4_0", 0.26)]
)
def test_quantising_stays_within_a_step(kind, error):
    values = tiny.floats("w", 3, 5000, 64)
    array = lt.quantize(values, kind)
    assert (array.type, array.shape) == (kind, values.shape)
    assert 0 < np.abs(lt.dequantize(array) - values).max() < error


def test_bad_arrays_are_refused():
    with pytest.raises(ValueError, match="multiple of 32"):
        lt.quantize(np.zeros((2, 33)), "q4_0")
    with pytest.raises(ValueError, match="17 bytes"):
        lt.QuantizedArray("q4_0", (1, 32), bytes(17))
    with pytest.raises(llamacy.UnsupportedError, match=r"Q9_9.*Q8_0"):
        lt.quantize(np.zeros((2, 32)), "q9_9")
