"""The engine checks an op's operands and attributes by the names that its schema gives them."""

import pytest

from llamacy import _native
from llamacy import tensor as lt
from llamacy.tensor.graph import apply, apply_all


def test_python_reads_the_schema():
    matmul = _native.OPS["matmul"]
    assert matmul.operands[:4] == ("x", "norm", "residual", "weight_0")
    assert (matmul.required, matmul.attributes) == (("x",), ("epsilon", "gated", "activation"))
    assert matmul.on_devices
    assert not _native.OPS["product"].on_devices


@pytest.mark.parametrize(
    ("op", "given", "error", "message"),
    [
        ("scale", {"x": "x", "fator": 2}, TypeError, "no operand or attribute named 'fator'"),
        ("add", {"a": "x"}, ValueError, "add: b is missing"),
        ("add", {"a": "x", "b": "ids"}, ValueError, "add: b must be float32"),
        ("take_rows", {"table": "x", "indices": "x"}, ValueError, "indices must be int32"),
        ("matmul", {"x": "x", "weight_0": "x"}, ValueError, "weight must be a constant matrix"),
        ("route", {"scores": "x", "n_used": -1}, ValueError, "n_used must not be negative"),
        ("route", {"scores": "x", "n_used": 9}, ValueError, "out of range"),
        ("route", {"scores": "x", "n_used": 1, "normalize": 2}, ValueError, "true or false"),
        ("attention", {"k": "x", "v": "x", "head_size": 4}, ValueError, "needs queries"),
    ],
)
def test_a_wrong_argument_is_named(op, given, error, message):
    with lt.Graph() as g:
        tensors = {"x": g.input("x", (None, 8)), "ids": g.input("ids", (None,), "int32")}
        with pytest.raises(error, match=message):
            apply_all(op, **{name: tensors.get(value, value) for name, value in given.items()})


def test_attention_needs_a_context():
    with lt.Graph() as g, lt.Scheduler([lt.Backend()]) as scheduler:
        x = g.input("x", (1, 8))
        g.output("y", apply("attention", q=x, k=x, v=x, head_size=4, scale=1))
        with pytest.raises(ValueError, match="only in a context"):
            scheduler.run(g, x=[0.0] * 8)
