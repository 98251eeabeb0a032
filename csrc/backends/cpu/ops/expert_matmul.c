// The steps of a mixture of experts, as ops of their own. expert_ffn.c fuses the usual ones.
#include "backends/cpu/ops/expert_rows.h"

typedef struct {
    lc_matrix x, weight;
    const lc_type *type;
    lc_expert_rows rows;
    // With one token, each worker prepares its own copy of the inputs, which saves a barrier.
    bool private_input;
    // The members below are in scratch memory.
    lc_multiplier multiplier;
    int64_t *choices; // the choice that each sorted row is
    float *sums;
} product;

static size_t set_up(product *p, const lc_task *task) {
    const lc_expert_matmul_op *op = &task->node->expert_matmul;
    *p = (product){.x = lc_task_operand(task, op->x), .weight = lc_task_operand(task, op->weight)};
    p->type = lc_type_find(p->weight.type);
    p->private_input = p->x.rows == 1;
    lc_bump bump = lc_task_scratch(task);
    lc_expert_rows_init(&p->rows, task, op->experts, p->weight.rows / op->width, &bump);
    p->multiplier = (lc_multiplier){task->kernels, p->rows.n_rows, .depth = p->weight.cols};
    lc_multiplier_accept(&p->multiplier, p->type);
    lc_multiplier_alloc(&p->multiplier, &bump, task->worker, p->private_input);
    p->choices = lc_bump_per_worker(&bump, task->worker, p->rows.n_rows * sizeof(int64_t));
    p->sums = lc_bump_per_worker(&bump, task->worker, LC_SUMS_SIZE);
    return bump.used;
}

size_t lc_cpu_expert_matmul_scratch(const lc_task *task) {
    product p;
    return set_up(&p, task);
}

static void prepare_token(const product *p, int64_t token) {
    int64_t stride = p->x.cols == p->weight.cols ? 0 : p->weight.cols;
    for (int rank = 0; rank < p->rows.n_used; rank++)
        lc_multiplier_set_row(&p->multiplier, p->rows.sorted_rows[token * p->rows.n_used + rank],
                              lc_row(p->x, token) + rank * stride);
}

void lc_cpu_expert_matmul(const lc_task *task) {
    const lc_expert_matmul_op *op = &task->node->expert_matmul;
    product p;
    set_up(&p, task);
    lc_expert_rows_sort(&p.rows);
    for (int64_t i = 0; i < p.rows.n_choices; i++) p.choices[p.rows.sorted_rows[i]] = i;
    if (p.private_input) {
        prepare_token(&p, 0);
    } else {
        for (int64_t token; lc_task_claim(task, p.x.rows, &token);) prepare_token(&p, token);
        lc_barrier(task->worker);
    }
    float *out = lc_task_result(task, 0).data, *biases = lc_task_operand(task, op->bias).data;
    const float *scales = lc_task_operand(task, op->scales).data;
    lc_mapping finish = {LC_IDENTITY, biases ? LC_ADD : LC_UNARY};
    for (lc_expert_item item; lc_expert_rows_claim(&p.rows, op->width, &item);) {
        lc_multiply_panel(&p.multiplier, lc_panel_of(p.type, p.weight, item.panel),
                          lc_panel_of(p.type, p.weight, item.next_panel).data, item.batch.rows,
                          p.sums);
        for (int row = 0; row < item.batch.rows.count; row++) {
            float *sums = p.sums + row * LC_PANEL + item.lane;
            for (int i = 0; scales && i < item.count; i++) sums[i] *= scales[item.batch.expert];
            lc_map_row(task->kernels, finish,
                       out + p.choices[item.batch.rows.first + row] * op->width + item.column, sums,
                       biases ? biases + item.panel * LC_PANEL + item.lane : sums, item.count);
        }
    }
}

void lc_cpu_mix_experts(const lc_task *task) {
    const lc_mix_experts_op *op = &task->node->mix_experts;
    lc_matrix x = lc_task_operand(task, op->x), shares = lc_task_operand(task, op->shares);
    lc_matrix scales = lc_task_operand(task, op->scales), result = lc_task_result(task, 0);
    const int32_t *experts = lc_task_operand(task, op->experts).data;
    for_claimed_rows (row) {
        float *out = memset(lc_row(result, row), 0, result.cols * sizeof(float));
        for (int rank = 0; rank < shares.cols; rank++) {
            float share = lc_row(shares, row)[rank];
            int32_t expert = experts[row * shares.cols + rank];
            if (op->scales && lc_task_index_fits(task, expert, scales.cols))
                share *= lc_row(scales, 0)[expert];
            task->kernels->axpby(out, 1, lc_row(x, row) + rank * result.cols, share, result.cols);
        }
    }
}
