// The backend that Vulkan and CUDA share: all of it but the platform's own calls.
#pragma once

#include "backends/backends.h"
#include "backends/device/platform.h"
#include "graph/run.h"

// A queue, with the launches that are being built for it, those last submitted, and a staging
// buffer for uploads and downloads.
typedef struct lc_stream {
    void *queue;
    lc_allocation staging;
    lc_launch *launches, *submitted;
    int64_t n_launches, n_submitted, capacity, submitted_capacity;
    bool busy;
} lc_stream;

// Equal pieces of one allocation. A platform's allocations are slow, and Vulkan allows few.
typedef struct lc_device_slab {
    struct lc_device_slab *next;
    lc_allocation block;
    size_t piece_size;
    uint64_t pieces, used; // a bit for each piece that exists, and for each that is in use
} lc_device_slab;

typedef struct lc_device {
    lc_backend base;
    struct lc_device *next_open;
    char name[LC_NAME_SIZE];
    const lc_platform *platform;
    void *gpu;
    int fork_count;
    atomic_bool lost;
    lc_mutex lock; // guards the members below
    lc_device_slab *slabs;
    lc_stream *transfers;
    struct lc_program {
        lc_kernel kernel;
        uint32_t type, size;
        void *program;
    } *programs;
    int64_t n_programs, program_capacity;
} lc_device;

// Tells whether the device was opened before a fork. A driver does not survive one, so the child
// leaves such a device alone.
static inline bool lc_device_inherited(const lc_device *device) {
    return device->fork_count != lc_fork_count();
}

// Locks the device, or fails if it is lost or inherited. After success lc_device_unlock must
// follow, which returns `status`.
lc_status lc_device_lock(lc_device *device);
lc_status lc_device_unlock(lc_device *device, lc_status status);

// ---- stream.c ----

lc_status lc_stream_new(lc_device *device, lc_stream **stream);
void lc_stream_free(lc_device *device, lc_stream *stream);
// Makes an idle stream's staging at least `size` bytes. If it must grow, its contents are lost.
lc_status lc_stream_reserve(lc_device *device, lc_stream *stream, size_t size);
// Appends a launch. `arguments` is the kernel's own structure, whose n_groups is set from the one
// given here.
lc_status lc_stream_add(lc_stream *stream, lc_kernel kernel, uint32_t type, uint32_t size,
                        int64_t n_groups, const void *arguments, size_t arguments_size);
// Appends launches that copy `size` bytes, rounded up to 16, or clear them if `from` is 0.
lc_status lc_stream_add_copy(lc_stream *stream, uint64_t to, uint64_t from, size_t size);
// Finds or compiles each launch's program. The device must be locked.
lc_status lc_stream_compile(lc_device *device, lc_stream *stream);
lc_status lc_stream_submit(lc_device *device, lc_stream *stream);
// Updates stream->busy without waiting.
lc_status lc_stream_poll(lc_device *device, lc_stream *stream);
// Waits until the stream is idle. Submitted work cannot be cancelled, so if `control` asks for a
// stop, it still waits and then returns LC_ABORTED.
lc_status lc_stream_wait(lc_device *device, lc_stream *stream, lc_control *control);

// ---- memory.c and run.c: the backend's functions ----

lc_status lc_device_allocate(lc_backend *backend, size_t size, void **memory);
void lc_device_free(lc_backend *backend, void *memory, size_t size);
lc_status lc_device_transfer(lc_backend *backend, lc_transfer kind, void *to, const void *from,
                             size_t size);
lc_status lc_device_transfers_done(lc_backend *backend, uint64_t count, bool *done);
lc_status lc_device_run(lc_backend *backend, const lc_run *run, lc_workspace *workspace);
