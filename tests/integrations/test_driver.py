"""The driver's table, laid out as an extension built against version 1 has it."""

import ctypes as C

import numpy as np
import pytest

import llamacy
import llamacy.driver

from support import all_logits, assert_same_bits, snapshot


class Batch(C.Structure):
    _fields_ = [
        ("n_tokens", C.c_int64),
        *((name, C.c_void_p) for name in ("tokens", "seq_ids", "wanted")),
    ]


class Table(C.Structure):
    _fields_ = [
        ("version", C.c_int),
        ("n_vocab", C.c_int),
        ("owner", C.c_void_p),
        ("decode", C.CFUNCTYPE(C.c_int, C.c_void_p, C.POINTER(Batch), C.c_void_p, C.c_int64)),
        ("remove", C.CFUNCTYPE(C.c_int, C.c_void_p, C.c_int32, C.c_int64, C.c_int64)),
        ("copy", C.CFUNCTYPE(C.c_int, C.c_void_p, C.c_int32, C.c_int32)),
        ("error", C.CFUNCTYPE(C.c_char_p)),
        ("set_exception", C.PYFUNCTYPE(C.c_int, C.c_int)),
    ]


class Driver:
    def __init__(self, context):
        self.capsule = llamacy.driver._open(context, 1)
        pointer_of = C.PYFUNCTYPE(C.c_void_p, C.py_object, C.c_char_p)(
            ("PyCapsule_GetPointer", C.pythonapi)
        )
        self.table = Table.from_address(pointer_of(self.capsule, b"llamacy.driver"))

    def call(self, name, *arguments):
        self.table.set_exception(getattr(self.table, name)(C.addressof(self.table), *arguments))

    def decode(self, tokens, seq_id):
        count = len(tokens)
        arrays = np.int32(tokens), np.full(count, seq_id, np.int32), np.ones(count, bool)
        logits = np.empty((count, self.table.n_vocab), np.float32)
        batch = Batch(count, *(array.ctypes.data for array in arrays))
        self.call("decode", batch, logits.ctypes.data, count)
        return logits


def test_it_decodes_copies_and_removes(model):
    driver = Driver(context := llamacy.Context(model))
    driver.decode([5, 6, 9], 0)
    driver.call("copy", 0, 3)
    driver.call("remove", 3, 2, 2**63 - 1)
    assert_same_bits(driver.decode([7], 3), all_logits(model, [5, 6, 7])[2:])
    assert context.memory.tokens(0).tolist() == [5, 6, 9]


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda driver: driver.decode([1] * 4, 0), "n_batch"),
        (lambda driver: driver.decode([1], 2), "n_seq_max"),
        (lambda driver: driver.decode([1], -1), "negative"),
        (lambda driver: driver.call("copy", 1, 2), "n_seq_max"),
        (lambda driver: driver.call("copy", 2, 1), "n_seq_max"),
        (lambda driver: driver.call("remove", 2, 0, 9), "n_seq_max"),
        (lambda driver: driver.call("remove", 1, 2, -1), "range"),
        (lambda driver: driver.call("remove", 1, 2, 1), "range"),
        (lambda driver: driver.call("remove", 1, -1, 2), "range"),
    ],
)
def test_it_is_held_to_the_contexts_limits(model, attempt, cause):
    driver = Driver(context := llamacy.Context(model, n_batch=3, n_seq_max=2))
    driver.decode([5, 6, 7], 1)
    before = snapshot(context, 2)
    with pytest.raises(ValueError, match=cause):
        attempt(driver)
    assert cause.encode() in driver.table.error()
    assert snapshot(context, 2) == before
