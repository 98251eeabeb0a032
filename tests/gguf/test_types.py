import gguf
import numpy as np
import pytest

import llamacy
from llamacy import tensor as lt
from llamacy.gguf import types

from reference import tiny
from support import assert_same_bits


def test_the_tests_cover_every_type_of_the_engine():
    assert {name.upper() for name in types.SUPPORTED} == {*tiny.TYPES, "Q1_0", "Q2_0"}
    assert {kind.name for kind in gguf.quants._type_traits} <= set(tiny.TYPES)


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


@pytest.mark.parametrize(
    ("kind", "length", "values"), [("q1_0", 128, [-1, 1]), ("q2_0", 64, [-1, 0, 1, 2])]
)
def test_the_types_that_the_gguf_package_lacks(kind, length, values):
    """A block is a float16 scale, then indices into `values`, from each byte's lowest bits up."""
    scales, codes = tiny.floats("d", 40, 3, 1).astype("<f2"), tiny.noise("codes", 40, 3, 16)
    bits = np.unpackbits(codes, -1, bitorder="little").reshape(40, 3, length, -1)
    expected = (scales * np.float32(values)[bits @ 2 ** np.arange(bits.shape[-1])]).reshape(40, -1)
    array = lt.QuantizedArray(kind, expected.shape, np.concatenate([scales.view("u1"), codes], -1))
    assert_same_bits(lt.dequantize(array), expected)


@pytest.mark.parametrize(("kind", "error"), [("q4_k", 0.075), ("q5_k", 0.038), ("q6_k", 0.019)])
def test_k_types_round_closer_than_even_steps(kind, error):
    """Even steps over each block's range miss normal values by 0.078, 0.038 and 0.019 or more."""
    values = np.random.RandomState(0).randn(50, 1024).astype("f4")
    values[0], values[1], values[2, :32], values[3] = 0, 1e-30, 0.5, np.abs(values[3])
    rounded = tiny.dequantize(lt.quantize(values, kind).data, kind.upper())
    assert np.sqrt(np.mean((rounded - values) ** 2)) < error
    assert not rounded[:2].any()
    with pytest.raises(OverflowError, match="NaN"):
        lt.quantize(np.full((1, 256), np.nan), kind)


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


def test_a_nan_does_not_hide_an_overflow():
    with pytest.raises(OverflowError, match="too large for f16"):
        lt.quantize([np.nan, 1e6], "f16")
