// The gradients of the ops on rows. Their loops are plain C: memory bounds them.
#include "backends/cpu/cpu.h"

enum { CHUNK = 1024, CLAIMED_COLUMNS = 64 };

static const struct {
    const float *coefficients;
    int count;
} GATES[] = {
    [LC_SILU] = {(const float[]){1}, 1},
    [LC_GELU] = {LC_GELU_POLYNOMIAL, LC_GELU_TERMS},
    [LC_GELU_TANH] = {LC_GELU_TANH_POLYNOMIAL, 2},
};

// Computes the derivative of x * sigmoid(z), where z = x * P(x^2). SiLU and both GELUs have that
// form.
static void gate_slopes(const lc_kernels *kernels, lc_activation f, const float *restrict x,
                        int count, float *restrict slopes) {
    float z[CHUNK], dz_dx[CHUNK];
    const float *coefficients = GATES[f].coefficients;
    int last = GATES[f].count - 1;
    for (int i = 0; i < count; i++)
        z[i] = coefficients[0], dz_dx[i] = coefficients[0] * (2 * last + 1);
    for (int term = 1; term <= last; term++)
        for (int i = 0; i < count; i++) {
            float square = x[i] * x[i] < LC_GELU_LIMIT ? x[i] * x[i] : LC_GELU_LIMIT;
            z[i] = z[i] * square + coefficients[term];
            dz_dx[i] = dz_dx[i] * square + coefficients[term] * (2 * (last - term) + 1);
        }
    for (int i = 0; i < count; i++) z[i] *= -x[i];
    kernels->exponentials(z, count, 0, 1, z);
    for (int i = 0; i < count; i++) {
        float sigmoid = 1 / (1 + z[i]);
        slopes[i] = sigmoid * (1 + (1 - sigmoid) * dz_dx[i] * x[i]);
    }
}

static void find_slopes(const lc_kernels *kernels, lc_activation f, float *x, int count,
                        float *slopes) {
    if (f == LC_RELU) {
        for (int i = 0; i < count; i++) slopes[i] = x[i] > 0;
    } else if (f == LC_RELU_SQUARED) {
        for (int i = 0; i < count; i++) slopes[i] = x[i] > 0 ? 2 * x[i] : 0;
    } else if (f == LC_SIGMOID) {
        lc_map_row(kernels, (lc_mapping){LC_SIGMOID, LC_UNARY}, slopes, x, x, count);
        for (int i = 0; i < count; i++) slopes[i] *= 1 - slopes[i];
    } else if (f == LC_TANH) {
        lc_map_row(kernels, (lc_mapping){LC_TANH, LC_UNARY}, slopes, x, x, count);
        for (int i = 0; i < count; i++) slopes[i] = 1 - slopes[i] * slopes[i];
    } else {
        gate_slopes(kernels, f, x, count, slopes);
    }
}

void lc_cpu_activation_backward(const lc_task *task) {
    const lc_mapping times = {LC_IDENTITY, LC_MUL};
    const lc_activation_backward_op *op = &task->node->activation_backward;
    lc_matrix x = lc_task_operand(task, op->x), factor = lc_task_operand(task, op->factor);
    float slopes[CHUNK];
    for_claimed_rows (row)
        for (int64_t at = 0; at < x.cols; at += CHUNK) {
            int count = lc_min(CHUNK, x.cols - at);
            float *gradient = lc_row(lc_task_operand(task, op->gradient), row) + at,
                  *out = lc_row(lc_task_result(task, 0), row) + at;
            find_slopes(task->kernels, op->activation, lc_row(x, row) + at, count, slopes);
            if (factor.data)
                lc_map_row(task->kernels, times, out, gradient, lc_row(factor, row) + at, count);
            lc_map_row(task->kernels, times, out, factor.data ? out : gradient, slopes, count);
        }
}

void lc_cpu_clamped_swiglu_backward(const lc_task *task) {
    const lc_clamped_swiglu_backward_op *op = &task->node->clamped_swiglu_backward;
    lc_matrix gates = lc_task_operand(task, op->gate), ups = lc_task_operand(task, op->up);
    const float limit = op->limit, alpha = op->alpha;
    for_claimed_rows (row)
        for (int64_t at = 0; at < gates.cols; at += CHUNK) {
            const float *gate = lc_row(gates, row) + at, *up = lc_row(ups, row) + at;
            const float *gradient = lc_row(lc_task_operand(task, op->gradient), row) + at;
            float *d_gate = lc_row(lc_task_result(task, 0), row) + at, sigmoids[CHUNK];
            float *d_up = lc_row(lc_task_result(task, 1), row) + at;
            int count = lc_min(CHUNK, gates.cols - at);
            for (int i = 0; i < count; i++)
                sigmoids[i] = (limit < gate[i] ? limit : gate[i]) * alpha;
            lc_map_row(task->kernels, (lc_mapping){LC_SIGMOID, LC_UNARY}, sigmoids, sigmoids,
                       sigmoids, count);
            for (int i = 0; i < count; i++) {
                float g = limit < gate[i] ? limit : gate[i], s = sigmoids[i];
                float u = limit < up[i] ? limit : -limit > up[i] ? -limit : up[i];
                // A value that was cut off has no gradient.
                d_gate[i] =
                    g == gate[i] ? gradient[i] * (u + 1) * s * (1 + alpha * g * (1 - s)) : 0;
                d_up[i] = u == up[i] ? gradient[i] * g * s : 0;
            }
        }
}

size_t lc_cpu_norm_backward_scratch(const lc_task *task) {
    lc_bump bump = {0};
    lc_bump_per_worker(&bump, task->worker,
                       lc_task_operand(task, task->node->norm_backward.weight).cols *
                           sizeof(float));
    return bump.used;
}

void lc_cpu_norm_backward(const lc_task *task) {
    const lc_kernels *kernels = task->kernels;
    const lc_norm_backward_op *op = &task->node->norm_backward;
    lc_matrix weight = lc_task_operand(task, op->weight), result = lc_task_result(task, 0);
    int64_t count = weight.cols;
    float epsilon = op->epsilon;
    bool centered = op->centered;
    lc_bump bump = lc_task_scratch(task);
    float *scratch = lc_bump_per_worker(&bump, task->worker, count * sizeof(float));
    for_claimed_rows (row)
        for (int64_t at = 0; at < result.cols; at += count) {
            float *x = lc_row(lc_task_operand(task, op->x), row) + at,
                  *out = lc_row(result, row) + at;
            if (centered) kernels->center(x, count, scratch), x = scratch;
            lc_map_row(kernels, (lc_mapping){LC_IDENTITY, LC_MUL}, out,
                       lc_row(lc_task_operand(task, op->gradient), row) + at, weight.data, count);
            float scale = 1 / sqrtf(kernels->dot(x, x, count) / count + epsilon);
            kernels->axpby(out, scale, x,
                           -(kernels->dot(out, x, count) / count * scale * scale * scale), count);
            if (centered) kernels->center(out, count, out);
        }
}

void lc_cpu_sum_rows(const lc_task *task) {
    lc_matrix x = lc_task_operand(task, task->node->sum.x), out = lc_task_result(task, 0);
    int64_t n_parts = x.rows * (x.cols / out.cols);
    for (int64_t item; lc_task_claim(task, lc_ceil_div(out.cols, CLAIMED_COLUMNS), &item);) {
        int64_t first = item * CLAIMED_COLUMNS, count = lc_min(CLAIMED_COLUMNS, out.cols - first);
        lc_rows_view sums = {memset(lc_row(out, 0) + first, 0, count * sizeof(float)), 0};
        task->kernels->map((lc_mapping){LC_IDENTITY, LC_ADD}, sums, sums,
                           (lc_rows_view){lc_row(x, 0) + first, out.cols}, n_parts, count);
    }
}

void lc_cpu_sum_parts(const lc_task *task) {
    lc_matrix x = lc_task_operand(task, task->node->sum.x), out = lc_task_result(task, 0);
    for_claimed_rows (row) {
        lc_rows_view sums = {memset(lc_row(out, row), 0, out.cols * sizeof(float)), 0};
        task->kernels->map((lc_mapping){LC_IDENTITY, LC_ADD}, sums, sums,
                           (lc_rows_view){lc_row(x, row), out.cols}, x.cols / out.cols, out.cols);
    }
}

void lc_cpu_dot_parts(const lc_task *task) {
    const lc_dot_parts_op *op = &task->node->dot_parts;
    lc_matrix a = lc_task_operand(task, op->a), b = lc_task_operand(task, op->b);
    lc_matrix out = lc_task_result(task, 0);
    for (int64_t row; lc_task_claim(task, out.rows, &row);)
        for (int64_t part = 0, at = 0; part < out.cols; part++, at += op->width)
            lc_row(out, row)[part] =
                task->kernels->dot(lc_row(a, row) + at, lc_row(b, row) + at, op->width);
}

void lc_cpu_spread_columns(const lc_task *task) {
    const lc_columns_op *op = &task->node->columns;
    lc_matrix x = lc_task_operand(task, op->x), out = lc_task_result(task, 0);
    for_claimed_rows (row) {
        float *to = memset(lc_row(out, row), 0, out.cols * sizeof(float));
        for (int64_t part = 0; part < x.cols / op->width; part++)
            memcpy(to + part * op->period + op->first, lc_row(x, row) + part * op->width,
                   op->width * sizeof(float));
    }
}

void lc_cpu_join(const lc_task *task) {
    for_claimed_rows (row) {
        float *to = lc_row(lc_task_result(task, 0), row);
        for (int i = 0; i < LC_MAX_RESULTS && task->node->join.part[i]; i++) {
            lc_matrix part = lc_task_operand(task, task->node->join.part[i]);
            memcpy(to, lc_row(part, row), part.cols * sizeof(float));
            to += part.cols;
        }
    }
}

// Workers split the columns, so that rows with one index are added in their order.
void lc_cpu_add_rows(const lc_task *task) {
    const lc_add_rows_op *op = &task->node->add_rows;
    lc_matrix table = lc_task_operand(task, op->table), x = lc_task_operand(task, op->x),
              out = lc_task_result(task, 0);
    const int32_t *indices = lc_task_operand(task, op->indices).data;
    for_claimed_rows (row) {
        if (op->keep) memcpy(lc_row(out, row), lc_row(table, row), out.cols * sizeof(float));
        else memset(lc_row(out, row), 0, out.cols * sizeof(float));
    }
    lc_barrier(task->worker);
    for (int64_t item; lc_task_claim(task, lc_ceil_div(out.cols, CLAIMED_COLUMNS), &item);)
        for (int64_t row = 0, first = item * CLAIMED_COLUMNS; row < x.rows; row++) {
            if (!lc_task_index_fits(task, indices[row], out.rows)) continue;
            float *sum = lc_row(out, indices[row]) + first;
            lc_map_row(task->kernels, (lc_mapping){LC_IDENTITY, LC_ADD}, sum, sum,
                       lc_row(x, row) + first, lc_min(CLAIMED_COLUMNS, out.cols - first));
        }
}
