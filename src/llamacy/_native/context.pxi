cdef wait_for_other_threads(Handle context):
    # As Python exits, a daemon thread is ended in the middle of its call.
    while c.lc_context_busy_elsewhere(<c.lc_context *>context.pointer) and not sys.is_finalizing():
        time.sleep(0.0002)


cdef class Forward:
    """The graph and options of a forward pass. It serves one native call, or one driver."""

    cdef c.lc_forward native
    cdef Handle graph
    cdef Spans inputs
    cdef Call call

    def __cinit__(
        self, Graph graph not None, inputs, bint encoding, bint causal, uint64_t adapter_hash,
        Call call not None, bint whole=False,
    ):
        self.inputs, self.call, self.graph = Spans(inputs), call, graph.hold()
        self.native = c.lc_forward(
            <c.lc_graph *>self.graph.pointer, c.LC_ENCODER if encoding else c.LC_DECODER, causal,
            adapter_hash, self.inputs.spans, self.inputs.count, call.options, whole,
        )

    cdef const c.lc_forward *start(self) except NULL:
        self.call.start()
        return &self.native

    cdef int finish(self, c.lc_status status) except -1:
        # A traceback may keep this object, but must not keep the weights.
        self.graph.close()
        return self.call.finish(status)


cdef c.lc_group_params to_group_params(group, c.lc_span frequencies) except *:
    return c.lc_group_params(
        GROUP_KINDS[group.kind], group.type, group.n_slots, group.n_host_slots, group.n_heads,
        group.head_size, group.window, <float *>frequencies.data, frequencies.size // 4,
        group.interleaved, group.slot_size,
    )


cdef void *optional(Spans given, int index, size_t size) except? NULL:
    """Returns the memory of an array of `size` bytes, or NULL if the array is empty."""
    return given.sized(index, size) if given.spans[index].size else NULL


cdef class Context(Handle):
    def __cinit__(self, Scheduler scheduler not None, groups, **params):
        cdef c.lc_context_params native = params
        cdef Spans frequencies = Spans([group.frequencies for group in groups])
        cdef bytearray memory = bytearray(frequencies.count * sizeof(c.lc_group_params))
        cdef c.lc_group_params *native_groups = <c.lc_group_params *><char *>memory
        for i in range(frequencies.count):
            native_groups[i] = to_group_params(groups[i], frequencies.spans[i])
        check(c.lc_context_new(
            <c.lc_scheduler *>scheduler.get(), &native, native_groups, frequencies.count,
            <c.lc_context **>&self.pointer,
        ))

    cdef c.lc_context *context(self) except NULL:
        return <c.lc_context *>self.get()

    def close(self):
        """Aborts a running call and, if it is another thread's, waits for it."""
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

    @property
    def n_changes(self):
        return c.lc_context_n_changes(self.context())

    def step(
        self, Forward forward not None, tokens, seq_ids, positions, wanted, checkpoints,
        adapter_hashes, drafts, outputs,
    ):
        arrays = tokens, seq_ids, positions, wanted, checkpoints, adapter_hashes, drafts
        cdef Spans given = Spans([b"" if array is None else array for array in arrays])
        cdef size_t count = given.spans[3].size
        cdef c.lc_batch batch = c.lc_batch(
            count, <int32_t *>optional(given, 0, 4 * count), <int32_t *>given.sized(1, 4 * count),
            <int32_t *>optional(given, 2, 4 * count), <c.flag *>given.spans[3].data,
            <c.flag *>optional(given, 4, count), <uint64_t *>optional(given, 5, 8 * count),
            <c.flag *>optional(given, 6, count),
        )
        cdef Spans results = Spans(outputs, True)
        cdef const c.lc_forward *native = forward.start()
        cdef Handle held = self.hold()
        cdef c.lc_status status
        with nogil:
            status = c.lc_context_step(
                <c.lc_context *>held.pointer, native, &batch, results.spans, results.count
            )
        forward.finish(status)

    def retract(self):
        if self.pointer != NULL:
            c.lc_context_retract(self.context())

    def commit(self):
        if self.pointer != NULL:
            c.lc_context_commit(self.context())

    def used(self):
        cdef c.lc_usage usage
        check(c.lc_memory_used(self.context(), &usage))
        return {
            "n_tokens": usage.n_tokens[<int>c.LC_DECODER],
            "n_encoder_tokens": usage.n_tokens[<int>c.LC_ENCODER],
            "n_sequences": usage.n_sequences,
            "host_bytes": usage.bytes.host,
            "device_bytes": usage.bytes.device,
            "spare_bytes": usage.bytes.spare,
            "recurrent_bytes": usage.bytes.recurrent,
        }

    def ids(self, out):
        cdef Spans target = Spans([out], True)
        check(c.lc_memory_ids(self.context(), target.spans[0]))

    def sequence(self, int32_t seq_id, bint of_encoder=False):
        """Returns the bytes of the token ids and then the positions, n_exact, and adapter_hash."""
        cdef c.lc_stage stage = c.LC_ENCODER if of_encoder else c.LC_DECODER
        cdef c.lc_sequence_info info
        cdef bytearray both = bytearray()
        while True:
            check(c.lc_memory_sequence(
                self.context(), seq_id, stage, &info, c.lc_span(<char *>both, len(both))
            ))
            if len(both) == 8 * info.length:
                return both, info.n_exact, info.adapter_hash
            both = bytearray(8 * info.length)

    def keep_prefix(self, int32_t seq_id, tokens, uint64_t adapter_hash):
        cdef Spans given = Spans([tokens])
        cdef c.lc_span ids = given.spans[0]
        cdef int64_t n_kept
        check(c.lc_memory_keep_prefix(
            self.context(), seq_id, <int32_t *>ids.data, ids.size // 4, adapter_hash, &n_kept
        ))
        return n_kept

    def rewind(self, int32_t seq_id, int64_t length):
        cdef int64_t n_kept
        check(c.lc_memory_rewind(self.context(), seq_id, length, &n_kept))
        return n_kept

    def remove(self, int32_t seq_id, int64_t start, int64_t stop, Forward replay):
        """Drops a sequence's tokens at positions from `start` up to `stop`.

        Without a replay it is quick, and keeps the GIL so that no watching thread is refused.
        """
        if replay is None:
            check(c.lc_memory_remove(self.context(), seq_id, start, stop, NULL))
            return
        cdef const c.lc_forward *native = replay.start()
        cdef Handle held = self.hold()
        cdef c.lc_status status
        with nogil:
            status = c.lc_memory_remove(<c.lc_context *>held.pointer, seq_id, start, stop, native)
        replay.finish(status)

    def drop(self, int32_t seq_id):
        check(c.lc_memory_drop(self.context(), seq_id))

    def copy(self, int32_t src, int32_t dst):
        check(c.lc_memory_copy(self.context(), src, dst))

    def keep(self, int32_t seq_id):
        check(c.lc_memory_keep(self.context(), seq_id))

    def defrag(self):
        check(c.lc_memory_defrag(self.context()))

    def move(
        self, int32_t seq_id, int64_t start, int64_t stop, int64_t delta, int64_t divisor,
        Forward replay,
    ):
        cdef const c.lc_forward *native = NULL
        if replay is not None:
            native = replay.start()
        cdef Handle held = self.hold()
        cdef c.lc_status status
        with nogil:
            status = c.lc_memory_move(
                <c.lc_context *>held.pointer, seq_id, start, stop, delta, divisor, native
            )
        if replay is None:
            check(status)
        else:
            replay.finish(status)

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
        """Loads saved state, keeping the GIL so that no thread changes the bytes once checked."""
        cdef Spans given = Spans([data])
        check(c.lc_state_read(self.context(), seq_id, given.spans[0]))
