// A graph, the plan of its arena, and the scheduler that runs it.
#pragma once

#include "graph/ops.h"

typedef enum { LC_CONSTANT, LC_INPUT, LC_OUTPUT, LC_INTERMEDIATE } lc_role;

// What is kept for each side is indexed by these, or by `on_device`.
enum { LC_HOST, LC_DEVICE, LC_SIDES };

typedef struct {
    lc_shape shape;
    lc_role role;
    lc_tensor *tensor; // of a constant
    int slot;          // of an input or output: its place among them
    bool made_on_device;
    int first_use[LC_SIDES], last_use; // nodes, or LC_ABSENT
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
    size_t sizes[LC_SIDES], *offsets[LC_SIDES]; // an offset for each value that is in that arena
};

// Inputs and outputs are the caller's memory on the host, and have a copy in a device's arena.
static inline bool lc_in_arena(const lc_value *value, bool on_device) {
    if (value->role == LC_CONSTANT || (value->role != LC_INTERMEDIATE && !on_device)) return false;
    return value->made_on_device == on_device || value->first_use[on_device] != LC_ABSENT;
}

static inline int64_t lc_rows(lc_shape shape, const int64_t *symbols) {
    return shape.rows < 0 ? symbols[-1 - shape.rows] : shape.rows;
}

static inline size_t lc_dense_size(lc_shape shape, const int64_t *symbols) {
    return (size_t)lc_rows(shape, symbols) * shape.cols * sizeof(float);
}

// Checks that the type is supported and the dimensions are in range.
lc_status lc_shape_check(lc_shape shape);
