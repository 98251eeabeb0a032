"""Device failures that only the CUDA stand-in can produce. test_drivers.py runs these."""

import ctypes
import itertools
from contextlib import contextmanager

import pytest

import llamacy
from llamacy import tensor as lt

from support import assert_same_bits, some_tokens

driver = ctypes.CDLL("libcuda.so.1")


@contextmanager
def leaking_nothing():
    before = driver.stand_in_objects(), llamacy.live_objects()
    try:
        yield
    finally:
        driver.stand_in_allow_allocations(-1)
        driver.stand_in_set_lost(False)
        driver.stand_in_fail_captures(False)
    assert (driver.stand_in_objects(), llamacy.live_objects()) == before


@pytest.fixture
def backend(request):
    """The device's name, and not an open backend, since these tests must see the device closed."""
    return request.param


pytestmark = pytest.mark.parametrize("backend", ["cuda:0"], indirect=True)


def test_steps_reuse_one_graph(backend, tiny_path):
    with leaking_nothing(), llamacy.Model(tiny_path, device=backend) as model:
        context, before = llamacy.Context(model), driver.stand_in_graph_launches()
        for token in range(40):
            context.decode([token])
        assert driver.stand_in_graph_launches() - before == 39


def test_a_capture_that_fails_loses_nothing(backend, tiny_path):
    with leaking_nothing(), llamacy.Model(tiny_path, device=backend) as model:
        usual, hindered = llamacy.Context(model), llamacy.Context(model)
        expected = [usual.decode([token]).logits for token in range(4)]
        driver.stand_in_fail_captures(True)
        for token in range(4):
            assert_same_bits(hindered.decode([token]).logits, expected[token])


def test_a_copy_is_under_way_until_it_is_waited_for(backend):
    with (
        leaking_nothing(),
        lt.Backend(backend) as device,
        lt.Event(device) as event,
        lt.Buffer(device, 3) as buffer,
    ):
        buffer.write([1, 2, 3])
        event.record()
        assert (event.done, event.done) == (False, True)


def test_each_allocation_fails_in_turn(backend, tiny_path):
    def attempt(count, call):
        driver.stand_in_allow_allocations(count)
        try:
            return call()
        except MemoryError:
            return None
        finally:
            driver.stand_in_allow_allocations(-1)

    for count in itertools.count():
        with leaking_nothing():
            if attempt(count, lambda: llamacy.Model(tiny_path, device=backend).n_layer):
                break
    assert count > 1
    with leaking_nothing(), llamacy.Model(tiny_path, device=backend) as model:
        expected = llamacy.Context(model).decode(some_tokens(40)).logits
        for count in itertools.count():
            context = llamacy.Context(model)
            if attempt(count, lambda context=context: context.decode(some_tokens(40))):
                break
            assert context.memory.n_used == 0
            assert_same_bits(context.decode(some_tokens(40)).logits, expected)
        assert count > 2


def test_a_lost_device(backend, tiny_path):
    with leaking_nothing():
        with llamacy.Model(tiny_path, device=backend) as model:
            context = llamacy.Context(model)
            context.decode([1, 2])
            driver.stand_in_set_lost(True)
            for call in (
                lambda: context.decode([3]),
                context.get_state,
                lambda: model.tensor("output.weight"),
            ):
                with pytest.raises(llamacy.BackendError):
                    call()
            assert context.memory.n_used == 2
        driver.stand_in_set_lost(False)
        llamacy.Context(llamacy.Model(tiny_path, device=backend)).decode([1])
