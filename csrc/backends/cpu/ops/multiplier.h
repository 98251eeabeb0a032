// Multiplying tokens by panels of weights, for the drivers of matmul and expert_ffn.
#pragma once

#include "backends/cpu/cpu.h"

// Rows of `depth` activations in the forms that the kernels read, and one worker's memory for
// multiplying them.
typedef struct {
    const lc_kernels *kernels;
    int64_t n_rows, depth;
    bool any_codes, any_floats, any_opaque; // the kinds of weights that it will multiply by
    lc_q8_block *codes;                     // the rows quantised, as lc_code_product takes them
    float *floats;                          // [column / LC_FLOAT_DEPTH][n_rows][LC_FLOAT_DEPTH]
    void *unpacked;                         // the scratch of multiply_codes
    uint8_t *wide;                          // one opaque panel, decoded
} lc_multiplier;

// Declares a type of weight that will be multiplied. Call it before lc_multiplier_alloc.
void lc_multiplier_accept(lc_multiplier *m, const lc_type *type);
// Allocates the multiplier's memory. If `private_rows`, each worker has its own copy of the rows to
// fill in.
void lc_multiplier_alloc(lc_multiplier *m, lc_bump *bump, const lc_worker *worker,
                         bool private_rows);
// Stores one row of activations, in each form that is needed.
void lc_multiplier_set_row(const lc_multiplier *m, int64_t index, const float *row);

// A range of at most LC_MAX_PRODUCT_TOKENS rows, which starts at a whole tile.
typedef struct {
    int64_t first;
    int count;
} lc_row_range;

// Returns the length that cuts `n_rows` into ranges evenly.
int lc_range_length(const lc_kernels *kernels, int64_t n_rows);

enum { LC_SUMS_SIZE = LC_MAX_PRODUCT_TOKENS * LC_PANEL * sizeof(float) };

// One panel of a packed weight.
typedef struct {
    const lc_type *type;
    const uint8_t *data;
} lc_panel;

static inline lc_panel lc_panel_of(const lc_type *type, lc_matrix weight, int64_t index) {
    return (lc_panel){type, (const uint8_t *)weight.data +
                                index * LC_PANEL * lc_row_bytes(type->format, weight.cols)};
}

// Computes sums[rows.count][LC_PANEL], the dot product of each of the rows with each row of the
// panel. Meanwhile, where that helps, it prefetches the panel at `next`.
void lc_multiply_panel(const lc_multiplier *m, lc_panel panel, const void *next, lc_row_range rows,
                       float *sums);
