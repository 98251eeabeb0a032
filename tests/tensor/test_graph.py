import numpy as np
import pytest

import llamacy
from llamacy import tensor as lt

from reference import llama, tiny
from support import assert_close, assert_same_bits


@pytest.fixture
def scheduler():
    return lt.Scheduler([lt.Backend("cpu")])


def test_one_graph_serves_any_number_of_rows(scheduler):
    w = tiny.floats("w", 40, 64)
    with lt.Graph() as g:
        g.output("y", lt.silu(lt.matmul(g.input("x", (None, 64)), g.constant(w))))
        for rows in (3, 200, 1):
            x = tiny.floats("x", rows, 64)
            assert_close(scheduler.run(g, x=x)["y"], llama.silu(x @ w.T), 1e-6)
        assert scheduler.run(g, x=np.zeros((0, 64)))["y"].shape == (0, 40)


def test_wrong_inputs_are_named(scheduler):
    g = lt.Graph()
    g.output("y", g.input("a", (None, 4)) + g.input("b", (None, 4)))
    with pytest.raises(ValueError, match=r"b must have shape \(2, 4\)"):
        scheduler.run(g, a=np.zeros((2, 4)), b=np.zeros((3, 4)))
    with pytest.raises(TypeError, match="inputs are"):
        scheduler.run(g, a=np.zeros((2, 4)))
    with pytest.raises(ValueError, match="another graph"):
        g.output("z", lt.silu(lt.Graph().input("x", (1, 4))))
    g.close()
    with pytest.raises(llamacy.ClosedError):
        scheduler.run(g)


def test_the_arena_is_reused_along_a_chain(scheduler):
    g = lt.Graph()
    start = x = lt.silu(g.input("x", (None, 256)))
    for _ in range(50):
        x = lt.silu(x) + start
    g.output("y", x)
    assert lt.GraphAllocator(g, x=(10, 256)).size == 3 * 10 * 256 * 4

    given = tiny.floats("x", 10, 256)
    expected = first = llama.silu(given.astype(float))
    for _ in range(50):
        expected = llama.silu(expected) + first
    assert_close(scheduler.run(g, x=given)["y"], expected, 1e-5)


@pytest.mark.parametrize("kept", [(), ("normed",), ("gate",), ("up",), ("active",), ("down",)])
def test_fusion_keeps_values_that_are_also_outputs(scheduler, monkeypatch, kept):
    def run():
        g = lt.Graph()
        x = g.input("x", (None, 64))
        v = {"normed": lt.rms_norm(x, tiny.floats("norm", 64))}
        v["gate"] = lt.matmul(v["normed"], lt.quantize(tiny.floats("gate", 96, 64), "q4_0"))
        v["up"] = lt.matmul(v["normed"], tiny.floats("up", 96, 64))
        v["active"] = lt.silu(v["gate"])
        v["down"] = lt.matmul(v["active"] * v["up"], tiny.floats("down", 64, 96))
        v["y"] = x + v["down"]
        for name in (*kept, "y"):
            g.output(name, v[name])
        return g.ops, scheduler.run(g, x=tiny.floats("x", 9, 64))

    fused_ops, fused = run()
    monkeypatch.setenv("LLAMACY_FUSION", "0")
    ops, unfused = run()
    assert ops == ("rms_norm", "matmul", "matmul", "silu", "mul", "matmul", "add")
    assert len(fused_ops) < len(ops)
    for name, expected in unfused.items():
        assert_same_bits(fused[name], expected)


def test_an_input_may_be_an_output_and_a_value_may_be_two(scheduler):
    g, given = lt.Graph(), tiny.floats("x", 2, 4)
    x = g.input("x", (None, 4))
    y = x + x
    for name, value in (("same", x), ("y", y), ("again", y)):
        g.output(name, value)
    results = scheduler.run(g, x=given)
    assert_same_bits(np.stack(list(results.values())), np.stack([given, 2 * given, 2 * given]))
    assert str(g).splitlines()[0] == "y: f32[n, 4] = add(x, x)"


def test_reserving_and_splits(scheduler):
    g = lt.Graph()
    g.output("y", lt.silu(lt.silu(g.input("x", (None, 64)))))
    assert scheduler.size == 0
    scheduler.reserve(g, x=(1000, 64))
    assert scheduler.size >= lt.GraphAllocator(g, x=(1000, 64)).size == 1000 * 64 * 4
    assert scheduler.splits(g) == [("cpu", ("silu", "silu"))]


def test_a_name_is_a_string():
    graph = lt.Graph()
    x = graph.input("x", (3,))
    for call in (lambda: graph.input(graph, (3,)), lambda: graph.output(1, x)):
        with pytest.raises(TypeError, match="name must be a string"):
            call()
