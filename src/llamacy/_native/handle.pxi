cdef int check(c.lc_status status) except -1:
    """Raises the exception for a failed status, with the calling thread's latest message."""
    if status == c.LC_OK:
        return 0
    cdef const c.lc_error *error = c.lc_last_error()
    message = error.message.decode("utf-8", "replace")
    if status == c.LC_CONTEXT_FULL:
        raise errors.ContextFullError(message, error.needed, error.free)
    raise {
        c.LC_BAD_ARGUMENT: ValueError,
        c.LC_BAD_FILE: errors.ModelFileError,
        c.LC_BAD_STATE: errors.StateError,
        c.LC_NO_MEMORY: MemoryError,
        c.LC_UNSUPPORTED: errors.UnsupportedError,
        c.LC_ABORTED: errors.AbortedError,
        c.LC_BUSY: errors.BusyError,
        c.LC_BACKEND_FAILED: errors.BackendError,
    }[status](message)


cdef class Handle:
    """One reference to a native object."""

    cdef void *pointer

    def __dealloc__(self):
        c.lc_release(self.pointer)

    cdef void *get(self) except NULL:
        if self.pointer == NULL:
            raise errors.ClosedError(f"the {type(self).__name__.lower()} is closed")
        return self.pointer

    cdef Handle hold(self):
        """Returns a second reference, for a call during which another thread may close this one."""
        cdef Handle held = Handle.__new__(Handle)
        held.pointer = c.lc_retain(self.get())
        return held

    def close(self):
        cdef void *pointer = self.pointer
        self.pointer = NULL
        c.lc_release(pointer)

    @property
    def closed(self):
        return self.pointer == NULL


def live_objects():
    """Counts the live native objects by kind. Kinds at zero are left out."""
    return {
        c.lc_kind_name(<c.lc_kind>kind).decode(): c.lc_live_count(<c.lc_kind>kind)
        for kind in range(<int>c.LC_KIND_COUNT)
        if c.lc_live_count(<c.lc_kind>kind)
    }
