// Measuring the memory's bandwidth, which bounds the speed of generation.
#include <string.h>

#include "base/pool.h"

// The memory is far larger than any cache. Reading one word of a cache line moves all of it.
enum { SIZE = 1 << 30, LINE = 64, REPEATS = 2 };

// Processors differ in which of these is fastest: the places that a thread reads from at once, and
// how many bytes ahead it prefetches.
static const struct {
    int n_streams, distance;
} WAYS[] = {{1, 0}, {1, 4096}, {4, 1024}, {8, 0}, {8, 512}};

typedef struct {
    char *memory;
    int64_t least_time;
} probe;

static void read_lines(const char *start, int64_t size, int n_streams, int distance) {
    int64_t length = size / n_streams / LINE * LINE;
    for (int64_t at = 0; at < length; at += LINE)
        for (int stream = 0; stream < n_streams; stream++) {
            const char *line = start + stream * length + at;
            if (distance) lc_prefetch_line(line, distance);
            (void)*(const volatile char *)line;
        }
}

static void measure(lc_worker *worker, void *data) {
    probe *p = data;
    int64_t size = SIZE / LINE / worker->count * LINE;
    char *own = memset(p->memory + size * worker->index, 1, size);
    for (int i = 0; i < REPEATS * LC_COUNT(WAYS); i++) {
        // The clock starts first, since the others may read while this thread is yet to wake.
        int64_t start = lc_nanoseconds();
        lc_barrier(worker);
        read_lines(own, size, WAYS[i / REPEATS].n_streams, WAYS[i / REPEATS].distance);
        lc_barrier(worker);
        if (worker->index == 0) p->least_time = lc_min(p->least_time, lc_nanoseconds() - start);
    }
}

lc_status lc_measure_bandwidth(const lc_run_options *options, double *result) {
    probe p = {lc_map(SIZE), INT64_MAX};
    if (!p.memory) return lc_fail_memory();
    lc_status status = lc_pool_run(options->pool, options->n_threads, measure, NULL, &p);
    lc_unmap(p.memory, SIZE);
    *result = SIZE * 1e9 / p.least_time;
    return status;
}
