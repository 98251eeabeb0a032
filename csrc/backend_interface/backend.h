// What a backend provides, and the buffers and tensors that live on one.
#pragma once

#include "base/base.h"

// Defined in graph/run.h.
typedef struct lc_run lc_run;

// The memory that a scheduler keeps on a backend between runs. The backend itself grows `scratch`
// and `stream` as it needs.
typedef struct {
    lc_buffer *arena, *scratch;
    struct lc_stream *stream;
} lc_workspace;

// LC_WRITE uploads from the host's memory to the backend's, and LC_READ downloads.
typedef enum { LC_WRITE, LC_READ, LC_COPY, LC_CLEAR } lc_transfer;

// The functions of a backend. A device's addresses are pointers that the host must not dereference.
typedef struct {
    // Allocates memory aligned to LC_ALIGNMENT. Only the host's memory starts as zeros.
    lc_status (*allocate)(lc_backend *backend, size_t size, void **memory);
    void (*free)(lc_backend *backend, void *memory, size_t size);
    // Copies or clears memory. A device moves whole multiples of 16 bytes in its own memory. Only
    // LC_READ blocks until the transfer ends, but all later work is ordered after it.
    lc_status (*transfer)(lc_backend *backend, lc_transfer kind, void *to, const void *from,
                          size_t size);
    // Runs a split, and returns once the work has finished.
    lc_status (*run)(lc_backend *backend, const lc_run *run, lc_workspace *workspace);
    // Tells whether the first `count` transfers have finished. This and free_stream are NULL on the
    // host.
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

// The first member of each backend's own structure.
struct lc_backend {
    lc_object object;
    const lc_backend_api *api;
    bool is_device;
    char description[256];
    atomic_ullong n_transfers;
    // A spin lock on the members below: 0, or 1 + the fork count of the process that holds it.
    atomic_int lock_state;
    int fork_count;
    lc_work *unfinished; // a list of the runs in progress
    uint64_t n_begun;
};

struct lc_buffer {
    lc_object object;
    lc_backend *backend;
    void *data;
    size_t size;
    bool is_file; // whether it is a mapped file, which cannot be written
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

// Returns a shape's row count, looking it up in `symbols` if it is symbolic.
static inline int64_t lc_rows(lc_shape shape, const int64_t *symbols) {
    return shape.rows < 0 ? symbols[-1 - shape.rows] : shape.rows;
}

static inline size_t lc_dense_size(lc_shape shape, const int64_t *symbols) {
    return (size_t)lc_rows(shape, symbols) * shape.cols * sizeof(float);
}

// These convert between GGUF's rows and the packed layout, for a tensor in host memory. Unpacking
// gives dequantised values, and restoring gives GGUF's bytes.
lc_status lc_pack_tensor(lc_tensor *tensor, const lc_tensor_bytes *bytes, lc_pool *pool,
                         int n_threads);
void lc_unpack_tensor(const lc_tensor *tensor, void *values);
lc_status lc_restore_tensor(const lc_tensor *tensor, void *bytes);

// Copies `size` of a tensor's GGUF bytes, starting at `offset`, from memory or from the file.
lc_status lc_tensor_bytes_read(const lc_tensor_bytes *bytes, size_t offset, size_t size,
                               void *into);
