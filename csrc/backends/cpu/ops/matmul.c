// Matrix products: first the tokens are normalised and quantised, then workers claim pairs of a
// panel of weights and a range of tokens.
#include "backends/cpu/ops/multiplier.h"

typedef struct {
    const lc_task *task;
    lc_matrix x, norm, residual, weights[LC_MAX_RESULTS], outs[LC_MAX_RESULTS];
    const lc_type *types[LC_MAX_RESULTS];
    float *biases[LC_MAX_RESULTS];
    bool gated;
    lc_activation activation;
    // One tile of tokens would be prepared by one worker while the others wait, so each prepares
    // its own copy, which saves a barrier.
    bool private_input;
    // A work item is a range of tokens and a panel. Panels count through the results in turn.
    int64_t range_length, panels[LC_MAX_RESULTS], n_panels, n_items;
    // The members below are in scratch memory.
    lc_multiplier multiplier;
    float *row, *sums[2]; // one normalised token, and [token][LC_PANEL] for gate and up
} product;

static void describe(product *p, const lc_task *task) {
    const lc_matmul_op *op = &task->node->matmul;
    *p = (product){
        .task = task,
        .x = lc_task_operand(task, op->x),
        .norm = lc_task_operand(task, op->norm),
        .residual = lc_task_operand(task, op->residual),
        .gated = op->gated,
        .activation = op->activation,
    };
    p->private_input = p->x.rows <= task->kernels->token_tile;
    p->multiplier = (lc_multiplier){task->kernels, p->x.rows, .depth = p->x.cols};
    for (int i = 0; i < task->node->n_results + p->gated; i++) {
        p->weights[i] = lc_task_operand(task, op->weight[i]);
        p->biases[i] = lc_task_operand(task, op->bias[i]).data;
        p->outs[i] = lc_task_result(task, p->gated ? 0 : i);
        p->types[i] = lc_type_find(p->weights[i].type);
        lc_multiplier_accept(&p->multiplier, p->types[i]);
    }
    for (int i = 0; i < task->node->n_results; i++)
        p->n_panels += p->panels[i] = lc_ceil_div(p->weights[i].rows, LC_PANEL);
    p->range_length = lc_range_length(task->kernels, p->x.rows);
    p->n_items = lc_ceil_div(p->x.rows, p->range_length) * p->n_panels;
}

static size_t set_up(product *p, const lc_task *task) {
    describe(p, task);
    lc_bump bump = lc_task_scratch(task);
    lc_multiplier_alloc(&p->multiplier, &bump, task->worker, p->private_input);
    p->row = lc_bump_per_worker(&bump, task->worker, p->x.cols * sizeof(float));
    for (int i = 0; i < 2; i++) p->sums[i] = lc_bump_per_worker(&bump, task->worker, LC_SUMS_SIZE);
    return bump.used;
}

size_t lc_cpu_matmul_scratch(const lc_task *task) {
    product p;
    return set_up(&p, task);
}

static void prepare_rows(const product *p, int64_t first, int64_t end) {
    for (int64_t t = first; t < lc_min(end, p->x.rows); t++) {
        const float *row = lc_row(p->x, t);
        if (p->norm.data)
            p->task->kernels->rms_norm(row, p->norm.data, p->x.cols, p->task->node->matmul.epsilon,
                                       p->row);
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

// Identifies a panel by the result whose weight it is in, and its index there.
typedef struct {
    int result;
    int64_t panel;
} panel_ref;

static panel_ref panel_of_item(const product *p, int64_t item) {
    panel_ref at = {0, item < p->n_panels ? item : item % p->n_panels};
    while (at.panel >= p->panels[at.result]) at.panel -= p->panels[at.result++];
    return at;
}

static lc_panel panel_at(const product *p, panel_ref at) {
    return lc_panel_of(p->types[at.result], p->weights[at.result], at.panel);
}

// Returns the panel that this worker will start with in the next matmul, to prefetch it across the
// barrier; NULL if there is none.
static const void *next_products_panel(const product *p) {
    lc_task task = *p->task;
    const lc_graph *graph = task.run->graph;
    for (task.node++; task.node < graph->nodes + task.run->end_node; task.node++) {
        if (task.node->op != LC_OP_matmul || lc_task_result(&task, 0).rows == 0) continue;
        product next;
        describe(&next, &task);
        return panel_at(&next, panel_of_item(&next, lc_share_start(task.worker, task.worker->index,
                                                                   next.n_items)))
            .data;
    }
    return NULL;
}

static lc_rows_view multiply(const product *p, panel_ref at, const void *next, lc_row_range rows,
                             int width, float *into) {
    lc_rows_view sums = {into, LC_PANEL};
    lc_panel panel = panel_at(p, at);
    lc_multiply_panel(&p->multiplier, panel, next ? next : panel.data, rows, into);
    if (p->biases[at.result])
        p->task->kernels->map((lc_mapping){LC_IDENTITY, LC_ADD}, sums, sums,
                              (lc_rows_view){p->biases[at.result] + at.panel * LC_PANEL, 0},
                              rows.count, width);
    return sums;
}

// Computes one work item with its bias, activation, and gate or residual, while prefetching `next`.
static void compute_item(const product *p, int64_t item, const void *next) {
    panel_ref at = panel_of_item(p, item), up = {1, at.panel};
    int64_t first = item / p->n_panels * p->range_length, column = at.panel * LC_PANEL;
    lc_row_range rows = {first, lc_min(p->range_length, p->x.rows - first)};
    lc_matrix out = p->outs[at.result];
    int width = lc_min(LC_PANEL, out.cols - column);
    lc_rows_view sums =
        multiply(p, at, p->gated ? panel_at(p, up).data : next, rows, width, p->sums[0]);
    lc_rows_view second = sums;
    lc_mapping finish = {p->activation, LC_UNARY};
    if (p->gated) {
        finish.combination = LC_MUL;
        second = multiply(p, up, next, rows, width, p->sums[1]);
    } else if (p->residual.data) {
        finish.combination = LC_ADD;
        second = (lc_rows_view){lc_row(p->residual, first) + column, out.cols};
    }
    p->task->kernels->map(finish, (lc_rows_view){lc_row(out, first) + column, out.cols}, sums,
                          second, rows.count, width);
}

void lc_cpu_matmul(const lc_task *task) {
    product p;
    set_up(&p, task);
    prepare_input(&p);
    const void *next_op_panel = next_products_panel(&p);
    int64_t start = lc_share_start(task->worker, task->worker->index, p.n_items);
    int64_t end = lc_share_start(task->worker, task->worker->index + 1, p.n_items);
    for (int64_t item; lc_task_claim(task, p.n_items, &item);) {
        bool has_next = item >= start && item + 1 < end;
        compute_item(&p, item,
                     has_next ? panel_at(&p, panel_of_item(&p, item + 1)).data : next_op_panel);
    }
}
