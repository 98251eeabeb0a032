// The ops whose rows are independent and cheap. Workers claim a row at a time.
#include "backends/cpu/cpu.h"
#include "base/numbers.h"

void lc_cpu_take_rows(const lc_task *task) {
    lc_matrix table = lc_task_operand(task, 0), out = lc_task_result(task, 0);
    const int32_t *indices = lc_task_operand(task, 1).data;
    for (int64_t row; lc_task_claim(task, out.rows, &row);) {
        int32_t index = indices[row];
        if (index < 0 || index >= table.rows) atomic_store(&task->pass->bad_index, true);
        else if (table.packed)
            lc_unpack_row(lc_type_find(table.type), table.data, index, table.cols,
                          lc_row(out, row));
        else memcpy(lc_row(out, row), lc_row(table, index), out.cols * sizeof(float));
    }
}

void lc_cpu_replace_rows(const lc_task *task) {
    lc_matrix out = lc_task_result(task, 0);
    const int32_t *flags = lc_task_operand(task, 2).data;
    for (int64_t row; lc_task_claim(task, out.rows, &row);)
        memcpy(lc_row(out, row), lc_row(lc_task_operand(task, flags[row] != 0), row),
               out.cols * sizeof(float));
}

void lc_cpu_map(const lc_task *task) {
    static const lc_mapping MAPPINGS[] = {
        [LC_OP_COPY] = LC_COPY, [LC_OP_ADD] = LC_ADD, [LC_OP_MUL] = LC_MUL, [LC_OP_SILU] = LC_SILU};
    lc_matrix a = lc_task_operand(task, 0), b = lc_task_operand(task, 1),
              out = lc_task_result(task, 0);
    if (!b.data) b = a;
    for (int64_t row; lc_task_claim(task, out.rows, &row);)
        task->kernels->map(MAPPINGS[task->node->op], (lc_rows_view){lc_row(out, row), 0},
                           (lc_rows_view){lc_row(a, row), 0},
                           (lc_rows_view){lc_row(b, b.rows == 1 ? 0 : row), 0}, 1, out.cols);
}

void lc_cpu_rms_norm(const lc_task *task) {
    lc_matrix x = lc_task_operand(task, 0), out = lc_task_result(task, 0);
    for (int64_t row; lc_task_claim(task, out.rows, &row);)
        task->kernels->rms_norm(lc_row(x, row), lc_task_operand(task, 1).data, x.cols,
                                task->node->call.params[0], lc_row(out, row));
}

void lc_cpu_rope_table(const lc_task *task) {
    const int32_t *positions = lc_task_operand(task, 0).data;
    lc_matrix frequencies = lc_task_operand(task, 1), out = lc_task_result(task, 0);
    const float *divisors = lc_task_operand(task, 2).data;
    float magnitude = task->node->call.params[0];
    for (int64_t row; lc_task_claim(task, out.rows, &row);)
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
    for (int64_t row; lc_task_claim(task, out.rows, &row);)
        for (int64_t at = 0; at < x.cols; at += head_size)
            lc_rotate_head(lc_row(x, row) + at, head_size, lc_row(table, row), table.cols,
                           params[LC_ROPE_INTERLEAVED] != 0, lc_row(out, row) + at);
}
