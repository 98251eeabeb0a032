// Tokens times panels of weights: what the drivers of matrix products are made of.
#pragma once

#include "backends/cpu/cpu.h"

// Rows of `depth` activations in the forms that the kernels read, and one worker's memory for
// multiplying them.
typedef struct {
    const lc_kernels *kernels;
    int64_t n_rows, depth;
    bool any_codes, any_floats, any_opaque;
    lc_activations *codes;
    float *floats;
    void *unpacked;
    uint8_t *wide;
} lc_multiplier;

// Readies it for weights of this type too. Call it before lc_multiplier_carve.
void lc_multiplier_accept(lc_multiplier *m, const lc_type *type);
// If `private_rows`, each worker has a copy of the rows to fill in.
void lc_multiplier_carve(lc_multiplier *m, lc_carver *carver, const lc_worker *worker,
                         bool private_rows);
// Stores one row of activations, in each form that is needed.
void lc_multiplier_set_row(const lc_multiplier *m, int64_t index, const float *row);

// Some of the rows: at most LC_TOKEN_PANEL, starting at a whole tile.
typedef struct {
    int64_t first;
    int count;
} lc_row_range;

// How many rows each range should have, to cut `n_rows` evenly.
int lc_range_length(const lc_kernels *kernels, int64_t n_rows);

enum { LC_SUMS_SIZE = LC_TOKEN_PANEL * LC_PANEL * sizeof(float) };

// One panel of a packed weight.
typedef struct {
    const lc_type *type;
    const uint8_t *data;
} lc_panel;

static inline lc_panel lc_panel_of(const lc_type *type, lc_matrix weight, int64_t index) {
    return (lc_panel){type, (const uint8_t *)weight.data +
                                index * LC_PANEL * lc_row_bytes(type->format, weight.cols)};
}

// sums[t][r] = row r of the panel times the range's row t, with sums[] LC_PANEL wide. Meanwhile
// it fetches the panel at `next`, which this worker is likely to multiply next, where that helps.
void lc_multiply_panel(const lc_multiplier *m, lc_panel panel, const void *next, lc_row_range rows,
                       float *sums);
