// The checks that a node passes to join a graph. Kernels rely on them.
#pragma once

#include "graph/graph.h"

// Fills in the node's counts of operands and results, and the shapes of those results.
lc_status lc_node_check(const lc_graph *graph, lc_node *node, lc_shape results[LC_MAX_RESULTS]);
// The part of that which is the signature's own. Returns NULL, or what is wrong.
const char *lc_infer_shapes(const lc_graph *graph, lc_node *node, lc_shape results[LC_MAX_RESULTS]);
