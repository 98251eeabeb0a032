// A device's memory, and copies to, from and within it.
#include <stdlib.h>
#include <string.h>

#include "backends/device/device.h"

enum {
    SLAB_BYTES = 64 << 20,
    FIRST_SLAB_BYTES = 1 << 20,
    STAGED_BYTES = 8 << 20,
    PIECE_ALIGNMENT = 256
};

// Adds a slab for pieces of this size. Slabs double, so that no more is spare than has been in use.
static lc_status add_slab(lc_device *device, size_t size, int64_t n_in_use) {
    int64_t count = lc_max(n_in_use, FIRST_SLAB_BYTES / size);
    count = lc_max(1, lc_min(lc_min(count, 64), SLAB_BYTES / size));
    lc_device_slab *slab = lc_allocate(1, sizeof *slab);
    if (!slab) return lc_fail_memory();
    lc_status status;
    while ((status = device->platform->allocate(device->gpu, count * size, false, &slab->block)) ==
               LC_NO_MEMORY &&
           count > 1)
        count /= 2;
    if (status != LC_OK) {
        free(slab);
        return status;
    }
    *slab = (lc_device_slab){device->slabs, slab->block, size, UINT64_MAX >> (64 - count), 0};
    device->slabs = slab;
    return LC_OK;
}

static lc_status take_piece(lc_device *device, size_t size, void **memory) {
    int64_t n_in_use = 0;
    lc_device_slab *slab = device->slabs;
    for (; slab && (slab->piece_size != size || slab->used == slab->pieces); slab = slab->next)
        if (slab->piece_size == size) n_in_use += __builtin_popcountll(slab->used);
    if (!slab) {
        LC_TRY(add_slab(device, size, n_in_use));
        slab = device->slabs;
    }
    int piece = __builtin_ctzll(~slab->used);
    slab->used |= UINT64_C(1) << piece;
    *memory = (void *)(slab->block.address + piece * size);
    return LC_OK;
}

lc_status lc_device_allocate(lc_backend *backend, size_t size, void **memory) {
    lc_device *device = (lc_device *)backend;
    LC_TRY(lc_device_lock(device));
    lc_status status =
        size > INT64_MAX / 2
            ? LC_NO_MEMORY
            : take_piece(device, lc_round_up(lc_max(size, 1), PIECE_ALIGNMENT), memory);
    if (status == LC_NO_MEMORY)
        lc_fail(status, "cannot allocate %zu bytes on %s", size, device->name);
    return lc_device_unlock(device, status);
}

void lc_device_free(lc_backend *backend, void *memory, size_t size) {
    (void)size;
    lc_device *device = (lc_device *)backend;
    if (lc_device_inherited(device)) return;
    lc_lock(&device->lock);
    // A copy may still be using it.
    lc_stream_wait(device, device->transfers, NULL);
    lc_device_slab **link = &device->slabs;
    while ((uint64_t)memory - (*link)->block.address >= (*link)->block.size) link = &(*link)->next;
    lc_device_slab *slab = *link;
    slab->used &= ~(UINT64_C(1) << ((uint64_t)memory - slab->block.address) / slab->piece_size);
    if (!slab->used) {
        *link = slab->next;
        device->platform->free(device->gpu, slab->block);
        free(slab);
    }
    lc_unlock(&device->lock);
}

static lc_status transfer_chunk(lc_device *device, lc_transfer kind, char *to, const char *from,
                                size_t size) {
    lc_stream *stream = device->transfers;
    LC_TRY(lc_stream_wait(device, stream, NULL));
    if (kind == LC_WRITE || kind == LC_READ) LC_TRY(lc_stream_reserve(device, stream, size));
    if (kind == LC_WRITE) memcpy(stream->staging.mapped, from, size);
    stream->n_launches = 0;
    LC_TRY(lc_stream_add_copy(stream, kind == LC_READ ? stream->staging.address : (uint64_t)to,
                              kind == LC_WRITE ? stream->staging.address : (uint64_t)from, size));
    LC_TRY(lc_stream_compile(device, stream));
    LC_TRY(lc_stream_submit(device, stream));
    atomic_fetch_add(&device->base.n_transfers, 1);
    if (kind != LC_READ) return LC_OK;
    LC_TRY(lc_stream_wait(device, stream, NULL));
    memcpy(to, stream->staging.mapped, size);
    return LC_OK;
}

lc_status lc_device_transfer(lc_backend *backend, lc_transfer kind, void *to, const void *from,
                             size_t size) {
    lc_device *device = (lc_device *)backend;
    size_t most = kind == LC_WRITE || kind == LC_READ ? STAGED_BYTES : size;
    for (size_t done = 0; done < size; done += most) {
        LC_TRY(lc_device_lock(device));
        LC_TRY(lc_device_unlock(device, transfer_chunk(device, kind, (char *)to + done,
                                                       from ? (const char *)from + done : NULL,
                                                       lc_min(size - done, most))));
    }
    return LC_OK;
}

// Each transfer waits for the one before, so only the latest can be under way.
lc_status lc_device_transfers_done(lc_backend *backend, uint64_t count, bool *done) {
    lc_device *device = (lc_device *)backend;
    LC_TRY(lc_device_lock(device));
    lc_status status = lc_stream_poll(device, device->transfers);
    *done = !device->transfers->busy || count < atomic_load(&backend->n_transfers);
    return lc_device_unlock(device, status);
}
