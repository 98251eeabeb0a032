// A mixture of experts. Each choice, which is a token and one of its experts, gets a row, and those
// rows are sorted by expert, so that an expert's weights are read once and meet all of its tokens
// in one product.
#include "backends/cpu/ops/multiplier.h"

// Sorted rows that go to one expert.
typedef struct {
    int expert;
    lc_row_range rows;
} expert_batch;

enum { GATE, UP, DOWN, N_WEIGHTS };

typedef struct {
    const lc_task *task;
    const lc_expert_ffn_op *op;
    lc_matrix x, weights[N_WEIGHTS];
    const lc_type *types[N_WEIGHTS];
    const int32_t *experts; // [token][n_used]: the expert of each choice
    int n_experts, n_used;
    int64_t n_choices, n_batches;
    // With one token, each worker prepares its own copy of the inputs, and one row serves every
    // expert.
    bool one_token;
    // Scratch. Each worker sorts for itself, which takes less time than a barrier.
    int64_t *sorted_rows, *next_rows; // [n_choices] and [n_experts]
    expert_batch *batches;
    float *normed, *sums[2];
    lc_multiplier inputs, hiddens;
    lc_matrix hidden, outputs; // a row for each sorted row
} mixture;

static size_t set_up(mixture *m, const lc_task *task) {
    const lc_expert_ffn_op *op = &task->node->expert_ffn;
    lc_matrix experts = lc_task_operand(task, op->experts);
    *m = (mixture){
        .task = task,
        .op = op,
        .x = lc_task_operand(task, op->x),
        .weights = {lc_task_operand(task, op->gate), lc_task_operand(task, op->up),
                    lc_task_operand(task, op->down)},
        .experts = experts.data,
        .n_used = experts.cols,
        .n_choices = experts.rows * experts.cols,
        .one_token = experts.rows == 1,
    };
    m->n_experts = m->weights[DOWN].rows / m->x.cols;
    // Each expert's rows start at a whole tile.
    int64_t n_chosen = lc_min(m->n_experts, m->n_choices);
    int64_t n_rows = m->n_choices + n_chosen * (task->kernels->token_tile - 1);
    int64_t n_hidden = m->weights[DOWN].cols;
    m->inputs = (lc_multiplier){task->kernels, m->one_token ? 1 : n_rows, .depth = m->x.cols};
    m->hiddens = (lc_multiplier){task->kernels, n_rows, .depth = n_hidden};
    for (int i = 0; i < N_WEIGHTS; i++) {
        m->types[i] = lc_type_find(m->weights[i].type);
        lc_multiplier_accept(i == DOWN ? &m->hiddens : &m->inputs, m->types[i]);
    }

    lc_bump bump = lc_task_scratch(task);
    const lc_worker *worker = task->worker;
    m->sorted_rows = lc_bump_per_worker(&bump, worker, m->n_choices * sizeof(int64_t));
    m->next_rows = lc_bump_per_worker(&bump, worker, m->n_experts * sizeof(int64_t));
    m->batches = lc_bump_per_worker(&bump, worker, m->n_choices * sizeof(expert_batch));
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

static int expert_of(const mixture *m, int64_t choice) {
    return lc_task_index_fits(m->task, m->experts[choice], m->n_experts) ? m->experts[choice] : 0;
}

// Gives each choice its row by a counting sort on the expert, and cuts the rows into batches.
static void sort_choices(mixture *m) {
    const lc_kernels *kernels = m->task->kernels;
    memset(m->next_rows, 0, m->n_experts * sizeof(int64_t));
    for (int64_t i = 0; i < m->n_choices; i++) m->next_rows[expert_of(m, i)]++;
    for (int64_t e = 0, first = 0; e < m->n_experts; e++) {
        int64_t count = m->next_rows[e];
        if (count == 0) continue;
        int64_t length = lc_range_length(kernels, count);
        for (int64_t at = 0; at < count; at += length)
            m->batches[m->n_batches++] =
                (expert_batch){e, {first + at, lc_min(length, count - at)}};
        m->next_rows[e] = first;
        first += lc_round_up(count, kernels->token_tile);
    }
    for (int64_t i = 0; i < m->n_choices; i++) m->sorted_rows[i] = m->next_rows[expert_of(m, i)]++;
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
        for (int64_t i = token * m->n_used; i < (token + 1) * m->n_used; i++)
            lc_multiplier_set_row(&m->inputs, m->sorted_rows[i], row);
    }
    lc_barrier(m->task->worker);
}

static void prepare_hidden(const mixture *m, int64_t choice) {
    int64_t row = m->sorted_rows[choice];
    lc_multiplier_set_row(&m->hiddens, row, lc_row(m->hidden, row));
}

static void prepare_hiddens(const mixture *m) {
    if (m->one_token) {
        for (int64_t i = 0; i < m->n_choices; i++) prepare_hidden(m, i);
        return;
    }
    for (int64_t i; lc_task_claim(m->task, m->n_choices, &i);) prepare_hidden(m, i);
    lc_barrier(m->task->worker);
}

// Returns the work items for one expert's weight. Its rows need not start or end where a panel
// does, so there may be one panel more.
static int64_t panels_of_expert(lc_matrix out) {
    return lc_ceil_div(out.cols, LC_PANEL) + (out.cols % LC_PANEL != 0);
}

static int64_t panel_of_item(const mixture *m, lc_matrix out, int64_t item) {
    int64_t count = panels_of_expert(out), last = (m->n_experts * out.cols - 1) / LC_PANEL;
    int expert = m->batches[lc_min(item / count, m->n_batches - 1)].expert;
    return lc_min(expert * out.cols / LC_PANEL + item % count, last + 1);
}

static lc_panel panel_at(const mixture *m, int weight, int64_t index) {
    return lc_panel_of(m->types[weight], m->weights[weight], index);
}

// Runs the gate and up projections with their activation, or else the down projection.
static void multiply(const mixture *m, bool down) {
    lc_matrix out = down ? m->outputs : m->hidden;
    for (int64_t item; lc_task_claim(m->task, m->n_batches * panels_of_expert(out), &item);) {
        expert_batch batch = m->batches[item / panels_of_expert(out)];
        int64_t start = batch.expert * out.cols, panel = panel_of_item(m, out, item);
        int64_t first = lc_max(start, panel * LC_PANEL);
        int64_t width = lc_min(start + out.cols, (panel + 1) * LC_PANEL) - first;
        if (width <= 0) continue;
        lc_panel weights_panel = panel_at(m, down ? DOWN : GATE, panel);
        const void *next = panel_at(m, down ? DOWN : GATE, panel_of_item(m, out, item + 1)).data;
        int64_t stride = LC_PANEL;
        if (down) {
            lc_multiply_panel(&m->hiddens, weights_panel, next, batch.rows, m->sums[0]);
        } else {
            lc_panel up = panel_at(m, UP, panel);
            lc_row_range rows = m->one_token ? (lc_row_range){0, 1} : batch.rows;
            // With NaN scores, one token may have chosen this expert twice.
            if (m->one_token) stride = 0;
            lc_multiply_panel(&m->inputs, weights_panel, up.data, rows, m->sums[0]);
            lc_multiply_panel(&m->inputs, up, next, rows, m->sums[1]);
        }
        m->task->kernels->map(
            down ? (lc_mapping){LC_IDENTITY, LC_UNARY} : (lc_mapping){m->op->activation, LC_MUL},
            (lc_rows_view){lc_row(out, batch.rows.first) + (first - start), out.cols},
            (lc_rows_view){m->sums[0] + first % LC_PANEL, stride},
            (lc_rows_view){m->sums[1] + first % LC_PANEL, stride}, batch.rows.count, width);
    }
    lc_barrier(m->task->worker);
}

// Sums a token's experts' outputs, weighted by their shares, and adds the residual.
static void mix(const mixture *m, int64_t token) {
    const lc_task *task = m->task;
    const float *shares = lc_task_operand(task, m->op->shares).data;
    float *out = memset(lc_row(lc_task_result(task, 0), token), 0, m->x.cols * sizeof(float));
    for (int64_t i = token * m->n_used; i < (token + 1) * m->n_used; i++)
        task->kernels->axpby(out, 1, lc_row(m->outputs, m->sorted_rows[i]), shares[i], m->x.cols);
    if (m->op->residual)
        lc_map_row(task->kernels, (lc_mapping){LC_IDENTITY, LC_ADD}, out,
                   lc_row(lc_task_operand(task, m->op->residual), token), out, m->x.cols);
}

void lc_cpu_expert_ffn(const lc_task *task) {
    mixture m;
    set_up(&m, task);
    sort_choices(&m);
    prepare_inputs(&m);
    multiply(&m, false);
    prepare_hiddens(&m);
    multiply(&m, true);
    for (int64_t token; lc_task_claim(task, m.x.rows, &token);) mix(&m, token);
}
