// The CPU backend's drivers: each shares one op out among the workers and calls the kernels.
#pragma once

#include "backends/cpu/kernels/kernels.h"
#include "base/pool.h"
#include "graph/run.h"

// What the workers of one run share.
typedef struct {
    const lc_run *run;
    const lc_kernels *kernels;
    void *scratch;
    atomic_bool bad_index; // set by an op that meets an index outside its table
    // The node at which to stop. Were it a flag, a worker that read it late could stop one barrier
    // before the others.
    _Atomic(const lc_node *) last_node;
} lc_pass;

// What a driver is given: one node, and the worker that is running it.
typedef struct {
    const lc_run *run;
    const lc_node *node;
    const lc_kernels *kernels;
    lc_worker *worker;
    lc_pass *pass;
    bool long_running; // whether the op is long enough to poll for a stop within it
} lc_task;

// Has the run stop after this op. Only the first worker may call it.
void lc_task_stop(const lc_task *task);
// Tells whether the run is to stop. A driver polls this within a work item that may be long.
bool lc_task_stopping(const lc_task *task);
// Claims a work item as lc_claim does, but returns false once the run is to stop.
bool lc_task_claim(const lc_task *task, int64_t n_items, int64_t *item);

// Claims rows [*row, *end) of the first result. Short rows are claimed several at a time.
bool lc_task_claim_rows(const lc_task *task, int64_t *row, int64_t *end);
#define for_claimed_rows(row)                                                                      \
    for (int64_t row = 0, end = 0; ++row < end || lc_task_claim_rows(task, &row, &end);)

// Tells whether 0 <= index < count. If not, it also makes the run fail.
static inline bool lc_task_index_fits(const lc_task *task, int64_t index, int64_t count) {
    if (index < 0 || index >= count) atomic_store(&task->pass->bad_index, true);
    return index >= 0 && index < count;
}

// Runs one worker's part of an op. Every worker calls it, and a barrier follows.
typedef void lc_driver(const lc_task *task);
// Returns the bytes of scratch memory that the driver will use. Of the task's worker, only `count`
// is set.
typedef size_t lc_scratch_rule(const lc_task *task);

// ops/
lc_driver lc_cpu_unary, lc_cpu_binary, lc_cpu_scale, lc_cpu_scale_parts, lc_cpu_clamped_swiglu;
lc_driver lc_cpu_take_rows, lc_cpu_replace_rows, lc_cpu_take_columns, lc_cpu_split, lc_cpu_norm;
lc_driver lc_cpu_rope_table, lc_cpu_rope, lc_cpu_position_scale, lc_cpu_matmul, lc_cpu_attention;
lc_driver lc_cpu_route, lc_cpu_expert_matmul, lc_cpu_mix_experts, lc_cpu_expert_ffn;
lc_driver lc_cpu_causal_conv, lc_cpu_recurrence, lc_cpu_patch, lc_cpu_attention_pattern;
lc_scratch_rule lc_cpu_matmul_scratch, lc_cpu_attention_scratch, lc_cpu_route_scratch,
    lc_cpu_expert_matmul_scratch, lc_cpu_expert_ffn_scratch, lc_cpu_causal_conv_scratch,
    lc_cpu_recurrence_scratch;

// training/
lc_driver lc_cpu_product, lc_cpu_cross_entropy, lc_cpu_activation_backward, lc_cpu_norm_backward;
lc_driver lc_cpu_attention_backward, lc_cpu_sum_rows, lc_cpu_join, lc_cpu_add_rows;
lc_driver lc_cpu_token_scores, lc_cpu_spread_columns, lc_cpu_sum_parts, lc_cpu_dot_parts;
lc_driver lc_cpu_expert_product, lc_cpu_expert_gradient, lc_cpu_take_by_expert;
lc_driver lc_cpu_add_by_expert, lc_cpu_route_backward, lc_cpu_mix_experts_backward;
lc_driver lc_cpu_clamped_swiglu_backward, lc_cpu_causal_conv_backward, lc_cpu_recurrence_backward;
lc_scratch_rule lc_cpu_product_scratch, lc_cpu_norm_backward_scratch,
    lc_cpu_attention_backward_scratch, lc_cpu_expert_product_scratch,
    lc_cpu_expert_gradient_scratch, lc_cpu_recurrence_backward_scratch;

// Returns an operand, given a member of the node's signature such as task->node->matmul.x.
static inline lc_matrix lc_task_operand(const lc_task *task, int value) {
    return lc_value_matrix(task->run, value);
}

static inline lc_matrix lc_task_result(const lc_task *task, int index) {
    return lc_value_matrix(task->run, task->node->results[index]);
}

// Returns an allocator over the run's scratch memory. Within a scratch rule, it only measures.
static inline lc_bump lc_task_scratch(const lc_task *task) {
    return (lc_bump){task->pass ? task->pass->scratch : NULL, 0};
}

static inline void lc_map_row(const lc_kernels *kernels, lc_mapping f, float *out, float *a,
                              float *b, int64_t count) {
    kernels->map(f, (lc_rows_view){out, 0}, (lc_rows_view){a, 0}, (lc_rows_view){b, 0}, 1, count);
}

// Reserves `size` bytes for each worker, and returns this worker's.
static inline void *lc_bump_per_worker(lc_bump *bump, const lc_worker *worker, size_t size) {
    size = lc_round_up(size, LC_ALIGNMENT);
    char *all = lc_bump_alloc(bump, size * worker->count);
    return all ? all + size * worker->index : NULL;
}
