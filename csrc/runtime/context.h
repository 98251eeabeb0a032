#pragma once

#include "graph/scheduler.h"
#include "memory/cache.h"

struct lc_context {
    lc_object object;
    lc_scheduler *scheduler;
    lc_context_params params;
    lc_cache cache;
    atomic_bool busy, aborted;
    _Atomic(const void *) caller; // tells threads apart
    atomic_int callers_fork_count;
};

// Every call on a context stands between these two. lc_context_leave returns its status.
lc_status lc_context_enter(lc_context *context);
lc_status lc_context_leave(lc_context *context, lc_status status);
