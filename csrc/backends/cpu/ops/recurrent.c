// The recurrent ops: a causal convolution, the gated delta rule, and Mamba-2's selective scan.
//
// Each goes through a sequence token by token, so its bits do not depend on where a batch is cut.
// A work item is one sequence's part of the micro-batch, for one head or one range of channels.
#include "backends/cpu/ops/multiplier.h"
#include "state/view.h"

// ---- The convolution ----

enum { ITEM_CHANNELS = 16 * LC_PANEL };

// A worker's scratch memory: its item's taps, a row of zeros, and the state if nothing is cached.
typedef struct {
    float *taps, *zeros, *state;
} conv_scratch;

static size_t lay_out_conv(conv_scratch *s, const lc_task *task) {
    lc_matrix weight = lc_task_operand(task, task->node->causal_conv.weight);
    lc_bump bump = lc_task_scratch(task);
    size_t row_size = ITEM_CHANNELS * sizeof(float);
    s->taps = lc_bump_per_worker(&bump, task->worker, weight.cols * row_size);
    s->zeros = lc_bump_per_worker(&bump, task->worker, row_size);
    s->state = lc_bump_per_worker(&bump, task->worker, weight.cols * row_size);
    return bump.used;
}

size_t lc_cpu_causal_conv_scratch(const lc_task *task) {
    conv_scratch s;
    return lay_out_conv(&s, task);
}

// Convolves `count` channels from `first`. Their state is the latest inputs, [n_taps - 1][count].
static void convolve_stretch(const lc_task *task, const conv_scratch *s, lc_stretch stretch,
                             int64_t first, int count) {
    const lc_causal_conv_op *op = &task->node->causal_conv;
    lc_matrix x = lc_task_operand(task, op->x), out = lc_task_result(task, 0);
    const float *bias = op->bias ? lc_row(lc_task_operand(task, op->bias), 0) + first : s->zeros;
    int n_taps = lc_task_operand(task, op->weight).cols, n_earlier = n_taps - 1;
    const float *inputs[LC_MAX_TAPS + LC_MAX_QUERY_RUN];
    for (int i = 0; i < n_earlier; i++)
        inputs[i] = stretch.from ? stretch.from + i * count : s->zeros;
    for (int t = 0; t < stretch.n_rows; t++) {
        float *result = lc_row(out, stretch.first_row + t) + first;
        inputs[n_earlier + t] = lc_row(x, stretch.first_row + t) + first;
        task->kernels->convolve(inputs + t, s->taps, n_taps, bias, count, result);
        if (op->activation)
            lc_map_row(task->kernels, (lc_mapping){op->activation, LC_UNARY}, result, result,
                       result, count);
    }
    for (int i = 0; i < n_earlier; i++)
        memcpy(stretch.to + i * count, inputs[stretch.n_rows + i], count * sizeof(float));
}

void lc_cpu_causal_conv(const lc_task *task) {
    const lc_causal_conv_op *op = &task->node->causal_conv;
    const lc_cache_view *view = task->run->cache;
    lc_matrix weight = lc_task_operand(task, op->weight);
    conv_scratch s;
    lay_out_conv(&s, task);
    memset(s.zeros, 0, ITEM_CHANNELS * sizeof(float));
    int64_t n_items = lc_ceil_div(weight.rows, ITEM_CHANNELS) * view->n_sequences;
    for (int64_t item; lc_task_claim(task, n_items, &item);) {
        int64_t first = item / view->n_sequences * ITEM_CHANNELS;
        int count = lc_min(ITEM_CHANNELS, weight.rows - first);
        for (int done = 0; done < count; done += LC_PANEL) {
            lc_panel panel =
                lc_panel_of(lc_type_find(weight.type), weight, (first + done) / LC_PANEL);
            task->kernels->dequantize(weight.type, panel.data, 0, weight.cols,
                                      s.taps + done * weight.cols);
        }
        lc_walk walk = lc_walk_start(view, item % view->n_sequences, op->group, op->slot,
                                     first * (weight.cols - 1), s.state);
        for (lc_stretch stretch; lc_walk_next(&walk, &stretch);)
            convolve_stretch(task, &s, stretch, first, count);
    }
}

// ---- The delta rule and the selective scan ----

typedef struct {
    const lc_task *task;
    const lc_recurrence_op *op;
    bool is_delta_rule;
    lc_matrix x, steps, rates, out;
    int n_heads, value_size;
    // This worker's scratch: [LC_MAX_QUERY_RUN][key_size] twice, and the state if none is cached.
    float *queries, *keys, *state;
} recurrence;

static size_t set_up(recurrence *r, const lc_task *task) {
    const lc_recurrence_op *op = &task->node->recurrence;
    *r = (recurrence){
        .task = task,
        .op = op,
        .is_delta_rule = task->node->op == LC_OP_delta_rule,
        .x = lc_task_operand(task, op->x),
        .steps = lc_task_operand(task, op->steps),
        .rates = lc_task_operand(task, op->rates),
        .out = lc_task_result(task, 0),
    };
    r->n_heads = r->steps.cols;
    r->value_size = r->out.cols / r->n_heads;
    lc_bump bump = lc_task_scratch(task);
    size_t key_bytes = op->key_size * sizeof(float);
    r->queries = lc_bump_per_worker(&bump, task->worker, LC_MAX_QUERY_RUN * key_bytes);
    r->keys = lc_bump_per_worker(&bump, task->worker, LC_MAX_QUERY_RUN * key_bytes);
    r->state = lc_bump_per_worker(&bump, task->worker, r->value_size * key_bytes);
    return bump.used;
}

size_t lc_cpu_recurrence_scratch(const lc_task *task) {
    recurrence r;
    return set_up(&r, task);
}

static float softplus(const lc_kernels *kernels, float x) {
    return x < 20 ? (float)lc_log(1 + (double)kernels->exponential(x)) : x;
}

// Copies rows to `out`, each scaled to this length.
static lc_rows_view normalized(const recurrence *r, lc_rows_view x, int n_rows, float length,
                               float *out) {
    int size = r->op->key_size;
    for (int t = 0; t < n_rows; t++) {
        const float *row = x.data + t * x.stride;
        float scale = length / sqrtf(r->task->kernels->dot(row, row, size) + 1e-6f);
        for (int i = 0; i < size; i++) out[t * size + i] = row[i] * scale;
    }
    return (lc_rows_view){out, size};
}

// Points a recurrence at one head's queries, keys and values, which the two ops arrange
// differently.
static void find_inputs(const recurrence *r, int head, int first_row, lc_recurrence *into) {
    int size = r->op->key_size, n_key_heads = r->op->n_key_heads;
    int64_t all_keys = (int64_t)n_key_heads * size, stride = r->x.cols;
    float *row = lc_row(r->x, first_row), *values = row + (int64_t)head * r->value_size;
    if (r->is_delta_rule) {
        float *queries = row + head % n_key_heads * size;
        into->queries = normalized(r, (lc_rows_view){queries, stride}, into->n_tokens,
                                   1 / sqrtf(size), r->queries);
        into->keys =
            normalized(r, (lc_rows_view){queries + all_keys, stride}, into->n_tokens, 1, r->keys);
        into->values = (lc_rows_view){values + 2 * all_keys, stride};
    } else {
        float *keys = row + r->out.cols + head / (r->n_heads / n_key_heads) * size;
        into->queries = (lc_rows_view){keys + all_keys, stride};
        into->keys = (lc_rows_view){keys, stride};
        into->values = (lc_rows_view){values, stride};
    }
}

// Runs one head. Its state is in panels of LC_PANEL values, each of which fits in the L1 cache.
static void run_stretch(const recurrence *r, int head, lc_stretch stretch) {
    const lc_kernels *kernels = r->task->kernels;
    float bias = lc_row(lc_task_operand(r->task, r->op->step_bias), 0)[head];
    float log_decay = lc_row(lc_task_operand(r->task, r->op->log_decay), 0)[head];
    float decays[LC_MAX_QUERY_RUN], rates[LC_MAX_QUERY_RUN];
    for (int t = 0, row = stretch.first_row; t < stretch.n_rows; t++, row++) {
        float step = softplus(kernels, lc_row(r->steps, row)[head] + bias);
        decays[t] = kernels->exponential(step * log_decay);
        rates[t] =
            r->is_delta_rule ? 1 / (1 + kernels->exponential(-lc_row(r->rates, row)[head])) : step;
    }
    int64_t depth = r->op->key_size;
    if (!stretch.from) stretch.from = memset(stretch.to, 0, depth * r->value_size * sizeof(float));
    lc_recurrence whole = {
        .corrects = r->is_delta_rule,
        .depth = depth,
        .n_tokens = stretch.n_rows,
        .decays = decays,
        .rates = rates,
        .out = {lc_row(r->out, stretch.first_row) + (int64_t)head * r->value_size, r->out.cols},
    };
    find_inputs(r, head, stretch.first_row, &whole);
    for (int first = 0; first < r->value_size; first += LC_PANEL) {
        lc_recurrence panel = whole;
        panel.width = lc_min(LC_PANEL, r->value_size - first);
        panel.from = stretch.from + first * depth;
        panel.to = stretch.to + first * depth;
        panel.values.data += first;
        panel.out.data += first;
        kernels->recur(&panel);
    }
    const float *skip = lc_task_operand(r->task, r->op->skip).data;
    for (int t = 0; skip && t < stretch.n_rows; t++)
        kernels->axpby(whole.out.data + t * whole.out.stride, 1,
                       whole.values.data + t * whole.values.stride, skip[head], r->value_size);
}

void lc_cpu_recurrence(const lc_task *task) {
    recurrence r;
    set_up(&r, task);
    const lc_cache_view *view = task->run->cache;
    for (int64_t item; lc_task_claim(task, (int64_t)r.n_heads * view->n_sequences, &item);) {
        int64_t head = item / view->n_sequences;
        lc_walk walk = lc_walk_start(view, item % view->n_sequences, r.op->group, r.op->slot,
                                     head * r.op->key_size * r.value_size, r.state);
        for (lc_stretch stretch; lc_walk_next(&walk, &stretch);) run_stretch(&r, head, stretch);
    }
}
