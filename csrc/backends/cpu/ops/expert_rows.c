#include "backends/cpu/ops/expert_rows.h"

void lc_expert_rows_init(lc_expert_rows *rows, const lc_task *task, int experts, int n_experts,
                         lc_bump *bump) {
    lc_matrix chosen = lc_task_operand(task, experts);
    int64_t n_choices = chosen.rows * chosen.cols;
    *rows = (lc_expert_rows){
        .task = task,
        .experts = chosen.data,
        .n_experts = n_experts,
        .n_used = chosen.cols,
        .n_choices = n_choices,
        .n_rows = n_choices + lc_min(n_experts, n_choices) * (task->kernels->token_tile - 1),
    };
    rows->sorted_rows = lc_bump_per_worker(bump, task->worker, n_choices * sizeof(int64_t));
    rows->next_rows = lc_bump_per_worker(bump, task->worker, n_experts * sizeof(int64_t));
    rows->batches = lc_bump_per_worker(bump, task->worker, n_choices * sizeof(lc_expert_batch));
}

static int expert_of(const lc_expert_rows *rows, int64_t choice) {
    int32_t expert = rows->experts[choice];
    return lc_task_index_fits(rows->task, expert, rows->n_experts) ? expert : 0;
}

void lc_expert_rows_sort(lc_expert_rows *rows) {
    const lc_kernels *kernels = rows->task->kernels;
    memset(rows->next_rows, 0, rows->n_experts * sizeof(int64_t));
    for (int64_t i = 0; i < rows->n_choices; i++) rows->next_rows[expert_of(rows, i)]++;
    for (int64_t e = 0, first = 0; e < rows->n_experts; e++) {
        int64_t count = rows->next_rows[e];
        if (count == 0) continue;
        int64_t length = lc_range_length(kernels, count);
        for (int64_t at = 0; at < count; at += length)
            rows->batches[rows->n_batches++] =
                (lc_expert_batch){e, {first + at, lc_min(length, count - at)}};
        rows->next_rows[e] = first;
        first += lc_round_up(count, kernels->token_tile);
    }
    for (int64_t i = 0; i < rows->n_choices; i++)
        rows->sorted_rows[i] = rows->next_rows[expert_of(rows, i)]++;
}

// An expert's matrix need not start or end where a panel does, so it may have one panel more.
static int64_t panels_of_expert(int64_t width) {
    return lc_ceil_div(width, LC_PANEL) + (width % LC_PANEL != 0);
}

static int64_t panel_of_item(const lc_expert_rows *rows, int64_t width, int64_t item) {
    int64_t count = panels_of_expert(width), last = (rows->n_experts * width - 1) / LC_PANEL;
    int expert = rows->batches[lc_min(item / count, rows->n_batches - 1)].expert;
    return lc_min(expert * width / LC_PANEL + item % count, last + 1);
}

bool lc_expert_rows_claim(const lc_expert_rows *rows, int64_t width, lc_expert_item *item) {
    int64_t n_panels = panels_of_expert(width);
    for (int64_t index; lc_task_claim(rows->task, rows->n_batches * n_panels, &index);) {
        lc_expert_batch batch = rows->batches[index / n_panels];
        int64_t start = batch.expert * width, panel = panel_of_item(rows, width, index);
        int64_t first = lc_max(start, panel * LC_PANEL);
        *item = (lc_expert_item){
            .batch = batch,
            .panel = panel,
            .next_panel = panel_of_item(rows, width, index + 1),
            .lane = first % LC_PANEL,
            .column = first - start,
            .count = lc_min(start + width, (panel + 1) * LC_PANEL) - first,
        };
        if (item->count > 0) return true;
    }
    return false;
}
