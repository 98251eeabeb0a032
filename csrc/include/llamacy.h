// The engine's interface.
//
// A function that can fail returns a status and, on failure, has changed nothing; lc_last_error()
// then describes it. Nothing here aborts, exits or prints. Objects are counted: a constructor
// hands the caller one reference, and an object keeps alive whatever it depends on.
#ifndef LLAMACY_H
#define LLAMACY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Host memory that the engine reads or writes in place. Its size is always checked.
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
    LC_MAX_SYMBOLS = 8,    // the row counts that a graph leaves open
    LC_MAX_ARGUMENTS = 16, // the operands and attributes of one op
    LC_MAX_RESULTS = 3,    // of one op
    LC_MAX_OPS = 64,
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
    int64_t needed, free; // tokens, after LC_CONTEXT_FULL
} lc_error;

// The calling thread's latest failure.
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

// Both take any object or NULL, from any thread. lc_retain returns its argument.
void *lc_retain(void *object);
void lc_release(void *object);
const char *lc_kind_name(lc_kind kind);
int64_t lc_live_count(lc_kind kind);

// ---- Threads ----

// Threads start when first needed. Callers that share a pool take turns. `n_cpus` is how many
// threads can really run at once: with more than that, a waiting thread yields instead of spinning.
// With `n_pinned` > 0, thread i runs on CPU pinned[i % n_pinned]; thread 0 is the caller, for as
// long as its call lasts.
lc_status lc_pool_new(int n_cpus, const int32_t *pinned, int n_pinned, lc_pool **pool);

// ---- Files ----

// Takes over an open descriptor, even on failure, and closes it with the last reference.
lc_status lc_file_new(int fd, lc_file **file);
// Exactly `size` bytes, or LC_BAD_FILE.
lc_status lc_file_read(const lc_file *file, int64_t offset, size_t size, void *into);

// ---- Backends and their memory ----

// The names of the kernel sets that this processor can run, slowest first; NULL past the last.
const char *lc_cpu_available(int index);
// The set that new objects will use: the fastest, or the one that LLAMACY_ISA names.
lc_status lc_cpu_selected(const char **name);

// The index-th device that is present, such as "cuda:0"; false past the last.
enum { LC_NAME_SIZE = 32 };
bool lc_device_name(int index, char name[LC_NAME_SIZE]);

// The largest attention head that a device's kernels take.
int lc_device_max_head_size(void);

// "cpu", which is the host, or a device. Opening a device again gives the same backend.
lc_status lc_backend_open(const char *name, lc_backend **backend);
// What the device's driver calls it; empty for the host.
const char *lc_backend_description(const lc_backend *backend);

// Zero-filled. Host memory becomes resident only as it is written.
lc_status lc_buffer_new(lc_backend *backend, size_t size, lc_buffer **buffer);
// Empty if the buffer is on a device.
lc_span lc_buffer_span(const lc_buffer *buffer);
// Both copy the whole buffer. Writing returns once `from` may be reused; the copy may still be
// under way, ahead of any later work.
lc_status lc_buffer_write(lc_buffer *buffer, lc_span from);
lc_status lc_buffer_read(const lc_buffer *buffer, lc_span into);

// An event marks the runs and copies that its backend had been given when it was last recorded.
lc_status lc_event_new(lc_backend *backend, lc_event **event);
void lc_event_record(lc_event *event);
// Whether that work has finished. The calling thread's own run does not count.
lc_status lc_event_done(const lc_event *event, bool *done);

// ---- Tensors ----

// Types are numbered as in GGUF.
enum { LC_F32 = 0, LC_F16 = 1, LC_Q8_0 = 8, LC_I32 = 26, LC_BF16 = 30 };
enum { LC_ALIGNMENT = 64 };

// Every value is a matrix. A dense one is row-major LC_F32 or LC_I32; a packed one is a weight of
// any supported type in the backend's own layout. In a graph, rows < 0 means symbol -1 - rows.
typedef struct {
    int type;
    bool packed;
    int64_t rows, cols;
} lc_shape;

// A GGUF block of the type has `length` weights in `size` bytes.
typedef struct {
    int id, length, size;
    size_t codebook_size;
    bool on_devices; // whether their kernels take it
} lc_type_info;

// Describes the index-th type that can be packed, and returns its name; NULL past the last.
const char *lc_packed_type(int index, lc_type_info *info);
// A type with a codebook needs this once before its first tensor: GGUF's grid, in two bytes an
// entry. Values are given by their ranks, from 0, and value i is in nibble 0, 2, 1 or 3 by i % 4.
// Of eight values, the last four take the upper two bits of those nibbles.
lc_status lc_set_codebook(int type, lc_span entries);
// Rounds floats to GGUF's blocks of Q4_K, Q5_K or Q6_K.
lc_status lc_round_to_type(int type, lc_span values, lc_span blocks);
// The bytes that a tensor takes in a buffer: a multiple of LC_ALIGNMENT.
lc_status lc_tensor_size(lc_shape shape, size_t *size);
// A constant that lives in `buffer` at `offset`, a multiple of LC_ALIGNMENT.
lc_status lc_tensor_new(lc_buffer *buffer, size_t offset, lc_shape shape, lc_tensor **tensor);

// Rows as GGUF stores them: `size` bytes at `memory` or, if that is NULL, at `offset` in `file`.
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
// A checksum of the bytes that filled the tensor. Saved state is bound to it, so it never changes.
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
    int length; // 0 if it is not a list
} lc_field;

// The name of the index-th op of graph/schema.def; NULL past the last.
const char *lc_op_name(int op);
// The op's operands and then its attributes. A field with no name ends them.
const lc_field *lc_op_fields(int op);
// Whether devices have a kernel for the op.
bool lc_op_on_devices(int op);
// The name of the index-th activation; NULL past the last.
const char *lc_activation_name(int index);

// ---- Graphs ----

// Values are numbered from 1 as they are added, so that an operand which is left out is absent.
enum { LC_ABSENT = 0 };

// The first plan made of a graph freezes it; from then on any number of threads may share it.
lc_status lc_graph_new(lc_graph **graph);
lc_status lc_graph_input(lc_graph *graph, lc_shape shape, int *value);
lc_status lc_graph_constant(lc_graph *graph, lc_tensor *tensor, int *value);
// A constant that has only a shape. A graph with one can check its ops, but cannot be planned.
lc_status lc_graph_placeholder(lc_graph *graph, lc_shape shape, int *value);
lc_status lc_graph_output(lc_graph *graph, int value);
lc_status lc_graph_shape(const lc_graph *graph, int value, lc_shape *shape);

// The value of one field: `number` for LC_FIELD_NUMBER, and otherwise `integer`.
typedef union {
    int32_t integer;
    float number;
} lc_argument;

typedef struct {
    int op;
    bool on_device;                          // where it runs, and where its constants must be
    lc_argument arguments[LC_MAX_ARGUMENTS]; // in the order of lc_op_fields, lists spread out
    int results[LC_MAX_RESULTS], n_results;  // filled in
} lc_call;

// Checks the operands' shapes and the attributes, and appends the op.
lc_status lc_graph_apply(lc_graph *graph, lc_call *call);

// Places a graph's intermediate values in an arena on the host and one on the device, for these
// values of the symbols. Values that are never needed at the same time share memory.
lc_status lc_plan_new(lc_graph *graph, const int64_t symbols[LC_MAX_SYMBOLS], lc_plan **plan);
size_t lc_plan_size(const lc_plan *plan);

// ---- Running a graph ----

// Where the time of some calls went.
typedef struct {
    int64_t nanoseconds[LC_MAX_OPS]; // by op
    int64_t n_barriers;              // that each of the CPU's threads passed
} lc_profile;

// How a call is to run. `poll`, if set, is called on the calling thread about every 50 ms, and at
// the start if `poll_first`; if it returns true the call stops with LC_ABORTED.
typedef struct {
    lc_pool *pool;
    int n_threads;
    bool (*poll)(void *data);
    void *poll_data;
    bool poll_first;
    lc_profile *profile; // if set, the call adds to it
} lc_run_options;

// Inputs and outputs are in the order in which the graph declared them.
typedef struct {
    int64_t symbols[LC_MAX_SYMBOLS];
    const lc_span *inputs, *outputs;
    int n_inputs, n_outputs;
} lc_bindings;

// Owns the arenas and working memory of runs, and moves values between the host and the device,
// which may be NULL. One run at a time, else LC_BUSY.
lc_status lc_scheduler_new(lc_backend *host, lc_backend *device, lc_scheduler **scheduler);
lc_status lc_scheduler_run(lc_scheduler *scheduler, lc_graph *graph, const lc_bindings *bindings,
                           const lc_run_options *options);
// Takes the arena for such a run now. Memory is otherwise taken as runs need it, and kept.
lc_status lc_scheduler_reserve(lc_scheduler *scheduler, lc_graph *graph,
                               const int64_t symbols[LC_MAX_SYMBOLS]);
// Gives that memory back, and lets go of the latest graph.
lc_status lc_scheduler_trim(lc_scheduler *scheduler);
size_t lc_scheduler_size(const lc_scheduler *scheduler, bool on_device);

// ---- Contexts ----

// A sequence has a list of tokens for each stage. The decoder's list grows with each step. A step
// of the encoder takes whole sequences, and is also how a decoder runs with no cache.
typedef enum { LC_DECODER, LC_ENCODER, LC_STAGES } lc_stage;

typedef enum {
    LC_GROUP_PAGED,          // the keys and values of all the decoder's tokens
    LC_GROUP_WINDOWED,       // those of the decoder's tokens that a sliding window can still see
    LC_GROUP_ENCODER_OUTPUT, // those of the encoder's tokens, for cross-attention
    LC_GROUP_SCRATCH,        // those of the encoder's tokens, for one micro-batch
    LC_GROUP_KINDS,
} lc_group_kind;

// A state group holds the state of some layers that are alike, each in a slot of its own.
typedef struct {
    lc_group_kind kind;
    int type; // LC_F32, LC_F16 or LC_Q8_0
    int n_slots;
    int n_host_slots; // the slots after these are on the device
    int n_heads, head_size;
    int window; // in positions; only a windowed group has one
    // How RoPE turned the keys: the angle of each pair for one position. See the op "rope".
    const float *frequencies;
    int n_pairs;
    bool interleaved;
} lc_group_params;

typedef struct {
    int n_vocab;
    int64_t n_ctx; // the quota of cached tokens, for each stage
    int n_ubatch;
    int n_batch;     // the most tokens in a step, unless it is 0
    int n_seq_max;   // sequence ids must be below this, unless it is 0
    int n_positions; // positions must be below this, unless it is 0
    bool swa_full;   // whether windowed groups keep the pages that have left their window
} lc_context_params;

// A context serves one call at a time: each function below returns LC_BUSY during another.
lc_status lc_context_new(lc_scheduler *scheduler, const lc_context_params *params,
                         const lc_group_params *groups, int n_groups, lc_context **context);

// The first inputs of a model's graph, one LC_I32 column each, and its symbols.
enum { LC_INPUT_TOKENS, LC_INPUT_POSITIONS, LC_INPUT_WANTED_ROWS, LC_MODEL_INPUTS };
enum { LC_SYMBOL_TOKENS, LC_SYMBOL_WANTED, LC_MODEL_SYMBOLS };

// How to run a model over a batch.
typedef struct {
    lc_graph *graph;
    lc_stage stage;
    bool causal; // if not, each sequence must be new, and its tokens all see each other
    // Names what computes the tokens, such as a set of adapters. 0 is for a result that the token
    // ids alone cannot reproduce.
    uint64_t adapter_hash;
    // The graph's inputs after the first LC_MODEL_INPUTS, over the whole batch.
    const lc_span *inputs;
    int n_inputs;
    lc_run_options options;
} lc_forward;

typedef struct {
    int64_t n_tokens;
    const int32_t *tokens; // NULL if the graph takes embeddings instead; the cache then records -1
    const int32_t *seq_ids;
    const int32_t *positions; // NULL continues each sequence; else they rise within a sequence
    const bool *wanted;       // which tokens have a row in the outputs
    const bool *checkpoints;  // if set, the tokens after which the sequence may later be cut
} lc_batch;

// One step: runs the graph over the batch, in micro-batches. Each output has a row for every token
// or for every wanted token, as its symbol says.
//
// The decoder appends the batch to its sequences. The encoder starts each sequence afresh, and
// keeps it, in place of the old one, only if the context has a group for the encoder's output.
lc_status lc_context_step(lc_context *context, const lc_forward *forward, const lc_batch *batch,
                          const lc_span *outputs, int n_outputs);
// A step of the decoder stays open until the next call that changes the context. Until then, the
// thread that made it can take it back; or commit it, which frees what only that would need.
void lc_context_retract(lc_context *context);
void lc_context_commit(lc_context *context);

// From any thread: makes the running call, if any, return LC_ABORTED soon.
void lc_context_abort(lc_context *context);
// Whether another thread of this process is inside a call on the context.
bool lc_context_busy_elsewhere(const lc_context *context);

// ---- A context's memory ----

// Bytes, by where they are.
typedef struct {
    size_t host, device;
    size_t spare; // kept for reuse, on the device if there is one
} lc_bytes;

typedef struct {
    int64_t n_tokens[LC_STAGES]; // over all sequences; a shared one counts once
    int64_t n_sequences;
    lc_bytes bytes; // of all the groups
} lc_usage;

lc_status lc_memory_used(lc_context *context, lc_usage *usage);

// The first `n_exact` tokens are just as a fresh run of their ids under `adapter_hash` leaves them.
typedef struct {
    int64_t length, n_exact;
    uint64_t adapter_hash;
} lc_sequence_info;

// Describes a sequence's tokens of one stage. If `into` has just their size, it also copies out
// their ids and then their positions.
lc_status lc_memory_sequence(lc_context *context, int32_t seq_id, lc_stage stage,
                             lc_sequence_info *info, lc_span into);
// Copies out the ids of the sequences, as many as fit, in no order.
lc_status lc_memory_ids(lc_context *context, lc_span into);
// Drops a sequence, with its encoder's output.
lc_status lc_memory_drop(lc_context *context, int32_t seq_id);
// Replaces `to` with `from`. The two share pages until one of them writes.
lc_status lc_memory_copy(lc_context *context, int32_t from, int32_t to);
// Drops every sequence but `seq_id`; all of them if it is negative.
lc_status lc_memory_keep(lc_context *context, int32_t seq_id);
// Makes sequences share the pages that hold the same tokens, and frees working memory.
lc_status lc_memory_defrag(lc_context *context);
// Cuts a sequence to the longest start of `tokens` that it holds exactly and can go on from.
lc_status lc_memory_keep_prefix(lc_context *context, int32_t seq_id, const int32_t *tokens,
                                int64_t n_tokens, uint64_t adapter_hash, int64_t *n_kept);

// These two may bring freed tokens back into a window. Those are then decoded again with `replay`,
// a plain run of the decoder; if that cannot give their bits, the status is LC_UNSUPPORTED.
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

// Sequence `seq_id`, or all if it is negative, in the form that state/saved.c describes.
lc_status lc_state_size(lc_context *context, int32_t seq_id, size_t *size);
lc_status lc_state_write(lc_context *context, int32_t seq_id, lc_span into);
// Replaces sequence `seq_id` with the state's only one; or, if it is negative, all sequences with
// the state's own. The bytes need not be trusted.
lc_status lc_state_read(lc_context *context, int32_t seq_id, lc_span from);

// ---- Training ----

// Of float32 values. It is the same with any number of threads.
lc_status lc_sum_of_squares(lc_span values, const lc_run_options *options, double *sum);

// With g a gradient times its scale, and two moments, which is AdamW:
//   m = keep[0] * m + take[0] * g;  v = keep[1] * v + take[1] * g * g
//   w = shrink * w - rate * m / (root_scale * sqrt(v) + epsilon)
// With fewer, which is SGD: g += decay * w;  g = m = keep[0] * m + g, if there is an m;  w -= rate
// * g
typedef struct {
    float gradient_scale, rate, keep[2], take[2], shrink, root_scale, epsilon, decay;
} lc_update;

// The arrays are the parameters, their gradients, and up to two moments. It is never interrupted.
lc_status lc_update_parameters(const lc_update *rule, const lc_span *arrays, int n_arrays,
                               const lc_run_options *options);

// ---- Sampling ----

// Applied in this order: bias, penalty, temperature, top-k, top-p, min-p.
typedef struct {
    const int32_t *bias_tokens;
    const float *biases;
    int n_biases;
    float repeat_penalty;
    float temperature; // 0 is greedy
    int top_k;         // 0 is off
    double top_p, min_p;
} lc_sampling;

// The logits to choose from, and the tokens to penalise.
typedef struct {
    const float *logits;
    const int32_t *recent;
    int64_t n_recent;
} lc_choice;

// Copies the settings. A sampler holds working memory, so it serves one thread at a time.
lc_status lc_sampler_new(const lc_sampling *settings, int n_vocab, lc_sampler **sampler);
// The result depends on the arguments alone: `step` counts along the random stream of `seed`.
lc_status lc_sampler_draw(lc_sampler *sampler, const lc_choice *choice, uint64_t seed,
                          uint64_t step, int32_t *token);
// The n_vocab probabilities that lc_sampler_draw follows.
lc_status lc_sampler_probs(lc_sampler *sampler, const lc_choice *choice, float *probs);
// log(sum(exp(row))) for each of `n_rows` rows.
lc_status lc_log_sum_exp(const float *logits, int64_t n_rows, int64_t n_cols, double *results);

#endif
