// Sorting tokens by expert, so that an expert's weights are read once and meet all of its tokens in
// one product. Each choice, which is a token and one of its experts, gets a sorted row.
#pragma once

#include "backends/cpu/ops/multiplier.h"

// Sorted rows that go to one expert.
typedef struct {
    int expert;
    lc_row_range rows;
} lc_expert_batch;

typedef struct {
    const lc_task *task;
    const int32_t *experts; // [token][n_used]: the expert of each choice
    int n_experts, n_used;
    int64_t n_choices, n_batches;
    int64_t n_rows; // the most sorted rows, since each expert's start at a whole tile
    // Scratch. Each worker sorts for itself, which takes less time than a barrier.
    int64_t *sorted_rows, *next_rows; // [n_choices] and [n_experts]
    lc_expert_batch *batches;
} lc_expert_rows;

// Fills in the sizes, given the operand that has the choices, and allocates the scratch.
void lc_expert_rows_init(lc_expert_rows *rows, const lc_task *task, int experts, int n_experts,
                         lc_bump *bump);
// Gives each choice its row by a counting sort on the expert, and cuts the rows into batches.
void lc_expert_rows_sort(lc_expert_rows *rows);

// A work item: a batch, and one panel of its expert's matrix, in a stack of matrices.
typedef struct {
    lc_expert_batch batch;
    int64_t panel, next_panel; // the latter is the next item's, to prefetch
    // The panel's rows from `lane` give `count` of the expert's outputs, from `column`.
    int64_t lane, column, count;
} lc_expert_item;

// Claims the next item of a stack whose matrices have `width` outputs each.
bool lc_expert_rows_claim(const lc_expert_rows *rows, int64_t width, lc_expert_item *item);
