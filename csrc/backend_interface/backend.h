// What a backend provides, and the buffers and tensors that live on one.
#pragma once

#include "base/base.h"

// Defined in graph/run.h.
typedef struct lc_run lc_run;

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
    lc_status (*run)(lc_backend *backend, const lc_run *run, lc_workspace *workspace);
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
    uint64_t checksum; // the sum of each GGUF row's lc_checksum, seeded with its index
};

// Checks that the type is supported and the dimensions are in range.
lc_status lc_shape_check(lc_shape shape);

static inline int64_t lc_rows(lc_shape shape, const int64_t *symbols) {
    return shape.rows < 0 ? symbols[-1 - shape.rows] : shape.rows;
}

static inline size_t lc_dense_size(lc_shape shape, const int64_t *symbols) {
    return (size_t)lc_rows(shape, symbols) * shape.cols * sizeof(float);
}

// Between GGUF's rows and the packed layout, for a tensor whose data the host can reach.
lc_status lc_pack_tensor(lc_tensor *tensor, const lc_tensor_bytes *bytes, lc_pool *pool,
                         int n_threads);
void lc_unpack_tensor(const lc_tensor *tensor, void *values);
lc_status lc_restore_tensor(const lc_tensor *tensor, void *bytes);

// Copies `size` bytes from `offset` within them.
lc_status lc_tensor_bytes_read(const lc_tensor_bytes *bytes, size_t offset, size_t size,
                               void *into);
