// Opening a backend, and the buffers and tensors that live on one.
#include "backends/backend.h"

#include <inttypes.h>
#include <string.h>

#include "quant/types.h"

lc_status lc_backend_open(const char *name, lc_backend **backend) {
    if (strcmp(name, "cpu") == 0) return lc_cpu_open(backend);
    return lc_fail(LC_BACKEND_FAILED, "there is no device '%.64s'; this build has: cpu", name);
}

static void destroy_buffer(void *object) {
    lc_buffer *buffer = object;
    if (buffer->data) buffer->backend->api->free(buffer->backend, buffer->data, buffer->size);
    lc_release(buffer->backend);
}

lc_status lc_buffer_new(lc_backend *backend, size_t size, lc_buffer **result) {
    lc_buffer *buffer = lc_object_new(sizeof *buffer, LC_KIND_BUFFER, destroy_buffer);
    if (!buffer) return lc_fail_memory();
    buffer->backend = lc_retain(backend);
    buffer->size = size;
    buffer->data = backend->api->allocate(backend, size);
    if (!buffer->data) {
        lc_release(buffer);
        return lc_fail(LC_NO_MEMORY, "cannot allocate %zu bytes", size);
    }
    *result = buffer;
    return LC_OK;
}

lc_span lc_buffer_span(const lc_buffer *buffer) { return (lc_span){buffer->data, buffer->size}; }

lc_status lc_shape_check(lc_shape shape) {
    if (shape.rows < shape.packed || shape.rows > LC_MAX_DIMENSION || shape.cols < 1 ||
        shape.cols > LC_MAX_DIMENSION)
        return lc_fail(LC_BAD_ARGUMENT, "a tensor cannot be %" PRId64 " by %" PRId64, shape.rows,
                       shape.cols);
    if (!shape.packed) {
        if (shape.type == LC_F32 || shape.type == LC_I32) return LC_OK;
        return lc_fail(LC_BAD_ARGUMENT, "a dense tensor is float32 or int32");
    }
    const lc_type *type = lc_type_find(shape.type);
    if (!type) return lc_fail(LC_UNSUPPORTED, "tensor type %d is not supported", shape.type);
    if (shape.cols % lc_unit_length(type->format))
        return lc_fail(LC_BAD_ARGUMENT, "a row of %s must be a multiple of %d long, not %" PRId64,
                       type->name, lc_unit_length(type->format), shape.cols);
    if (type->codebook_size && !lc_type_codebook(type))
        return lc_fail(LC_UNSUPPORTED, "%s has not been given its codebook", type->name);
    return LC_OK;
}

static size_t row_bytes(lc_shape shape) {
    return shape.packed ? lc_row_bytes(lc_type_find(shape.type)->format, shape.cols)
                        : shape.cols * sizeof(float);
}

lc_status lc_tensor_size(lc_shape shape, size_t *size) {
    LC_TRY(lc_shape_check(shape));
    int64_t rows = shape.packed ? lc_round_up(shape.rows, LC_PANEL) : shape.rows;
    *size = lc_round_up(rows * row_bytes(shape), LC_ALIGNMENT);
    return LC_OK;
}

static void destroy_tensor(void *tensor) { lc_release(((lc_tensor *)tensor)->buffer); }

lc_status lc_tensor_new(lc_buffer *buffer, size_t offset, lc_shape shape, lc_tensor **result) {
    size_t size;
    LC_TRY(lc_tensor_size(shape, &size));
    if (offset % LC_ALIGNMENT || offset > buffer->size || size > buffer->size - offset)
        return lc_fail(LC_BAD_ARGUMENT, "the tensor does not fit its buffer at that offset");
    lc_tensor *tensor = lc_object_new(sizeof *tensor, LC_KIND_TENSOR, destroy_tensor);
    if (!tensor) return lc_fail_memory();
    tensor->buffer = lc_retain(buffer);
    tensor->data = (char *)buffer->data + offset;
    tensor->shape = shape;
    *result = tensor;
    return LC_OK;
}

static lc_status check_source_size(const lc_tensor *tensor, size_t size) {
    size_t expected = tensor->shape.rows * row_bytes(tensor->shape);
    if (size == expected) return LC_OK;
    return lc_fail(LC_BAD_ARGUMENT, "the tensor takes %zu bytes, not %zu", expected, size);
}

lc_status lc_tensor_fill(lc_tensor *tensor, const lc_source *source, lc_pool *pool, int n_threads) {
    LC_TRY(check_source_size(tensor, source->size));
    if (source->size == 0) return LC_OK;
    return tensor->buffer->backend->api->fill(tensor, source, pool, n_threads);
}

void lc_tensor_read(const lc_tensor *tensor, void *values) {
    tensor->buffer->backend->api->read(tensor, values);
}

lc_status lc_tensor_restore(const lc_tensor *tensor, lc_span bytes) {
    LC_TRY(check_source_size(tensor, bytes.size));
    return tensor->buffer->backend->api->restore(tensor, bytes.data);
}

uint64_t lc_tensor_checksum(const lc_tensor *tensor) { return tensor->checksum; }

lc_status lc_source_read(const lc_source *source, size_t offset, size_t size, void *into) {
    if (!source->memory) return lc_file_read(source->file, source->offset + offset, size, into);
    memcpy(into, (const char *)source->memory + offset, size);
    return LC_OK;
}
