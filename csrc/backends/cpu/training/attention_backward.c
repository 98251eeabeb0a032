// The gradients of causal attention. A worker takes a query head, and recomputes its scores a tile
// of queries at a time. The gradients from the query heads that share a KV head are then added up,
// in order.
#include "backends/cpu/training/operand.h"
#include "state/view.h"

enum { QUERY_TILE = 72 };
enum { Q_GRADIENT, K_GRADIENT, V_GRADIENT }; // the results

typedef struct {
    const lc_task *task;
    lc_matrix q, k, v, gradient;
    const float *sinks;
    int head_size, n_heads, gqa_ratio; // gqa_ratio query heads share a KV head
    int64_t n_tokens, width, stride;   // the padded lengths of a head and of a row of scores
    float scale, cap;
    // Scratch. All but the first two are this worker's own.
    //   d_keys, d_values  [query head][token][width]
    //   probs, d_scores   [QUERY_TILE][stride]
    //   d_queries         [QUERY_TILE][width]
    float *d_keys, *d_values, *probs, *cap_slopes, *d_scores, *d_queries, *laid_out;
} backward;

static size_t set_up(backward *b, const lc_task *task) {
    const lc_attention_backward_op *op = &task->node->attention_backward;
    *b = (backward){
        .task = task,
        .q = lc_task_operand(task, op->q),
        .k = lc_task_operand(task, op->k),
        .v = lc_task_operand(task, op->v),
        .gradient = lc_task_operand(task, op->gradient),
        .sinks = lc_task_operand(task, op->sinks).data,
        .head_size = op->head_size,
        .scale = op->scale,
        .cap = op->cap,
    };
    b->n_heads = b->q.cols / b->head_size;
    b->gqa_ratio = b->q.cols / b->k.cols;
    b->n_tokens = b->q.rows;
    b->width = lc_round_up(b->head_size, LC_PANEL);
    b->stride = lc_round_up(b->n_tokens, LC_PANEL) + LC_ALIGNMENT / sizeof(float);
    lc_bump bump = lc_task_scratch(task);
    b->d_keys = lc_bump_alloc(&bump, b->n_heads * b->n_tokens * b->width * sizeof(float));
    b->d_values = lc_bump_alloc(&bump, b->n_heads * b->n_tokens * b->width * sizeof(float));
    b->probs = lc_bump_per_worker(&bump, task->worker, QUERY_TILE * b->stride * sizeof(float));
    b->d_scores = lc_bump_per_worker(&bump, task->worker, QUERY_TILE * b->stride * sizeof(float));
    b->cap_slopes = lc_bump_per_worker(&bump, task->worker, b->stride * sizeof(float));
    b->d_queries = lc_bump_per_worker(&bump, task->worker, QUERY_TILE * b->width * sizeof(float));
    b->laid_out = lc_bump_per_worker(
        &bump, task->worker,
        lc_laid_out_size(lc_max(b->n_tokens, b->head_size) + LC_FLOAT_DEPTH, QUERY_TILE));
    return bump.used;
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

// Works in place on one row: `probs` turns from scores into probabilities, and `d_scores` from the
// gradient of the probabilities into that of the scores. It returns the gradient of any sink.
static float softmax_backward(const backward *b, int head, float *restrict probs,
                              float *restrict d_scores, int64_t count) {
    const lc_kernels *kernels = b->task->kernels;
    float scale = b->scale, cap = b->cap, *restrict cap_slopes = b->cap_slopes;
    if (cap) {
        for (int64_t i = 0; i < count; i++) probs[i] *= scale / cap;
        lc_map_row(kernels, (lc_mapping){LC_TANH, LC_UNARY}, probs, probs, probs, count);
        for (int64_t i = 0; i < count; i++) cap_slopes[i] = 1 - probs[i] * probs[i];
    }
    float largest = kernels->maximum(probs, count), factor = cap ? cap : scale;
    float sink = b->sinks ? kernels->exponential(b->sinks[head] - largest * factor) : 0;
    float inverse = 1 / (kernels->exponentials(probs, count, largest, factor, probs) + sink);
    float mean = kernels->dot(probs, d_scores, count) * inverse;
    for (int64_t i = 0; i < count; i++) {
        probs[i] *= inverse;
        d_scores[i] = probs[i] * (d_scores[i] - mean) * scale;
    }
    for (int64_t i = 0; cap && i < count; i++) d_scores[i] *= cap_slopes[i];
    return inverse ? -mean * sink * inverse : 0; // An infinite sink leaves no gradient.
}

static void mask_row(float *row, lc_range seen, int64_t count) {
    memset(row, 0, seen.first * sizeof(float));
    memset(row + seen.end, 0, (count - seen.end) * sizeof(float));
}

// Computes the gradients from one tile of queries. `seen` has the rows of the keys that each query
// sees.
static void tile_backward(const backward *b, int head, lc_range queries, const lc_range *seen) {
    int n_rows = queries.end - queries.first;
    lc_range keys = {seen[0].first, queries.end};
    lc_view q = head_of(b, b->q, head, queries), gradient = head_of(b, b->gradient, head, queries);
    lc_view k = head_of(b, b->k, head / b->gqa_ratio, keys),
            v = head_of(b, b->v, head / b->gqa_ratio, keys);
    multiply(b, q, lc_transposed(k), b->probs, b->stride, false);
    multiply(b, gradient, lc_transposed(v), b->d_scores, b->stride, false);
    for (int r = 0; r < n_rows; r++) {
        lc_range own = {seen[r].first - keys.first, seen[r].end - keys.first};
        float *probs = b->probs + r * b->stride, *d_scores = b->d_scores + r * b->stride;
        float d_sink =
            softmax_backward(b, head, probs + own.first, d_scores + own.first, own.end - own.first);
        if (b->sinks)
            lc_row(lc_task_result(b->task, Q_GRADIENT), queries.first + r)[b->q.cols + head] =
                d_sink;
        mask_row(probs, own, k.rows);
        mask_row(d_scores, own, k.rows);
    }
    lc_view probs = lc_dense_view(b->probs, n_rows, k.rows, b->stride),
            d_scores = lc_dense_view(b->d_scores, n_rows, k.rows, b->stride);
    int64_t part = (head * b->n_tokens + keys.first) * b->width;
    multiply(b, lc_transposed(probs), gradient, b->d_values + part, b->width, true);
    multiply(b, lc_transposed(d_scores), q, b->d_keys + part, b->width, true);
    multiply(b, d_scores, k, b->d_queries, b->width, false);
    for (int r = 0; r < n_rows; r++)
        memcpy(lc_row(lc_task_result(b->task, Q_GRADIENT), queries.first + r) + head * b->head_size,
               b->d_queries + r * b->width, b->head_size * sizeof(float));
}

// Computes the gradients from one query head. Tiles are anchored at the start of their sequence,
// which is in consecutive rows.
static void head_backward(const backward *b, int head) {
    const lc_cache_view *view = b->task->run->cache;
    size_t part = b->n_tokens * b->width;
    memset(b->d_keys + head * part, 0, part * sizeof(float));
    memset(b->d_values + head * part, 0, part * sizeof(float));
    lc_range seen[QUERY_TILE];
    for (const lc_query_run *s = view->runs; s < view->runs + view->n_runs; s++)
        for (int t = 0; t < s->n_rows; t++) {
            int64_t index = s->first_index + t, start = s->first_row - s->first_index,
                    at = index % QUERY_TILE;
            lc_range own =
                lc_visible_self_keys(view, b->task->node->attention_backward.window, s, t);
            seen[at] = (lc_range){start + own.first, start + own.end};
            if (at < QUERY_TILE - 1 && index < s->sequence->tokens[view->stage].length - 1)
                continue;
            if (lc_task_stopping(b->task)) return;
            tile_backward(b, head, (lc_range){start + index - at, start + index + 1}, seen);
        }
}

static void sum_over_query_heads(const backward *b, float *parts, int64_t token, float *out) {
    for (int head = 0; head < b->n_heads; head++) {
        float *sum = out + head / b->gqa_ratio * b->head_size,
              *part = parts + (head * b->n_tokens + token) * b->width;
        bool first = head % b->gqa_ratio == 0;
        lc_map_row(b->task->kernels, (lc_mapping){LC_IDENTITY, first ? LC_UNARY : LC_ADD}, sum,
                   part, first ? part : sum, b->head_size);
    }
}

void lc_cpu_attention_backward(const lc_task *task) {
    backward b;
    set_up(&b, task);
    for (int64_t head; lc_task_claim(task, b.n_heads, &head);) head_backward(&b, head);
    lc_barrier(task->worker);
    for (int64_t token; lc_task_claim(task, b.n_tokens, &token);) {
        sum_over_query_heads(&b, b.d_keys, token, lc_row(lc_task_result(task, K_GRADIENT), token));
        sum_over_query_heads(&b, b.d_values, token,
                             lc_row(lc_task_result(task, V_GRADIENT), token));
    }
}
