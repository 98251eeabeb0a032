// Streams: building a list of launches, submitting it, and waiting for it.
#include <stdlib.h>
#include <string.h>

#include "backends/device/device.h"

// A short step is waited for by spinning: waking from a sleep would be a good part of it.
enum { BUSY_NANOSECONDS = 5000000, SLEEP_NANOSECONDS = 50000 };

lc_status lc_stream_new(lc_device *device, lc_stream **result) {
    lc_stream *stream = lc_allocate(1, sizeof *stream);
    if (!stream) return lc_fail_memory();
    lc_status status = device->platform->queue_new(device->gpu, &stream->queue);
    if (status == LC_OK) *result = stream;
    else free(stream);
    return status;
}

void lc_stream_free(lc_device *device, lc_stream *stream) {
    if (!stream) return;
    if (!lc_device_inherited(device)) {
        device->platform->queue_free(device->gpu, stream->queue);
        if (stream->staging.size) device->platform->free(device->gpu, stream->staging);
    }
    free(stream->launches);
    free(stream->submitted);
    free(stream);
}

lc_status lc_stream_reserve(lc_device *device, lc_stream *stream, size_t size) {
    if (stream->staging.size >= size) return LC_OK;
    if (stream->staging.size) device->platform->free(device->gpu, stream->staging);
    stream->staging = (lc_allocation){0};
    return device->platform->allocate(device->gpu, lc_round_up(size + size / 8, 1 << 16), true,
                                      &stream->staging);
}

lc_status lc_stream_add(lc_stream *stream, lc_kernel kernel, uint32_t type, uint32_t size,
                        int64_t n_groups, const void *arguments, size_t arguments_size) {
    if (n_groups == 0) return LC_OK;
    if (n_groups > 1 << 30) return lc_fail(LC_UNSUPPORTED, "an op is too large for the device");
    LC_TRY(
        lc_grow(&stream->launches, &stream->capacity, stream->n_launches + 1, sizeof(lc_launch)));
    lc_launch *launch = memset(&stream->launches[stream->n_launches++], 0, sizeof *launch);
    launch->kernel = kernel;
    launch->type = type;
    launch->size = size;
    memcpy(&launch->arguments, arguments, arguments_size);
    launch->arguments.n_groups = n_groups;
    return LC_OK;
}

lc_status lc_stream_add_copy(lc_stream *stream, uint64_t to, uint64_t from, size_t size) {
    const size_t most = 1 << 30;
    for (size_t done = 0; done < size; done += most) {
        struct lc_copy_arguments a = {0, lc_ceil_div(lc_min(size - done, most), 16), to + done,
                                      from ? from + done : 0};
        LC_TRY(lc_stream_add(stream, LC_KERNEL_copy, 0, 0, lc_ceil_div(a.count, LC_GROUP_SIZE), &a,
                             sizeof a));
    }
    return LC_OK;
}

static lc_status find_program(lc_device *device, lc_launch *launch) {
    for (int64_t i = 0; i < device->n_programs; i++) {
        const struct lc_program *known = &device->programs[i];
        if (known->kernel != launch->kernel || known->type != launch->type ||
            known->size != launch->size)
            continue;
        launch->program = known->program;
        return LC_OK;
    }
    LC_TRY(lc_grow(&device->programs, &device->program_capacity, device->n_programs + 1,
                   sizeof(struct lc_program)));
    LC_TRY(device->platform->program_new(device->gpu, launch->kernel, launch->type, launch->size,
                                         &launch->program));
    device->programs[device->n_programs++] =
        (struct lc_program){launch->kernel, launch->type, launch->size, launch->program};
    return LC_OK;
}

lc_status lc_stream_compile(lc_device *device, lc_stream *stream) {
    for (int64_t i = 0; i < stream->n_launches; i++)
        LC_TRY(find_program(device, &stream->launches[i]));
    return LC_OK;
}

static lc_status check_lost(lc_device *device, lc_status status) {
    if (status == LC_BACKEND_FAILED) atomic_store(&device->lost, true);
    return status;
}

lc_status lc_stream_submit(lc_device *device, lc_stream *stream) {
    int64_t count = stream->n_launches;
    if (count == 0) return LC_OK;
    bool again = count == stream->n_submitted &&
                 memcmp(stream->launches, stream->submitted, count * sizeof(lc_launch)) == 0;
    stream->n_launches = stream->n_submitted = 0;
    LC_TRY(lc_grow(&stream->submitted, &stream->submitted_capacity, count, sizeof(lc_launch)));
    LC_TRY(check_lost(device, device->platform->submit(device->gpu, stream->queue, stream->launches,
                                                       count, again)));
    memcpy(stream->submitted, stream->launches, count * sizeof(lc_launch));
    stream->n_submitted = count;
    stream->busy = true;
    return LC_OK;
}

lc_status lc_stream_poll(lc_device *device, lc_stream *stream) {
    bool idle = true;
    lc_status status =
        stream->busy ? device->platform->poll(device->gpu, stream->queue, &idle) : LC_OK;
    stream->busy = status == LC_OK && !idle;
    return check_lost(device, status);
}

lc_status lc_stream_wait(lc_device *device, lc_stream *stream, lc_control *control) {
    bool stopping = false;
    for (int64_t start = lc_nanoseconds();;) {
        LC_TRY(lc_stream_poll(device, stream));
        if (!stream->busy) return stopping ? lc_fail_aborted() : LC_OK;
        stopping = stopping || (control && lc_should_stop(control));
        if (lc_nanoseconds() - start < BUSY_NANOSECONDS) lc_yield();
        else lc_sleep(SLEEP_NANOSECONDS);
    }
}
