// What Vulkan and CUDA each provide: memory that kernels can address, and queues of launches.
// Even a copy is a kernel, so that is all there is.
#pragma once

#include "backends/device/kernels/arguments.h"
#include "base/base.h"

#define LC_KERNEL_NAME(name, kind) LC_KERNEL_##name,
typedef enum { LC_DEVICE_KERNELS(LC_KERNEL_NAME) LC_KERNEL_COUNT } lc_kernel;

typedef union {
    uint32_t n_groups; // the first member of every structure below
    struct lc_copy_arguments copy;
    struct lc_map_arguments map;
    struct lc_norm_arguments norm;
    struct lc_rope_arguments rope;
    struct lc_product_arguments product;
    struct lc_experts_arguments experts;
    struct lc_attention_arguments attention;
} lc_arguments;
_Static_assert(sizeof(lc_arguments) == 128, "Vulkan promises no more");

// One launch of a kernel, in the variant that `type` and `size` select.
typedef struct {
    lc_kernel kernel;
    uint32_t type, size;
    void *program; // the platform's compiled form of that variant
    lc_arguments arguments;
} lc_launch;

// One allocation of memory that kernels can address.
typedef struct {
    uint64_t address;
    char *mapped; // its address on the host, or NULL if it is not mapped
    size_t size;
    void *handles[2]; // for the platform's own use
} lc_allocation;

// The functions of a platform. `gpu`, `program` and `queue` are the platform's own objects. Any
// thread may call, but only one at a time uses a queue. A failure is LC_NO_MEMORY or
// LC_BACKEND_FAILED, and leaves nothing to free.
typedef struct {
    const char *name;
    // Counts the usable devices. It fails if there is no driver.
    lc_status (*count)(int *count);
    lc_status (*open)(int index, void **gpu, char description[256]);
    void (*close)(void *gpu);
    lc_status (*allocate)(void *gpu, size_t size, bool mapped, lc_allocation *block);
    void (*free)(void *gpu, lc_allocation block);
    lc_status (*program_new)(void *gpu, lc_kernel kernel, uint32_t type, uint32_t size,
                             void **program);
    void (*program_free)(void *gpu, void *program);
    lc_status (*queue_new)(void *gpu, void **queue);
    void (*queue_free)(void *gpu, void *queue);
    // Submits launches to an idle queue. Each sees the writes of all that came before it. If
    // `again`, they are the same as the queue's last submission.
    lc_status (*submit)(void *gpu, void *queue, const lc_launch *launches, int64_t count,
                        bool again);
    // Tells whether the queue is idle. Once it is, the host sees what was written to mapped memory.
    lc_status (*poll)(void *gpu, void *queue, bool *idle);
} lc_platform;

extern const lc_platform lc_cuda_platform, lc_vulkan_platform;
