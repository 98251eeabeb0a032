// Constants in a backend's buffer. Every backend keeps them in the layout of quant/types.h.
#include <inttypes.h>
#include <string.h>

#include "backend_interface/backend.h"
#include "quant/types.h"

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

static lc_status check_byte_count(const lc_tensor *tensor, size_t size) {
    size_t expected = tensor->shape.rows * row_bytes(tensor->shape);
    if (size == expected) return LC_OK;
    return lc_fail(LC_BAD_ARGUMENT, "the tensor takes %zu bytes, not %zu", expected, size);
}

static size_t size_of(const lc_tensor *tensor) {
    size_t size = 0;
    lc_tensor_size(tensor->shape, &size);
    return size;
}

bool lc_tensor_on_device(const lc_tensor *tensor) { return tensor->buffer->backend->is_device; }

// Makes a view of the tensor in host memory: its own data, or for a device a copy that close_view
// frees.
static lc_status open_view(const lc_tensor *tensor, bool with_contents, lc_tensor *view) {
    *view = (lc_tensor){.data = tensor->data, .shape = tensor->shape};
    if (!lc_tensor_on_device(tensor)) return LC_OK;
    if (!(view->data = lc_map(size_of(tensor)))) return lc_fail_memory();
    lc_backend *backend = tensor->buffer->backend;
    return with_contents
               ? backend->api->transfer(backend, LC_READ, view->data, tensor->data, size_of(tensor))
               : LC_OK;
}

static lc_status close_view(const lc_tensor *tensor, lc_tensor *view, lc_status status) {
    if (lc_tensor_on_device(tensor)) lc_unmap(view->data, size_of(tensor));
    return status;
}

lc_status lc_tensor_fill(lc_tensor *tensor, const lc_tensor_bytes *bytes, lc_pool *pool,
                         int n_threads) {
    LC_TRY(check_byte_count(tensor, bytes->size));
    if (bytes->size == 0) return LC_OK;
    lc_backend *backend = tensor->buffer->backend;
    lc_tensor view;
    lc_status status = open_view(tensor, false, &view);
    if (status == LC_OK) status = lc_pack_tensor(&view, bytes, pool, n_threads);
    if (status == LC_OK && backend->is_device)
        status =
            backend->api->transfer(backend, LC_WRITE, tensor->data, view.data, size_of(tensor));
    tensor->checksum = view.checksum;
    return close_view(tensor, &view, status);
}

lc_status lc_tensor_read(const lc_tensor *tensor, void *values) {
    lc_tensor view;
    lc_status status = open_view(tensor, true, &view);
    if (status == LC_OK) lc_unpack_tensor(&view, values);
    return close_view(tensor, &view, status);
}

lc_status lc_tensor_restore(const lc_tensor *tensor, lc_span bytes) {
    LC_TRY(check_byte_count(tensor, bytes.size));
    lc_tensor view;
    lc_status status = open_view(tensor, true, &view);
    return close_view(tensor, &view,
                      status == LC_OK ? lc_restore_tensor(&view, bytes.data) : status);
}

uint64_t lc_tensor_checksum(const lc_tensor *tensor) { return tensor->checksum; }

lc_status lc_tensor_bytes_read(const lc_tensor_bytes *bytes, size_t offset, size_t size,
                               void *into) {
    if (!bytes->memory) return lc_file_read(bytes->file, bytes->offset + offset, size, into);
    memcpy(into, (const char *)bytes->memory + offset, size);
    return LC_OK;
}
