// The checks that a node passes to join a graph. Kernels rely on them.
#pragma once

#include "graph/graph.h"

// Checks a node, and fills in its counts of operands and results and the shapes of those results.
lc_status lc_node_check(const lc_graph *graph, lc_node *node, lc_shape results[LC_MAX_RESULTS]);
// Applies the shape rule of the node's signature. Returns NULL, or an error message.
const char *lc_infer_shapes(const lc_graph *graph, lc_node *node, lc_shape results[LC_MAX_RESULTS]);
