#include "base/pool.h"

#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/affinity.h"
#include "base/numbers.h"

// Threads spin long enough to bridge the Python code between two decode steps.
enum { SPIN_NANOSECONDS = 1000000, SPINS_BEFORE_YIELD = 256, CACHE_LINE = 128 };
// A caller that is waiting for the pool checks this often whether it should stop.
enum { TURN_NANOSECONDS = 10000000 };

// A counter that threads wait on: they spin briefly, then sleep.
typedef struct {
    _Alignas(CACHE_LINE) atomic_uint value;
    atomic_int sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
} signal_counter;

typedef struct {
    // The items claimed from this thread's share, in even and in odd phases, so that one counter
    // can be reset while the other is in use.
    _Alignas(CACHE_LINE) atomic_llong n_claimed[2];
    signal_counter start;
    struct lc_workers *workers;
    pthread_t thread;
} thread_state;

// The threads of one process. A forked child drops its copy without touching the locks.
typedef struct lc_workers {
    int fork_count, n_started;
    const lc_pool *pool;
    pthread_mutex_t turn;
    pthread_cond_t turn_over;
    const void *caller; // the thread that has the pool, or NULL
    lc_job *job;        // NULL tells a started thread to exit
    void *data;
    int n_running;
    atomic_bool oversubscribed; // there are more threads than CPUs, so waiting threads yield
    _Alignas(CACHE_LINE) atomic_int arrived; // the threads that have reached the barrier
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
    pthread_mutex_init(&counter->mutex, NULL);
    pthread_cond_init(&counter->changed, NULL);
}

static void counter_destroy(signal_counter *counter) {
    pthread_mutex_destroy(&counter->mutex);
    pthread_cond_destroy(&counter->changed);
}

static void counter_advance(signal_counter *counter) {
    atomic_fetch_add(&counter->value, 1);
    if (atomic_load(&counter->sleepers) == 0) return;
    pthread_mutex_lock(&counter->mutex);
    pthread_cond_broadcast(&counter->changed);
    pthread_mutex_unlock(&counter->mutex);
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
    for (int64_t deadline = 0;; sched_yield()) {
        for (int i = 0; i < spins; i++) {
            if (atomic_load(&counter->value) != seen) return;
            cpu_relax();
        }
        int64_t now = lc_nanoseconds();
        if (!deadline) deadline = now + SPIN_NANOSECONDS;
        if (now > deadline) break;
    }
    pthread_mutex_lock(&counter->mutex);
    atomic_fetch_add(&counter->sleepers, 1);
    while (atomic_load(&counter->value) == seen)
        pthread_cond_wait(&counter->changed, &counter->mutex);
    atomic_fetch_sub(&counter->sleepers, 1);
    pthread_mutex_unlock(&counter->mutex);
}

void lc_barrier(lc_worker *worker) {
    lc_workers *workers = worker->workers;
    worker->phase++;
    worker->n_empty_shares = 0;
    worker->next_item = worker->end_item = 0;
    atomic_store_explicit(&workers->threads[worker->index].n_claimed[worker->phase & 1], 0,
                          memory_order_relaxed);
    unsigned seen = atomic_load(&workers->generation.value);
    if (atomic_fetch_add(&workers->arrived, 1) + 1 < worker->count) {
        counter_wait(&workers->generation, seen, workers);
    } else {
        atomic_store_explicit(&workers->arrived, 0, memory_order_relaxed);
        counter_advance(&workers->generation);
    }
}

bool lc_claim(lc_worker *worker, int64_t n_items, int64_t *item) {
    while (worker->next_item >= worker->end_item) {
        // With at most one item per worker there is nothing to steal, and looking would cost every
        // pair of cores a cache miss.
        if (worker->n_empty_shares == (n_items <= worker->count ? 1 : worker->count)) return false;
        int owner = (worker->index + worker->n_empty_shares) % worker->count;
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

static void *thread_main(void *argument) {
    thread_state *self = argument;
    lc_workers *workers = self->workers;
    const lc_pool *pool = workers->pool;
    if (pool->n_pinned) lc_pin(pool->pinned[(self - workers->threads) % pool->n_pinned], NULL);
    fesetenv(FE_DFL_ENV);
    for (unsigned seen = 0;; seen++) {
        counter_wait(&self->start, seen, workers);
        if (!workers->job) return NULL;
        work(workers, (int)(self - workers->threads));
    }
}

static lc_status start_threads(lc_workers *workers, int n_started) {
    if (workers->n_started >= n_started) return LC_OK;
    // Signals belong to the interpreter's threads.
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int error = 0;
    while (!error && workers->n_started < n_started) {
        thread_state *next = &workers->threads[workers->n_started];
        next->workers = workers;
        counter_init(&next->start);
        error = pthread_create(&next->thread, NULL, thread_main, next);
        if (error) counter_destroy(&next->start);
        else workers->n_started++;
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return error ? lc_fail(LC_NO_MEMORY, "cannot start a thread: %s", strerror(error)) : LC_OK;
}

static void stop_threads(lc_workers *workers) {
    if (workers && workers->fork_count == lc_fork_count()) {
        workers->job = NULL;
        for (int i = 1; i < workers->n_started; i++) counter_advance(&workers->threads[i].start);
        for (int i = 1; i < workers->n_started; i++) {
            pthread_join(workers->threads[i].thread, NULL);
            counter_destroy(&workers->threads[i].start);
        }
        counter_destroy(&workers->generation);
        pthread_mutex_destroy(&workers->turn);
        pthread_cond_destroy(&workers->turn_over);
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
    pthread_mutex_init(&fresh->turn, NULL);
    pthread_cond_init(&fresh->turn_over, NULL);
    counter_init(&fresh->generation);
    // Inherited workers stay mapped: another thread may still be reading their fork count.
    if (atomic_compare_exchange_strong(&pool->workers, &current, fresh)) return fresh;
    stop_threads(fresh);
    return current;
}

// Waits a little for the pool to be free, and takes it if so. Returns the thread that then has it.
static const void *try_turn(lc_workers *workers, bool *reentered) {
    pthread_mutex_lock(&workers->turn);
    *reentered = workers->caller == lc_this_thread();
    if (workers->caller && !*reentered) {
        struct timespec deadline;
        clock_gettime(CLOCK_REALTIME, &deadline);
        deadline.tv_nsec += TURN_NANOSECONDS;
        deadline.tv_sec += deadline.tv_nsec / 1000000000;
        deadline.tv_nsec %= 1000000000;
        pthread_cond_timedwait(&workers->turn_over, &workers->turn, &deadline);
    }
    if (!workers->caller) workers->caller = lc_this_thread();
    const void *caller = workers->caller;
    pthread_mutex_unlock(&workers->turn);
    return caller;
}

static void end_turn(lc_workers *workers) {
    pthread_mutex_lock(&workers->turn);
    workers->caller = NULL;
    pthread_cond_signal(&workers->turn_over);
    pthread_mutex_unlock(&workers->turn);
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
