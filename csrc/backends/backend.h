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

// One pass over the nodes [first_node, end_node) of a graph, with every value given its memory.
// A device brings in the operands that the host has, and takes back the results that it needs.
typedef struct {
    const lc_graph *graph;
    const int64_t *symbols;
    const lc_cache_view *cache;
    lc_control *control;
    int first_node, end_node;
    void *const *addresses, *const *host_addresses;
    void *scratch;
} lc_run;

// What a scheduler keeps on a backend between runs. The backend grows the last two as it needs.
typedef struct {
    lc_buffer *arena, *scratch;
    struct lc_stream *stream;
} lc_workspace;

// WRITE is from the host's memory to the backend's, and READ the reverse.
typedef enum { LC_WRITE, LC_READ, LC_COPY, LC_CLEAR } lc_transfer;

// A device's addresses are pointers that the host must not follow.
typedef struct {
    // Aligned to LC_ALIGNMENT. Only the host's memory starts as zeros.
    lc_status (*allocate)(lc_backend *backend, size_t size, void **memory);
    void (*free)(lc_backend *backend, void *memory, size_t size);
    // A device moves whole multiples of 16 bytes in its own memory. Only reading waits for the end,
    // but all later work comes after it.
    lc_status (*transfer)(lc_backend *backend, lc_transfer kind, void *to, const void *from,
                          size_t size);
    // Returns once the work has finished.
    lc_status (*run)(lc_backend *backend, lc_run run, lc_workspace *workspace);
    // The host has neither of these.
    lc_status (*transfers_done)(lc_backend *backend, uint64_t count, bool *done);
    void (*free_stream)(lc_backend *backend, struct lc_stream *stream);
} lc_backend_api;

// Makes *buffer at least `size` bytes. If it must grow, its contents are lost.
lc_status lc_buffer_reserve(lc_backend *backend, lc_buffer **buffer, size_t size);
void lc_workspace_clear(lc_backend *backend, lc_workspace *workspace);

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
    bool is_device;
    char description[256];
    atomic_ullong n_transfers;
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
lc_status lc_device_open(const char *name, lc_backend **backend);

// Between GGUF's rows and the packed layout, for a tensor whose data the host can reach.
lc_status lc_pack_tensor(lc_tensor *tensor, const lc_source *source, lc_pool *pool, int n_threads);
void lc_unpack_tensor(const lc_tensor *tensor, void *values);
lc_status lc_restore_tensor(const lc_tensor *tensor, void *bytes);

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

// Of the node's result; or, if it has none, the tokens that it stores.
int64_t lc_node_rows(const lc_run *run, const lc_node *node);

static inline float *lc_row(lc_matrix matrix, int64_t row) {
    return (float *)matrix.data + row * matrix.cols;
}
