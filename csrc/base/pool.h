// The thread pool. One job runs on several threads, in phases that each end at a barrier.
#pragma once

#include "base/base.h"

// One thread's view of the job that it is running.
typedef struct {
    struct lc_workers *workers;
    int index, count;            // the thread that called lc_pool_run is worker 0
    int phase;                   // barriers passed in this job
    int n_empty_shares;          // shares known to be empty in this phase
    int64_t next_item, end_item; // the items that it has claimed and not yet begun
    bool timed;
    int64_t waited; // if it is timed, the nanoseconds that it has spent at barriers
} lc_worker;

typedef void lc_job(lc_worker *worker, void *data);

// Runs `job` on `n_threads` threads, each with the default floating-point modes, and waits for all.
// While another caller has the pool, it polls `should_stop`, if set, and fails with LC_ABORTED once
// that is true.
lc_status lc_pool_run(lc_pool *pool, int n_threads, lc_job *job, bool (*should_stop)(void *data),
                      void *data);

// Ends a phase: waits for every worker, whose writes are then visible.
void lc_barrier(lc_worker *worker);

// Returns the first of a phase's items that is in the share of worker `index`.
static inline int64_t lc_share_start(const lc_worker *worker, int index, int64_t n_items) {
    return n_items * index / worker->count;
}

// Claims one of a phase's `n_items` work items, or returns false once none is left. A worker goes
// through its own contiguous share in order, so that memory streams forward, and then steals from
// a few of the others'.
bool lc_claim(lc_worker *worker, int64_t n_items, int64_t *item);

// Returns a stand-in for a worker, which has one item and no others to share it with. It must not
// come to a barrier.
static inline lc_worker lc_alone(void) {
    return (lc_worker){.count = 1, .n_empty_shares = 1, .end_item = 1};
}
