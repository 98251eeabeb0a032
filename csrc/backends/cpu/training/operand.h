// Training's float32 products of any two matrices, each plain or transposed.
//
// The first operand is copied into the kernel's layout. The second is copied a tile at a time into
// the L1 cache, and dequantised there if it is a weight.
//
// However the work is cut, each chunk of LC_FLOAT_DEPTH is summed from 0 and then added to the
// total. One running sum over a vocabulary would drop the many small terms that follow a large one.
#pragma once

#include "backends/cpu/cpu.h"

// A matrix as an operand of a product.
typedef struct {
    void *data;
    const lc_type *type; // the type of a packed weight, or NULL for dense float32
    int64_t rows, cols;  // its shape after any transposition
    int64_t stride;      // the length of a stored row
    bool transposed;
} lc_view;

static inline lc_view lc_dense_view(float *data, int64_t rows, int64_t cols, int64_t stride) {
    return (lc_view){data, NULL, rows, cols, stride, false};
}

static inline lc_view lc_transposed(lc_view v) {
    return (lc_view){v.data, v.type, v.cols, v.rows, v.stride, !v.transposed};
}

typedef struct {
    int64_t row, col, n_rows, n_cols;
} lc_region;

// Copies one chunk of columns of some rows of a dense operand into `laid_out`, which is
// [column / LC_FLOAT_DEPTH][row][LC_FLOAT_DEPTH]. The chunk starts at column `first`, a multiple of
// LC_FLOAT_DEPTH.
void lc_lay_out_rows(const lc_kernels *kernels, lc_view a, int64_t row, int n_rows, int64_t first,
                     float *laid_out);

static inline size_t lc_laid_out_size(int64_t rows, int64_t cols) {
    return rows * lc_round_up(cols, LC_FLOAT_DEPTH) * sizeof(float);
}

// Copies a region of a dense operand.
void lc_read_region(const lc_kernels *kernels, lc_view v, lc_region region, lc_rows_view out);

// Where a region's sums start (at 0, with no data), where they stay between chunks of the depth,
// and where they end. Each needs room for whole panels.
typedef struct {
    lc_rows_view start, between, end;
} lc_sums;

// Computes a region of a @ b, whose first column is a multiple of LC_PANEL. `a` has `a_rows` rows,
// laid out by lc_lay_out_rows.
void lc_multiply_region(const lc_kernels *kernels, const float *a, int64_t a_rows, lc_view b,
                        lc_region region, lc_sums sums);
