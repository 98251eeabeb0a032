// The ops. All values are dense float32 unless said otherwise.
#pragma once

#include "base/base.h"

typedef enum {
    // (table, indices): the table's rows at the int32 indices. The table may be packed.
    LC_OP_TAKE_ROWS,
    // (x)
    LC_OP_COPY,
    // (x, replacement, flags): each row of x, or of the replacement where its int32 flag is set.
    LC_OP_REPLACE_ROWS,
    // (a, b): b has a's shape, or is one row that serves every row of a.
    LC_OP_ADD,
    LC_OP_MUL,
    // (x): x / (1 + exp(-x)).
    LC_OP_SILU,
    // (x, weight; epsilon)
    LC_OP_RMS_NORM,
    // x times the transpose of one to three packed weights, a result for each. With a norm weight,
    // x goes through rms_norm first. Gated, two weights give one result, silu(first) * second. A
    // residual is added to a single result.
    LC_OP_MATMUL,
    // (positions, frequencies, optional divisors of those; magnitude): for each position, a row of
    // cosines and then sines.
    LC_OP_ROPE_TABLE,
    // (x, table; head size, interleaved): rotates each head's leading pairs, which are neighbours
    // if interleaved and else half the table's width apart.
    LC_OP_ROPE,
    // Writes keys and values to one layer of the cache, then attends over each token's sequence.
    // With a table, queries and keys go through rope first. A window of 0 hides nothing.
    LC_OP_ATTENTION,
    LC_OP_COUNT,
} lc_op;
_Static_assert((int)LC_OP_COUNT <= (int)LC_MAX_OPS, "a profile must have room for every op");

enum { LC_MATMUL_X, LC_MATMUL_NORM, LC_MATMUL_RESIDUAL, LC_MATMUL_WEIGHTS };
enum { LC_MATMUL_EPSILON, LC_MATMUL_GATED };

enum { LC_ROPE_HEAD_SIZE, LC_ROPE_INTERLEAVED };

enum { LC_ATTENTION_Q, LC_ATTENTION_K, LC_ATTENTION_V, LC_ATTENTION_TABLE };
enum {
    LC_ATTENTION_HEAD_SIZE,
    LC_ATTENTION_INTERLEAVED,
    LC_ATTENTION_LAYER,
    LC_ATTENTION_SCALE,
    LC_ATTENTION_WINDOW,
};

// An op's operands (NULL where absent) and parameters, and the results that they imply.
typedef struct {
    const lc_shape *operands[LC_MAX_OPERANDS];
    const double *params;
    lc_shape results[LC_MAX_RESULTS];
    int n_results;
} lc_signature;

lc_status lc_op_find(const char *name, lc_op *op);
// Checks the operands and parameters and fills in the results. Kernels rely on these checks.
lc_status lc_op_infer(lc_op op, lc_signature *signature);
