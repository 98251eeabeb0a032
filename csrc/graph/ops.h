// The ops. All values are dense float32 unless said otherwise.
#pragma once

#include "base/numbers.h"

typedef enum {
    // (table, indices): the table's rows at the int32 indices. The table may be packed.
    LC_OP_TAKE_ROWS,
    // (x)
    LC_OP_COPY,
    // (x, replacement, flags): each row of x, or of the replacement where its int32 flag is set.
    LC_OP_REPLACE_ROWS,
    // (a, b; an activation to put a through): b has a's shape, or is one row that serves them all.
    LC_OP_ADD,
    LC_OP_MUL,
    // (x; factor)
    LC_OP_SCALE,
    // (x): these five are in the order of lc_activation.
    LC_OP_SILU,
    LC_OP_GELU,
    LC_OP_GELU_TANH,
    LC_OP_RELU,
    LC_OP_TANH,
    // (x, weight; epsilon): over each part of a row that is as long as the weight.
    LC_OP_RMS_NORM,
    // (x, weight, optional bias; epsilon)
    LC_OP_LAYER_NORM,
    // (x; up to three widths): x's columns, cut into parts.
    LC_OP_SPLIT,
    // x times the transpose of one to three packed weights, each plus its bias if it has one. With
    // a norm weight, x goes through rms_norm first. The products then go through the activation;
    // or, gated, two give one result, activation(first) * second. A residual is added to a single
    // result.
    LC_OP_MATMUL,
    // A mixture of SiLU-gated feed-forward layers, whose packed weights are stacked. Each row takes
    // its likeliest experts by the softmax of its scores, over those alone if renormalised.
    LC_OP_EXPERTS,
    // (positions, frequencies, optional divisors of those; magnitude): for each position, a row of
    // cosines and then sines.
    LC_OP_ROPE_TABLE,
    // (x, table; head size, interleaved): rotates each head's leading pairs, which are neighbours
    // if interleaved and else half the table's width apart.
    LC_OP_ROPE,
    // Writes keys and values to one layer of the cache, then attends over each token's sequence.
    // With a table, queries and keys go through rope first. A window of 0 hides nothing. With a
    // cap, a scaled score becomes cap * tanh(score / cap). A bias has a column for each head and a
    // row for each distance, key less query, with 0 in the middle and the ends serving all beyond.
    LC_OP_ATTENTION,
    // These two take attention's operands and parameters. The first has no queries and no result,
    // and writes to each sequence's source. The second has only queries, and attends over that.
    LC_OP_STORE_SOURCE,
    LC_OP_CROSS_ATTENTION,
    // (optional addend, a, b, and perhaps another a and b; whether each of those is transposed):
    // one
    // float32 sum, of the addend and each a * b. A b may be packed.
    LC_OP_PRODUCT,
    // (logits, labels): a column with the negated log-probability of each row's label.
    LC_OP_CROSS_ENTROPY,

    // What only gradients are made of. `gradient` is that of the forward op's result.
    //
    // (logits, labels, gradient)
    LC_OP_CROSS_ENTROPY_BACKWARD,
    // (x, gradient, optional factor of that; activation)
    LC_OP_ACTIVATION_BACKWARD,
    // (x, weight, gradient; epsilon, centered): x's gradient, for either norm.
    LC_OP_NORM_BACKWARD,
    // (q, k, v, gradient; as attention's): the gradients of all three. It must be causal, and be
    // part of an encode call in which each sequence's tokens are together.
    LC_OP_ATTENTION_BACKWARD,
    // (x; width): one row, the sum of every part of a row that has that width.
    LC_OP_SUM_ROWS,
    // (up to three parts): side by side.
    LC_OP_JOIN,
    // (table, indices, x; keep): the table, or zeros of its shape, with x's rows added at the
    // indices.
    LC_OP_ADD_ROWS,
    LC_OP_COUNT,
} lc_op;
_Static_assert((int)LC_OP_COUNT <= (int)LC_MAX_OPS, "a profile must have room for every op");

static inline bool lc_op_is_of_source(lc_op op) {
    return op == LC_OP_STORE_SOURCE || op == LC_OP_CROSS_ATTENTION;
}

// Of an op that works element by element.
static inline lc_activation lc_op_activation(lc_op op, const double *params) {
    if (op == LC_OP_ADD || op == LC_OP_MUL) return params[0];
    return op >= LC_OP_SILU && op <= LC_OP_TANH ? LC_SILU + (op - LC_OP_SILU) : LC_IDENTITY;
}

enum {
    LC_MATMUL_X,
    LC_MATMUL_NORM,
    LC_MATMUL_RESIDUAL,
    LC_MATMUL_WEIGHTS,
    LC_MATMUL_BIASES = LC_MATMUL_WEIGHTS + LC_MAX_RESULTS,
};
enum { LC_MATMUL_EPSILON, LC_MATMUL_GATED, LC_MATMUL_ACTIVATION };

enum { LC_PRODUCT_ADDEND, LC_PRODUCT_FACTORS };
enum { LC_PRODUCT_TERMS = 2 };

enum { LC_EXPERTS_X, LC_EXPERTS_SCORES, LC_EXPERTS_GATE, LC_EXPERTS_UP, LC_EXPERTS_DOWN };
enum { LC_EXPERTS_USED, LC_EXPERTS_RENORMALISED };
enum { LC_MAX_EXPERTS = 4096 };

enum { LC_ROPE_HEAD_SIZE, LC_ROPE_INTERLEAVED };

enum { LC_ATTENTION_Q, LC_ATTENTION_K, LC_ATTENTION_V, LC_ATTENTION_TABLE, LC_ATTENTION_BIAS };
enum {
    LC_ATTENTION_HEAD_SIZE,
    LC_ATTENTION_INTERLEAVED,
    LC_ATTENTION_LAYER,
    LC_ATTENTION_SCALE,
    LC_ATTENTION_WINDOW,
    LC_ATTENTION_CAP,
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
