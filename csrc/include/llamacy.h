// The engine's interface.
//
// A function that can fail returns a status and, on failure, has changed nothing; lc_last_error()
// then describes it. Nothing here aborts, exits or prints. Objects are reference-counted: a
// constructor hands the caller one reference, and an object keeps alive whatever it depends on.
#ifndef LLAMACY_H
#define LLAMACY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// A range of host memory that the engine reads or writes in place. Its size is always checked.
typedef struct {
    void *data;
    size_t size;
} lc_span;

// ---- Limits ----

enum {
    LC_MAX_THREADS = 1024,
    LC_MAX_DIMENSION = 1 << 28, // the rows, or the columns, of one tensor
    LC_MAX_LAYERS = 4096,
    LC_MAX_HEADS = 4096,
    LC_MAX_HEAD_SIZE = 4096,
    LC_MAX_EXPERTS = 4096,
    LC_MAX_TAPS = 64,      // of a convolution
    LC_MAX_DRAFTS = 15,    // of one sequence in one step
    LC_MAX_SYMBOLS = 8,    // the symbolic row counts of one graph
    LC_MAX_ARGUMENTS = 18, // the operands and attributes of one op
    LC_MAX_RESULTS = 3,    // the results of one op
    LC_MAX_OPS = 96,
};

// ---- Errors ----

typedef enum {
    LC_OK,
    LC_BAD_ARGUMENT,
    LC_BAD_FILE,
    LC_BAD_STATE,
    LC_NO_MEMORY,
    LC_UNSUPPORTED,
    LC_CONTEXT_FULL,
    LC_ABORTED,
    LC_BUSY,
    LC_BACKEND_FAILED,
} lc_status;

typedef struct {
    char message[256];
    int64_t needed, free; // the tokens that were needed and free, after LC_CONTEXT_FULL
} lc_error;

// Returns the calling thread's latest failure.
const lc_error *lc_last_error(void);

// ---- Objects ----

typedef enum {
    LC_KIND_POOL,
    LC_KIND_FILE,
    LC_KIND_BACKEND,
    LC_KIND_BUFFER,
    LC_KIND_EVENT,
    LC_KIND_TENSOR,
    LC_KIND_GRAPH,
    LC_KIND_PLAN,
    LC_KIND_SCHEDULER,
    LC_KIND_CONTEXT,
    LC_KIND_SAMPLER,
    LC_KIND_COUNT,
} lc_kind;

typedef struct lc_pool lc_pool;
typedef struct lc_file lc_file;
typedef struct lc_backend lc_backend;
typedef struct lc_buffer lc_buffer;
typedef struct lc_event lc_event;
typedef struct lc_tensor lc_tensor;
typedef struct lc_graph lc_graph;
typedef struct lc_plan lc_plan;
typedef struct lc_scheduler lc_scheduler;
typedef struct lc_context lc_context;
typedef struct lc_sampler lc_sampler;

// These add and drop a reference. Both take any object or NULL, from any thread, and lc_retain
// returns its argument.
void *lc_retain(void *object);
void lc_release(void *object);
const char *lc_kind_name(lc_kind kind);
// Counts the objects of a kind that exist now, for finding leaks.
int64_t lc_live_count(lc_kind kind);

// ---- Threads ----

// Creates a thread pool, whose threads start when first needed. Callers that share a pool take
// turns. `n_cpus` is how many threads can really run at once: with more than that, a waiting thread
// yields instead of spinning. With `n_pinned` > 0, thread i runs on CPU pinned[i % n_pinned];
// thread 0 is the caller, for as long as its call lasts.
lc_status lc_pool_new(int n_cpus, const int32_t *pinned, int n_pinned, lc_pool **pool);

// ---- Files ----

// Wraps an open descriptor and closes it with the last reference, or at once on failure.
lc_status lc_file_new(int fd, lc_file **file);
// Reads exactly `size` bytes at `offset`, or fails with LC_BAD_FILE.
lc_status lc_file_read(const lc_file *file, int64_t offset, size_t size, void *into);

// ---- Backends and their memory ----

// Returns the name of the index-th kernel set that this processor can run, slowest first, or NULL
// past the last.
const char *lc_cpu_available(int index);
// Names the kernel set that new objects will use: the fastest, or the one in LLAMACY_ISA.
lc_status lc_cpu_selected(const char **name);

// The physical cores, the performance cores among them, and the sockets that have their own memory.
typedef struct {
    int n_all, n_fast, n_sockets;
} lc_cores;
// Counts the machine's cores, or gives zeros on Linux, which describes them in files.
lc_cores lc_count_cores(void);
// The bytes that are free where one call tells that, and otherwise all the physical memory.
int64_t lc_most_free_memory(void);

enum { LC_NAME_SIZE = 32 };
// Names the index-th GPU platform of this build, such as "cuda". Returns NULL just past the last.
const char *lc_platform_name(int index);
// Names the index-th device that is present, such as "cuda:0". Returns false past the last.
bool lc_device_name(int index, char name[LC_NAME_SIZE]);

// Returns the largest attention head size that the device kernels support.
int lc_device_max_head_size(void);

// Opens "cpu", which is the host, or a device. Opening a device again gives the same backend.
lc_status lc_backend_open(const char *name, lc_backend **backend);
// Returns the device's name as its driver reports it, or an empty string for the host.
const char *lc_backend_description(const lc_backend *backend);

// Allocates a zero-filled buffer. Host memory becomes resident only as it is written.
lc_status lc_buffer_new(lc_backend *backend, size_t size, lc_buffer **buffer);
// Maps a file's first `size` bytes as a buffer on the host. Nothing may write to it, and a read
// after the file has been cut short kills the process.
lc_status lc_buffer_map(lc_backend *backend, const lc_file *file, size_t size, lc_buffer **buffer);
// Returns the buffer's host memory, or an empty span if the buffer is on a device.
lc_span lc_buffer_span(const lc_buffer *buffer);
// These upload and download the whole buffer. Writing returns once `from` may be reused; the copy
// may still be under way, ahead of any later work.
lc_status lc_buffer_write(lc_buffer *buffer, lc_span from);
lc_status lc_buffer_read(const lc_buffer *buffer, lc_span into);

// An event marks the runs and copies that its backend had been given when it was last recorded.
lc_status lc_event_new(lc_backend *backend, lc_event **event);
void lc_event_record(lc_event *event);
// Tells whether the work that the event marks has finished, ignoring the calling thread's own run.
lc_status lc_event_done(const lc_event *event, bool *done);

// ---- Tensors ----

// Tensor types are numbered as in GGUF.
enum { LC_F32 = 0, LC_F16 = 1, LC_Q8_0 = 8, LC_I32 = 26, LC_BF16 = 30 };
enum { LC_ALIGNMENT = 64 };

// The type and shape of a value, which is always a matrix. A dense one is row-major LC_F32 or
// LC_I32; a packed one is a weight of any supported type, in the layout of quant/types.h. In a
// graph, rows < 0 stands for symbol number -1 - rows.
typedef struct {
    int type;
    bool packed;
    int64_t rows, cols;
} lc_shape;

// Describes a tensor type, whose GGUF block holds `length` weights in `size` bytes.
typedef struct {
    int id, length, size;
    size_t codebook_size;
    bool on_devices; // whether the device kernels support it
} lc_type_info;

// Describes the index-th type that can be packed, and returns its name; NULL past the last.
const char *lc_packed_type(int index, lc_type_info *info);
// Gives a type its codebook, which must happen once before its first tensor. `entries` is GGUF's
// grid, in two bytes an entry. Values are given by their ranks, from 0, and value i is in nibble 0,
// 2, 1 or 3 by i % 4. Of eight values, the last four take the upper two bits of those nibbles.
lc_status lc_set_codebook(int type, lc_span entries);
// Quantises float32 values to GGUF blocks of Q4_K, Q5_K or Q6_K.
lc_status lc_round_to_type(int type, lc_span values, lc_span blocks);
// Computes the bytes that a tensor takes in a buffer, which is a multiple of LC_ALIGNMENT.
lc_status lc_tensor_size(lc_shape shape, size_t *size);
// Creates a constant tensor in `buffer` at `offset`, a multiple of LC_ALIGNMENT.
lc_status lc_tensor_new(lc_buffer *buffer, size_t offset, lc_shape shape, lc_tensor **tensor);

// A tensor's rows as GGUF stores them: `size` bytes at `memory` or, if that is NULL, at `offset` in
// `file`.
typedef struct {
    const void *memory;
    const lc_file *file;
    int64_t offset;
    size_t size;
} lc_tensor_bytes;

// Sets the tensor's contents, which are unspecified after a failure.
lc_status lc_tensor_fill(lc_tensor *tensor, const lc_tensor_bytes *bytes, lc_pool *pool,
                         int n_threads);
// Writes rows * cols four-byte values: dequantised floats, or a dense tensor's own elements.
lc_status lc_tensor_read(const lc_tensor *tensor, void *values);
// Writes the GGUF bytes that filled the tensor.
lc_status lc_tensor_restore(const lc_tensor *tensor, lc_span bytes);
// Returns a checksum of the bytes that filled the tensor. Saved state is bound to it, so its
// definition must never change.
uint64_t lc_tensor_checksum(const lc_tensor *tensor);
bool lc_tensor_on_device(const lc_tensor *tensor);

// ---- Ops ----

typedef enum {
    // Operands, which are values of a graph.
    LC_FIELD_FLOATS,   // dense float32
    LC_FIELD_INTEGERS, // dense int32
    LC_FIELD_WEIGHT,   // packed
    LC_FIELD_MATRIX,   // dense float32, or packed
    // Attributes, which are 0 unless they are given.
    LC_FIELD_COUNT, // an integer that is not negative
    LC_FIELD_NUMBER,
    LC_FIELD_FLAG,
    LC_FIELD_ACTIVATION, // see lc_activation_name
} lc_field_type;

// A named operand or attribute of an op, or a list of `length` of them.
typedef struct {
    const char *name;
    lc_field_type type;
    bool optional;
    int length; // the length of the list, or 0 if it is not one
} lc_field;

// Returns the name of an op, numbered as in graph/schema.def, or NULL past the last.
const char *lc_op_name(int op);
// Returns the op's operands and then its attributes, ended by a field with no name.
const lc_field *lc_op_fields(int op);
// Tells whether devices have a kernel for the op.
bool lc_op_on_devices(int op);
// Returns the name of the index-th activation function, or NULL past the last.
const char *lc_activation_name(int index);

// ---- Graphs ----

// Values are numbered from 1 as they are added, so that an operand which is left out is absent.
enum { LC_ABSENT = 0 };

// Creates an empty graph. The first plan made of it freezes it; from then on any number of threads
// may share it.
lc_status lc_graph_new(lc_graph **graph);
lc_status lc_graph_input(lc_graph *graph, lc_shape shape, int *value);
lc_status lc_graph_constant(lc_graph *graph, lc_tensor *tensor, int *value);
// Adds a constant that has only a shape. A graph with one can check its ops, but cannot be planned.
lc_status lc_graph_placeholder(lc_graph *graph, lc_shape shape, int *value);
lc_status lc_graph_output(lc_graph *graph, int value);
lc_status lc_graph_shape(const lc_graph *graph, int value, lc_shape *shape);

// The value of one field: `number` for LC_FIELD_NUMBER, and otherwise `integer`.
typedef union {
    int32_t integer;
    float number;
} lc_argument;

// A request to append one op to a graph.
typedef struct {
    int op;
    bool on_device;                          // where it runs, and where its constants must be
    lc_argument arguments[LC_MAX_ARGUMENTS]; // in the order of lc_op_fields, lists flattened
    int results[LC_MAX_RESULTS], n_results;  // set by lc_graph_apply
} lc_call;

// Checks the operands' shapes and the attributes, and appends the op.
lc_status lc_graph_apply(lc_graph *graph, lc_call *call);

// Places a graph's intermediate values in an arena on the host and one on the device, for these
// values of the symbols. Values that are never needed at the same time share memory.
lc_status lc_plan_new(lc_graph *graph, const int64_t symbols[LC_MAX_SYMBOLS], lc_plan **plan);
size_t lc_plan_size(const lc_plan *plan);

// ---- Running a graph ----

// The time and the barriers that some calls took.
typedef struct {
    int64_t nanoseconds[LC_MAX_OPS]; // the time in each op, indexed by its number
    int64_t waiting[LC_MAX_OPS];     // of that, what a CPU thread spent at barriers, on average
    int64_t n_barriers;              // the barriers that each CPU thread passed
} lc_profile;

// The threads, cancellation and profiling of one call. `poll`, if set, is called on the calling
// thread about every 50 ms, and at the start if `poll_first`; if it returns true the call stops
// with LC_ABORTED. `patch` is called likewise by each op of that name, with its index and the
// values that it may change in place.
typedef struct {
    lc_pool *pool;
    int n_threads;
    bool (*poll)(void *data);
    void *poll_data;
    bool poll_first;
    lc_profile *profile; // if set, the call adds to it
    bool (*patch)(void *data, int index, lc_span values);
} lc_run_options;

// The symbols' values and the memory for one run. Inputs and outputs are in the order in which the
// graph declared them.
typedef struct {
    int64_t symbols[LC_MAX_SYMBOLS];
    const lc_span *inputs, *outputs;
    int n_inputs, n_outputs;
} lc_bindings;

// Measures the most bytes a second that the threads of `options` can read from memory.
lc_status lc_measure_bandwidth(const lc_run_options *options, double *result);

// Creates a scheduler, which owns the arenas and scratch memory of runs, and moves values between
// the host and the device. `device` may be NULL. A second run at the same time fails with LC_BUSY.
lc_status lc_scheduler_new(lc_backend *host, lc_backend *device, lc_scheduler **scheduler);
lc_status lc_scheduler_run(lc_scheduler *scheduler, lc_graph *graph, const lc_bindings *bindings,
                           const lc_run_options *options);
// Allocates the arenas for a run with these symbols now. Memory is otherwise allocated as runs need
// it, and kept.
lc_status lc_scheduler_reserve(lc_scheduler *scheduler, lc_graph *graph,
                               const int64_t symbols[LC_MAX_SYMBOLS]);
// Frees the arenas and scratch memory, and releases the latest graph.
lc_status lc_scheduler_trim(lc_scheduler *scheduler);
// Returns the bytes of arena and scratch memory that the scheduler holds on one side.
size_t lc_scheduler_size(const lc_scheduler *scheduler, bool on_device);

// ---- Contexts ----

// A sequence has a list of tokens for each stage. The decoder's list grows with each step. A step
// of the encoder takes whole sequences, and is also how a decoder runs with no cache.
typedef enum { LC_DECODER, LC_ENCODER, LC_STAGES } lc_stage;

typedef enum {
    LC_GROUP_PAGED,          // the KV cache of all the decoder's tokens
    LC_GROUP_WINDOWED,       // the KV cache of the tokens that a sliding window can still see
    LC_GROUP_ENCODER_OUTPUT, // the keys and values of the encoder's tokens, for cross-attention
    LC_GROUP_SCRATCH,        // the keys and values of the encoder's tokens, for one micro-batch
    LC_GROUP_RECURRENT,      // what recurrent layers have made of all the decoder's tokens
    LC_GROUP_KINDS,
} lc_group_kind;

// A state group holds the state of some layers that are alike, each in a slot of its own.
typedef struct {
    lc_group_kind kind;
    int type; // LC_F32, LC_F16 or LC_Q8_0
    int n_slots;
    int n_host_slots;       // the slots after these are on the device
    int n_heads, head_size; // n_heads counts KV heads
    int window;             // the sliding window in positions; 0 unless the group is windowed
    // [n_pairs]: the angle by which RoPE rotates each pair of a key for one position. It is needed
    // to move cached keys to new positions. See the op "rope".
    const float *frequencies;
    int n_pairs;
    bool interleaved;
    int slot_size; // the floats of one slot of a recurrent group, which has no heads
} lc_group_params;

typedef struct {
    int n_vocab;
    int64_t n_ctx;   // the quota of cached tokens, for each stage
    int n_ubatch;    // the tokens in a micro-batch
    int n_batch;     // the most tokens in a step; 0 for no limit
    int n_seq_max;   // sequence ids must be below this; 0 for no limit
    int n_positions; // positions must be below this; 0 for no limit
    bool swa_full;   // whether windowed groups keep the pages that have left their window
} lc_context_params;

// Creates a context with these state groups. It serves one call at a time: each function below
// returns LC_BUSY during another.
lc_status lc_context_new(lc_scheduler *scheduler, const lc_context_params *params,
                         const lc_group_params *groups, int n_groups, lc_context **context);

// A model's graph starts with these inputs, each a column of LC_I32, and has these symbols.
enum { LC_INPUT_TOKENS, LC_INPUT_POSITIONS, LC_INPUT_WANTED_ROWS, LC_MODEL_INPUTS };
enum { LC_SYMBOL_TOKENS, LC_SYMBOL_WANTED, LC_MODEL_SYMBOLS };

// The graph and the options for a forward pass over a batch.
typedef struct {
    lc_graph *graph;
    lc_stage stage;
    bool causal; // if not, each sequence must be new, and its tokens all see each other
    // Identifies the adapters that the graph applies, so that only equal state is reused. 0 marks
    // state that the token ids alone cannot reproduce.
    uint64_t adapter_hash;
    // The graph's inputs after the first LC_MODEL_INPUTS, over the whole batch.
    const lc_span *inputs;
    int n_inputs;
    lc_run_options options;
    bool whole; // whether the batch is one micro-batch, however long it is
} lc_forward;

// The tokens of one step. Each array has `n_tokens` elements.
typedef struct {
    int64_t n_tokens;
    const int32_t *tokens; // NULL if the graph takes embeddings instead; the cache then records -1
    const int32_t *seq_ids;
    const int32_t *positions; // NULL continues each sequence; else they rise within a sequence
    const bool *wanted;       // which tokens have a row in the outputs
    // The tokens after which the sequence may later be cut. If this is NULL, recurrent state is
    // kept where each sequence that gets several tokens ends, as a prompt does.
    const bool *checkpoints;
    // If set, each token's own adapter hash, for a graph that applies adapters to some rows only.
    const uint64_t *adapter_hashes;
    // If set, the tokens that are guesses. They end their sequences, at most LC_MAX_DRAFTS in each,
    // and the sequence can rewind to before any of them until it next changes.
    const bool *drafts;
} lc_batch;

// Runs one step: evaluates the graph over the batch, in micro-batches. Each output has a row for
// every token or for every wanted token, as its symbol says.
//
// The decoder appends the batch to its sequences. The encoder starts each sequence afresh, and
// keeps it, in place of the old one, only if the context has a group for the encoder's output.
lc_status lc_context_step(lc_context *context, const lc_forward *forward, const lc_batch *batch,
                          const lc_span *outputs, int n_outputs);
// These undo or commit a step of the decoder, which stays open until the next call that changes the
// context. Only the thread that ran the step can do either. Committing frees the state that was
// kept for undoing it.
void lc_context_retract(lc_context *context);
void lc_context_commit(lc_context *context);

// Makes the running call, if any, return LC_ABORTED soon. Any thread may call this.
void lc_context_abort(lc_context *context);
// Counts the calls so far that could have changed the context, so that one user of it can tell
// whether there has been another. Any thread may call this.
int64_t lc_context_n_changes(const lc_context *context);
// Tells whether another thread of this process is inside a call on the context.
bool lc_context_busy_elsewhere(const lc_context *context);

// ---- A context's memory ----

// The bytes that state takes on the host and on the device.
typedef struct {
    size_t host, device;
    size_t spare;     // free pages that are kept for reuse, on the device if there is one
    size_t recurrent; // the part of `host` that is the recurrent state of sequences
} lc_bytes;

typedef struct {
    int64_t n_tokens[LC_STAGES]; // the cached tokens of all sequences; a shared one counts once
    int64_t n_sequences;
    lc_bytes bytes; // summed over the state groups
} lc_usage;

lc_status lc_memory_used(lc_context *context, lc_usage *usage);

// Describes a sequence's tokens. The first `n_exact` have the state that a fresh prefill of their
// ids under `adapter_hash` would give, so they can be reused or decoded again.
typedef struct {
    int64_t length, n_exact;
    uint64_t adapter_hash;
} lc_sequence_info;

// Describes a sequence's tokens of one stage. If `into` has exactly the size of int32[2][length],
// it also receives their ids and then their positions.
lc_status lc_memory_sequence(lc_context *context, int32_t seq_id, lc_stage stage,
                             lc_sequence_info *info, lc_span into);
// Copies out the ids of the sequences, as many as fit, in no order.
lc_status lc_memory_ids(lc_context *context, lc_span into);
// Drops a sequence, with its encoder's output.
lc_status lc_memory_drop(lc_context *context, int32_t seq_id);
// Replaces sequence `to` with a fork of `from`. The two share pages, copy-on-write.
lc_status lc_memory_copy(lc_context *context, int32_t from, int32_t to);
// Drops every sequence but `seq_id`; all of them if it is negative.
lc_status lc_memory_keep(lc_context *context, int32_t seq_id);
// Makes sequences share the pages that hold the same tokens, and frees working memory.
lc_status lc_memory_defrag(lc_context *context);
// Truncates a sequence to the longest prefix of `tokens` that it holds exactly and can continue
// from. That length becomes a checkpoint.
lc_status lc_memory_keep_prefix(lc_context *context, int32_t seq_id, const int32_t *tokens,
                                int64_t n_tokens, uint64_t adapter_hash, int64_t *n_kept);
// Truncates a sequence to the greatest length, up to `length`, that it can continue from.
lc_status lc_memory_rewind(lc_context *context, int32_t seq_id, int64_t length, int64_t *n_kept);

// The next two functions may need state that is gone: tokens that had left a sliding window, or
// recurrent state from earlier on. The tokens are then decoded again with `replay`, a plain run of
// the decoder; if that cannot give their bits, the status is LC_UNSUPPORTED. So it is for any edit
// of recurrent state but the removal of a sequence's end.
//
// Drops the tokens at positions [start, stop).
lc_status lc_memory_remove(lc_context *context, int32_t seq_id, int64_t start, int64_t stop,
                           const lc_forward *replay);
// Moves the tokens at positions [start, stop) to (position + delta) / divisor, and rotates their
// keys to match. They may not pass other tokens. Those that were shared then count towards the
// quota.
lc_status lc_memory_move(lc_context *context, int32_t seq_id, int64_t start, int64_t stop,
                         int64_t delta, int64_t divisor, const lc_forward *replay);

// ---- Saved state ----

// These measure and write the saved state of sequence `seq_id`, or of all sequences if it is
// negative, in the format that state/saved.c describes.
lc_status lc_state_size(lc_context *context, int32_t seq_id, size_t *size);
lc_status lc_state_write(lc_context *context, int32_t seq_id, lc_span into);
// Replaces sequence `seq_id` with the state's only one; or, if it is negative, all sequences with
// the state's own. The bytes need not be trusted.
lc_status lc_state_read(lc_context *context, int32_t seq_id, lc_span from);

// ---- Training ----

// Sums the squares of float32 values. The result is the same with any number of threads.
lc_status lc_sum_of_squares(lc_span values, const lc_run_options *options, double *sum);

// The coefficients of one optimizer step. Below, g is the gradient times gradient_scale.
//
// AdamW has two moments:
//   m = keep[0] * m + take[0] * g
//   v = keep[1] * v + take[1] * g * g
//   w = shrink * w - rate * m / (root_scale * sqrt(v) + epsilon)
// SGD has one moment, or none:
//   g += decay * w
//   g = m = keep[0] * m + g    (only with a moment)
//   w -= rate * g
typedef struct {
    float gradient_scale, rate, keep[2], take[2], shrink, root_scale, epsilon, decay;
} lc_update;

// Applies an optimizer step in place, and is never interrupted. The arrays are the parameters,
// their gradients and up to two moments, all float32 and of one size.
lc_status lc_update_parameters(const lc_update *rule, const lc_span *arrays, int n_arrays,
                               const lc_run_options *options);

// ---- Sampling ----

// How a token is chosen. The settings apply in the order of the fields.
typedef struct {
    const int32_t *bias_tokens;
    const float *biases;
    int n_biases;
    float repeat_penalty, presence_penalty, frequency_penalty;
    float temperature; // 0 is greedy
    int top_k;         // 0 is off
    double top_p, min_p;
} lc_sampling;

// One choice of a token. Its result depends on these fields alone.
typedef struct {
    const lc_sampling *settings;
    const float *logits; // [n_vocab]
    lc_span allowed;     // unless it is empty, a bit for each token that may be chosen
    lc_span recent;      // the int32 ids that the repetition penalty falls on
    lc_span generated;   // those that the presence and frequency penalties fall on
    uint64_t seed, step; // `step` is the index into the random stream of `seed`
} lc_draw;

// Creates a sampler, which holds working memory. A second call at the same time fails with LC_BUSY.
lc_status lc_sampler_new(int n_vocab, lc_sampler **sampler);
// Makes the draws in parallel, into tokens[n_draws]. A token is -1 if its logits hold NaN or
// infinity, or every token is ruled out.
lc_status lc_sampler_draw(lc_sampler *sampler, const lc_draw *draws, int n_draws,
                          const lc_run_options *options, int32_t *tokens);
// Writes the distribution that a draw samples from to probs[n_vocab]. If it has none, they are 0.
lc_status lc_sampler_probs(lc_sampler *sampler, const lc_draw *draw, float *probs);
// Writes log(sum(exp(row))) for each row of logits[n_rows][n_cols] to results[n_rows].
lc_status lc_log_sum_exp(const float *logits, int64_t n_rows, int64_t n_cols, double *results);

#endif
