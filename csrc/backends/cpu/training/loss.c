// The ops that reduce a row of logits.
#include "backends/cpu/cpu.h"

// A float32 sum of exponentials is kept this short, and these are then added as doubles.
enum { CHUNK = 1024 };

// Computes each row's loss or, given the gradient of that loss, the gradient of the logits.
void lc_cpu_cross_entropy(const lc_task *task) {
    const lc_cross_entropy_op *op = &task->node->cross_entropy;
    lc_matrix logits = lc_task_operand(task, op->logits);
    const int32_t *labels = lc_task_operand(task, op->labels).data;
    const float *gradients = lc_task_operand(task, op->gradient).data;
    for (int64_t row; lc_task_claim(task, logits.rows, &row);) {
        if (!lc_task_index_fits(task, labels[row], logits.cols)) continue;
        float *x = lc_row(logits, row), *out = lc_row(lc_task_result(task, 0), row), scratch[CHUNK];
        float largest = task->kernels->maximum(x, logits.cols);
        double total = 0;
        for (int64_t at = 0; at < logits.cols; at += CHUNK)
            total += task->kernels->exponentials(x + at, lc_min(CHUNK, logits.cols - at), largest,
                                                 1, gradients ? out + at : scratch);
        if (!gradients) {
            *out = total >= 1 ? lc_log(total) + ((double)largest - x[labels[row]]) : NAN;
            continue;
        }
        float factor = gradients[row] / total;
        for (int64_t i = 0; i < logits.cols; i++) out[i] *= factor;
        out[labels[row]] -= gradients[row];
    }
}

void lc_cpu_token_scores(const lc_task *task) {
    const lc_kernels *kernels = task->kernels;
    lc_matrix logits = lc_task_operand(task, task->node->cross_entropy.logits);
    const int32_t *labels = lc_task_operand(task, task->node->cross_entropy.labels).data;
    for (int64_t row; lc_task_claim(task, logits.rows, &row);) {
        if (!lc_task_index_fits(task, labels[row], logits.cols)) continue;
        float *x = lc_row(logits, row), *out = lc_row(lc_task_result(task, 0), row);
        float largest = kernels->maximum(x, logits.cols), gaps[CHUNK], weights[CHUNK];
        double total = 0, total_gap = 0;
        for (int64_t at = 0; at < logits.cols; at += CHUNK) {
            int count = lc_min(CHUNK, logits.cols - at);
            total += kernels->exponentials(x + at, count, largest, 1, weights);
            // An infinite gap has a weight of 0, and their product must be 0 too.
            for (int i = 0; i < count; i++) {
                float gap = largest - x[at + i];
                gaps[i] = gap < -LC_EXP_MIN ? gap : -LC_EXP_MIN;
            }
            total_gap += kernels->dot(weights, gaps, count);
        }
        double log_total = total >= 1 ? lc_log(total) : NAN;
        out[0] = (double)x[labels[row]] - largest - log_total;
        out[1] = log_total + total_gap / total;
    }
}
