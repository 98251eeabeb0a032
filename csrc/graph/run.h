// What a backend is given to run: part of a graph, with memory for every value.
#pragma once

#include "graph/graph.h"

// Defined in state/view.h.
typedef struct lc_cache_view lc_cache_view;

// The options of a call, and the ways in which it can be stopped.
typedef struct {
    lc_run_options options;
    const atomic_bool *aborted;
    int64_t next_poll;
} lc_control;

lc_control lc_control_start(const lc_run_options *options, const atomic_bool *aborted);
// Tells whether the call should stop. A backend polls this between ops and within long ones, on the
// calling thread.
bool lc_should_stop(lc_control *control);
// Lets the caller change some values, on the calling thread, and tells whether the call should
// stop.
bool lc_call_patch(const lc_control *control, int index, lc_span values);

// One pass over the nodes [first_node, end_node) of a graph. A device uploads the operands that
// the host has, and downloads the results that the host needs.
struct lc_run {
    const lc_graph *graph;
    const int64_t *symbols;
    const lc_cache_view *cache;
    lc_control *control;
    int first_node, end_node;
    // [n_values] each: every value's address on this backend, and on the host.
    void *const *addresses, *const *host_addresses;
};

// A value during a run, with its address and its actual row count.
typedef struct {
    void *data;
    int type;
    bool packed;
    int64_t rows, cols;
} lc_matrix;

// Returns a value's address and concrete shape. Every member is 0 for LC_ABSENT.
static inline lc_matrix lc_value_matrix(const lc_run *run, int value) {
    lc_shape shape = run->graph->values[value].shape;
    return (lc_matrix){run->addresses[value], shape.type, shape.packed,
                       lc_rows(shape, run->symbols), shape.cols};
}

// Returns the row count of the node's first result or, for store_kv, of the keys that it stores.
static inline int64_t lc_node_rows(const lc_run *run, const lc_node *node) {
    return lc_value_matrix(run, node->n_results ? node->results[0] : node->attention.k).rows;
}

static inline float *lc_row(lc_matrix matrix, int64_t row) {
    return (float *)matrix.data + row * matrix.cols;
}
