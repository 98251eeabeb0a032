// What Vulkan and CUDA each provide: memory that kernels can address, and queues of launches.
// Even a copy is a kernel, so that is all there is.
#pragma once

#include "backends/device/kernels/arguments.h"
#include "base/base.h"

#define LC_KERNEL_NAME(name, kind) LC_KERNEL_##name,
typedef enum { LC_DEVICE_KERNELS(LC_KERNEL_NAME) LC_KERNEL_COUNT } lc_kernel;

typedef union {
    uint32_t n_groups; // which each kind starts with
    struct lc_copy_arguments copy;
    struct lc_map_arguments map;
    struct lc_norm_arguments norm;
    struct lc_rope_arguments rope;
    struct lc_product_arguments product;
    struct lc_experts_arguments experts;
    struct lc_attention_arguments attention;
} lc_arguments;
_Static_assert(sizeof(lc_arguments) == 128, "Vulkan promises no more");

typedef struct {
    lc_kernel kernel;
    uint32_t type, size;
    void *program; // the platform's own form of that variant
    lc_arguments arguments;
} lc_launch;

typedef struct {
    uint64_t address;
    char *mapped; // if the host can reach it too
    size_t size;
    void *handles[2];
} lc_block;

// `gpu`, `program` and `queue` are the platform's own objects. Any thread may call, but only one at
// a time uses a queue. A failure is LC_NO_MEMORY or LC_BACKEND_FAILED, and leaves nothing to free.
typedef struct {
    const char *name;
    // Fails if there is no driver.
    lc_status (*count)(int *count);
    lc_status (*open)(int index, void **gpu, char description[256]);
    void (*close)(void *gpu);
    lc_status (*allocate)(void *gpu, size_t size, bool mapped, lc_block *block);
    void (*free)(void *gpu, lc_block block);
    lc_status (*program_new)(void *gpu, lc_kernel kernel, uint32_t type, uint32_t size,
                             void **program);
    void (*program_free)(void *gpu, void *program);
    lc_status (*queue_new)(void *gpu, void **queue);
    void (*queue_free)(void *gpu, void *queue);
    // To an idle queue. Each launch sees all that came before it. If `again`, they are those of the
    // queue's last submission.
    lc_status (*submit)(void *gpu, void *queue, const lc_launch *launches, int64_t count,
                        bool again);
    // Once it is idle, the host sees what was written to mapped memory.
    lc_status (*poll)(void *gpu, void *queue, bool *idle);
} lc_platform;

extern const lc_platform lc_cuda_platform, lc_vulkan_platform;
