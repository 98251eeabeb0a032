// The scheduler as the runtime sees it: a run may have a cache, and may be stopped.
#pragma once

#include "backends/backend.h"

struct lc_scheduler {
    lc_object object;
    lc_backend *backend;
    atomic_bool busy;
    atomic_size_t size; // of the arena and scratch
    lc_plan *plan;      // of the latest run
    lc_buffer *arena, *scratch;
    void **addresses;
    int64_t address_capacity;
};

// `cache` is NULL for a graph without attention.
lc_status lc_scheduler_step(lc_scheduler *scheduler, lc_graph *graph, const lc_bindings *bindings,
                            const lc_cache_view *cache, lc_control *control);
