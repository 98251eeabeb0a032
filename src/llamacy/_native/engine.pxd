from libc.stdint cimport int32_t, int64_t, uint64_t


cdef extern from "llamacy.h" nogil:
    ctypedef bint flag "bool"

    ctypedef struct lc_span:
        void *data
        size_t size

    ctypedef enum lc_status:
        LC_OK
        LC_BAD_ARGUMENT
        LC_BAD_FILE
        LC_BAD_STATE
        LC_NO_MEMORY
        LC_UNSUPPORTED
        LC_CONTEXT_FULL
        LC_ABORTED
        LC_BUSY
        LC_BACKEND_FAILED

    ctypedef struct lc_error:
        const char *message
        int64_t needed, free

    const lc_error *lc_last_error()

    ctypedef enum lc_kind:
        LC_KIND_COUNT

    enum:
        LC_MAX_THREADS
        LC_MAX_LAYERS
        LC_MAX_DRAFTS
        LC_MAX_HEADS
        LC_MAX_HEAD_SIZE
        LC_MAX_EXPERTS
        LC_MAX_TAPS
        LC_MAX_DIMENSION
        LC_MAX_SYMBOLS
        LC_MAX_OPS
        LC_I32
        LC_INPUT_TOKENS
        LC_INPUT_POSITIONS
        LC_INPUT_WANTED_ROWS
        LC_SYMBOL_TOKENS
        LC_SYMBOL_WANTED
        LC_NAME_SIZE

    ctypedef struct lc_pool
    ctypedef struct lc_file
    ctypedef struct lc_backend
    ctypedef struct lc_buffer
    ctypedef struct lc_event
    ctypedef struct lc_tensor
    ctypedef struct lc_graph
    ctypedef struct lc_plan
    ctypedef struct lc_scheduler
    ctypedef struct lc_context
    ctypedef struct lc_sampler

    void *lc_retain(void *)
    void lc_release(void *)
    const char *lc_kind_name(lc_kind)
    int64_t lc_live_count(lc_kind)

    lc_status lc_pool_new(int n_cpus, const int32_t *pinned, int n_pinned, lc_pool **)

    lc_status lc_file_new(int fd, lc_file **)
    lc_status lc_file_read(const lc_file *, int64_t offset, size_t size, void *)

    const char *lc_cpu_available(int index)
    lc_status lc_cpu_selected(const char **)
    const char *lc_platform_name(int index)
    flag lc_device_name(int index, char *name)
    int lc_device_max_head_size()
    lc_status lc_backend_open(const char *name, lc_backend **)
    const char *lc_backend_description(const lc_backend *)
    lc_status lc_buffer_new(lc_backend *, size_t, lc_buffer **)
    lc_status lc_buffer_map(lc_backend *, lc_file *, size_t, lc_buffer **)
    lc_span lc_buffer_span(const lc_buffer *)
    lc_status lc_buffer_write(lc_buffer *, lc_span)
    lc_status lc_buffer_read(const lc_buffer *, lc_span)
    lc_status lc_event_new(lc_backend *, lc_event **)
    void lc_event_record(lc_event *)
    lc_status lc_event_done(const lc_event *, flag *)

    ctypedef struct lc_shape:
        int type
        flag packed
        int64_t rows, cols

    ctypedef struct lc_tensor_bytes:
        const void *memory
        const lc_file *file
        int64_t offset
        size_t size

    ctypedef struct lc_type_info:
        int id, length, size
        size_t codebook_size
        flag on_devices

    const char *lc_packed_type(int index, lc_type_info *)
    lc_status lc_set_codebook(int type, lc_span)
    lc_status lc_round_to_type(int type, lc_span values, lc_span blocks)
    lc_status lc_tensor_size(lc_shape, size_t *)
    lc_status lc_tensor_new(lc_buffer *, size_t offset, lc_shape, lc_tensor **)
    lc_status lc_tensor_fill(lc_tensor *, const lc_tensor_bytes *, lc_pool *, int n_threads)
    lc_status lc_tensor_read(const lc_tensor *, void *)
    lc_status lc_tensor_restore(const lc_tensor *, lc_span)
    uint64_t lc_tensor_checksum(const lc_tensor *)
    flag lc_tensor_on_device(const lc_tensor *)

    ctypedef enum lc_field_type:
        LC_FIELD_MATRIX
        LC_FIELD_NUMBER
        LC_FIELD_ACTIVATION

    ctypedef struct lc_field:
        const char *name
        lc_field_type type
        flag optional
        int length

    const char *lc_op_name(int op)
    const lc_field *lc_op_fields(int op)
    flag lc_op_on_devices(int op)
    const char *lc_activation_name(int index)

    ctypedef union lc_argument:
        int32_t integer
        float number

    ctypedef struct lc_call:
        int op
        flag on_device
        lc_argument *arguments
        int *results
        int n_results

    lc_status lc_graph_new(lc_graph **)
    lc_status lc_graph_input(lc_graph *, lc_shape, int *)
    lc_status lc_graph_constant(lc_graph *, lc_tensor *, int *)
    lc_status lc_graph_placeholder(lc_graph *, lc_shape, int *)
    lc_status lc_graph_output(lc_graph *, int)
    lc_status lc_graph_shape(const lc_graph *, int, lc_shape *)
    lc_status lc_graph_apply(lc_graph *, lc_call *)
    lc_status lc_plan_new(lc_graph *, const int64_t *symbols, lc_plan **)
    size_t lc_plan_size(const lc_plan *)

    ctypedef struct lc_profile:
        int64_t *nanoseconds
        int64_t *waiting
        int64_t n_barriers

    ctypedef struct lc_run_options:
        lc_pool *pool
        int n_threads
        flag (*poll)(void *) noexcept nogil
        void *poll_data
        flag poll_first
        lc_profile *profile
        flag (*patch)(void *, int, lc_span) noexcept nogil

    ctypedef struct lc_bindings:
        int64_t *symbols
        const lc_span *inputs
        const lc_span *outputs
        int n_inputs, n_outputs

    lc_status lc_scheduler_new(lc_backend *, lc_backend *, lc_scheduler **)
    lc_status lc_scheduler_run(
        lc_scheduler *, lc_graph *, const lc_bindings *, const lc_run_options *
    )
    lc_status lc_scheduler_reserve(lc_scheduler *, lc_graph *, const int64_t *symbols)
    lc_status lc_scheduler_trim(lc_scheduler *)
    size_t lc_scheduler_size(const lc_scheduler *, flag on_device)

    ctypedef enum lc_stage:
        LC_DECODER
        LC_ENCODER

    ctypedef enum lc_group_kind:
        LC_GROUP_PAGED
        LC_GROUP_WINDOWED
        LC_GROUP_ENCODER_OUTPUT
        LC_GROUP_SCRATCH
        LC_GROUP_RECURRENT

    ctypedef struct lc_group_params:
        lc_group_kind kind
        int type, n_slots, n_host_slots, n_heads, head_size, window
        const float *frequencies
        int n_pairs
        flag interleaved
        int slot_size

    ctypedef struct lc_context_params:
        int n_vocab
        int64_t n_ctx
        int n_ubatch, n_batch, n_seq_max, n_positions
        flag swa_full

    ctypedef struct lc_forward:
        lc_graph *graph
        lc_stage stage
        flag causal
        uint64_t adapter_hash
        const lc_span *inputs
        int n_inputs
        lc_run_options options
        flag whole

    ctypedef struct lc_batch:
        int64_t n_tokens
        const int32_t *tokens
        const int32_t *seq_ids
        const int32_t *positions
        const flag *wanted
        const flag *checkpoints
        const uint64_t *adapter_hashes
        const flag *drafts

    ctypedef struct lc_bytes:
        size_t host, device, spare, recurrent

    ctypedef struct lc_usage:
        int64_t *n_tokens
        int64_t n_sequences
        lc_bytes bytes

    ctypedef struct lc_sequence_info:
        int64_t length, n_exact
        uint64_t adapter_hash

    lc_status lc_context_new(
        lc_scheduler *, const lc_context_params *, const lc_group_params *, int, lc_context **
    )
    lc_status lc_context_step(
        lc_context *, const lc_forward *, const lc_batch *, const lc_span *outputs, int n_outputs
    )
    int64_t lc_context_n_changes(const lc_context *)
    void lc_context_retract(lc_context *)
    void lc_context_commit(lc_context *)
    void lc_context_abort(lc_context *)
    flag lc_context_busy_elsewhere(const lc_context *)
    lc_status lc_memory_used(lc_context *, lc_usage *)
    lc_status lc_memory_sequence(lc_context *, int32_t, lc_stage, lc_sequence_info *, lc_span)
    lc_status lc_memory_ids(lc_context *, lc_span)
    lc_status lc_memory_rewind(lc_context *, int32_t, int64_t, int64_t *)
    lc_status lc_memory_drop(lc_context *, int32_t)
    lc_status lc_memory_copy(lc_context *, int32_t, int32_t)
    lc_status lc_memory_keep(lc_context *, int32_t)
    lc_status lc_memory_defrag(lc_context *)
    lc_status lc_memory_keep_prefix(
        lc_context *, int32_t, const int32_t *, int64_t, uint64_t adapter_hash, int64_t *n_kept
    )
    lc_status lc_memory_remove(
        lc_context *, int32_t, int64_t start, int64_t stop, const lc_forward *replay
    )
    lc_status lc_memory_move(
        lc_context *, int32_t, int64_t start, int64_t stop, int64_t delta, int64_t divisor,
        const lc_forward *replay,
    )
    lc_status lc_state_size(lc_context *, int32_t, size_t *)
    lc_status lc_state_write(lc_context *, int32_t, lc_span)
    lc_status lc_state_read(lc_context *, int32_t, lc_span)

    ctypedef struct lc_update:
        float gradient_scale, rate
        float keep[2]
        float take[2]
        float shrink, root_scale, epsilon, decay

    lc_status lc_sum_of_squares(lc_span, const lc_run_options *, double *)
    lc_status lc_update_parameters(const lc_update *, const lc_span *, int, const lc_run_options *)

    ctypedef struct lc_sampling:
        const int32_t *bias_tokens
        const float *biases
        int n_biases
        float repeat_penalty, presence_penalty, frequency_penalty, temperature
        int top_k
        double top_p, min_p

    ctypedef struct lc_draw:
        const lc_sampling *settings
        const float *logits
        lc_span allowed, recent, generated
        uint64_t seed, step

    lc_status lc_sampler_new(int n_vocab, lc_sampler **)
    lc_status lc_sampler_draw(lc_sampler *, const lc_draw *, int, const lc_run_options *, int32_t *)
    lc_status lc_sampler_probs(lc_sampler *, const lc_draw *, float *)
    lc_status lc_log_sum_exp(const float *, int64_t n_rows, int64_t n_cols, double *)

    ctypedef struct lc_cores:
        int n_all, n_fast, n_sockets

    lc_cores lc_count_cores()
    int64_t lc_most_free_memory()
    lc_status lc_measure_bandwidth(const lc_run_options *, double *)
