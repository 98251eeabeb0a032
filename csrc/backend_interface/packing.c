// Moving tensors between GGUF's rows and the packed layout.
#include <stdlib.h>
#include <string.h>

#include "backend_interface/backend.h"
#include "base/numbers.h"
#include "base/pool.h"
#include "quant/types.h"

// A chunk of rows is read and packed while it is in the L2 cache.
enum { CHUNK_BYTES = 128 << 10 };

typedef struct {
    const lc_tensor *tensor;
    const lc_type *type;
    const lc_tensor_bytes *bytes;
    size_t row_bytes;
    int64_t chunk_rows;
    uint8_t *staging; // [worker][chunk_rows][row_bytes]
    atomic_ullong checksum;
    atomic_int status;
    lc_error error; // errors are kept per thread, so a worker's must be carried to the caller
} pack_job;

static uint64_t checksum_rows(const uint8_t *rows, size_t row_bytes, int64_t first, int64_t count) {
    uint64_t sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += lc_checksum(rows + i * row_bytes, row_bytes, first + i);
    return sum;
}

static void pack_chunks(lc_worker *worker, void *data) {
    pack_job *f = data;
    lc_shape shape = f->tensor->shape;
    uint8_t *rows = f->staging + worker->index * f->chunk_rows * f->row_bytes;
    for (int64_t chunk; lc_claim(worker, lc_ceil_div(shape.rows, f->chunk_rows), &chunk);) {
        int64_t first = chunk * f->chunk_rows, count = lc_min(f->chunk_rows, shape.rows - first);
        lc_status status =
            lc_tensor_bytes_read(f->bytes, first * f->row_bytes, count * f->row_bytes, rows);
        if (status != LC_OK) {
            if (atomic_exchange(&f->status, status) == LC_OK) f->error = *lc_last_error();
            return;
        }
        atomic_fetch_add(&f->checksum, checksum_rows(rows, f->row_bytes, first, count));
        for (int64_t i = 0; i < count; i++) {
            uint8_t *panel = (uint8_t *)f->tensor->data + (first + i - i % LC_PANEL) * f->row_bytes;
            f->type->pack_row(f->type, rows + i * f->row_bytes, shape.cols, panel, i % LC_PANEL);
        }
    }
}

lc_status lc_pack_tensor(lc_tensor *tensor, const lc_tensor_bytes *bytes, lc_pool *pool,
                         int n_threads) {
    if (!tensor->shape.packed) {
        LC_TRY(lc_tensor_bytes_read(bytes, 0, bytes->size, tensor->data));
        tensor->checksum =
            checksum_rows(tensor->data, tensor->shape.cols * sizeof(float), 0, tensor->shape.rows);
        return LC_OK;
    }
    pack_job f = {tensor, lc_type_find(tensor->shape.type), bytes, .status = LC_OK};
    f.row_bytes = lc_row_bytes(f.type->format, tensor->shape.cols);
    f.chunk_rows = lc_ceil_div(CHUNK_BYTES, f.row_bytes * LC_PANEL) * LC_PANEL;
    n_threads = lc_min(n_threads, lc_ceil_div(tensor->shape.rows, f.chunk_rows));
    if (!(f.staging = lc_allocate(n_threads * f.chunk_rows, f.row_bytes))) return lc_fail_memory();
    lc_status status = lc_pool_run(pool, n_threads, pack_chunks, NULL, &f);
    tensor->checksum = f.checksum;
    free(f.staging);
    return f.status == LC_OK ? status : lc_fail(f.status, "%s", f.error.message);
}

void lc_unpack_tensor(const lc_tensor *tensor, void *values) {
    lc_shape shape = tensor->shape;
    if (!shape.packed) {
        memcpy(values, tensor->data, lc_dense_size(shape, NULL));
        return;
    }
    for (int64_t row = 0; row < shape.rows; row++)
        lc_unpack_row(lc_type_find(shape.type), tensor->data, row, shape.cols,
                      (float *)values + row * shape.cols);
}

lc_status lc_restore_tensor(const lc_tensor *tensor, void *bytes) {
    lc_shape shape = tensor->shape;
    if (shape.packed)
        return lc_restore_rows(lc_type_find(shape.type), tensor->data, shape.rows, shape.cols,
                               bytes);
    lc_unpack_tensor(tensor, bytes);
    return LC_OK;
}
