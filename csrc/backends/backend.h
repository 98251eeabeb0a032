// What a backend provides, and what it is given. Nothing above this folder knows which is in use.
#pragma once

#include "graph/graph.h"

typedef struct lc_cache_view lc_cache_view;

// The threads of a call, and the ways in which it can be stopped.
typedef struct {
    lc_workers workers;
    const atomic_bool *aborted;
    int64_t next_poll;
} lc_control;

lc_control lc_control_start(const lc_workers *workers, const atomic_bool *aborted);
// A backend asks this between ops and within long ones, on the calling thread.
bool lc_should_stop(lc_control *control);

// One pass over a graph, with every value given its memory.
typedef struct {
    const lc_graph *graph;
    const int64_t *symbols;
    void *const *addresses;
    const lc_cache_view *cache;
    lc_control *control;
    void *scratch;
} lc_run;

typedef struct {
    // Zero-filled and aligned to LC_ALIGNMENT, or NULL.
    void *(*allocate)(lc_backend *backend, size_t size);
    void (*free)(lc_backend *backend, void *memory, size_t size);
    lc_status (*fill)(lc_tensor *tensor, const lc_source *source, lc_pool *pool, int n_threads);
    void (*read)(const lc_tensor *tensor, void *values);
    lc_status (*restore)(const lc_tensor *tensor, void *bytes);
    size_t (*scratch_size)(const lc_backend *backend, const lc_run *run);
    // Allocates nothing.
    lc_status (*run)(lc_backend *backend, const lc_run *run);
} lc_backend_api;

// A run that has begun and not ended, for events to wait on.
typedef struct lc_work {
    struct lc_work *next;
    uint64_t number;
    const void *thread;
} lc_work;

void lc_work_begin(lc_backend *backend, lc_work *work);
void lc_work_end(lc_backend *backend, lc_work *work);

// A backend's own structure starts with this one.
struct lc_backend {
    lc_object object;
    const lc_backend_api *api;
    atomic_int locked_in; // 0, or 1 + the fork count of the process that holds the lock on these:
    int fork_count;
    lc_work *unfinished;
    uint64_t n_begun;
};

struct lc_buffer {
    lc_object object;
    lc_backend *backend;
    void *data;
    size_t size;
};

struct lc_tensor {
    lc_object object;
    lc_buffer *buffer;
    void *data;
    lc_shape shape;
    uint64_t checksum; // the sum of each source row's lc_checksum, seeded with its index
};

lc_status lc_cpu_open(lc_backend **backend);

// Copies `size` bytes from `offset` in the source.
lc_status lc_source_read(const lc_source *source, size_t offset, size_t size, void *into);

// A value during a run. An absent operand is all zeros.
typedef struct {
    void *data;
    int type;
    bool packed;
    int64_t rows, cols;
} lc_matrix;

static inline lc_matrix lc_value_matrix(const lc_run *run, int value) {
    if (value == LC_ABSENT) return (lc_matrix){0};
    lc_shape shape = run->graph->values[value].shape;
    return (lc_matrix){run->addresses[value], shape.type, shape.packed,
                       lc_rows(shape, run->symbols), shape.cols};
}

static inline lc_matrix lc_operand(const lc_run *run, const lc_node *node, int index) {
    return lc_value_matrix(run, node->call.operands[index]);
}

static inline lc_matrix lc_result(const lc_run *run, const lc_node *node, int index) {
    return lc_value_matrix(run, node->call.results[index]);
}

static inline float *lc_row(lc_matrix matrix, int64_t row) {
    return (float *)matrix.data + row * matrix.cols;
}
