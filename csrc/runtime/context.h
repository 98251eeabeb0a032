// A context, as the rest of the runtime sees it.
#pragma once

#include "runtime/scheduler.h"
#include "state/cache.h"

struct lc_context {
    lc_object object;
    lc_scheduler *scheduler;
    lc_context_params params;
    lc_cache cache;
    lc_sequence *open;  // a list of the sequences of the step that can still be undone
    const void *opener; // the thread that ran that step
    atomic_int use;     // whether a quick or a long call is in progress; see context.c
    atomic_bool aborted;
    _Atomic int64_t n_changes;
    _Atomic(const void *) caller; // the thread that is inside a call, or NULL
    atomic_int callers_fork_count;
};

static inline int32_t lc_last_id(const lc_context *context) {
    return context->params.n_seq_max ? context->params.n_seq_max - 1 : INT32_MAX;
}

static inline lc_status lc_check_id(const lc_context *context, int32_t seq_id) {
    if (seq_id < 0) return lc_fail(LC_BAD_ARGUMENT, "sequence id %d is negative", seq_id);
    if (seq_id <= lc_last_id(context)) return LC_OK;
    return lc_fail(LC_BAD_ARGUMENT, "sequence id %d is not below n_seq_max, %d", seq_id,
                   context->params.n_seq_max);
}

// Every call on a context stands between an enter and a leave, which returns its status. A
// quick read is waited for, so that watching a context never makes its owner's call fail.
// Entering to change the context commits any open step.
lc_status lc_context_enter(lc_context *context);
lc_status lc_context_enter_to_read(lc_context *context);
lc_status lc_context_leave(lc_context *context, lc_status status);

// Commits the open step, or else undoes it.
void lc_context_end_step(lc_context *context, bool commit);
