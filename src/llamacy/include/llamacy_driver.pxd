"""Drives a llamacy.Context without the GIL. llamacy_driver.h says what each part does."""

from libc.stdint cimport int32_t, int64_t


cdef extern from "llamacy_driver.h":
    ctypedef bint llamacy_flag "bool"

    enum:
        LLAMACY_DRIVER_VERSION

    ctypedef struct llamacy_batch:
        int64_t n_tokens
        const int32_t *tokens
        const int32_t *seq_ids
        const llamacy_flag *wanted

    ctypedef struct llamacy_driver:
        int version
        int n_vocab
        int (*decode)(llamacy_driver *, const llamacy_batch *, float *, int64_t) noexcept nogil
        int (*remove)(llamacy_driver *, int32_t, int64_t, int64_t) noexcept nogil
        int (*copy)(llamacy_driver *, int32_t, int32_t) noexcept nogil
        const char *(*error)() noexcept nogil
        int (*set_exception)(int) except -1

    llamacy_driver *llamacy_open(object context) except NULL
    void llamacy_close(llamacy_driver *)
