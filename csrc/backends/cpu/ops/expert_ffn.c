// A whole mixture of gated experts, in one op.
#include "backends/cpu/ops/expert_rows.h"

enum { GATE, UP, DOWN, N_WEIGHTS };

typedef struct {
    const lc_task *task;
    const lc_expert_ffn_op *op;
    lc_matrix x, weights[N_WEIGHTS];
    const lc_type *types[N_WEIGHTS];
    lc_expert_rows rows;
    // With one token, each worker prepares its own copy of the inputs, and one row serves every
    // expert.
    bool one_token;
    // The members below are in scratch memory.
    float *normed, *sums[2];
    lc_multiplier inputs, hiddens;
    lc_matrix hidden, outputs; // a row for each sorted row
} mixture;

static size_t set_up(mixture *m, const lc_task *task) {
    const lc_expert_ffn_op *op = &task->node->expert_ffn;
    *m = (mixture){
        .task = task,
        .op = op,
        .x = lc_task_operand(task, op->x),
        .weights = {lc_task_operand(task, op->gate), lc_task_operand(task, op->up),
                    lc_task_operand(task, op->down)},
    };
    m->one_token = m->x.rows == 1;
    lc_bump bump = lc_task_scratch(task);
    lc_expert_rows_init(&m->rows, task, op->experts, m->weights[DOWN].rows / m->x.cols, &bump);
    int64_t n_rows = m->rows.n_rows, n_hidden = m->weights[DOWN].cols;
    m->inputs = (lc_multiplier){task->kernels, m->one_token ? 1 : n_rows, .depth = m->x.cols};
    m->hiddens = (lc_multiplier){task->kernels, n_rows, .depth = n_hidden};
    for (int i = 0; i < N_WEIGHTS; i++) {
        m->types[i] = lc_type_find(m->weights[i].type);
        lc_multiplier_accept(i == DOWN ? &m->hiddens : &m->inputs, m->types[i]);
    }

    const lc_worker *worker = task->worker;
    m->normed = lc_bump_per_worker(&bump, worker, m->x.cols * sizeof(float));
    for (int i = 0; i < 2; i++) m->sums[i] = lc_bump_per_worker(&bump, worker, LC_SUMS_SIZE);
    lc_multiplier_alloc(&m->inputs, &bump, worker, m->one_token);
    lc_multiplier_alloc(&m->hiddens, &bump, worker, m->one_token);
    m->hidden =
        (lc_matrix){lc_bump_alloc(&bump, n_rows * n_hidden * sizeof(float)), .cols = n_hidden};
    m->outputs =
        (lc_matrix){lc_bump_alloc(&bump, n_rows * m->x.cols * sizeof(float)), .cols = m->x.cols};
    return bump.used;
}

size_t lc_cpu_expert_ffn_scratch(const lc_task *task) {
    mixture m;
    return set_up(&m, task);
}

static const float *input_row(const mixture *m, int64_t token) {
    if (!m->op->norm) return lc_row(m->x, token);
    m->task->kernels->rms_norm(lc_row(m->x, token), lc_task_operand(m->task, m->op->norm).data,
                               m->x.cols, m->op->epsilon, m->normed);
    return m->normed;
}

static void prepare_inputs(const mixture *m) {
    if (m->one_token) {
        lc_multiplier_set_row(&m->inputs, 0, input_row(m, 0));
        return;
    }
    for (int64_t token; lc_task_claim(m->task, m->x.rows, &token);) {
        const float *row = input_row(m, token);
        for (int64_t i = token * m->rows.n_used; i < (token + 1) * m->rows.n_used; i++)
            lc_multiplier_set_row(&m->inputs, m->rows.sorted_rows[i], row);
    }
    lc_barrier(m->task->worker);
}

static void prepare_hidden(const mixture *m, int64_t choice) {
    int64_t row = m->rows.sorted_rows[choice];
    lc_multiplier_set_row(&m->hiddens, row, lc_row(m->hidden, row));
}

static void prepare_hiddens(const mixture *m) {
    if (m->one_token) {
        for (int64_t i = 0; i < m->rows.n_choices; i++) prepare_hidden(m, i);
        return;
    }
    for (int64_t i; lc_task_claim(m->task, m->rows.n_choices, &i);) prepare_hidden(m, i);
    lc_barrier(m->task->worker);
}

static lc_panel panel_at(const mixture *m, int weight, int64_t index) {
    return lc_panel_of(m->types[weight], m->weights[weight], index);
}

// Runs the gate and up projections with their activation, or else the down projection.
static void multiply(const mixture *m, bool down) {
    lc_matrix out = down ? m->outputs : m->hidden;
    for (lc_expert_item item; lc_expert_rows_claim(&m->rows, out.cols, &item);) {
        lc_expert_batch batch = item.batch;
        lc_panel weights_panel = panel_at(m, down ? DOWN : GATE, item.panel);
        const void *next = panel_at(m, down ? DOWN : GATE, item.next_panel).data;
        int64_t stride = LC_PANEL;
        if (down) {
            lc_multiply_panel(&m->hiddens, weights_panel, next, batch.rows, m->sums[0]);
        } else {
            lc_panel up = panel_at(m, UP, item.panel);
            lc_row_range rows = m->one_token ? (lc_row_range){0, 1} : batch.rows;
            // With NaN scores, one token may have chosen this expert twice.
            if (m->one_token) stride = 0;
            lc_multiply_panel(&m->inputs, weights_panel, up.data, rows, m->sums[0]);
            lc_multiply_panel(&m->inputs, up, next, rows, m->sums[1]);
        }
        m->task->kernels->map(
            down ? (lc_mapping){LC_IDENTITY, LC_UNARY} : (lc_mapping){m->op->activation, LC_MUL},
            (lc_rows_view){lc_row(out, batch.rows.first) + item.column, out.cols},
            (lc_rows_view){m->sums[0] + item.lane, stride},
            (lc_rows_view){m->sums[1] + item.lane, stride}, batch.rows.count, item.count);
    }
    lc_barrier(m->task->worker);
}

// Sums a token's experts' outputs, weighted by their shares, and adds the residual.
static void mix(const mixture *m, int64_t token) {
    const lc_task *task = m->task;
    const float *shares = lc_task_operand(task, m->op->shares).data;
    float *out = memset(lc_row(lc_task_result(task, 0), token), 0, m->x.cols * sizeof(float));
    for (int64_t i = token * m->rows.n_used; i < (token + 1) * m->rows.n_used; i++)
        task->kernels->axpby(out, 1, lc_row(m->outputs, m->rows.sorted_rows[i]), shares[i],
                             m->x.cols);
    if (m->op->residual)
        lc_map_row(task->kernels, (lc_mapping){LC_IDENTITY, LC_ADD}, out,
                   lc_row(lc_task_operand(task, m->op->residual), token), out, m->x.cols);
}

void lc_cpu_expert_ffn(const lc_task *task) {
    mixture m;
    set_up(&m, task);
    lc_expert_rows_sort(&m.rows);
    prepare_inputs(&m);
    multiply(&m, false);
    prepare_hiddens(&m);
    multiply(&m, true);
    for (int64_t token; lc_task_claim(task, m.x.rows, &token);) mix(&m, token);
}
