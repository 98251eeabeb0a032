// A mixture of experts. Each of a token's choices gets a slot, and slots are sorted by expert, so
// that an expert's weights are read once and meet all of its tokens in one product.
#include "backends/cpu/multiplier.h"

typedef struct {
    int64_t slot;
    int expert;
    float share;
} choice;

// Slots of one expert.
typedef struct {
    int expert;
    lc_row_range slots;
} group;

enum { GATE, UP, DOWN, N_WEIGHTS };

typedef struct {
    const lc_task *task;
    lc_matrix x, scores, weights[N_WEIGHTS];
    const lc_type *types[N_WEIGHTS];
    int n_experts, n_used;
    int64_t n_choices;
    // Scratch
    choice *choices;
    group *groups;
    int64_t *n_groups, *next_slots;
    float *odds, *sums[2];
    lc_multiplier inputs, hiddens;
    lc_matrix hidden, outputs; // a row for each slot
} mixture;

static size_t set_up(mixture *m, const lc_task *task) {
    *m = (mixture){task, lc_task_operand(task, LC_EXPERTS_X),
                   .scores = lc_task_operand(task, LC_EXPERTS_SCORES)};
    m->n_experts = m->scores.cols;
    m->n_used = task->node->call.params[LC_EXPERTS_USED];
    m->n_choices = m->x.rows * m->n_used;
    // Each expert's slots start at a whole tile.
    int64_t n_chosen = lc_min(m->n_experts, m->n_choices);
    int64_t n_slots = m->n_choices + n_chosen * (task->kernels->token_tile - 1);
    int64_t n_hidden = lc_task_operand(task, LC_EXPERTS_DOWN).cols;
    m->inputs = (lc_multiplier){task->kernels, n_slots, .depth = m->x.cols};
    m->hiddens = (lc_multiplier){task->kernels, n_slots, .depth = n_hidden};
    for (int i = 0; i < N_WEIGHTS; i++) {
        m->weights[i] = lc_task_operand(task, LC_EXPERTS_GATE + i);
        m->types[i] = lc_type_find(m->weights[i].type);
        lc_multiplier_accept(i == DOWN ? &m->hiddens : &m->inputs, m->types[i]);
    }

    lc_carver carver = {task->run->scratch, 0};
    m->choices = lc_carve(&carver, m->n_choices * sizeof(choice));
    m->groups = lc_carve(&carver, (n_chosen + m->n_choices / LC_TOKEN_PANEL) * sizeof(group));
    m->n_groups = lc_carve(&carver, sizeof(int64_t));
    m->next_slots = lc_carve(&carver, m->n_experts * sizeof(int64_t));
    m->odds = lc_carve(&carver, m->n_experts * sizeof(float));
    for (int i = 0; i < 2; i++) m->sums[i] = lc_carve_own(&carver, task->worker, LC_SUMS_SIZE);
    lc_multiplier_carve(&m->inputs, &carver, task->worker, false);
    lc_multiplier_carve(&m->hiddens, &carver, task->worker, false);
    m->hidden =
        (lc_matrix){lc_carve(&carver, n_slots * n_hidden * sizeof(float)), .cols = n_hidden};
    m->outputs =
        (lc_matrix){lc_carve(&carver, n_slots * m->x.cols * sizeof(float)), .cols = m->x.cols};
    return carver.used;
}

size_t lc_cpu_experts_scratch(const lc_task *task) {
    mixture m;
    return set_up(&m, task);
}

// The likeliest first, and of two that tie, the one with the lower number.
static void choose(const mixture *m, const float *scores, choice *choices) {
    const lc_kernels *kernels = m->task->kernels;
    float largest = kernels->maximum(scores, m->n_experts), chosen_total = 0;
    float total = kernels->exponentials(scores, m->n_experts, largest, 1, m->odds);
    for (int rank = 0; rank < m->n_used; rank++) {
        int best = 0;
        for (int e = 1; e < m->n_experts; e++)
            if (m->odds[e] > m->odds[best]) best = e;
        choices[rank] = (choice){.expert = best, .share = m->odds[best]};
        chosen_total += m->odds[best];
        m->odds[best] = -1;
    }
    // The second term carries a NaN among the scores through to the result.
    if (m->task->node->call.params[LC_EXPERTS_RENORMALISED]) total = chosen_total + total * 0;
    for (int rank = 0; rank < m->n_used; rank++) choices[rank].share /= total;
}

static void route(const mixture *m) {
    const lc_kernels *kernels = m->task->kernels;
    for (int64_t t = 0; t < m->x.rows; t++)
        choose(m, lc_row(m->scores, t), m->choices + t * m->n_used);
    memset(m->next_slots, 0, m->n_experts * sizeof(int64_t));
    for (int64_t i = 0; i < m->n_choices; i++) m->next_slots[m->choices[i].expert]++;
    int64_t first = *m->n_groups = 0;
    for (int e = 0; e < m->n_experts; e++) {
        int64_t count = m->next_slots[e], length = count ? lc_range_length(kernels, count) : 0;
        for (int64_t at = 0; at < count; at += length)
            m->groups[(*m->n_groups)++] = (group){e, {first + at, lc_min(length, count - at)}};
        m->next_slots[e] = first;
        first += lc_round_up(count, kernels->token_tile);
    }
    for (int64_t i = 0; i < m->n_choices; i++)
        m->choices[i].slot = m->next_slots[m->choices[i].expert]++;
}

static void prepare(const mixture *m, bool down) {
    for (int64_t i; lc_task_claim(m->task, m->n_choices, &i);) {
        int64_t slot = m->choices[i].slot;
        if (down) lc_multiplier_set_row(&m->hiddens, slot, lc_row(m->hidden, slot));
        else lc_multiplier_set_row(&m->inputs, slot, lc_row(m->x, i / m->n_used));
    }
    lc_barrier(m->task->worker);
}

// An expert's rows need not start or end where a panel does.
static int64_t panels_of_expert(lc_matrix out) {
    return lc_ceil_div(out.cols, LC_PANEL) + (out.cols % LC_PANEL != 0);
}

static int64_t panel_of_item(const mixture *m, lc_matrix out, int64_t item) {
    int64_t count = panels_of_expert(out), last = (m->n_experts * out.cols - 1) / LC_PANEL;
    int expert = m->groups[lc_min(item / count, *m->n_groups - 1)].expert;
    return lc_min(expert * out.cols / LC_PANEL + item % count, last + 1);
}

static lc_panel panel_at(const mixture *m, int weight, int64_t index) {
    return lc_panel_of(m->types[weight], m->weights[weight], index);
}

static void multiply(const mixture *m, bool down) {
    lc_matrix out = down ? m->outputs : m->hidden;
    for (int64_t item; lc_task_claim(m->task, *m->n_groups * panels_of_expert(out), &item);) {
        group g = m->groups[item / panels_of_expert(out)];
        int64_t start = g.expert * out.cols, panel = panel_of_item(m, out, item);
        int64_t first = lc_max(start, panel * LC_PANEL);
        int64_t width = lc_min(start + out.cols, (panel + 1) * LC_PANEL) - first;
        if (width <= 0) continue;
        lc_panel own = panel_at(m, down ? DOWN : GATE, panel);
        const void *next = panel_at(m, down ? DOWN : GATE, panel_of_item(m, out, item + 1)).data;
        if (down) {
            lc_multiply_panel(&m->hiddens, own, next, g.slots, m->sums[0]);
        } else {
            lc_panel up = panel_at(m, UP, panel);
            lc_multiply_panel(&m->inputs, own, up.data, g.slots, m->sums[0]);
            lc_multiply_panel(&m->inputs, up, next, g.slots, m->sums[1]);
        }
        m->task->kernels->map(
            down ? (lc_mapping){LC_IDENTITY, LC_ALONE} : (lc_mapping){LC_SILU, LC_MUL},
            (lc_rows_view){lc_row(out, g.slots.first) + (first - start), out.cols},
            (lc_rows_view){m->sums[0] + first % LC_PANEL, LC_PANEL},
            (lc_rows_view){m->sums[1] + first % LC_PANEL, LC_PANEL}, g.slots.count, width);
    }
    lc_barrier(m->task->worker);
}

void lc_cpu_experts(const lc_task *task) {
    mixture m;
    set_up(&m, task);
    if (task->worker->index == 0) route(&m);
    lc_barrier(task->worker);
    for (int down = 0; down < 2; down++) {
        prepare(&m, down);
        multiply(&m, down);
    }
    lc_matrix out = lc_task_result(task, 0);
    for (int64_t t; lc_task_claim(task, out.rows, &t);) {
        memset(lc_row(out, t), 0, out.cols * sizeof(float));
        for (choice *c = m.choices + t * m.n_used; c < m.choices + (t + 1) * m.n_used; c++)
            task->kernels->blend(lc_row(out, t), 1, lc_row(m.outputs, c->slot), c->share, out.cols);
    }
}
