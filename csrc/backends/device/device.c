// Finding, opening and closing devices.
#include "backends/device/device.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int lc_device_max_head_size(void) { return LC_DEVICE_MAX_HEAD; }

static const lc_platform *const PLATFORMS[] = {
#ifdef LC_HAVE_CUDA
    &lc_cuda_platform,
#endif
#ifdef LC_HAVE_VULKAN
    &lc_vulkan_platform,
#endif
    NULL,
};

static lc_mutex registry_lock = LC_MUTEX_INIT;
static lc_device *open_devices;
// This is 1 + the fork count of the process that first called a GPU driver, or 0.
static atomic_int drivers_started_in;

static lc_status fail_inherited(void) {
    return lc_fail(LC_BACKEND_FAILED, "a device cannot be used in a process that was forked after "
                                      "its driver started; use multiprocessing's spawn method");
}

static lc_status start_drivers(void) {
    int first = 0, own = 1 + lc_fork_count();
    atomic_compare_exchange_strong(&drivers_started_in, &first, own);
    return !first || first == own ? LC_OK : fail_inherited();
}

const char *lc_platform_name(int index) { return PLATFORMS[index] ? PLATFORMS[index]->name : NULL; }

bool lc_device_name(int index, char name[LC_NAME_SIZE]) {
    for (const lc_platform *const *platform = PLATFORMS; *platform && start_drivers() == LC_OK;
         platform++) {
        int count;
        if ((*platform)->count(&count) != LC_OK) continue;
        if (index < count) return snprintf(name, LC_NAME_SIZE, "%s:%d", (*platform)->name, index);
        index -= count;
    }
    return false;
}

lc_status lc_device_lock(lc_device *device) {
    if (lc_device_inherited(device)) return fail_inherited();
    if (atomic_load(&device->lost))
        return lc_fail(LC_BACKEND_FAILED, "%s has failed; close all that is on it", device->name);
    lc_lock(&device->lock);
    return LC_OK;
}

lc_status lc_device_unlock(lc_device *device, lc_status status) {
    lc_unlock(&device->lock);
    return status;
}

static void destroy_device(void *object) {
    lc_device *device = object;
    lc_stream_free(device, device->transfers);
    if (!lc_device_inherited(device)) {
        lc_lock(&registry_lock);
        lc_device **link = &open_devices;
        while (*link && *link != device) link = &(*link)->next_open;
        if (*link) *link = device->next_open;
        lc_unlock(&registry_lock);
        for (int64_t i = 0; i < device->n_programs; i++)
            device->platform->program_free(device->gpu, device->programs[i].program);
        if (device->gpu) device->platform->close(device->gpu);
        lc_mutex_destroy(&device->lock);
    }
    free(device->programs);
}

static void free_stream(lc_backend *backend, lc_stream *stream) {
    lc_stream_free((lc_device *)backend, stream);
}

// Opens a device that is not open yet. It leaves what it has made in *result, after a failure too.
static lc_status open_anew(const lc_platform *platform, int index, const char *name,
                           lc_device **result) {
    static const lc_backend_api API = {lc_device_allocate,       lc_device_free,
                                       lc_device_transfer,       lc_device_run,
                                       lc_device_transfers_done, free_stream};
    int count;
    LC_TRY(platform->count(&count));
    if (index >= count)
        return lc_fail(LC_BACKEND_FAILED, "there is no device '%s': %s has %d that can be used",
                       name, platform->name, count);
    lc_device *device = *result = lc_object_new(sizeof *device, LC_KIND_BACKEND, destroy_device);
    if (!device) return lc_fail_memory();
    device->base.api = &API;
    device->base.is_device = true;
    device->platform = platform;
    device->fork_count = lc_fork_count();
    lc_mutex_init(&device->lock);
    strcpy(device->name, name);
    LC_TRY(platform->open(index, &device->gpu, device->base.description));
    LC_TRY(lc_stream_new(device, &device->transfers));
    device->next_open = open_devices;
    open_devices = device;
    return LC_OK;
}

static lc_status open_on(const lc_platform *platform, int index, const char *name,
                         lc_backend **backend) {
    LC_TRY(start_drivers());
    lc_lock(&registry_lock);
    lc_device *device = open_devices;
    while (device && (strcmp(device->name, name) || atomic_load(&device->lost) ||
                      !lc_retain_if_alive(device)))
        device = device->next_open;
    lc_status status = device ? LC_OK : open_anew(platform, index, name, &device);
    lc_unlock(&registry_lock);
    if (status == LC_OK) *backend = &device->base;
    else lc_release(device);
    return status;
}

lc_status lc_device_open(const char *name, lc_backend **backend) {
    char built[64] = "cpu", spelled[LC_NAME_SIZE];
    const char *colon = strchr(name, ':');
    int index = colon && strlen(colon) <= 5 ? abs(atoi(colon + 1)) : 0;
    for (const lc_platform *const *platform = PLATFORMS; *platform; platform++) {
        snprintf(spelled, sizeof spelled, "%s:%d", (*platform)->name, index);
        if (strcmp(name, spelled) == 0) return open_on(*platform, index, name, backend);
        strcat(strcat(strcat(built, ", "), (*platform)->name), ":N");
    }
    return lc_fail(LC_BACKEND_FAILED, "there is no device '%.64s'; this build has: %s%s", name,
                   built,
                   *PLATFORMS ? "" : ". GPUs need a build with -Dcuda=enabled or -Dvulkan=enabled");
}
