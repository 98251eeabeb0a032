// The recurrent ops: a causal convolution, the gated delta rule, and Mamba-2's selective scan.
//
// Each goes through a sequence token by token, so its bits do not depend on where a batch is cut.
// A work item is one sequence's part of the micro-batch, for one head or one range of channels.
#include "backends/cpu/ops/recurrent.h"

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

void lc_read_taps(const lc_kernels *kernels, lc_matrix weight, int64_t first, float *taps) {
    if (weight.packed) {
        lc_panel panel = lc_panel_of(lc_type_find(weight.type), weight, first / LC_PANEL);
        kernels->dequantize(weight.type, panel.data, 0, weight.cols, taps);
        return;
    }
    memset(taps, 0, weight.cols * LC_PANEL * sizeof(float));
    kernels->transpose((lc_rows_view){taps, LC_PANEL},
                       (lc_rows_view){lc_row(weight, first), weight.cols},
                       lc_min(LC_PANEL, weight.rows - first), weight.cols);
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
        for (int done = 0; done < count; done += LC_PANEL)
            lc_read_taps(task->kernels, weight, first + done, s.taps + done * weight.cols);
        lc_walk walk = lc_walk_start(view, item % view->n_sequences, op->group, op->slot,
                                     first * (weight.cols - 1), s.state);
        for (lc_stretch stretch; lc_walk_next(&walk, &stretch);)
            convolve_stretch(task, &s, stretch, first, count);
    }
}

// ---- The delta rule and the selective scan ----

lc_recurrent_layer lc_recurrent_layer_of(const lc_task *task, const lc_recurrence_op *op) {
    lc_recurrent_layer layer = {
        .kernels = task->kernels,
        .x = lc_task_operand(task, op->x),
        .steps = lc_task_operand(task, op->steps),
        .rates = lc_task_operand(task, op->rates),
        .step_bias = lc_task_operand(task, op->step_bias).data,
        .log_decay = lc_task_operand(task, op->log_decay).data,
        .skip = lc_task_operand(task, op->skip).data,
        .is_delta_rule = op->rates,
        .n_key_heads = op->n_key_heads,
        .key_size = op->key_size,
    };
    layer.n_heads = layer.steps.cols;
    layer.value_size = (layer.x.cols - 2 * (int64_t)op->n_key_heads * op->key_size) / layer.n_heads;
    return layer;
}

lc_head_columns lc_columns_of_head(const lc_recurrent_layer *layer, int head) {
    int64_t size = layer->key_size, all_keys = layer->n_key_heads * size;
    int64_t values = (int64_t)head * layer->value_size;
    if (layer->is_delta_rule) {
        int64_t queries = head % layer->n_key_heads * size;
        return (lc_head_columns){queries, queries + all_keys, values + 2 * all_keys};
    }
    int64_t keys = (int64_t)layer->n_heads * layer->value_size +
                   head / (layer->n_heads / layer->n_key_heads) * size;
    return (lc_head_columns){keys + all_keys, keys, values};
}

lc_gates lc_gates_of(const lc_recurrent_layer *layer, int64_t row, int head) {
    float (*exponential)(float) = layer->kernels->exponential;
    float x = lc_row(layer->steps, row)[head] + layer->step_bias[head];
    float step = x < 20 ? (float)lc_log(1 + (double)exponential(x)) : x; // softplus
    float rate =
        layer->is_delta_rule ? 1 / (1 + exponential(-lc_row(layer->rates, row)[head])) : step;
    return (lc_gates){step, exponential(step * layer->log_decay[head]), rate};
}

lc_rows_view lc_read_keys(const lc_recurrent_layer *layer, lc_range rows, int64_t column,
                          float length, float *out) {
    if (!layer->is_delta_rule)
        return (lc_rows_view){lc_row(layer->x, rows.first) + column, layer->x.cols};
    int size = layer->key_size;
    for (int64_t t = 0; t < rows.end - rows.first; t++) {
        const float *row = lc_row(layer->x, rows.first + t) + column;
        float scale = length / sqrtf(layer->kernels->dot(row, row, size) + LC_KEY_EPSILON);
        for (int i = 0; i < size; i++) out[t * size + i] = row[i] * scale;
    }
    return (lc_rows_view){out, size};
}

void lc_recur_in_panels(const lc_kernels *kernels, lc_recurrence whole) {
    for (int first = 0; first < whole.width; first += LC_PANEL) {
        lc_recurrence panel = whole;
        panel.width = lc_min(LC_PANEL, whole.width - first);
        panel.from += first * whole.depth;
        panel.to += first * whole.depth;
        panel.values.data += first;
        panel.out.data += first;
        kernels->recur(&panel);
    }
}

typedef struct {
    lc_recurrent_layer layer;
    lc_matrix out;
    // This worker's scratch: [LC_MAX_QUERY_RUN][key_size] twice, and the state if none is cached.
    float *queries, *keys, *state;
} recurrence;

static size_t set_up(recurrence *r, const lc_task *task) {
    *r = (recurrence){lc_recurrent_layer_of(task, &task->node->recurrence),
                      .out = lc_task_result(task, 0)};
    lc_bump bump = lc_task_scratch(task);
    size_t key_bytes = r->layer.key_size * sizeof(float);
    r->queries = lc_bump_per_worker(&bump, task->worker, LC_MAX_QUERY_RUN * key_bytes);
    r->keys = lc_bump_per_worker(&bump, task->worker, LC_MAX_QUERY_RUN * key_bytes);
    r->state = lc_bump_per_worker(&bump, task->worker, r->layer.value_size * key_bytes);
    return bump.used;
}

size_t lc_cpu_recurrence_scratch(const lc_task *task) {
    recurrence r;
    return set_up(&r, task);
}

static void run_stretch(const recurrence *r, int head, lc_stretch stretch) {
    const lc_recurrent_layer *layer = &r->layer;
    lc_range rows = {stretch.first_row, stretch.first_row + stretch.n_rows};
    float decays[LC_MAX_QUERY_RUN], rates[LC_MAX_QUERY_RUN];
    for (int t = 0; t < stretch.n_rows; t++) {
        lc_gates gates = lc_gates_of(layer, rows.first + t, head);
        decays[t] = gates.decay, rates[t] = gates.rate;
    }
    int depth = layer->key_size, width = layer->value_size;
    lc_head_columns columns = lc_columns_of_head(layer, head);
    lc_recurrence whole = {
        .corrects = layer->is_delta_rule,
        .depth = depth,
        .width = width,
        .n_tokens = stretch.n_rows,
        .from = stretch.from ? stretch.from : memset(stretch.to, 0, depth * width * sizeof(float)),
        .to = stretch.to,
        .decays = decays,
        .rates = rates,
        .queries = lc_read_keys(layer, rows, columns.queries, 1 / sqrtf(depth), r->queries),
        .keys = lc_read_keys(layer, rows, columns.keys, 1, r->keys),
        .values = {lc_row(layer->x, rows.first) + columns.values, layer->x.cols},
        .out = {lc_row(r->out, rows.first) + (int64_t)head * width, r->out.cols},
    };
    lc_recur_in_panels(layer->kernels, whole);
    for (int t = 0; layer->skip && t < stretch.n_rows; t++)
        layer->kernels->axpby(whole.out.data + t * whole.out.stride, 1,
                              whole.values.data + t * whole.values.stride, layer->skip[head],
                              width);
}

void lc_cpu_recurrence(const lc_task *task) {
    recurrence r;
    set_up(&r, task);
    const lc_recurrence_op *op = &task->node->recurrence;
    const lc_cache_view *view = task->run->cache;
    for (int64_t item; lc_task_claim(task, (int64_t)r.layer.n_heads * view->n_sequences, &item);) {
        int64_t head = item / view->n_sequences;
        lc_walk walk = lc_walk_start(view, item % view->n_sequences, op->group, op->slot,
                                     head * op->key_size * r.layer.value_size, r.state);
        for (lc_stretch stretch; lc_walk_next(&walk, &stretch);) run_stretch(&r, head, stretch);
    }
}
