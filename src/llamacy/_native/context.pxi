cdef class Context(Handle):
    def __cinit__(self, Scheduler scheduler not None, **params):
        cdef c.lc_context_params native = params
        check(c.lc_context_new(
            <c.lc_scheduler *>scheduler.get(), &native, <c.lc_context **>&self.pointer
        ))

    cdef c.lc_context *context(self) except NULL:
        return <c.lc_context *>self.get()

    def close(self):
        """Abort a running call and, if it is another thread's, wait for it."""
        if self.pointer == NULL:
            return
        cdef Handle held = self.hold()
        Handle.close(self)
        c.lc_context_abort(<c.lc_context *>held.pointer)
        with nogil:
            c.lc_context_wait(<c.lc_context *>held.pointer)

    def decode(
        self, Graph graph not None, tokens, seq_ids, positions, wanted, outputs,
        Pool pool, int n_threads,
    ):
        cdef Spans given = Spans([tokens, seq_ids, wanted, b"" if positions is None else positions])
        cdef Spans targets = Spans(outputs, True)
        cdef size_t count = given.spans[2].size
        cdef c.lc_batch batch = c.lc_batch(
            count,
            <int32_t *>given.sized(0, 4 * count),
            <int32_t *>given.sized(1, 4 * count),
            NULL,
            <c.flag *>given.spans[2].data,
        )
        if positions is not None:
            batch.positions = <int32_t *>given.sized(3, 4 * count)
        cdef Call call = Call(pool, n_threads)
        cdef Handle held = self.hold(), held_graph = graph.hold()
        cdef c.lc_status status
        with nogil:
            status = c.lc_context_decode(
                <c.lc_context *>held.pointer, <c.lc_graph *>held_graph.pointer, &batch,
                targets.spans, targets.count, &call.workers,
            )
        call.finish(status)

    def n_used(self):
        cdef int64_t count
        check(c.lc_memory_used(self.context(), &count))
        return count

    def sequence(self, int32_t seq_id):
        """The bytes of a sequence's token ids, and of its positions."""
        cdef int64_t length
        cdef const int32_t *tokens
        cdef const int32_t *positions
        check(c.lc_memory_sequence(self.context(), seq_id, &length, &tokens, &positions))
        return (<char *>tokens)[:4 * length], (<char *>positions)[:4 * length]

    def remove(self, int32_t seq_id, int64_t start, int64_t stop):
        check(c.lc_memory_remove(self.context(), seq_id, start, stop))

    def copy(self, int32_t source, int32_t target):
        check(c.lc_memory_copy(self.context(), source, target))

    def keep(self, int32_t seq_id):
        check(c.lc_memory_keep(self.context(), seq_id))
