// What the recurrent ops share with their gradients.
#pragma once

#include "backends/cpu/cpu.h"
#include "state/view.h"

// Copies the taps of the panel of channels from `first` to taps[n_taps][LC_PANEL].
void lc_read_taps(const lc_kernels *kernels, lc_matrix weight, int64_t first, float *taps);

// The operands and sizes of a delta_rule or a selective_scan.
typedef struct {
    const lc_kernels *kernels;
    lc_matrix x, steps, rates;
    const float *step_bias, *log_decay, *skip;
    bool is_delta_rule;
    int n_heads, n_key_heads, key_size, value_size;
} lc_recurrent_layer;

lc_recurrent_layer lc_recurrent_layer_of(const lc_task *task, const lc_recurrence_op *op);

// Where a head's inputs start in a row of x, which the two ops arrange differently.
typedef struct {
    int64_t queries, keys, values;
} lc_head_columns;

lc_head_columns lc_columns_of_head(const lc_recurrent_layer *layer, int head);

// One token's time step in one head, with the decay and the rate of lc_recurrence.
typedef struct {
    float step, decay, rate;
} lc_gates;

lc_gates lc_gates_of(const lc_recurrent_layer *layer, int64_t row, int head);

// The delta rule adds this to a key's squared length.
#define LC_KEY_EPSILON 1e-6f

// Returns some rows' keys or queries. The delta rule's are scaled to `length`, into `out`.
lc_rows_view lc_read_keys(const lc_recurrent_layer *layer, lc_range rows, int64_t column,
                          float length, float *out);

// Runs a recurrence of any width. Its state is in panels, each of which fits in the L1 cache.
void lc_recur_in_panels(const lc_kernels *kernels, lc_recurrence whole);
