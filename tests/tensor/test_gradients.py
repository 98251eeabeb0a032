"""Against finite differences of plain NumPy in float64."""

import math

import numpy as np
import pytest

import llamacy
from llamacy import tensor as lt
from llamacy.modeling.scope import split
from llamacy.tensor.graph import apply

from reference import tiny
from support import ISAS, assert_close, assert_same_bits

INDICES = [2, 0, 2, 1, 2]
QUANTISED = lt.quantize(tiny.floats("quantised", 7, 32), "q4_0")


def rms(x, weight):
    parts = x.reshape(len(x), -1, weight.size)
    return (parts / np.sqrt((parts**2).mean(-1, keepdims=True) + 1e-5) * weight).reshape(x.shape)


def rotated(x, table, interleaved):
    heads, (cos, sin) = x.reshape(len(x), -1, 8).copy(), np.split(table[:, None], 2, -1)
    first, second = (slice(0, 6, 2), slice(1, 6, 2)) if interleaved else (slice(3), slice(3, 6))
    a, b = heads[..., first].copy(), heads[..., second].copy()
    heads[..., first], heads[..., second] = a * cos - b * sin, a * sin + b * cos
    return heads.reshape(x.shape)


def split_product(x):
    first, _, third = split(x, 10, 12, 10)
    return first * third


TABLE = tiny.floats("table", 5, 6)
X, ROW = (5, 32), (1, 32)
CASES = {
    "add": (lt.add, np.add, X, X),
    "add a row": (lt.add, np.add, X, ROW),
    "mul": (lt.mul, np.multiply, X, X),
    "mul by a row": (lt.mul, np.multiply, X, ROW),
    "used twice": (lambda x: x * x + x, lambda x: x * x + x, X),
    "unused": (lambda x, y: x + x, lambda x, y: x + x, X, X),
    "scale": (lambda x: apply("scale", x=apply("copy", x=x), factor=-3), lambda x: -3 * x, X),
    "silu": (lt.silu, lambda x: x / (1 + np.exp(-x)), X),
    "gated": (lambda x, y: lt.silu(x) * y, lambda x, y: x / (1 + np.exp(-x)) * y, X, X),
    "gelu": (lt.gelu, lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5)), X),
    "gelu by tanh": (
        lambda x: lt.gelu(x, approximate=True),
        lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
        X,
    ),
    "relu": (lambda x: apply("relu", x=x), lambda x: np.maximum(x, 0), X),
    "tanh": (lambda x: apply("tanh", x=x), np.tanh, X),
    "rms_norm": (lt.rms_norm, rms, X, ROW),
    "rms_norm of heads": (lt.rms_norm, rms, X, (1, 8)),
    "layer_norm": (
        lt.layer_norm,
        lambda x, w, b: rms(x - x.mean(1, keepdims=True), w) + b,
        X,
        ROW,
        ROW,
    ),
    "matmul": (lt.matmul, lambda x, w: x @ w.T, X, (3, 32)),
    "a weight used twice": (
        lambda x, w: lt.matmul(lt.matmul(x, w), w),
        lambda x, w: x @ w.T @ w.T,
        (3, 4),
        (4, 4),
    ),
    "quantised": (lambda x: lt.matmul(x, QUANTISED), lambda x: x @ lt.dequantize(QUANTISED).T, X),
    "take_rows": (lambda x: lt.take_rows(x, INDICES) * x, lambda x: x[INDICES] * x, X),
    "split": (split_product, lambda x: x[:, :10] * x[:, 22:], X),
    **{
        f"rope {kind}": (
            lambda x, kind=kind: apply(
                "rope", x=x, table=x.graph.constant(TABLE), head_size=8, interleaved=kind
            ),
            lambda x, kind=kind: rotated(x, TABLE, kind),
            X,
        )
        for kind in (False, True)
    },
    "cross_entropy": (
        lambda x: lt.cross_entropy(x, INDICES),
        lambda x: (np.logaddexp.reduce(x, 1) - x[range(5), INDICES])[:, None],
        X,
    ),
}


def run(graph, n_threads=1, **inputs):
    return lt.Scheduler([lt.Backend("cpu")], n_threads=n_threads).run(graph, **inputs)


@pytest.mark.parametrize("name", CASES)
def test_each_ops_gradient(name):
    ours, theirs, *shapes = CASES[name]
    arrays = [
        tiny.floats(f"{name} {i}", *shape).astype(float) * 3 for i, shape in enumerate(shapes)
    ]
    seed = tiny.floats("seed", *theirs(*arrays).shape)
    with lt.Graph() as g:
        inputs = [g.input(f"x{i}", shape) for i, shape in enumerate(shapes)]
        g.output("y", y := ours(*inputs))
        for i, gradient in enumerate(g.gradients(y, inputs, seed=g.constant(seed))):
            g.output(f"d{i}", gradient)
        results = run(g, **{f"x{i}": array for i, array in enumerate(arrays)})
    if name != "quantised":
        assert_close(results["y"], theirs(*arrays), 1e-6)
    for i, array in enumerate(arrays):
        expected = np.zeros_like(array)
        for index in np.ndindex(array.shape):
            for sign in (1, -1):
                array[index] += sign * 1e-6
                expected[index] += sign * (theirs(*arrays) * seed).sum() / 2e-6
                array[index] -= sign * 1e-6
        assert_close(results[f"d{i}"], expected, 2e-5)


@pytest.mark.parametrize("kind", tiny.TYPES)
def test_products_with_packed_weights_either_way_round(kind, monkeypatch):
    rows, cols = 150, 300 if kind in tiny.TYPES[:3] else 512
    data = tiny.weight_bytes(kind, kind, rows, cols)
    weight, exact = lt.QuantizedArray(kind, (rows, cols), data), tiny.dequantize(data, kind)
    with lt.Graph() as g:
        for turned, width in ((True, cols), (False, rows)):
            g.output(
                str(turned),
                apply(
                    "product",
                    a_0=g.constant(np.eye(width)),
                    b_0=g.constant(weight),
                    transpose_b_0=turned,
                ),
            )
        for isa in ISAS:
            monkeypatch.setenv("LLAMACY_ISA", isa)
            results = run(g)
            np.testing.assert_array_equal(results["True"], exact.T)
            np.testing.assert_array_equal(results["False"], exact)


@pytest.mark.parametrize(
    ("rows", "depth", "cols"), [(1, 1, 1), (540, 130, 7), (7, 257, 230), (61, 0, 64), (13, 40, 64)]
)
def test_products_of_any_shape_have_the_same_bits_however_they_are_cut(
    rows, depth, cols, monkeypatch
):
    a, b, addend = (
        tiny.floats("a", depth, rows),
        tiny.floats("b", depth, cols),
        tiny.floats("c", rows, cols),
    )
    c, d = tiny.floats("second a", rows, 3), tiny.floats("second b", cols, 3)
    with lt.Graph() as g:
        given = [g.input(name, (None, x.shape[1])) for name, x in (("a", a), ("b", b))]
        first_term = {"a_0": given[0], "b_0": given[1], "transpose_a_0": True}
        second_term = {"a_1": g.constant(c), "b_1": g.constant(d), "transpose_b_1": True}
        g.output("y", apply("product", addend=g.constant(addend), **first_term, **second_term))
        first = run(g, a=a, b=b)["y"]
        assert_close(first, addend + a.astype(float).T @ b + c @ d.T, 1e-6)
        for n_threads, isa in enumerate(ISAS, 2):
            monkeypatch.setenv("LLAMACY_ISA", isa)
            assert_same_bits(run(g, n_threads, a=a, b=b)["y"], first)


def test_the_gradient_of_a_sum_over_any_number_of_rows():
    with lt.Graph() as g:
        x, w = g.input("x", (None, 3)), g.input("w", (2, 3))
        g.output("dw", *g.gradients(lt.matmul(x, w), [w]))
        for count in (4, 0):
            assert (
                run(g, x=np.ones((count, 3)), w=np.ones((2, 3)))["dw"].tolist() == [[count] * 3] * 2
            )


def test_what_has_no_gradient():
    with lt.Graph() as g:
        x, ids, w = g.input("x", (2, 3)), g.input("ids", (2,), "int32"), g.constant(np.ones(3))
        y = lt.silu(x * w)
        for variable in (w, ids):
            with pytest.raises(ValueError, match="float32 input"):
                g.gradients(y, [variable])
        with pytest.raises(ValueError, match="seed"):
            g.gradients(y, [x], seed=w)
        with pytest.raises(llamacy.UnsupportedError, match="activation_backward has no gradient"):
            g.gradients(*g.gradients(y, [x]), [x])
    with pytest.raises(ValueError, match="out of range"):
        lt.cross_entropy(np.ones((1, 3)), [3])
