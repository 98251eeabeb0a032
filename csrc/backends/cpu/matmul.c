// Matrix products: first the tokens are normalised and quantised, then workers claim pairs of a
// panel of weights and a range of tokens.
#include "backends/cpu/product.h"

typedef struct {
    const lc_task *task;
    lc_matrix x, norm, residual, weights[LC_MAX_RESULTS], outs[LC_MAX_RESULTS];
    const lc_type *types[LC_MAX_RESULTS];
    float *biases[LC_MAX_RESULTS];
    bool gated;
    lc_activation activation;
    // So few tokens that each worker prepares its own copy, which saves a barrier.
    bool private_input;
    // Scratch
    lc_multiplier multiplier;
    float *row, *sums[2];
} product;

static size_t set_up(product *p, const lc_task *task) {
    const double *params = task->node->call.params;
    *p = (product){
        .task = task,
        .x = lc_task_operand(task, LC_MATMUL_X),
        .norm = lc_task_operand(task, LC_MATMUL_NORM),
        .residual = lc_task_operand(task, LC_MATMUL_RESIDUAL),
        .gated = params[LC_MATMUL_GATED] != 0,
        .activation = params[LC_MATMUL_ACTIVATION],
    };
    p->private_input = p->x.rows <= 2;
    p->multiplier = (lc_multiplier){task->kernels, p->x.rows, .depth = p->x.cols};
    for (int i = 0; i < task->node->call.n_results + p->gated; i++) {
        p->weights[i] = lc_task_operand(task, LC_MATMUL_WEIGHTS + i);
        p->biases[i] = lc_task_operand(task, LC_MATMUL_BIASES + i).data;
        p->outs[i] = lc_task_result(task, p->gated ? 0 : i);
        p->types[i] = lc_type_find(p->weights[i].type);
        lc_multiplier_accept(&p->multiplier, p->types[i]);
    }

    lc_carver carver = {task->run->scratch, 0};
    lc_multiplier_carve(&p->multiplier, &carver, task->worker, p->private_input);
    p->row = lc_carve_own(&carver, task->worker, p->x.cols * sizeof(float));
    for (int i = 0; i < 2; i++) p->sums[i] = lc_carve_own(&carver, task->worker, LC_SUMS_SIZE);
    return carver.used;
}

size_t lc_cpu_matmul_scratch(const lc_task *task) {
    product p;
    return set_up(&p, task);
}

static void prepare_rows(const product *p, int64_t first, int64_t end) {
    for (int64_t t = first; t < lc_min(end, p->x.rows); t++) {
        const float *row = lc_row(p->x, t);
        if (p->norm.data)
            p->task->kernels->rms_norm(row, p->norm.data, p->x.cols,
                                       p->task->node->call.params[LC_MATMUL_EPSILON], p->row);
        lc_multiplier_set_row(&p->multiplier, t, p->norm.data ? p->row : row);
    }
}

static void prepare_input(const product *p) {
    if (p->private_input) {
        prepare_rows(p, 0, p->x.rows);
        return;
    }
    int64_t size = p->task->kernels->token_tile;
    for (int64_t tile; lc_task_claim(p->task, lc_ceil_div(p->x.rows, size), &tile);)
        prepare_rows(p, tile * size, (tile + 1) * size);
    lc_barrier(p->task->worker);
}

static lc_rows_view multiply(const product *p, int weight, int64_t panel, lc_row_range rows,
                             int width, float *into) {
    lc_rows_view sums = {into, LC_PANEL};
    lc_multiply_panel(&p->multiplier, p->types[weight], p->weights[weight].data, panel, rows, into);
    if (p->biases[weight])
        p->task->kernels->map((lc_mapping){LC_IDENTITY, LC_ADD}, sums, sums,
                              (lc_rows_view){p->biases[weight] + panel * LC_PANEL, 0}, rows.count,
                              width);
    return sums;
}

static void compute_item(const product *p, int result, int64_t panel, lc_row_range rows) {
    lc_matrix out = p->outs[result];
    int64_t column = panel * LC_PANEL;
    int width = lc_min(LC_PANEL, out.cols - column);
    lc_rows_view sums = multiply(p, result, panel, rows, width, p->sums[0]), second = sums;
    lc_mapping finish = {p->activation, LC_ALONE};
    if (p->gated) {
        finish.combination = LC_MUL;
        second = multiply(p, 1, panel, rows, width, p->sums[1]);
    } else if (p->residual.data) {
        finish.combination = LC_ADD;
        second = (lc_rows_view){lc_row(p->residual, rows.first) + column, out.cols};
    }
    p->task->kernels->map(finish, (lc_rows_view){lc_row(out, rows.first) + column, out.cols}, sums,
                          second, rows.count, width);
}

void lc_cpu_matmul(const lc_task *task) {
    product p;
    set_up(&p, task);
    prepare_input(&p);

    int64_t panels[LC_MAX_RESULTS], n_panels = 0;
    for (int i = 0; i < task->node->call.n_results; i++)
        n_panels += panels[i] = lc_ceil_div(p.weights[i].rows, LC_PANEL);
    int64_t n_tokens = p.x.rows, length = lc_range_length(task->kernels, n_tokens);
    for (int64_t item; lc_task_claim(task, lc_ceil_div(n_tokens, length) * n_panels, &item);) {
        int64_t first = item / n_panels * length, panel = item % n_panels;
        int result = 0;
        while (panel >= panels[result]) panel -= panels[result++];
        compute_item(&p, result, panel, (lc_row_range){first, lc_min(length, n_tokens - first)});
    }
}
