"""Each op against NumPy, and each kernel set against the scalar one."""

import math

import numpy as np
import pytest

from llamacy import tensor as lt
from llamacy.gguf import types

from reference import llama, tiny
from support import assert_close, assert_same_bits


@pytest.fixture
def checked(isa, monkeypatch):
    """Runs an op on the kernel set under test, and checks that the scalar set agrees exactly."""

    def run(op, *operands, **options):
        result = op(*operands, **options)
        with monkeypatch.context() as patch:
            patch.setenv("LLAMACY_ISA", "scalar")
            assert_same_bits(result, op(*operands, **options))
        return result

    return run


def activations(n_tokens, cols):
    x = tiny.floats("x", n_tokens, cols) ** 3
    x[:, 5] *= 50
    x[0, :32] = 0
    return x


def expected_product(x, data, kind):
    rounded = x if kind in ("F32", "F16", "BF16") else llama.round_activations(x)
    return rounded.astype(float) @ tiny.dequantize(data, kind).astype(float).T


@pytest.mark.parametrize("kind", tiny.TYPES)
def test_matmul_of_every_tile_shape(checked, kind):
    rows, cols = 45, {1: 301, 32: 352}.get(types.supported(kind).block_length, 768)
    data = tiny.weight_bytes("w", kind, rows, cols)
    w, x = lt.QuantizedArray(kind, (rows, cols), data), activations(271, cols)
    whole = checked(lt.matmul, x, w)
    assert_close(whole, expected_product(x, data, kind), 2e-6)
    for n_tokens in [*range(1, 20), 132, 133]:
        assert_same_bits(lt.matmul(x[-n_tokens:], w), whole[-n_tokens:])


# Where the codes of each tuned type lie in its block.
CODES = {
    **dict.fromkeys(("Q4_0", "Q5_0", "Q8_0", "IQ4_NL"), slice(2, None)),
    **dict.fromkeys(("Q4_1", "Q5_1"), slice(4, None)),
    **dict.fromkeys(("Q4_K", "Q5_K"), slice(16, None)),
    "Q2_K": slice(16, 80),
    "Q3_K": slice(0, 96),
    "Q6_K": slice(0, 192),
    "IQ4_XS": slice(8, None),
}


@pytest.mark.parametrize("kind", CODES)
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_matmul_does_not_overflow_at_the_extremes(checked, kind, byte):
    data = tiny.weight_bytes("w", kind, 32, 256).reshape(32, -1, types.supported(kind).block_bytes)
    data[..., CODES[kind]] = byte
    data = data.reshape(32, -1)
    x = np.repeat([[1.0], [-1.0]] * 7, 256, axis=1).astype(np.float32)
    w = lt.QuantizedArray(kind, (32, 256), data)
    for part in (x, x[:2]):
        error = np.abs(checked(lt.matmul, part, w) - expected_product(part, data, kind)).max()
        assert error < 2e-3


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_activation_spoils_its_own_token_only(isa, bad):
    w = lt.QuantizedArray("q4_0", (32, 64), tiny.weight_bytes("w", "Q4_0", 32, 64))
    x = activations(9, 64)
    clean = lt.matmul(x, w)
    x[4, 40] = bad
    spoiled = lt.matmul(x, w)
    assert not np.isfinite(spoiled[4]).any()
    assert_same_bits(np.delete(spoiled, 4, 0), np.delete(clean, 4, 0))


@pytest.mark.parametrize("size", [1e-44, 1e-37, 1e-20, 1e30])
def test_matmul_of_very_small_and_large_activations(checked, size):
    data = tiny.weight_bytes("w", "Q8_0", 32, 64)
    x = tiny.floats("x", 3, 64) * np.float32(size)
    result = checked(lt.matmul, x, lt.QuantizedArray("q8_0", (32, 64), data))
    exact = x.astype(float) @ tiny.dequantize(data, "Q8_0").T
    assert np.abs(result - exact).max() < max(0.02 * np.abs(exact).max(), 1e-33)


def test_matmul_takes_plain_arrays():
    x, w = tiny.floats("x", 7), tiny.floats("w", 5, 7)
    assert_close(lt.matmul(x, w), w @ x, 1e-6)
    assert lt.matmul([[1, 2]], [[3, 4], [5, 6]]).tolist() == [[11, 17]]


@pytest.mark.parametrize("cols", [1, 7, 16, 31, 100])
def test_row_ops(checked, cols):
    a, b, row = tiny.floats("a", 3, cols), tiny.floats("b", 3, cols), tiny.floats("row", cols)
    assert_same_bits(checked(lt.add, a, b), a + b)
    assert_same_bits(checked(lt.mul, a, row), a * row)
    assert_close(checked(lt.silu, a), llama.silu(a.astype(float)), 2e-7)
    assert_close(
        checked(lt.rms_norm, a, row, eps=0.1), llama.rms_norm(a.astype(float), row, 0.1), 3e-7
    )


def test_silu_over_the_whole_range(checked):
    x = np.concatenate([np.linspace(-100, 100, 40001), [-1e30, 1e30, -0.0, 1e-42]]).astype(
        np.float32
    )
    with np.errstate(over="ignore"):
        expected = x / (1 + np.exp(-x.astype(float)))
    np.testing.assert_allclose(checked(lt.silu, x), expected, rtol=3e-7, atol=1e-35)


def test_bad_operands_are_refused():
    x = np.zeros((2, 4))
    with pytest.raises(ValueError, match="differ in length"):
        lt.matmul(x, np.zeros((3, 5)))
    with pytest.raises(ValueError, match="shape"):
        lt.add(x, np.zeros((3, 4)))
    with pytest.raises(ValueError, match="out of range"):
        lt.take_rows(x, [0, 2])
    with pytest.raises(TypeError, match="numbers"):
        lt.silu(["a"])


def test_layer_norm(checked):
    x, weight, bias = activations(5, 301) + 9, tiny.floats("w", 301), tiny.floats("b", 301)
    centered = x.astype(float) - x.mean(1, float, keepdims=True)
    expected = centered / np.sqrt(centered.var(1, keepdims=True) + 1e-3) * weight + bias
    assert_close(checked(lt.layer_norm, x, weight, bias, eps=1e-3), expected, 1e-6)


def test_rms_norm_of_heads(checked):
    x, weight = activations(5, 60), tiny.floats("w", 20)
    assert_same_bits(
        checked(lt.rms_norm, x, weight), lt.rms_norm(x.reshape(-1, 20), weight).reshape(5, 60)
    )


def test_gelu(checked):
    x = np.float32([*np.linspace(-12, 12, 9999), -1e30, 1e30, -1e4, 1e4]).astype(float)
    exact = x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2
    np.testing.assert_allclose(checked(lt.gelu, x), exact, rtol=3e-7, atol=2e-7)
    approximate = x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    np.testing.assert_allclose(
        checked(lt.gelu, x, approximate=True), approximate, rtol=3e-7, atol=2e-7
    )
