// The CPU backend: every worker walks the whole graph, with a barrier after most nodes.
#include "backends/cpu/cpu.h"

#include "backends/backends.h"

// Only ops with at least this many rows poll for a stop within the op. With fewer, reading the
// clock for each work item would show in the speed.
enum { LONG_RUNNING_ROWS = 16 };
// A work item of a row-wise op has at least this many floats, which amortises claiming it.
enum { CLAIMED_FLOATS = 2048 };

typedef struct {
    lc_backend base;
    const lc_kernels *kernels;
} cpu_backend;

static const struct {
    lc_driver *run;
    lc_scratch_rule *scratch;
    bool by_rows; // whether each of its work items is one or more whole rows
} DRIVERS[LC_OP_COUNT] = {
    [LC_OP_copy] = {lc_cpu_unary, NULL, true},
    [LC_OP_silu] = {lc_cpu_unary, NULL, true},
    [LC_OP_gelu] = {lc_cpu_unary, NULL, true},
    [LC_OP_gelu_tanh] = {lc_cpu_unary, NULL, true},
    [LC_OP_relu] = {lc_cpu_unary, NULL, true},
    [LC_OP_tanh] = {lc_cpu_unary, NULL, true},
    [LC_OP_sigmoid] = {lc_cpu_unary, NULL, true},
    [LC_OP_relu_squared] = {lc_cpu_unary, NULL, true},
    [LC_OP_add] = {lc_cpu_binary, NULL, true},
    [LC_OP_mul] = {lc_cpu_binary, NULL, true},
    [LC_OP_scale] = {lc_cpu_scale, NULL, true},
    [LC_OP_scale_parts] = {lc_cpu_scale_parts, NULL, true},
    [LC_OP_clamped_swiglu] = {lc_cpu_clamped_swiglu, NULL, true},
    [LC_OP_take_rows] = {lc_cpu_take_rows, NULL, true},
    [LC_OP_replace_rows] = {lc_cpu_replace_rows, NULL, true},
    [LC_OP_take_columns] = {lc_cpu_take_columns, NULL, true},
    [LC_OP_spread_columns] = {lc_cpu_spread_columns, NULL, false},
    [LC_OP_patch] = {lc_cpu_patch, NULL, false},
    [LC_OP_split] = {lc_cpu_split, NULL, true},
    [LC_OP_rms_norm] = {lc_cpu_norm, NULL, true},
    [LC_OP_layer_norm] = {lc_cpu_norm, NULL, true},
    [LC_OP_matmul] = {lc_cpu_matmul, lc_cpu_matmul_scratch, false},
    [LC_OP_route] = {lc_cpu_route, lc_cpu_route_scratch, true},
    [LC_OP_sigmoid_route] = {lc_cpu_route, lc_cpu_route_scratch, true},
    [LC_OP_expert_matmul] = {lc_cpu_expert_matmul, lc_cpu_expert_matmul_scratch, false},
    [LC_OP_mix_experts] = {lc_cpu_mix_experts, NULL, true},
    [LC_OP_expert_ffn] = {lc_cpu_expert_ffn, lc_cpu_expert_ffn_scratch, false},
    [LC_OP_rope_table] = {lc_cpu_rope_table, NULL, true},
    [LC_OP_rope] = {lc_cpu_rope, NULL, true},
    [LC_OP_position_scale] = {lc_cpu_position_scale, NULL, true},
    [LC_OP_attention] = {lc_cpu_attention, lc_cpu_attention_scratch, false},
    [LC_OP_attention_pattern] = {lc_cpu_attention_pattern, lc_cpu_attention_scratch, false},
    [LC_OP_store_kv] = {lc_cpu_attention, lc_cpu_attention_scratch, false},
    [LC_OP_causal_conv] = {lc_cpu_causal_conv, lc_cpu_causal_conv_scratch, false},
    [LC_OP_delta_rule] = {lc_cpu_recurrence, lc_cpu_recurrence_scratch, false},
    [LC_OP_selective_scan] = {lc_cpu_recurrence, lc_cpu_recurrence_scratch, false},
    [LC_OP_product] = {lc_cpu_product, lc_cpu_product_scratch, false},
    [LC_OP_cross_entropy] = {lc_cpu_cross_entropy, NULL, false},
    [LC_OP_cross_entropy_backward] = {lc_cpu_cross_entropy, NULL, false},
    [LC_OP_token_scores] = {lc_cpu_token_scores, NULL, false},
    [LC_OP_expert_product] = {lc_cpu_expert_product, lc_cpu_expert_product_scratch, false},
    [LC_OP_expert_gradient] = {lc_cpu_expert_gradient, lc_cpu_expert_gradient_scratch, false},
    [LC_OP_take_by_expert] = {lc_cpu_take_by_expert, NULL, false},
    [LC_OP_add_by_expert] = {lc_cpu_add_by_expert, NULL, false},
    [LC_OP_route_backward] = {lc_cpu_route_backward, NULL, false},
    [LC_OP_mix_experts_backward] = {lc_cpu_mix_experts_backward, NULL, false},
    [LC_OP_clamped_swiglu_backward] = {lc_cpu_clamped_swiglu_backward, NULL, false},
    [LC_OP_causal_conv_backward] = {lc_cpu_causal_conv_backward, NULL, false},
    [LC_OP_delta_rule_backward] = {lc_cpu_recurrence_backward, lc_cpu_recurrence_backward_scratch,
                                   false},
    [LC_OP_selective_scan_backward] = {lc_cpu_recurrence_backward,
                                       lc_cpu_recurrence_backward_scratch, false},
    [LC_OP_activation_backward] = {lc_cpu_activation_backward, NULL, false},
    [LC_OP_norm_backward] = {lc_cpu_norm_backward, lc_cpu_norm_backward_scratch, false},
    [LC_OP_attention_backward] = {lc_cpu_attention_backward, lc_cpu_attention_backward_scratch,
                                  false},
    [LC_OP_sum_rows] = {lc_cpu_sum_rows, NULL, false},
    [LC_OP_sum_parts] = {lc_cpu_sum_parts, NULL, false},
    [LC_OP_dot_parts] = {lc_cpu_dot_parts, NULL, false},
    [LC_OP_join] = {lc_cpu_join, NULL, true},
    [LC_OP_add_rows] = {lc_cpu_add_rows, NULL, false},
};

// Returns the most scratch memory that any node of the run needs.
static size_t scratch_size(const lc_backend *backend, const lc_run *run) {
    lc_worker worker = {.count = run->control->options.n_threads};
    lc_task task = {run, NULL, ((const cpu_backend *)backend)->kernels, .worker = &worker};
    size_t size = 0;
    for (int n = run->first_node; n < run->end_node; n++) {
        task.node = &run->graph->nodes[n];
        lc_scratch_rule *rule = DRIVERS[task.node->op].scratch;
        if (rule && lc_node_rows(run, task.node)) size = lc_max(size, rule(&task));
    }
    return size;
}

static bool stopping(const lc_task *task) {
    return atomic_load_explicit(&task->pass->last_node, memory_order_relaxed) == task->node;
}

void lc_task_stop(const lc_task *task) { atomic_store(&task->pass->last_node, task->node); }

static void poll(const lc_task *task) {
    if (task->worker->index == 0 && !stopping(task) && lc_should_stop(task->run->control))
        lc_task_stop(task);
}

bool lc_task_stopping(const lc_task *task) {
    if (task->long_running) poll(task);
    return stopping(task);
}

bool lc_task_claim(const lc_task *task, int64_t n_items, int64_t *item) {
    return !lc_task_stopping(task) && lc_claim(task->worker, n_items, item);
}

bool lc_task_claim_rows(const lc_task *task, int64_t *row, int64_t *end) {
    lc_matrix out = lc_task_result(task, 0);
    int64_t count = lc_ceil_div(CLAIMED_FLOATS, out.cols), item;
    if (!lc_task_claim(task, lc_ceil_div(out.rows, count), &item)) return false;
    *row = item * count;
    *end = lc_min(*row + count, out.rows);
    return true;
}

// Tells whether a node has a single work item.
static bool is_for_one(const lc_run *run, int n) {
    const lc_node *node = &run->graph->nodes[n];
    return n < run->end_node && DRIVERS[node->op].by_rows && lc_node_rows(run, node) == 1;
}

// Runs a worker's part of a node. The first worker takes nodes of a single item by itself, so those
// need no barrier between them.
static void run_node(lc_task task, int n) {
    lc_worker *worker = task.worker, alone = lc_alone();
    bool for_one = is_for_one(task.run, n);
    if (for_one) task.worker = &alone;
    if (!for_one || worker->index == 0) DRIVERS[task.node->op].run(&task);
    if (for_one && is_for_one(task.run, n + 1)) return;
    task.worker = worker;
    poll(&task);
    lc_barrier(worker);
}

// A profile has the mean of the workers' times.
static void add_to_mean(int64_t *mean, int64_t own, const lc_worker *worker) {
    __atomic_fetch_add(mean, lc_ceil_div(own, worker->count), __ATOMIC_RELAXED);
}

// The job of each worker: runs its part of every node.
static void walk(lc_worker *worker, void *data) {
    lc_pass *pass = data;
    lc_task task = {pass->run, NULL, pass->kernels, worker, .pass = pass};
    lc_profile *profile = pass->run->control->options.profile;
    worker->timed = profile;
    for (int n = pass->run->first_node; n < pass->run->end_node; n++) {
        task.node = &pass->run->graph->nodes[n];
        int64_t rows = lc_node_rows(pass->run, task.node);
        if (rows == 0) continue;
        task.long_running = rows >= LONG_RUNNING_ROWS;
        int64_t start = profile ? lc_nanoseconds() : 0, first_phase = worker->phase;
        worker->waited = 0;
        run_node(task, n);
        if (profile) {
            add_to_mean(&profile->nanoseconds[task.node->op], lc_nanoseconds() - start, worker);
            add_to_mean(&profile->waiting[task.node->op], worker->waited, worker);
            if (worker->index == 0) profile->n_barriers += worker->phase - first_phase;
        }
        if (stopping(&task)) return;
    }
}

static bool should_stop(void *pass) { return lc_should_stop(((lc_pass *)pass)->run->control); }

static lc_status run_graph(lc_backend *backend, const lc_run *run, lc_workspace *workspace) {
    LC_TRY(lc_buffer_reserve(backend, &workspace->scratch, scratch_size(backend, run)));
    lc_pass p = {run, ((cpu_backend *)backend)->kernels, workspace->scratch->data, false, NULL};
    const lc_run_options *options = &run->control->options;
    LC_TRY(lc_pool_run(options->pool, options->n_threads, walk, should_stop, &p));
    if (p.last_node) return lc_fail_aborted();
    return p.bad_index ? lc_fail_index() : LC_OK;
}

static lc_status allocate(lc_backend *backend, size_t size, void **memory) {
    (void)backend;
    return (*memory = lc_map(size)) ? LC_OK
                                    : lc_fail(LC_NO_MEMORY, "cannot allocate %zu bytes", size);
}

static lc_status transfer(lc_backend *backend, lc_transfer kind, void *to, const void *from,
                          size_t size) {
    (void)backend;
    if (kind == LC_CLEAR) memset(to, 0, size);
    else memmove(to, from, size);
    return LC_OK;
}

static void release(lc_backend *backend, void *memory, size_t size) {
    (void)backend;
    lc_unmap(memory, size);
}

lc_status lc_cpu_open(lc_backend **backend) {
    static const lc_backend_api API = {allocate, release, transfer, run_graph, NULL, NULL};
    const lc_kernels *kernels;
    LC_TRY(lc_kernels_select(&kernels));
    cpu_backend *cpu = lc_object_new(sizeof *cpu, LC_KIND_BACKEND, NULL);
    if (!cpu) return lc_fail_memory();
    cpu->base.api = &API;
    cpu->kernels = kernels;
    *backend = &cpu->base;
    return LC_OK;
}
