// Choosing each token's experts.
#include "backends/cpu/cpu.h"

// Returns this worker's two rows of floats, each with an element for every expert.
static float *alloc_rows(const lc_task *task, lc_bump *bump) {
    int64_t n_experts = lc_task_operand(task, task->node->route.scores).cols;
    return lc_bump_per_worker(bump, task->worker, 2 * n_experts * sizeof(float));
}

size_t lc_cpu_route_scratch(const lc_task *task) {
    lc_bump bump = lc_task_scratch(task);
    alloc_rows(task, &bump);
    return bump.used;
}

// Picks one token's top experts by their priorities, and returns the sum of their weights. The
// highest comes first, and of two that tie, the one with the lower number.
static float choose(const lc_task *task, int64_t row, float *priorities, const float *weights) {
    const lc_route_op *op = &task->node->route;
    int64_t n_experts = lc_task_operand(task, op->scores).cols;
    int32_t *experts = (int32_t *)lc_task_result(task, 0).data + row * op->n_used;
    float *shares = lc_row(lc_task_result(task, 1), row), total = 0;
    for (int rank = 0; rank < op->n_used; rank++) {
        float highest = task->kernels->maximum(priorities, n_experts);
        int best = 0;
        while (best < n_experts - 1 && priorities[best] != highest) best++;
        experts[rank] = best;
        total += shares[rank] = weights[best];
        priorities[best] = -INFINITY;
    }
    return total;
}

// Returns what the token's shares are to be divided by, as does route_by_sigmoid.
static float route_by_softmax(const lc_task *task, int64_t row, float *weights) {
    lc_matrix scores = lc_task_operand(task, task->node->route.scores);
    float largest = task->kernels->maximum(lc_row(scores, row), scores.cols);
    float total =
        task->kernels->exponentials(lc_row(scores, row), scores.cols, largest, 1, weights);
    float chosen_total = choose(task, row, weights, weights);
    // The second term carries a NaN among the scores through to the result.
    return task->node->route.normalize ? chosen_total + total * 0 : total;
}

static float route_by_sigmoid(const lc_task *task, int64_t row, float *weights) {
    const lc_route_op *op = &task->node->route;
    lc_matrix scores = lc_task_operand(task, op->scores);
    float *x = lc_row(scores, row), *bias = lc_task_operand(task, op->bias).data;
    float *priorities = weights + scores.cols;
    lc_map_row(task->kernels, (lc_mapping){LC_SIGMOID, LC_UNARY}, weights, x, x, scores.cols);
    lc_map_row(task->kernels, (lc_mapping){LC_IDENTITY, bias ? LC_ADD : LC_UNARY}, priorities,
               weights, bias ? bias : weights, scores.cols);
    float chosen_total = choose(task, row, priorities, weights);
    float any_nan = task->kernels->dot(weights, weights, scores.cols) * 0;
    return (op->normalize ? chosen_total + op->epsilon : 1) + any_nan;
}

void lc_cpu_route(const lc_task *task) {
    lc_bump bump = lc_task_scratch(task);
    float *weights = alloc_rows(task, &bump);
    lc_matrix shares = lc_task_result(task, 1);
    for (int64_t row; lc_task_claim(task, shares.rows, &row);) {
        float divisor = task->node->op == LC_OP_route ? route_by_softmax(task, row, weights)
                                                      : route_by_sigmoid(task, row, weights);
        for (int rank = 0; rank < shares.cols; rank++) lc_row(shares, row)[rank] /= divisor;
    }
}
