// Choosing each token's experts.
#include "backends/cpu/cpu.h"

static float *alloc_exp_scores(const lc_task *task, lc_bump *bump) {
    int64_t n_experts = lc_task_operand(task, task->node->route.scores).cols;
    return lc_bump_per_worker(bump, task->worker, n_experts * sizeof(float));
}

size_t lc_cpu_route_scratch(const lc_task *task) {
    lc_bump bump = lc_task_scratch(task);
    alloc_exp_scores(task, &bump);
    return bump.used;
}

// Picks one token's top experts. The likeliest comes first, and of two that tie, the one with the
// lower number.
static void route_token(const lc_task *task, int64_t row, float *exp_scores) {
    const lc_route_op *op = &task->node->route;
    lc_matrix scores = lc_task_operand(task, op->scores);
    int32_t *experts = (int32_t *)lc_task_result(task, 0).data + row * op->n_used;
    float *shares = lc_row(lc_task_result(task, 1), row);
    float largest = task->kernels->maximum(lc_row(scores, row), scores.cols), chosen_total = 0;
    float total =
        task->kernels->exponentials(lc_row(scores, row), scores.cols, largest, 1, exp_scores);
    for (int rank = 0; rank < op->n_used; rank++) {
        int best = 0;
        for (int e = 1; e < scores.cols; e++)
            if (exp_scores[e] > exp_scores[best]) best = e;
        experts[rank] = best;
        chosen_total += shares[rank] = exp_scores[best];
        exp_scores[best] = -1;
    }
    // The second term carries a NaN among the scores through to the result.
    if (op->normalize) total = chosen_total + total * 0;
    for (int rank = 0; rank < op->n_used; rank++) shares[rank] /= total;
}

void lc_cpu_route(const lc_task *task) {
    lc_bump bump = lc_task_scratch(task);
    float *exp_scores = alloc_exp_scores(task, &bump);
    for (int64_t row; lc_task_claim(task, lc_task_result(task, 0).rows, &row);)
        route_token(task, row, exp_scores);
}
