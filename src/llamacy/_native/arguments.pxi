cdef class Spans:
    """The buffers of some contiguous arrays, which stay valid for as long as this object lives."""

    cdef Py_buffer *views
    cdef c.lc_span *spans
    cdef int count

    def __cinit__(self, arrays, bint writable=False):
        arrays = tuple(arrays)
        self.views = <Py_buffer *>PyMem_Malloc(len(arrays) * sizeof(Py_buffer))
        self.spans = <c.lc_span *>PyMem_Malloc(len(arrays) * sizeof(c.lc_span))
        if self.views == NULL or self.spans == NULL:
            raise MemoryError
        cdef Py_buffer *view
        for array in arrays:
            view = &self.views[self.count]
            PyObject_GetBuffer(array, view, PyBUF_C_CONTIGUOUS | (writable and PyBUF_WRITABLE))
            self.spans[self.count] = c.lc_span(view.buf, view.len)
            self.count += 1

    def __dealloc__(self):
        for i in range(self.count):
            PyBuffer_Release(&self.views[i])
        PyMem_Free(self.views)
        PyMem_Free(self.spans)

    cdef void *sized(self, int index, size_t size) except? NULL:
        """Returns an array's memory, after checking that it has `size` bytes."""
        if self.spans[index].size != size:
            raise ValueError(f"expected {size} bytes, got {self.spans[index].size}")
        return self.spans[index].data


cdef extern from "Python.h":
    bint Py_IsInitialized() nogil


cdef c.flag poll_python(void *data) noexcept nogil:
    # Once Python has begun to exit, a daemon thread must not ask for the GIL.
    return not Py_IsInitialized() or poll_with_gil(data)


cdef c.flag poll_with_gil(void *data) noexcept with gil:
    """Tells whether to stop, after running signal handlers. An exception is kept for `finish`."""
    cdef Call call = <Call>data
    try:
        PyErr_CheckSignals()
        return True if call.should_stop is not None and call.should_stop() else False
    except BaseException as error:
        call.error = error
        return True


cdef c.flag patch_with_gil(void *data, int index, c.lc_span values) noexcept with gil:
    """Has the call's function change a copy of the values, since it might keep what it is given."""
    cdef Call call = <Call>data
    cdef Spans changed
    try:
        changed = Spans([call.patch(index, bytearray((<char *>values.data)[:values.size]))])
        memcpy(values.data, changed.sized(0, values.size), values.size)
        return False
    except BaseException as error:
        call.error = error
        return True


cdef c.flag patch_python(void *data, int index, c.lc_span values) noexcept nogil:
    return not Py_IsInitialized() or patch_with_gil(data, index, values)


cdef class Call:
    """The threads, cancellation, patches and profile of one native call, and how it ended."""

    cdef c.lc_run_options options
    cdef Handle pool
    cdef object should_stop, patch, error
    cdef c.lc_profile profile
    cdef readonly bint succeeded

    def __cinit__(
        self, Pool pool not None, int n_threads,
        should_stop=None, bint ask_first=False, bint timed=False, patch=None,
    ):
        if not 1 <= n_threads <= c.LC_MAX_THREADS:
            raise ValueError(f"the thread count must be from 1 to {c.LC_MAX_THREADS}")
        self.pool = pool.hold()
        self.should_stop, self.patch = should_stop, patch
        self.options = c.lc_run_options(
            <c.lc_pool *>self.pool.pointer, n_threads, poll_python, <void *>self, ask_first, NULL,
            patch_python,
        )
        if timed:
            self.options.profile = &self.profile

    cdef int finish(self, c.lc_status status) except -1:
        """Ends the call, and raises the exception of its poll or else that of its status."""
        self.succeeded = status == c.LC_OK
        # A traceback may keep this call, but must not keep the pool's threads.
        self.pool.close()
        if self.error is None:
            return check(status)
        try:
            raise self.error
        finally:
            self.error = None

    cdef const c.lc_run_options *start(self) except NULL:
        """Returns the options for the engine, or raises ClosedError if the call has ended."""
        self.pool.get()
        return &self.options

    def nanoseconds_by_op(self):
        return {
            c.lc_op_name(op).decode(): self.profile.nanoseconds[op]
            for op in range(<int>c.LC_MAX_OPS)
            if self.profile.nanoseconds[op]
        }

    def waiting_by_op(self):
        return {
            c.lc_op_name(op).decode(): self.profile.waiting[op]
            for op in range(<int>c.LC_MAX_OPS)
            if self.profile.waiting[op]
        }

    @property
    def n_barriers(self):
        return self.profile.n_barriers
