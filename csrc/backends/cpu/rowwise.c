// The ops whose rows are independent and cheap.
#include "backends/cpu/cpu.h"
#include "base/numbers.h"

void lc_cpu_take_rows(const lc_task *task) {
    lc_matrix table = lc_task_operand(task, 0), out = lc_task_result(task, 0);
    const int32_t *indices = lc_task_operand(task, 1).data;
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
    lc_matrix out = lc_task_result(task, 0);
    const int32_t *flags = lc_task_operand(task, 2).data;
    for_claimed_rows (row)
        memcpy(lc_row(out, row), lc_row(lc_task_operand(task, flags[row] != 0), row),
               out.cols * sizeof(float));
}

void lc_cpu_map(const lc_task *task) {
    lc_op op = task->node->op;
    lc_mapping f = {lc_op_activation(op, task->node->call.params), op == LC_OP_ADD   ? LC_ADD
                                                                   : op == LC_OP_MUL ? LC_MUL
                                                                                     : LC_ALONE};
    lc_matrix a = lc_task_operand(task, 0), b = lc_task_operand(task, 1),
              out = lc_task_result(task, 0);
    if (!b.data) b = a;
    for_claimed_rows (row)
        lc_map_row(task->kernels, f, lc_row(out, row), lc_row(a, row),
                   lc_row(b, b.rows == 1 ? 0 : row), out.cols);
}

void lc_cpu_scale(const lc_task *task) {
    lc_matrix x = lc_task_operand(task, 0), out = lc_task_result(task, 0);
    float factor = task->node->call.params[0];
    for_claimed_rows (row)
        for (int64_t i = 0; i < x.cols; i++) lc_row(out, row)[i] = lc_row(x, row)[i] * factor;
}

void lc_cpu_split(const lc_task *task) {
    for_claimed_rows (row) {
        const float *from = lc_row(lc_task_operand(task, 0), row);
        for (int i = 0; i < task->node->call.n_results; i++) {
            lc_matrix part = lc_task_result(task, i);
            memcpy(lc_row(part, row), from, part.cols * sizeof(float));
            from += part.cols;
        }
    }
}

void lc_cpu_rms_norm(const lc_task *task) {
    lc_matrix x = lc_task_operand(task, 0), weight = lc_task_operand(task, 1),
              out = lc_task_result(task, 0);
    for_claimed_rows (row)
        for (int64_t at = 0; at < x.cols; at += weight.cols)
            task->kernels->rms_norm(lc_row(x, row) + at, weight.data, weight.cols,
                                    task->node->call.params[0], lc_row(out, row) + at);
}

void lc_cpu_layer_norm(const lc_task *task) {
    lc_matrix x = lc_task_operand(task, 0);
    float *weight = lc_task_operand(task, 1).data, *bias = lc_task_operand(task, 2).data;
    for_claimed_rows (row) {
        float *out = lc_row(lc_task_result(task, 0), row);
        task->kernels->center(lc_row(x, row), x.cols, out);
        task->kernels->rms_norm(out, weight, x.cols, task->node->call.params[0], out);
        if (bias)
            lc_map_row(task->kernels, (lc_mapping){LC_IDENTITY, LC_ADD}, out, out, bias, x.cols);
    }
}

void lc_cpu_rope_table(const lc_task *task) {
    const int32_t *positions = lc_task_operand(task, 0).data;
    lc_matrix frequencies = lc_task_operand(task, 1), out = lc_task_result(task, 0);
    const float *divisors = lc_task_operand(task, 2).data;
    float magnitude = task->node->call.params[0];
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

void lc_cpu_rope(const lc_task *task) {
    lc_matrix x = lc_task_operand(task, 0), table = lc_task_operand(task, 1),
              out = lc_task_result(task, 0);
    const double *params = task->node->call.params;
    int64_t head_size = params[LC_ROPE_HEAD_SIZE];
    for_claimed_rows (row)
        for (int64_t at = 0; at < x.cols; at += head_size)
            lc_rotate_head(lc_row(x, row) + at, head_size, lc_row(table, row), table.cols,
                           params[LC_ROPE_INTERLEAVED] != 0, lc_row(out, row) + at);
}
