// The scheduler as the runtime sees it: a run may have a cache, and may be stopped.
#pragma once

#include "graph/run.h"

struct lc_scheduler {
    lc_object object;
    lc_backend *backends[LC_SIDES]; // the device may be NULL
    atomic_bool busy;
    lc_plan *plan; // the plan of the latest run
    lc_workspace workspaces[LC_SIDES];
    atomic_size_t sizes[LC_SIDES]; // the bytes of each side's arena and scratch
    void **addresses;              // [LC_SIDES][n_values]
    int64_t address_capacity;
};

// Runs a graph once. `cache` is NULL for a graph without attention.
lc_status lc_scheduler_step(lc_scheduler *scheduler, lc_graph *graph, const lc_bindings *bindings,
                            const lc_cache_view *cache, lc_control *control);
