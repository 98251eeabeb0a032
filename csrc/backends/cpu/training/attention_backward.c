// The gradients of causal attention. A worker takes a query head, and works its scores out again a
// tile of queries at a time. The heads that share keys then add up their parts, in order.
#include "backends/cpu/training/operand.h"
#include "state/view.h"

enum { QUERY_TILE = 72 };
enum { Q_GRADIENT, K_GRADIENT, V_GRADIENT }; // the results

typedef struct {
    const lc_task *task;
    lc_matrix q, k, v, gradient;
    int head_size, n_heads, n_sharing; // so many query heads share a key head
    int64_t n_tokens, width, stride;   // a head and a row of scores, in whole panels
    float scale, cap;
    // Scratch. The first two are [head][token][width].
    float *key_parts, *value_parts, *weights, *slopes, *changes, *query_sums, *laid_out;
} backward;

static size_t set_up(backward *b, const lc_task *task) {
    const lc_attention_backward_op *op = &task->node->attention_backward;
    *b = (backward){
        .task = task,
        .q = lc_task_operand(task, op->q),
        .k = lc_task_operand(task, op->k),
        .v = lc_task_operand(task, op->v),
        .gradient = lc_task_operand(task, op->gradient),
        .head_size = op->head_size,
        .scale = op->scale,
        .cap = op->cap,
    };
    b->n_heads = b->q.cols / b->head_size;
    b->n_sharing = b->q.cols / b->k.cols;
    b->n_tokens = b->q.rows;
    b->width = lc_round_up(b->head_size, LC_PANEL);
    b->stride = lc_round_up(b->n_tokens, LC_PANEL) + LC_ALIGNMENT / sizeof(float);
    lc_carver carver = lc_task_scratch(task);
    b->key_parts = lc_carve(&carver, b->n_heads * b->n_tokens * b->width * sizeof(float));
    b->value_parts = lc_carve(&carver, b->n_heads * b->n_tokens * b->width * sizeof(float));
    b->weights = lc_carve_own(&carver, task->worker, QUERY_TILE * b->stride * sizeof(float));
    b->changes = lc_carve_own(&carver, task->worker, QUERY_TILE * b->stride * sizeof(float));
    b->slopes = lc_carve_own(&carver, task->worker, b->stride * sizeof(float));
    b->query_sums = lc_carve_own(&carver, task->worker, QUERY_TILE * b->width * sizeof(float));
    b->laid_out = lc_carve_own(
        &carver, task->worker,
        lc_laid_out_size(lc_max(b->n_tokens, b->head_size) + LC_FLOAT_DEPTH, QUERY_TILE));
    return carver.used;
}

size_t lc_cpu_attention_backward_scratch(const lc_task *task) {
    backward b;
    return set_up(&b, task);
}

static lc_view head_of(const backward *b, lc_matrix m, int head, lc_range rows) {
    return lc_dense_view(lc_row(m, rows.first) + head * b->head_size, rows.end - rows.first,
                         b->head_size, m.cols);
}

static void multiply(const backward *b, lc_view x, lc_view y, float *sums, int64_t stride,
                     bool accumulate) {
    for (int64_t k = 0; k < x.cols; k += LC_FLOAT_DEPTH)
        lc_lay_out_rows(b->task->kernels, x, 0, x.rows, k, b->laid_out);
    lc_rows_view own = {sums, stride};
    lc_multiply_region(b->task->kernels, b->laid_out, x.rows, y, (lc_region){0, 0, x.rows, y.cols},
                       (lc_sums){{accumulate ? sums : NULL, stride}, own, own});
}

// Turns a row's scores into its weights, and the gradient of those into that of the scores.
static void through_softmax(const backward *b, float *restrict weights, float *restrict changes,
                            int64_t count) {
    const lc_kernels *kernels = b->task->kernels;
    float scale = b->scale, cap = b->cap, *restrict slopes = b->slopes;
    if (cap) {
        for (int64_t i = 0; i < count; i++) weights[i] *= scale / cap;
        lc_map_row(kernels, (lc_mapping){LC_TANH, LC_ALONE}, weights, weights, weights, count);
        for (int64_t i = 0; i < count; i++) slopes[i] = 1 - weights[i] * weights[i];
    }
    float inverse = 1 / kernels->exponentials(weights, count, kernels->maximum(weights, count),
                                              cap ? cap : scale, weights);
    float mean = kernels->dot(weights, changes, count) * inverse;
    for (int64_t i = 0; i < count; i++) {
        weights[i] *= inverse;
        changes[i] = weights[i] * (changes[i] - mean) * scale;
    }
    for (int64_t i = 0; cap && i < count; i++) changes[i] *= slopes[i];
}

static void hide(float *row, lc_range seen, int64_t count) {
    memset(row, 0, seen.first * sizeof(float));
    memset(row + seen.end, 0, (count - seen.end) * sizeof(float));
}

// `seen` has each query's keys, as rows.
static void through_tile(const backward *b, int head, lc_range queries, const lc_range *seen) {
    int n_rows = queries.end - queries.first;
    lc_range keys = {seen[0].first, queries.end};
    lc_view q = head_of(b, b->q, head, queries), gradient = head_of(b, b->gradient, head, queries);
    lc_view k = head_of(b, b->k, head / b->n_sharing, keys),
            v = head_of(b, b->v, head / b->n_sharing, keys);
    multiply(b, q, lc_transposed(k), b->weights, b->stride, false);
    multiply(b, gradient, lc_transposed(v), b->changes, b->stride, false);
    for (int r = 0; r < n_rows; r++) {
        lc_range own = {seen[r].first - keys.first, seen[r].end - keys.first};
        float *weights = b->weights + r * b->stride, *changes = b->changes + r * b->stride;
        through_softmax(b, weights + own.first, changes + own.first, own.end - own.first);
        hide(weights, own, k.rows);
        hide(changes, own, k.rows);
    }
    lc_view weights = lc_dense_view(b->weights, n_rows, k.rows, b->stride),
            changes = lc_dense_view(b->changes, n_rows, k.rows, b->stride);
    int64_t part = (head * b->n_tokens + keys.first) * b->width;
    multiply(b, lc_transposed(weights), gradient, b->value_parts + part, b->width, true);
    multiply(b, lc_transposed(changes), q, b->key_parts + part, b->width, true);
    multiply(b, changes, k, b->query_sums, b->width, false);
    for (int r = 0; r < n_rows; r++)
        memcpy(lc_row(lc_task_result(b->task, Q_GRADIENT), queries.first + r) + head * b->head_size,
               b->query_sums + r * b->width, b->head_size * sizeof(float));
}

// Tiles are anchored at the start of their sequence, which is in consecutive rows.
static void through_head(const backward *b, int head) {
    const lc_cache_view *view = b->task->run->cache;
    size_t part = b->n_tokens * b->width;
    memset(b->key_parts + head * part, 0, part * sizeof(float));
    memset(b->value_parts + head * part, 0, part * sizeof(float));
    lc_range seen[QUERY_TILE];
    for (const lc_query_run *s = view->runs; s < view->runs + view->n_runs; s++)
        for (int t = 0; t < s->n_rows; t++) {
            int64_t index = s->first_index + t, start = s->first_row - s->first_index,
                    at = index % QUERY_TILE;
            lc_range own = lc_own_keys_seen(view, b->task->node->attention_backward.window, s, t);
            seen[at] = (lc_range){start + own.first, start + own.end};
            if (at < QUERY_TILE - 1 && index < s->sequence->tokens[view->stage].length - 1)
                continue;
            if (lc_task_stopping(b->task)) return;
            through_tile(b, head, (lc_range){start + index - at, start + index + 1}, seen);
        }
}

static void add_parts(const backward *b, float *parts, int64_t token, float *out) {
    for (int head = 0; head < b->n_heads; head++) {
        float *sum = out + head / b->n_sharing * b->head_size,
              *part = parts + (head * b->n_tokens + token) * b->width;
        bool first = head % b->n_sharing == 0;
        lc_map_row(b->task->kernels, (lc_mapping){LC_IDENTITY, first ? LC_ALONE : LC_ADD}, sum,
                   part, first ? part : sum, b->head_size);
    }
}

void lc_cpu_attention_backward(const lc_task *task) {
    backward b;
    set_up(&b, task);
    for (int64_t head; lc_task_claim(task, b.n_heads, &head);) through_head(&b, head);
    lc_barrier(task->worker);
    for (int64_t token; lc_task_claim(task, b.n_tokens, &token);) {
        add_parts(&b, b.key_parts, token, lc_row(lc_task_result(task, K_GRADIENT), token));
        add_parts(&b, b.value_parts, token, lc_row(lc_task_result(task, V_GRADIENT), token));
    }
}
