cdef wait_for_other_threads(Handle context):
    # As Python exits, a daemon thread is ended in the middle of its call.
    while c.lc_context_busy_elsewhere(<c.lc_context *>context.pointer) and not sys.is_finalizing():
        time.sleep(0.0002)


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
        self.abort()
        Handle.close(self)
        wait_for_other_threads(held)

    def abort(self):
        if self.pointer != NULL:
            c.lc_context_abort(self.context())

    def wait(self):
        wait_for_other_threads(self.hold())

    def run(
        self, bint encoding, Graph graph not None, tokens, seq_ids, positions, wanted,
        bint causal, uint64_t origin, inputs, outputs, Call call not None,
    ):
        cdef Spans given = Spans(
            [b"" if ids is None else ids for ids in (tokens, seq_ids, positions, wanted)]
        )
        cdef size_t count = given.spans[3].size
        cdef c.lc_batch batch = c.lc_batch(
            count, NULL, <int32_t *>given.sized(1, 4 * count), NULL,
            <c.flag *>given.spans[3].data, causal, origin,
        )
        if tokens is not None:
            batch.tokens = <int32_t *>given.sized(0, 4 * count)
        if positions is not None:
            batch.positions = <int32_t *>given.sized(2, 4 * count)
        cdef Spans sources = Spans(inputs), targets = Spans(outputs, True)
        cdef c.lc_bindings bindings = bindings_of(sources, targets, ())
        cdef const c.lc_workers *workers = call.start()
        cdef Handle held = self.hold(), held_graph = graph.hold()
        cdef c.lc_status status
        with nogil:
            status = (c.lc_context_encode if encoding else c.lc_context_decode)(
                <c.lc_context *>held.pointer, <c.lc_graph *>held_graph.pointer, &batch,
                &bindings, workers,
            )
        call.finish(status)

    def retract(self, seq_ids):
        cdef Spans given = Spans([seq_ids])
        cdef c.lc_span ids = given.spans[0]
        check(c.lc_context_retract(self.context(), <int32_t *>ids.data, ids.size // 4))

    def used(self):
        cdef c.lc_usage usage
        check(c.lc_memory_used(self.context(), &usage))
        return usage

    def ids(self, out):
        cdef Spans target = Spans([out], True)
        check(c.lc_memory_ids(self.context(), target.spans[0]))

    def sequence(self, int32_t seq_id, bint source=False):
        """The bytes of a sequence's token ids and then its positions; n_exact; and origin."""
        cdef c.lc_sequence_info info
        cdef bytearray both = bytearray()
        while True:
            check(c.lc_memory_sequence(
                self.context(), seq_id, source, &info, c.lc_span(<char *>both, len(both))
            ))
            if len(both) == 8 * info.length:
                return both, info.n_exact, info.origin
            both = bytearray(8 * info.length)

    def remove(self, int32_t seq_id, int64_t start, int64_t stop):
        check(c.lc_memory_remove(self.context(), seq_id, start, stop))

    def drop(self, int32_t seq_id):
        check(c.lc_memory_drop(self.context(), seq_id))

    def copy(self, int32_t source, int32_t target):
        check(c.lc_memory_copy(self.context(), source, target))

    def keep(self, int32_t seq_id):
        check(c.lc_memory_keep(self.context(), seq_id))

    def defrag(self):
        check(c.lc_memory_defrag(self.context()))

    def move(
        self, int32_t seq_id, int64_t start, int64_t stop, int64_t delta, int64_t divisor,
        frequencies, bint interleaved,
    ):
        cdef Spans given = Spans([frequencies])
        n_layers, n_pairs = frequencies.shape
        cdef c.lc_rotation rotation = c.lc_rotation(
            <float *>given.sized(0, 4 * n_layers * n_pairs), n_layers, n_pairs, interleaved
        )
        cdef Handle held = self.hold()
        cdef c.lc_status status
        with nogil:
            status = c.lc_memory_move(
                <c.lc_context *>held.pointer, seq_id, start, stop, delta, divisor, &rotation
            )
        check(status)

    def state_size(self, int32_t seq_id):
        cdef size_t size
        check(c.lc_state_size(self.context(), seq_id, &size))
        return size

    def write_state(self, int32_t seq_id, into):
        cdef Spans target = Spans([into], True)
        cdef Handle held = self.hold()
        cdef c.lc_status status
        with nogil:
            status = c.lc_state_write(<c.lc_context *>held.pointer, seq_id, target.spans[0])
        check(status)

    def read_state(self, int32_t seq_id, data):
        """Keeps the GIL, so that no other thread changes the bytes once they are checked."""
        cdef Spans source = Spans([data])
        check(c.lc_state_read(self.context(), seq_id, source.spans[0]))
