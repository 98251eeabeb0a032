cdef class Spans:
    """The memory of some contiguous arrays, pinned for as long as this lives."""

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
        if self.spans[index].size != size:
            raise ValueError(f"expected {size} bytes, got {self.spans[index].size}")
        return self.spans[index].data


cdef c.flag poll_python(void *call) noexcept with gil:
    try:
        PyErr_CheckSignals()
        return False
    except BaseException as error:
        (<Call>call).error = error
        return True


cdef class Call:
    """The threads of one native call, and the exception that interrupted it, if any."""

    cdef c.lc_workers workers
    cdef Handle pool
    cdef object error

    def __cinit__(self, Pool pool not None, int n_threads):
        if not 1 <= n_threads <= c.LC_MAX_THREADS:
            raise ValueError(f"the thread count must be from 1 to {c.LC_MAX_THREADS}")
        self.pool = pool.hold()
        self.workers = c.lc_workers(
            <c.lc_pool *>self.pool.pointer, n_threads, poll_python, <void *>self
        )

    cdef int finish(self, c.lc_status status) except -1:
        if self.error is None:
            return check(status)
        try:
            raise self.error
        finally:
            self.error = None
