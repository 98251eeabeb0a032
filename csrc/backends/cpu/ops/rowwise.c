// The ops whose rows are independent and cheap.
#include "backends/cpu/cpu.h"
#include "base/numbers.h"

void lc_cpu_take_rows(const lc_task *task) {
    const lc_take_rows_op *op = &task->node->take_rows;
    lc_matrix table = lc_task_operand(task, op->table), out = lc_task_result(task, 0);
    const int32_t *indices = lc_task_operand(task, op->indices).data;
    for_claimed_rows (row) {
        int32_t index = indices[row];
        if (!lc_task_index_fits(task, index, table.rows)) continue;
        if (table.packed)
            lc_unpack_row(lc_type_find(table.type), table.data, index, table.cols,
                          lc_row(out, row));
        else memcpy(lc_row(out, row), lc_row(table, index), out.cols * sizeof(float));
    }
}

void lc_cpu_replace_rows(const lc_task *task) {
    const lc_replace_rows_op *op = &task->node->replace_rows;
    lc_matrix out = lc_task_result(task, 0);
    const int32_t *flags = lc_task_operand(task, op->flags).data;
    for_claimed_rows (row)
        memcpy(lc_row(out, row),
               lc_row(lc_task_operand(task, flags[row] ? op->replacement : op->x), row),
               out.cols * sizeof(float));
}

void lc_cpu_patch(const lc_task *task) {
    if (task->worker->index != 0) return;
    lc_matrix x = lc_task_operand(task, task->node->patch.x);
    lc_span out = {lc_task_result(task, 0).data, x.rows * x.cols * sizeof(float)};
    memcpy(out.data, x.data, out.size);
    if (lc_call_patch(task->run->control, task->node->patch.index, out)) lc_task_stop(task);
}

static void map_rows(const lc_task *task, lc_mapping f, int first, int second) {
    lc_matrix a = lc_task_operand(task, first), b = lc_task_operand(task, second);
    lc_matrix out = lc_task_result(task, 0);
    for_claimed_rows (row)
        lc_map_row(task->kernels, f, lc_row(out, row), lc_row(a, row),
                   lc_row(b, b.rows == 1 ? 0 : row), out.cols);
}

void lc_cpu_unary(const lc_task *task) {
    int x = task->node->unary.x;
    map_rows(task, (lc_mapping){lc_unary_activation(task->node->op), LC_UNARY}, x, x);
}

void lc_cpu_binary(const lc_task *task) {
    const lc_binary_op *op = &task->node->binary;
    lc_mapping f = {op->activation, task->node->op == LC_OP_add ? LC_ADD : LC_MUL};
    map_rows(task, f, op->a, op->b);
}

void lc_cpu_scale(const lc_task *task) {
    lc_matrix x = lc_task_operand(task, task->node->scale.x), out = lc_task_result(task, 0);
    float factor = task->node->scale.factor;
    for_claimed_rows (row)
        for (int64_t i = 0; i < x.cols; i++) lc_row(out, row)[i] = lc_row(x, row)[i] * factor;
}

void lc_cpu_scale_parts(const lc_task *task) {
    lc_matrix x = lc_task_operand(task, task->node->scale_parts.x), out = lc_task_result(task, 0);
    lc_matrix factors = lc_task_operand(task, task->node->scale_parts.factors);
    int64_t width = x.cols / factors.cols;
    for_claimed_rows (row)
        for (int64_t part = 0; part < factors.cols; part++) {
            const float *restrict from = lc_row(x, row) + part * width;
            float *restrict to = lc_row(out, row) + part * width;
            float factor = lc_row(factors, factors.rows == 1 ? 0 : row)[part];
            for (int64_t i = 0; i < width; i++) to[i] = from[i] * factor;
        }
}

void lc_cpu_clamped_swiglu(const lc_task *task) {
    enum { CHUNK = 256 };
    const lc_clamped_swiglu_op *op = &task->node->clamped_swiglu;
    lc_matrix gates = lc_task_operand(task, op->gate), ups = lc_task_operand(task, op->up);
    const float limit = op->limit, alpha = op->alpha;
    for_claimed_rows (row)
        for (int64_t first = 0; first < gates.cols; first += CHUNK) {
            const float *gate = lc_row(gates, row) + first, *up = lc_row(ups, row) + first;
            float sharpened[CHUNK], product[CHUNK];
            int count = lc_min(CHUNK, gates.cols - first);
            for (int i = 0; i < count; i++) {
                float g = limit < gate[i] ? limit : gate[i], u = limit < up[i] ? limit : up[i];
                sharpened[i] = g * alpha;
                product[i] = g * ((-limit > u ? -limit : u) + 1);
            }
            lc_map_row(task->kernels, (lc_mapping){LC_SIGMOID, LC_MUL},
                       lc_row(lc_task_result(task, 0), row) + first, sharpened, product, count);
        }
}

void lc_cpu_take_columns(const lc_task *task) {
    const lc_columns_op *op = &task->node->columns;
    lc_matrix x = lc_task_operand(task, op->x), out = lc_task_result(task, 0);
    for_claimed_rows (row)
        for (int64_t part = 0; part < x.cols / op->period; part++)
            memcpy(lc_row(out, row) + part * op->width,
                   lc_row(x, row) + part * op->period + op->first, op->width * sizeof(float));
}

void lc_cpu_split(const lc_task *task) {
    for_claimed_rows (row) {
        const float *from = lc_row(lc_task_operand(task, task->node->split.x), row);
        for (int i = 0; i < task->node->n_results; i++) {
            lc_matrix part = lc_task_result(task, i);
            memcpy(lc_row(part, row), from, part.cols * sizeof(float));
            from += part.cols;
        }
    }
}

void lc_cpu_norm(const lc_task *task) {
    const lc_norm_op *op = &task->node->norm;
    const lc_kernels *kernels = task->kernels;
    const lc_mapping sum = {LC_IDENTITY, LC_ADD};
    lc_matrix x = lc_task_operand(task, op->x), weight = lc_task_operand(task, op->weight);
    lc_matrix residual = lc_task_operand(task, op->residual), result = lc_task_result(task, 0);
    float *bias = lc_task_operand(task, op->bias).data;
    for_claimed_rows (row)
        for (int64_t at = 0; at < x.cols; at += weight.cols) {
            float *part = lc_row(x, row) + at, *out = lc_row(result, row) + at;
            if (task->node->op == LC_OP_layer_norm) {
                kernels->center(part, weight.cols, out);
                part = out;
            }
            kernels->rms_norm(part, weight.data, weight.cols, op->epsilon, out);
            if (bias) lc_map_row(kernels, sum, out, out, bias, weight.cols);
            if (op->residual)
                lc_map_row(kernels, sum, out, lc_row(residual, row) + at, out, weight.cols);
        }
}

void lc_cpu_rope_table(const lc_task *task) {
    const lc_rope_table_op *op = &task->node->rope_table;
    const int32_t *positions = lc_task_operand(task, op->positions).data;
    lc_matrix frequencies = lc_task_operand(task, op->frequencies), out = lc_task_result(task, 0);
    const float *divisors = lc_task_operand(task, op->divisors).data;
    float magnitude = op->magnitude;
    for_claimed_rows (row)
        for (int64_t i = 0; i < frequencies.cols; i++) {
            // The angle is rounded to a float, as it was when the model was trained.
            float angle =
                (float)positions[row] * (lc_row(frequencies, 0)[i] / (divisors ? divisors[i] : 1));
            double sine, cosine;
            lc_sincos(angle, &sine, &cosine);
            lc_row(out, row)[i] = (float)cosine * magnitude;
            lc_row(out, row)[frequencies.cols + i] = (float)sine * magnitude;
        }
}

void lc_cpu_position_scale(const lc_task *task) {
    const lc_position_scale_op *op = &task->node->position_scale;
    const int32_t *positions = lc_task_operand(task, op->positions).data;
    for_claimed_rows (row) {
        int64_t n_periods = lc_max(positions[row], 0) / op->period;
        *lc_row(lc_task_result(task, 0), row) = 1 + op->strength * (float)lc_log(1 + n_periods);
    }
}

void lc_cpu_rope(const lc_task *task) {
    const lc_rope_op *op = &task->node->rope;
    lc_matrix x = lc_task_operand(task, op->x), table = lc_task_operand(task, op->table);
    for_claimed_rows (row)
        for (int64_t at = 0; at < x.cols; at += op->head_size)
            lc_rope_head(lc_row(x, row) + at, op->head_size, lc_row(table, row), table.cols,
                         op->interleaved, lc_row(lc_task_result(task, 0), row) + at);
}
