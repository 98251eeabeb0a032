// The buffers that live on a backend.
#include "backend_interface/backend.h"

static void destroy_buffer(void *object) {
    lc_buffer *buffer = object;
    if (buffer->is_file) lc_unmap_file(buffer->data, buffer->size);
    else if (buffer->data) buffer->backend->api->free(buffer->backend, buffer->data, buffer->size);
    lc_release(buffer->backend);
}

lc_status lc_buffer_new(lc_backend *backend, size_t size, lc_buffer **result) {
    lc_buffer *buffer = lc_object_new(sizeof *buffer, LC_KIND_BUFFER, destroy_buffer);
    if (!buffer) return lc_fail_memory();
    buffer->backend = lc_retain(backend);
    buffer->size = size;
    lc_status status = backend->api->allocate(backend, size, &buffer->data);
    if (status == LC_OK && backend->is_device)
        status = backend->api->transfer(backend, LC_CLEAR, buffer->data, NULL, size);
    if (status == LC_OK) *result = buffer;
    else lc_release(buffer);
    return status;
}

lc_status lc_buffer_map(lc_backend *backend, const lc_file *file, size_t size, lc_buffer **result) {
    if (backend->is_device) return lc_fail(LC_UNSUPPORTED, "a device cannot map a file");
    lc_buffer *buffer = lc_object_new(sizeof *buffer, LC_KIND_BUFFER, destroy_buffer);
    if (!buffer) return lc_fail_memory();
    buffer->backend = lc_retain(backend);
    buffer->size = size;
    buffer->data = lc_map_file(lc_file_descriptor(file), size);
    if (!buffer->data) {
        lc_release(buffer);
        return lc_fail_memory();
    }
    buffer->is_file = true;
    *result = buffer;
    return LC_OK;
}

lc_status lc_buffer_reserve(lc_backend *backend, lc_buffer **buffer, size_t size) {
    if (*buffer && (*buffer)->size >= size) return LC_OK;
    lc_release(*buffer);
    *buffer = NULL;
    // Attention's scratch grows with the KV cache, so headroom saves reallocating every few tokens.
    // Sanitised builds go without, as it would hide an overrun.
#ifndef __SANITIZE_ADDRESS__
    size += size / 8;
#endif
    return lc_buffer_new(backend, size, buffer);
}

void lc_workspace_clear(lc_backend *backend, lc_workspace *workspace) {
    if (workspace->stream) backend->api->free_stream(backend, workspace->stream);
    lc_release(workspace->arena);
    lc_release(workspace->scratch);
    *workspace = (lc_workspace){0};
}

lc_span lc_buffer_span(const lc_buffer *buffer) {
    return buffer->backend->is_device ? (lc_span){0} : (lc_span){buffer->data, buffer->size};
}

static lc_status transfer(const lc_buffer *buffer, lc_transfer kind, void *to, void *from,
                          size_t size) {
    if (size != buffer->size)
        return lc_fail(LC_BAD_ARGUMENT, "the buffer has %zu bytes, not %zu", buffer->size, size);
    return buffer->backend->api->transfer(buffer->backend, kind, to, from, size);
}

lc_status lc_buffer_write(lc_buffer *buffer, lc_span from) {
    return transfer(buffer, LC_WRITE, buffer->data, from.data, from.size);
}

lc_status lc_buffer_read(const lc_buffer *buffer, lc_span into) {
    return transfer(buffer, LC_READ, into.data, buffer->data, into.size);
}
