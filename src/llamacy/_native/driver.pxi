# The functions behind include/llamacy_driver.h.

cdef struct DriverState:
    llamacy_driver table  # first, so that a pointer to it is one to all of this
    c.lc_context *context
    c.lc_forward forwards[2]  # for one token, and for several
    void *owners  # a reference to the Python objects that own the above


cdef int driver_decode(
    llamacy_driver *table, const llamacy_batch *given, float *logits, int64_t n_rows
) noexcept nogil:
    cdef DriverState *d = <DriverState *>table
    cdef c.lc_batch batch = c.lc_batch(
        given.n_tokens, given.tokens, given.seq_ids, NULL, given.wanted, NULL, NULL, NULL
    )
    cdef c.lc_span output = c.lc_span(logits, <size_t>n_rows * table.n_vocab * sizeof(float))
    cdef int status = c.lc_context_step(
        d.context, &d.forwards[given.n_tokens > 1], &batch, &output, 1
    )
    if status == c.LC_OK:
        c.lc_context_commit(d.context)
    return status


cdef int driver_remove(
    llamacy_driver *table, int32_t seq_id, int64_t start, int64_t stop
) noexcept nogil:
    cdef DriverState *d = <DriverState *>table
    return c.lc_memory_remove(d.context, seq_id, start, stop, &d.forwards[1])


cdef int driver_copy(llamacy_driver *table, int32_t src, int32_t dst) noexcept nogil:
    return c.lc_memory_copy((<DriverState *>table).context, src, dst)


cdef const char *driver_error() noexcept nogil:
    return c.lc_last_error().message


cdef int driver_set_exception(int status) except -1:
    return check(<c.lc_status>status)


cdef void free_driver(object capsule) noexcept:
    cdef DriverState *d = <DriverState *>PyCapsule_GetPointer(capsule, "llamacy.driver")
    Py_XDECREF(<PyObject *>d.owners)
    PyMem_Free(d)


def new_driver(
    Context context not None, int n_vocab, Forward single not None, Forward several not None
):
    """Returns a capsule for llamacy_open."""
    cdef Handle held = context.hold()
    cdef DriverState d
    d.table.version, d.table.n_vocab = LLAMACY_DRIVER_VERSION, n_vocab
    d.table.decode, d.table.remove, d.table.copy = driver_decode, driver_remove, driver_copy
    d.table.error, d.table.set_exception = driver_error, driver_set_exception
    d.context = <c.lc_context *>held.pointer
    d.forwards[0], d.forwards[1] = single.native, several.native
    d.forwards[0].options.poll = d.forwards[1].options.poll = NULL
    owners = held, single, several
    d.owners = <void *>owners
    cdef DriverState *copy = <DriverState *>PyMem_Malloc(sizeof(DriverState))
    if copy == NULL:
        raise MemoryError
    copy[0] = d
    try:
        capsule = PyCapsule_New(copy, "llamacy.driver", free_driver)
    except BaseException:
        PyMem_Free(copy)
        raise
    Py_INCREF(owners)
    return capsule
