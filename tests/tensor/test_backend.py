import threading

import numpy as np
import pytest

import llamacy
from llamacy import tensor as lt


def test_a_buffer_goes_to_and_from_numpy_and_dlpack():
    values = np.arange(6, dtype=">i4").reshape(2, 3).T
    buffer = lt.Buffer.from_numpy(values)
    assert (buffer.shape, buffer.nbytes, buffer.numpy().tolist()) == ((3, 2), 24, values.tolist())
    shared = np.from_dlpack(buffer)
    buffer.write(values * 2)
    assert shared.tolist() == lt.Buffer.from_numpy(buffer).numpy().tolist() == (values * 2).tolist()
    assert lt.add(buffer, buffer).tolist() == (values * 4).tolist()
    assert lt.Buffer(lt.Backend("cpu"), 0).numpy().shape == (0,)


def test_a_view_outlives_its_buffer():
    before = llamacy.live_objects()
    with lt.Buffer(lt.Backend("cpu"), (1000, 1000)) as buffer:
        view = buffer.numpy()
    view += 1
    assert view.sum() == 10**6
    with pytest.raises(llamacy.ClosedError):
        buffer.numpy()
    del view, buffer
    assert llamacy.live_objects() == before


def test_bad_buffers():
    backend = lt.Backend("cpu")
    with pytest.raises(MemoryError):
        lt.Buffer(backend, (2**40, 2**40))
    with pytest.raises(TypeError, match="numbers"):
        lt.Buffer(backend, 3, object)
    with pytest.raises(ValueError, match="shape"):
        lt.Buffer(backend, 3).write([1, 2])


def test_an_event_waits_for_the_work_before_it_and_no_other(model):
    context, started, release = (
        llamacy.Context(model, n_ctx=10**6),
        threading.Event(),
        threading.Event(),
    )
    backend = context.scheduler.backends[0]
    early, late = lt.Event(backend), lt.Event(backend)

    def hold_once_running():
        # This is asked before the run as well, and between its micro-batches.
        recorder = threading.Thread(target=lambda: (late.record(), late.done or started.set()))
        recorder.start()
        recorder.join()
        return started.is_set() and release.wait()

    def work():
        with pytest.raises(llamacy.AbortedError):
            context.decode(np.ones(10**5, int))

    early.record()
    context.set_abort_callback(hold_once_running)
    thread = threading.Thread(target=work)
    thread.start()
    assert started.wait(60)
    assert (early.done, late.done) == (True, False)
    threading.Timer(0.05, release.set).start()
    late.wait(backend)
    assert release.is_set()
    context.synchronize()
    assert context.memory.n_used == 0
    thread.join()
