// A graph, the plan of its arena, and the scheduler that runs it.
#pragma once

#include "graph/ops.h"

typedef enum { LC_CONSTANT, LC_INPUT, LC_OUTPUT, LC_INTERMEDIATE } lc_role;

typedef struct {
    lc_shape shape;
    lc_role role;
    lc_tensor *tensor; // of a constant
    int slot;          // of an input or output: its place among them
    int last_use;      // of an intermediate: the last node that needs it
} lc_value;

typedef struct {
    lc_op op;
    lc_call call;
} lc_node;

struct lc_graph {
    lc_object object;
    atomic_bool frozen;
    lc_value *values;
    lc_node *nodes;
    int64_t value_capacity, node_capacity;
    int n_values, n_nodes, n_inputs, n_outputs;
};

struct lc_plan {
    lc_object object;
    lc_graph *graph;
    int64_t symbols[LC_MAX_SYMBOLS];
    size_t size, *offsets; // an offset for each value; only intermediates use theirs
};

static inline int64_t lc_rows(lc_shape shape, const int64_t *symbols) {
    return shape.rows < 0 ? symbols[-1 - shape.rows] : shape.rows;
}

static inline size_t lc_dense_size(lc_shape shape, const int64_t *symbols) {
    return (size_t)lc_rows(shape, symbols) * shape.cols * sizeof(float);
}

// Checks that the type is supported and the dimensions are in range.
lc_status lc_shape_check(lc_shape shape);
