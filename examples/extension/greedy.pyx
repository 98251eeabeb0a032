# cython: language_level=3, boundscheck=False
"""Greedy generation in a loop that never takes the GIL."""

from libc.stdint cimport int32_t
from llamacy_driver cimport llamacy_batch, llamacy_close, llamacy_driver, llamacy_flag, llamacy_open

import numpy as np


cdef int32_t likeliest(const float[::1] logits) noexcept nogil:
    cdef int32_t best = 0, token
    for token in range(logits.shape[0]):
        if logits[token] > logits[best]:
            best = token
    return best


def greedy(context, prompt, Py_ssize_t n_new):
    """Replaces sequence 0 of `context` with the ids `prompt`, and returns `n_new` more ids."""
    cdef Py_ssize_t start = 0, end = len(prompt), last = end + n_new
    if end == 0 or n_new < 0:
        raise ValueError("the prompt needs a token, and n_new must not be negative")
    cdef int32_t[::1] tokens = np.concatenate([prompt, np.zeros(n_new)]).astype(np.int32)
    cdef const int32_t[::1] seq_ids = np.zeros(last, np.int32)
    cdef const unsigned char[::1] wanted = (np.arange(last) >= end - 1).view(np.uint8)
    cdef float[::1] logits = np.empty(context.model.n_vocab, np.float32)
    cdef llamacy_batch batch
    cdef int status
    cdef llamacy_driver *driver = llamacy_open(context)
    try:
        with nogil:
            status = driver.remove(driver, 0, 0, 1LL << 31)
            while status == 0 and end < last:
                batch = llamacy_batch(
                    end - start, &tokens[start], &seq_ids[start], <llamacy_flag *>&wanted[start]
                )
                status = driver.decode(driver, &batch, &logits[0], 1)
                tokens[end] = likeliest(logits)
                start, end = end, end + 1
        driver.set_exception(status)
    finally:
        llamacy_close(driver)
    return np.asarray(tokens[len(prompt):])
