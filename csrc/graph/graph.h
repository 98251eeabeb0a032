// A graph, and the plan of its arenas.
#pragma once

#include "backend_interface/backend.h"
#include "graph/ops.h"

typedef enum { LC_CONSTANT, LC_INPUT, LC_OUTPUT, LC_INTERMEDIATE } lc_role;

// The two sides on which a value can live. Arrays over them are indexed by these, or by
// `on_device`.
enum { LC_HOST, LC_DEVICE, LC_SIDES };

// Stands for no node, where a node's index is expected.
enum { LC_UNUSED = -1 };

typedef struct {
    lc_shape shape;
    lc_role role;
    lc_tensor *tensor; // a constant's contents
    int port;          // an input's index among the inputs, or an output's among the outputs
    bool made_on_device;
    int first_use[LC_SIDES], last_use; // indices of the nodes that read it, or LC_UNUSED
} lc_value;

struct lc_graph {
    lc_object object;
    atomic_bool frozen;
    bool has_placeholders;
    lc_value *values; // the one at LC_ABSENT is a constant with no shape and no contents
    lc_node *nodes;
    int64_t value_capacity, node_capacity;
    int n_values, n_nodes, n_inputs, n_outputs;
};

struct lc_plan {
    lc_object object;
    lc_graph *graph;
    int64_t symbols[LC_MAX_SYMBOLS];
    // Each side's arena size, and the offsets [n_values] of the values that are in that arena.
    size_t sizes[LC_SIDES], *offsets[LC_SIDES];
};

// Tells whether a value needs room in one side's arena. Inputs and outputs use the caller's memory
// on the host, and have a copy in a device's arena.
static inline bool lc_in_arena(const lc_value *value, bool on_device) {
    if (value->role == LC_CONSTANT || (value->role != LC_INTERMEDIATE && !on_device)) return false;
    return value->made_on_device == on_device || value->first_use[on_device] != LC_UNUSED;
}
