// One job runs on several threads, in phases that end at a barrier.
#pragma once

#include "base/base.h"

typedef struct {
    struct lc_workers *workers;
    int index, count;            // the calling thread is worker 0
    int phase;                   // barriers passed in this job
    int exhausted;               // shares known to be empty in this phase
    int64_t next_item, end_item; // claimed, and not yet handed out
} lc_worker;

typedef void lc_job(lc_worker *worker, void *data);

// Runs `job` on `n_threads` threads, each with the default floating-point modes, and waits for all.
// While another caller has the pool, it asks `give_up` (if set) now and then whether to go on.
lc_status lc_pool_run(lc_pool *pool, int n_threads, lc_job *job, bool (*give_up)(void *data),
                      void *data);

// Ends a phase: waits for every worker, whose writes are then visible.
void lc_barrier(lc_worker *worker);

// Where the share of worker `index` begins, among a phase's items.
static inline int64_t lc_share_start(const lc_worker *worker, int index, int64_t n_items) {
    return n_items * index / worker->count;
}

// Claims one of a phase's `n_items` items; false once none is left. A worker goes through its own
// contiguous share in order, so that memory streams forward, and then helps with the others'.
bool lc_claim(lc_worker *worker, int64_t n_items, int64_t *item);
