"""Every op and tensor type on every device, in awkward shapes, against the CPU."""

import numpy as np
import pytest

import llamacy
from llamacy import _native
from llamacy import tensor as lt
from llamacy.gguf import types
from llamacy.modeling.scope import split
from llamacy.tensor.graph import apply, apply_all

from reference import tiny
from support import assert_close

FLOATS = ("F32", "F16", "BF16")
TYPES = [kind for kind in tiny.TYPES if types.SUPPORTED[kind.lower()].id in types.ON_DEVICES]
# The tolerances for float32 sums in another order, and for operands rounded to float16's 11 bits.
REORDERED, ROUNDED = 2e-5, 1e-3
MOST_FEW_TOKENS = 24


def weight(label, kind, rows, cols):
    data = tiny.weight_bytes(label, kind, rows, cols, 1 / np.sqrt(cols))
    return lt.QuantizedArray(kind, (rows, cols), data)


def compare(backend, build, share=REORDERED, **inputs):
    """Checks that the graph from `build` gives close outputs on a device and on the CPU.

    The CPU is given float32 weights, because with quantised ones it rounds activations to 8 bits.
    """
    results = []
    for each in (backend, lt.Backend("cpu")):
        with lt.Graph() as g, lt.Scheduler([each]) as scheduler:

            def constant(w, exact=each is not backend):
                if exact and isinstance(w, lt.QuantizedArray):
                    w = lt.quantize(tiny.dequantize(w.data, w.type.upper()), "f32")
                return g.constant(w)

            given = {name: g.input(name, x.shape, x.dtype) for name, x in inputs.items()}
            for index, y in enumerate(build(constant, **given)):
                g.output(str(index), y)
            assert [split.backend for split in scheduler.splits(g)] == [each.name]
            results.append(scheduler.run(g, **inputs))
            ops = g.ops
    for name, expected in results[1].items():
        assert_close(results[0][name], expected, share)
    return ops


@pytest.mark.parametrize("kind", ["q8_0", "q4_k", "q6_k"])
def test_scales_that_are_subnormal_in_float16(backend, kind):
    small = lt.quantize(tiny.floats("small", 8, 256) / 2**12, kind)
    assert 0 < np.abs(lt.dequantize(small)).max() / 127 < np.finfo("f2").smallest_normal

    def build(constant, x, rows):
        return lt.matmul(x, constant(small)), lt.take_rows(constant(small), rows)

    compare(backend, build, x=tiny.floats("x", 2, 256), rows=np.array([7, 0], "i4"))


@pytest.mark.parametrize("shape", [(1, 1), (3, 255), (2, 1030)])
def test_ops_on_rows(backend, shape):
    def build(constant, x, y, row, flags, indices):
        yield from (
            x + y,
            x * y,
            x + row,
            x * row,
            apply("copy", x=x),
            apply("scale", x=x, factor=-1.5),
        )
        yield from (apply(name, x=x) for name in ("silu", "gelu", "gelu_tanh", "relu", "tanh"))
        yield from (apply(name, x=x) for name in ("relu_squared", "sigmoid"))
        yield apply("replace_rows", x=x, replacement=y, flags=flags)
        yield from (
            lt.rms_norm(x, row),
            lt.layer_norm(x, row, row, eps=0.1),
            lt.take_rows(x, indices),
        )
        if shape[1] > 1:
            yield lt.rms_norm(x, constant(tiny.floats("part", 5)))
            yield apply("layer_norm", x=x, weight=row)
            yield y + lt.rms_norm(x * y, row)
            yield from split(x, 1, shape[1] - 8, 7)

    compare(
        backend,
        build,
        x=tiny.floats("x", *shape) ** 7,
        y=tiny.floats("y", *shape),
        row=tiny.floats("row", shape[1]),
        flags=np.arange(1, shape[0] + 1, dtype=np.int32) % 2 * 7,
        indices=np.array([shape[0] - 1, 0, 0], np.int32),
    )


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_far_into_a_sequence(backend, interleaved):
    def build(constant, x, positions):
        frequencies = constant(np.geomspace(1, 1e-6, 9) * (-1) ** np.arange(9))
        for divisors in (None, constant(2.0 ** np.arange(9))):
            angles = {"positions": positions, "frequencies": frequencies, "divisors": divisors}
            yield (table := apply("rope_table", **angles, magnitude=1.25))
            yield apply("rope", x=x, table=table, head_size=22, interleaved=interleaved)

    positions = np.array([0, 1, 2, 3, 4, 5, 100, 4097, 131071, 10**7, 2**31 - 1], np.int32)
    compare(backend, build, x=tiny.floats("x", len(positions), 22 * 13), positions=positions)


@pytest.mark.parametrize("kind", TYPES)
def test_weights_of_each_type(backend, kind):
    unit = types.SUPPORTED[kind.lower()].block_length
    for n_tokens, rows, cols in ((1, 37, 2300), (6, 33, 1100), (131, 70, 300), (25, 1, 1)):
        cols = -(-cols // unit) * unit - (kind in FLOATS and cols > 1)
        w = weight(kind, kind, rows, cols)
        compare(
            backend,
            lambda constant, x, i, w=w: (lt.matmul(x, constant(w)), lt.take_rows(constant(w), i)),
            ROUNDED if n_tokens > MOST_FEW_TOKENS and kind != "F32" else REORDERED,
            x=tiny.floats("x", n_tokens, cols),
            i=np.array([rows - 1, 0, rows // 2, 2 % rows], np.int32),
        )


@pytest.mark.parametrize("n_tokens", [1, 3, 40])
@pytest.mark.parametrize("kinds", [("Q4_0",) * 3, ("Q8_0", "F16", "F16"), ("F32", "Q5_0", "F32")])
def test_fused_products(backend, kinds, n_tokens):
    def build(constant, x, residual):
        def linear(x, i, rows):
            return lt.matmul(x, constant(weight(f"{i} {rows}", kinds[i], rows, 96))) + constant(
                tiny.floats(f"bias {i}", rows)
            )

        def normed(label):
            return lt.rms_norm(x, constant(tiny.floats(label, 96)), eps=0.5)

        first, second = normed("first"), normed("second")
        yield from (linear(first, i, rows) for i, rows in enumerate((70, 5, 18)))
        yield apply("gelu_tanh", x=linear(second, 0, 45)) * linear(second, 1, 45)
        yield residual + apply("relu", x=linear(x, 2, 7))

    inputs = {"x": tiny.floats("x", n_tokens, 96), "residual": tiny.floats("r", n_tokens, 7)}
    assert (
        compare(backend, build, ROUNDED if n_tokens > MOST_FEW_TOKENS else REORDERED, **inputs)
        == ("matmul",) * 3
    )


def test_a_tall_weight_and_tokens_beyond_float16(backend):
    w = weight("tall", "Q4_0", 6150, 32)
    compare(backend, lambda constant, x: [lt.matmul(x, constant(w))], x=tiny.floats("x", 1, 32))
    w = weight("small", "F16", 8, 64)
    for size in (1e-12, 1e12):
        x = tiny.floats("x", 30, 64) * np.float32(size)
        compare(backend, lambda constant, x: [lt.matmul(x, constant(w))], ROUNDED, x=x)


@pytest.mark.parametrize(
    ("kinds", "width", "n_ff", "renormalised"),
    [
        (("Q4_0", "Q4_0", "Q8_0"), 32, 64, True),
        (("F16", "F32", "BF16"), 19, 33, False),
        (("F16",) * 3, 30, 15, True),
    ],
)
def test_experts(backend, kinds, width, n_ff, renormalised):
    def build(constant, x, scores):
        shapes = ((5 * n_ff, width), (5 * n_ff, width), (5 * width, n_ff))
        weights = [constant(weight(str(i), kinds[i], *shapes[i])) for i in range(3)]
        experts, shares = apply_all("route", scores=scores, n_used=2, normalize=renormalised)
        given = dict(zip(("gate", "up", "down"), weights, strict=True))
        given |= {"experts": experts, "shares": shares}
        yield apply("expert_ffn", x=x, activation="silu", **given)
        normed = lt.rms_norm(x, constant(tiny.floats("norm", x.shape[1])))
        yield x + apply("expert_ffn", x=normed, activation="gelu", **given)

    scores = tiny.floats("scores", 7, 5)
    scores[0] = 1
    compare(backend, build, x=tiny.floats("x", 7, width), scores=scores)


def test_every_op_of_a_device_is_in_this_suite():
    assert {name for name, op in _native.OPS.items() if op.on_devices} == {
        *("take_rows", "copy", "replace_rows", "add", "mul", "scale", "split", "matmul"),
        *("silu", "gelu", "gelu_tanh", "relu", "tanh", "rms_norm", "layer_norm"),
        *("relu_squared", "sigmoid", "route", "expert_ffn", "rope_table", "rope"),
        *("attention", "store_kv"),  # in test_device_models.py
    }


@pytest.mark.parametrize("index", [4, 2**31 - 1])
@pytest.mark.parametrize("table", [tiny.floats("table", 4, 32), weight("table", "Q8_0", 4, 32)])
def test_an_index_outside_the_table(backend, table, index):
    with lt.Graph() as g, lt.Scheduler([backend]) as scheduler:
        g.output("y", lt.take_rows(g.constant(table), g.input("i", (None,), "int32")))
        with pytest.raises(ValueError, match="out of range"):
            scheduler.run(g, i=[0, index])
        assert scheduler.run(g, i=[3])["y"].shape == (1, 32)
        assert scheduler.run(g, i=np.zeros(0, int))["y"].shape == (0, 32)


def test_an_op_that_the_device_lacks_shows_in_the_splits(backend):
    x, rare, usual = (
        tiny.floats("x", 2, 256),
        weight("a", "IQ2_S", 256, 256),
        weight("b", "F16", 9, 256),
    )
    with lt.Graph() as g, lt.Scheduler([backend, lt.Backend("cpu")]) as scheduler:
        early = apply("relu", x=g.input("x", (None, 256)))
        g.output("y", lt.matmul(early * lt.matmul(early, rare), usual))
        assert scheduler.splits(g) == [
            (backend.name, ("relu",)),
            ("cpu", ("matmul",)),
            (backend.name, ("mul", "matmul")),
        ]
        early = np.maximum(x, 0)
        assert_close(
            scheduler.run(g, x=x)["y"], lt.matmul(early * lt.matmul(early, rare), usual), REORDERED
        )
        with pytest.raises(llamacy.UnsupportedError, match="cannot run this matmul"):
            lt.Scheduler([backend]).run(g, x=x)
        assert lt.Scheduler([lt.Backend("cpu"), backend]).splits(g) == [("cpu", g.ops)]


@pytest.mark.parametrize("size", [0, 1, 1001, (8 << 20) + 3])
def test_buffers_and_events(backend, size):
    values, event = tiny.noise("values", size), lt.Event(backend)
    with lt.Buffer(backend, size, "u1") as buffer:
        assert not buffer.numpy().any()
        buffer.write(source := values.copy())
        source[:] = 0
        event.record()
        event.synchronize()
        assert event.done
        np.testing.assert_array_equal(np.from_dlpack(buffer), values)
        with pytest.raises(BufferError, match="only be copied"):
            buffer.__dlpack__(copy=False)
