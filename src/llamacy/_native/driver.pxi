cdef struct Driving:
    llamacy_driver table  # first, so that a pointer to it is one to all of this
    c.lc_context *context
    c.lc_graph *graph
    c.lc_workers workers[2]  # for one token, and for several
    c.lc_bindings bindings
    c.flag causal
    uint64_t origin
    void *kept


cdef int drive_decode(
    llamacy_driver *table, const llamacy_batch *given, float *logits, int64_t n_rows
) noexcept nogil:
    cdef Driving *d = <Driving *>table
    cdef c.lc_batch batch = c.lc_batch(
        given.n_tokens, given.tokens, given.seq_ids, NULL, given.wanted, d.causal, d.origin
    )
    cdef c.lc_span output = c.lc_span(logits, <size_t>n_rows * table.n_vocab * sizeof(float))
    cdef c.lc_bindings bindings = d.bindings
    bindings.outputs, bindings.n_outputs = &output, 1
    return c.lc_context_decode(
        d.context, d.graph, &batch, &bindings, &d.workers[given.n_tokens > 1]
    )


cdef int drive_remove(
    llamacy_driver *table, int32_t seq_id, int64_t start, int64_t stop
) noexcept nogil:
    return c.lc_memory_remove((<Driving *>table).context, seq_id, start, stop)


cdef int drive_copy(llamacy_driver *table, int32_t source, int32_t target) noexcept nogil:
    return c.lc_memory_copy((<Driving *>table).context, source, target)


cdef const char *drive_error() noexcept nogil:
    return c.lc_last_error().message


cdef int drive_exception(int status) except -1:
    return check(<c.lc_status>status)


cdef void free_driver(object capsule) noexcept:
    cdef Driving *d = <Driving *>PyCapsule_GetPointer(capsule, "llamacy.driver")
    Py_XDECREF(<PyObject *>d.kept)
    PyMem_Free(d)


def new_driver(
    Context context not None, Graph graph not None, int n_vocab, bint causal, uint64_t origin,
    inputs, Call single not None, Call several not None,
):
    """A capsule for llamacy_open."""
    cdef Handle held = context.hold(), held_graph = graph.hold()
    cdef Spans sources = Spans(inputs)
    cdef Driving d
    d.table.version, d.table.n_vocab = LLAMACY_DRIVER_VERSION, n_vocab
    d.table.decode, d.table.remove, d.table.copy = drive_decode, drive_remove, drive_copy
    d.table.error, d.table.set_exception = drive_error, drive_exception
    d.context, d.graph = <c.lc_context *>held.pointer, <c.lc_graph *>held_graph.pointer
    d.workers[0], d.workers[1] = single.workers, several.workers
    d.workers[0].poll = d.workers[1].poll = NULL
    d.bindings, d.causal, d.origin = bindings_of(sources, Spans(()), ()), causal, origin
    kept = held, held_graph, sources, single, several
    d.kept = <void *>kept
    cdef Driving *copy = <Driving *>PyMem_Malloc(sizeof(Driving))
    if copy == NULL:
        raise MemoryError
    copy[0] = d
    try:
        capsule = PyCapsule_New(copy, "llamacy.driver", free_driver)
    except BaseException:
        PyMem_Free(copy)
        raise
    Py_INCREF(kept)
    return capsule
