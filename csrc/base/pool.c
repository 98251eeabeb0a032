#include "base/pool.h"

#include <fenv.h>
#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"

// Threads spin long enough to bridge the Python code between two decode steps.
enum { SPIN_NANOSECONDS = 1000000, SPINS_BEFORE_YIELD = 256, CACHE_LINE = 128 };
// A caller that is waiting for the pool checks this often whether it should stop.
enum { TURN_MILLISECONDS = 10 };
// Threads arrive at a barrier in teams of this size, so that no cache line is written by more. The
// last of a team arrives for all of it.
enum { TEAM = 8 };

// A counter that threads wait on: they spin briefly, then sleep.
typedef struct {
    _Alignas(CACHE_LINE) atomic_uint value;
    atomic_int sleepers;
    lc_mutex mutex;
    lc_condition changed;
} signal_counter;

typedef struct {
    // The items claimed from this thread's share, in even and in odd phases, so that one counter
    // can be reset while the other is in use.
    _Alignas(CACHE_LINE) atomic_llong n_claimed[2];
    _Alignas(CACHE_LINE) atomic_int arrived; // of the team that this thread is the first of
    signal_counter start;
    struct lc_workers *workers;
    lc_thread thread;
} thread_state;

// The threads of one process. A forked child drops its copy without touching the locks.
typedef struct lc_workers {
    int fork_count, n_started;
    const lc_pool *pool;
    lc_mutex turn;
    lc_condition turn_over;
    const void *caller; // the thread that has the pool, or NULL
    lc_job *job;        // NULL tells a started thread to exit
    void *data;
    int n_running;
    atomic_bool oversubscribed; // there are more threads than CPUs, so waiting threads yield
    _Alignas(CACHE_LINE) atomic_int arrived; // the teams that have reached the barrier
    signal_counter generation;               // advances as each barrier opens
    thread_state threads[LC_MAX_THREADS];
} lc_workers;

struct lc_pool {
    lc_object object;
    int n_cpus, n_pinned;
    int32_t *pinned;
    _Atomic(lc_workers *) workers;
};

static void counter_init(signal_counter *counter) {
    lc_mutex_init(&counter->mutex);
    lc_condition_init(&counter->changed);
}

static void counter_destroy(signal_counter *counter) {
    lc_mutex_destroy(&counter->mutex);
    lc_condition_destroy(&counter->changed);
}

static void counter_advance(signal_counter *counter) {
    atomic_fetch_add(&counter->value, 1);
    if (atomic_load(&counter->sleepers) == 0) return;
    lc_lock(&counter->mutex);
    lc_wake_all(&counter->changed);
    lc_unlock(&counter->mutex);
}

static void cpu_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb"); // `yield` takes no time on most cores
#endif
}

// Waits until the counter differs from `seen`.
static void counter_wait(signal_counter *counter, unsigned seen, const lc_workers *workers) {
    int spins = atomic_load_explicit(&workers->oversubscribed, memory_order_relaxed)
                    ? 1
                    : SPINS_BEFORE_YIELD;
    for (int64_t deadline = 0;; lc_yield()) {
        for (int i = 0; i < spins; i++) {
            if (atomic_load(&counter->value) != seen) return;
            cpu_relax();
        }
        int64_t now = lc_nanoseconds();
        if (!deadline) deadline = now + SPIN_NANOSECONDS;
        if (now > deadline) break;
    }
    lc_lock(&counter->mutex);
    atomic_fetch_add(&counter->sleepers, 1);
    while (atomic_load(&counter->value) == seen) lc_wait(&counter->changed, &counter->mutex, -1);
    atomic_fetch_sub(&counter->sleepers, 1);
    lc_unlock(&counter->mutex);
}

// Counts an arrival, and tells whether it was the last of `count`, which also resets the count.
static bool arrives_last(atomic_int *arrived, int count) {
    if (count == 1) return true;
    if (atomic_fetch_add(arrived, 1) + 1 < count) return false;
    atomic_store_explicit(arrived, 0, memory_order_relaxed);
    return true;
}

void lc_barrier(lc_worker *worker) {
    lc_workers *workers = worker->workers;
    worker->phase++;
    worker->n_empty_shares = 0;
    worker->next_item = worker->end_item = 0;
    atomic_store_explicit(&workers->threads[worker->index].n_claimed[worker->phase & 1], 0,
                          memory_order_relaxed);
    unsigned seen = atomic_load(&workers->generation.value);
    int first = worker->index / TEAM * TEAM;
    if (arrives_last(&workers->threads[first].arrived, lc_min(TEAM, worker->count - first)) &&
        arrives_last(&workers->arrived, lc_ceil_div(worker->count, TEAM))) {
        counter_advance(&workers->generation);
        return;
    }
    int64_t start = worker->timed ? lc_nanoseconds() : 0;
    counter_wait(&workers->generation, seen, workers);
    if (worker->timed) worker->waited += lc_nanoseconds() - start;
}

bool lc_claim(lc_worker *worker, int64_t n_items, int64_t *item) {
    while (worker->next_item >= worker->end_item) {
        // A worker steals only from those 1, 2, 4 and so on after it, since each look costs a cache
        // miss. With at most one item per worker there is nothing to steal.
        int distance = (1 << worker->n_empty_shares) / 2;
        if (distance >= (n_items <= worker->count ? 1 : worker->count)) return false;
        int owner = (worker->index + distance) % worker->count;
        int64_t first = lc_share_start(worker, owner, n_items);
        int64_t end = lc_share_start(worker, owner + 1, n_items);
        atomic_llong *n_claimed = &worker->workers->threads[owner].n_claimed[worker->phase & 1];
        int64_t left = end - first - atomic_load_explicit(n_claimed, memory_order_relaxed);
        if (left <= 0) {
            worker->n_empty_shares++;
            continue;
        }
        // An atomic addition waits for the prefetches in flight, so a long share is claimed several
        // items at a time.
        int64_t count = owner == worker->index ? lc_ceil_div(left, 4) : 1;
        worker->next_item =
            first + atomic_fetch_add_explicit(n_claimed, count, memory_order_relaxed);
        worker->end_item = lc_min(worker->next_item + count, end);
    }
    *item = worker->next_item++;
    return true;
}

static void work(lc_workers *workers, int index) {
    lc_worker worker = {.workers = workers, .index = index, .count = workers->n_running};
    workers->job(&worker, workers->data);
    lc_barrier(&worker);
}

static void thread_main(void *argument) {
    thread_state *self = argument;
    lc_workers *workers = self->workers;
    const lc_pool *pool = workers->pool;
    if (pool->n_pinned) lc_pin(pool->pinned[(self - workers->threads) % pool->n_pinned], NULL);
    fesetenv(FE_DFL_ENV);
    for (unsigned seen = 0;; seen++) {
        counter_wait(&self->start, seen, workers);
        if (!workers->job) return;
        work(workers, (int)(self - workers->threads));
    }
}

static lc_status start_threads(lc_workers *workers, int n_started) {
    for (; workers->n_started < n_started; workers->n_started++) {
        thread_state *next = &workers->threads[workers->n_started];
        next->workers = workers;
        counter_init(&next->start);
        lc_status status = lc_thread_start(&next->thread, thread_main, next);
        if (status != LC_OK) {
            counter_destroy(&next->start);
            return status;
        }
    }
    return LC_OK;
}

static void stop_threads(lc_workers *workers) {
    if (workers && workers->fork_count == lc_fork_count()) {
        workers->job = NULL;
        for (int i = 1; i < workers->n_started; i++) counter_advance(&workers->threads[i].start);
        for (int i = 1; i < workers->n_started; i++) {
            lc_thread_join(&workers->threads[i].thread);
            counter_destroy(&workers->threads[i].start);
        }
        counter_destroy(&workers->generation);
        lc_mutex_destroy(&workers->turn);
        lc_condition_destroy(&workers->turn_over);
    }
    lc_unmap(workers, sizeof *workers);
}

// Returns the pool's workers, creating them on first use and after a fork; NULL if out of memory.
static lc_workers *workers_of_this_process(lc_pool *pool) {
    lc_workers *current = atomic_load(&pool->workers);
    if (current && current->fork_count == lc_fork_count()) return current;
    lc_workers *fresh = lc_map(sizeof *fresh);
    if (!fresh) return NULL;
    fresh->fork_count = lc_fork_count();
    fresh->n_started = 1;
    fresh->pool = pool;
    lc_mutex_init(&fresh->turn);
    lc_condition_init(&fresh->turn_over);
    counter_init(&fresh->generation);
    // Inherited workers stay mapped: another thread may still be reading their fork count.
    if (atomic_compare_exchange_strong(&pool->workers, &current, fresh)) return fresh;
    stop_threads(fresh);
    return current;
}

// Waits a little for the pool to be free, and takes it if so. Returns the thread that then has it.
static const void *try_turn(lc_workers *workers, bool *reentered) {
    lc_lock(&workers->turn);
    *reentered = workers->caller == lc_this_thread();
    if (workers->caller && !*reentered)
        lc_wait(&workers->turn_over, &workers->turn, TURN_MILLISECONDS);
    if (!workers->caller) workers->caller = lc_this_thread();
    const void *caller = workers->caller;
    lc_unlock(&workers->turn);
    return caller;
}

static void end_turn(lc_workers *workers) {
    lc_lock(&workers->turn);
    workers->caller = NULL;
    lc_wake_all(&workers->turn_over);
    lc_unlock(&workers->turn);
}

static void run_job(lc_workers *workers, int n_threads, lc_job *job, void *data) {
    const lc_pool *pool = workers->pool;
    workers->job = job;
    workers->data = data;
    workers->n_running = n_threads;
    atomic_store(&workers->oversubscribed, n_threads > pool->n_cpus);
    for (int i = 0; i < n_threads; i++) atomic_store(&workers->threads[i].n_claimed[0], 0);
    for (int i = 1; i < n_threads; i++) counter_advance(&workers->threads[i].start);
    lc_affinity callers_cpus;
    bool pinned = pool->n_pinned && lc_pin(pool->pinned[0], &callers_cpus);
    fenv_t callers_modes = lc_default_float_modes();
    work(workers, 0);
    fesetenv(&callers_modes);
    if (pinned) lc_unpin(&callers_cpus);
}

lc_status lc_pool_run(lc_pool *pool, int n_threads, lc_job *job, bool (*should_stop)(void *),
                      void *data) {
    if (n_threads < 1 || n_threads > LC_MAX_THREADS)
        return lc_fail(LC_BAD_ARGUMENT, "the thread count must be from 1 to %d", LC_MAX_THREADS);
    lc_workers *workers = workers_of_this_process(pool);
    if (!workers) return lc_fail_memory();
    bool reentered;
    while (try_turn(workers, &reentered) != lc_this_thread())
        if (should_stop && should_stop(data)) return lc_fail_aborted();
    if (reentered) return lc_fail(LC_BUSY, "the thread pool is inside a call of this thread's");
    lc_status status = start_threads(workers, n_threads);
    if (status == LC_OK) run_job(workers, n_threads, job, data);
    end_turn(workers);
    return status;
}

static void destroy_pool(void *object) {
    lc_pool *pool = object;
    stop_threads(atomic_load(&pool->workers));
    free(pool->pinned);
}

lc_status lc_pool_new(int n_cpus, const int32_t *pinned, int n_pinned, lc_pool **result) {
    lc_pool *pool = lc_object_new(sizeof *pool, LC_KIND_POOL, destroy_pool);
    if (!pool || !(pool->pinned = lc_allocate(n_pinned, sizeof *pinned))) {
        lc_release(pool);
        return lc_fail_memory();
    }
    pool->n_cpus = n_cpus;
    for (; pool->n_pinned < n_pinned; pool->n_pinned++)
        pool->pinned[pool->n_pinned] = pinned[pool->n_pinned];
    *result = pool;
    return LC_OK;
}
