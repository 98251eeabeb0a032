// The ops of schema.def, as C types.
#pragma once

#include "base/numbers.h"

enum { LC_PRODUCT_TERMS = 2 };

typedef enum {
#define SIGNATURE(name, operands, attributes)
#define OP(name, signature) LC_OP_##name,
#include "graph/schema.def"
    LC_OP_COUNT,
} lc_op;
_Static_assert((int)LC_OP_COUNT <= (int)LC_MAX_OPS, "a profile must have room for every op");

// A structure for each signature, such as lc_matmul_op. An operand is the number of its value.
// Every member is as large as an lc_argument, so the structure overlays a call's arguments.
#define OPERAND(name, type) int32_t name;
#define OPTIONAL(name, type) int32_t name;
#define OPERANDS(name, type, length) int32_t name[length];
#define COUNT(name) int32_t name;
#define COUNTS(name, length) int32_t name[length];
#define NUMBER(name) float name;
#define FLAG(name) int32_t name;
#define FLAGS(name, length) int32_t name[length];
#define ACTIVATION(name) int32_t name;
#define OP(name, signature)
#define SIGNATURE(name, operands, attributes)                                                      \
    typedef struct {                                                                               \
        operands attributes                                                                        \
    } lc_##name##_op;                                                                              \
    _Static_assert(sizeof(lc_##name##_op) <= LC_MAX_ARGUMENTS * sizeof(lc_argument), #name);
#include "graph/schema.def"
#undef OPERAND
#undef OPTIONAL
#undef OPERANDS
#undef COUNT
#undef COUNTS
#undef NUMBER
#undef FLAG
#undef FLAGS
#undef ACTIVATION

// One op in a graph.
typedef struct {
    lc_op op;
    bool on_device;
    int n_operands; // they are the first arguments, and some may be absent
    int results[LC_MAX_RESULTS], n_results;
    union {
        lc_argument arguments[LC_MAX_ARGUMENTS];
#define OP(name, signature)
#define SIGNATURE(name, operands, attributes) lc_##name##_op name;
#include "graph/schema.def"
    };
} lc_node;

// Returns the activation that an op with the signature "unary" applies.
static inline lc_activation lc_unary_activation(lc_op op) {
    switch (op) {
    case LC_OP_silu: return LC_SILU;
    case LC_OP_gelu: return LC_GELU;
    case LC_OP_gelu_tanh: return LC_GELU_TANH;
    case LC_OP_relu: return LC_RELU;
    case LC_OP_tanh: return LC_TANH;
    case LC_OP_sigmoid: return LC_SIGMOID;
    case LC_OP_relu_squared: return LC_RELU_SQUARED;
    default: return LC_IDENTITY;
    }
}

static inline bool lc_op_attends(lc_op op) {
    return op == LC_OP_attention || op == LC_OP_store_kv || op == LC_OP_attention_pattern;
}

static inline bool lc_op_recurs(lc_op op) {
    return op == LC_OP_causal_conv || op == LC_OP_delta_rule || op == LC_OP_selective_scan;
}

// Tells whether an op takes gradients back along each sequence.
static inline bool lc_op_goes_back(lc_op op) {
    return op == LC_OP_attention_backward || op == LC_OP_causal_conv_backward ||
           op == LC_OP_delta_rule_backward || op == LC_OP_selective_scan_backward;
}

// Returns the recurrence that a backward op is for, without its place in the cache.
static inline lc_recurrence_op lc_forward_recurrence(const lc_recurrence_backward_op *op) {
    return (lc_recurrence_op){op->x,
                              op->steps,
                              op->step_bias,
                              op->log_decay,
                              op->rates,
                              op->skip,
                              .n_key_heads = op->n_key_heads,
                              .key_size = op->key_size};
}
