// The Vulkan platform. Kernels reach memory by address, so there are no descriptors.
#include <stdlib.h>

#include "backends/vulkan/driver.h"

#include "shaders.h"

// A dispatch may be only 65,535 groups wide.
enum { DISPATCH_WIDTH = 1 << 15 };

typedef struct {
    VkCommandPool pool;
    VkCommandBuffer commands;
    VkFence fence;
    bool pending;
} vulkan_queue;

static void free_block(void *object, lc_allocation block) {
    const lc_vulkan_gpu *gpu = object;
    lc_vk.DestroyBuffer(gpu->device, block.handles[0], NULL);
    lc_vk.FreeMemory(gpu->device, block.handles[1], NULL);
}

// Returns the first memory type that fits, as Vulkan lists the best first, or VK_MAX_MEMORY_TYPES
// if none does.
static uint32_t memory_type(const lc_vulkan_gpu *gpu, VkMemoryRequirements needs,
                            VkMemoryPropertyFlags flags) {
    for (uint32_t i = 0; i < gpu->memory.memoryTypeCount; i++) {
        VkMemoryType type = gpu->memory.memoryTypes[i];
        if (needs.memoryTypeBits >> i & 1 && (type.propertyFlags & flags) == flags &&
            needs.size <= gpu->memory.memoryHeaps[type.heapIndex].size)
            return i;
    }
    return VK_MAX_MEMORY_TYPES;
}

// Allocates memory for a new buffer and binds it, mapping it too if `mapped`.
static lc_status bind_memory(const lc_vulkan_gpu *gpu, bool mapped, lc_allocation *block) {
    VkBuffer buffer = block->handles[0];
    VkMemoryRequirements needs;
    lc_vk.GetBufferMemoryRequirements(gpu->device, buffer, &needs);
    const VkMemoryPropertyFlags visible =
        VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    uint32_t type = memory_type(gpu, needs,
                                mapped ? visible | VK_MEMORY_PROPERTY_HOST_CACHED_BIT
                                       : VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT);
    if (mapped && type == VK_MAX_MEMORY_TYPES) type = memory_type(gpu, needs, visible);
    if (type == VK_MAX_MEMORY_TYPES) return lc_fail_memory();
    VkMemoryAllocateFlagsInfo addressed = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                           .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
    VkMemoryAllocateInfo wanted = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &addressed, needs.size,
                                   type};
    VkDeviceMemory memory;
    LC_TRY(LC_VK(AllocateMemory, gpu->device, &wanted, NULL, &memory));
    block->handles[1] = memory;
    LC_TRY(LC_VK(BindBufferMemory, gpu->device, buffer, memory, 0));
    block->address = lc_vk.GetBufferDeviceAddress(
        gpu->device,
        &(VkBufferDeviceAddressInfo){VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, NULL, buffer});
    return mapped
               ? LC_VK(MapMemory, gpu->device, memory, 0, VK_WHOLE_SIZE, 0, (void **)&block->mapped)
               : LC_OK;
}

static lc_status allocate(void *object, size_t size, bool mapped, lc_allocation *result) {
    const lc_vulkan_gpu *gpu = object;
    if (size > gpu->largest_allocation)
        return lc_fail(LC_NO_MEMORY, "Vulkan: %zu bytes are more than the device allows at once",
                       size);
    VkBufferCreateInfo wanted = {VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, .size = size,
                                 .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT |
                                          VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT};
    VkBuffer buffer;
    LC_TRY(LC_VK(CreateBuffer, gpu->device, &wanted, NULL, &buffer));
    lc_allocation block = {.size = size, .handles = {buffer}};
    lc_status status = bind_memory(gpu, mapped, &block);
    if (status == LC_OK) *result = block;
    else free_block(object, block);
    return status;
}

static lc_status program_new(void *object, lc_kernel kernel, uint32_t type, uint32_t size,
                             void **program) {
#define SHADER(name, kind)                                                                         \
    {VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO, NULL, 0, sizeof name##_shader, name##_shader},
    static const VkShaderModuleCreateInfo SHADERS[] = {LC_DEVICE_KERNELS(SHADER)};
    static const VkSpecializationMapEntry CONSTANTS[] = {{0, 0, 4}, {1, 4, 4}};
    const lc_vulkan_gpu *gpu = object;
    VkShaderModule module;
    LC_TRY(LC_VK(CreateShaderModule, gpu->device, &SHADERS[kernel], NULL, &module));
    VkSpecializationInfo variant = {2, CONSTANTS, 8, (uint32_t[]){type, size}};
    VkComputePipelineCreateInfo wanted = {
        VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
        .stage = {VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO, NULL, 0,
                  VK_SHADER_STAGE_COMPUTE_BIT, module, "main", &variant},
        .layout = gpu->layout,
    };
    lc_status status =
        LC_VK(CreateComputePipelines, gpu->device, NULL, 1, &wanted, NULL, (VkPipeline *)program);
    lc_vk.DestroyShaderModule(gpu->device, module, NULL);
    return status;
}

static void program_free(void *gpu, void *program) {
    lc_vk.DestroyPipeline(((lc_vulkan_gpu *)gpu)->device, program, NULL);
}

static void queue_free(void *gpu, void *object) {
    VkDevice device = ((lc_vulkan_gpu *)gpu)->device;
    vulkan_queue *queue = object;
    if (queue->pending) lc_vk.WaitForFences(device, 1, &queue->fence, VK_TRUE, UINT64_MAX);
    lc_vk.DestroyFence(device, queue->fence, NULL);
    lc_vk.DestroyCommandPool(device, queue->pool, NULL);
    free(queue);
}

static lc_status set_up_queue(const lc_vulkan_gpu *gpu, vulkan_queue *queue) {
    VkCommandPoolCreateInfo pool = {VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                    .queueFamilyIndex = gpu->family};
    LC_TRY(LC_VK(CreateCommandPool, gpu->device, &pool, NULL, &queue->pool));
    VkCommandBufferAllocateInfo commands = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                            .commandPool = queue->pool, .commandBufferCount = 1};
    LC_TRY(LC_VK(AllocateCommandBuffers, gpu->device, &commands, &queue->commands));
    VkFenceCreateInfo fence = {.sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO};
    return LC_VK(CreateFence, gpu->device, &fence, NULL, &queue->fence);
}

static lc_status queue_new(void *gpu, void **result) {
    vulkan_queue *queue = lc_allocate(1, sizeof *queue);
    if (!queue) return lc_fail_memory();
    lc_status status = set_up_queue(gpu, queue);
    if (status == LC_OK) *result = queue;
    else queue_free(gpu, queue);
    return status;
}

static void barrier_after_kernels(VkCommandBuffer commands, VkPipelineStageFlags stage,
                                  VkAccessFlags access) {
    VkMemoryBarrier barrier = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL, VK_ACCESS_SHADER_WRITE_BIT,
                               access};
    lc_vk.CmdPipelineBarrier(commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, stage, 0, 1, &barrier,
                             0, NULL, 0, NULL);
}

static lc_status record(const lc_vulkan_gpu *gpu, const vulkan_queue *queue,
                        const lc_launch *launches, int64_t count) {
    VkCommandBuffer commands = queue->commands;
    LC_TRY(LC_VK(ResetCommandPool, gpu->device, queue->pool, 0));
    LC_TRY(
        LC_VK(BeginCommandBuffer, commands,
              &(VkCommandBufferBeginInfo){.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO}));
    for (const lc_launch *launch = launches; launch < launches + count; launch++) {
        barrier_after_kernels(commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
                              VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT);
        lc_vk.CmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, launch->program);
        lc_vk.CmdPushConstants(commands, gpu->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0,
                               sizeof(lc_arguments), &launch->arguments);
        uint32_t height = lc_ceil_div(launch->arguments.n_groups, DISPATCH_WIDTH);
        lc_vk.CmdDispatch(commands, lc_ceil_div(launch->arguments.n_groups, height), height, 1);
    }
    barrier_after_kernels(commands, VK_PIPELINE_STAGE_HOST_BIT, VK_ACCESS_HOST_READ_BIT);
    return LC_VK(EndCommandBuffer, commands);
}

static lc_status submit(void *object, void *queue_object, const lc_launch *launches, int64_t count,
                        bool again) {
    lc_vulkan_gpu *gpu = object;
    vulkan_queue *queue = queue_object;
    if (!again) LC_TRY(record(gpu, queue, launches, count));
    LC_TRY(LC_VK(ResetFences, gpu->device, 1, &queue->fence));
    VkSubmitInfo work = {VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1,
                         .pCommandBuffers = &queue->commands};
    lc_lock(&gpu->queue_lock);
    lc_status status = LC_VK(QueueSubmit, gpu->queue, 1, &work, queue->fence);
    lc_unlock(&gpu->queue_lock);
    queue->pending = status == LC_OK;
    return status;
}

static lc_status poll(void *gpu, void *object, bool *idle) {
    vulkan_queue *queue = object;
    VkResult result = lc_vk.GetFenceStatus(((lc_vulkan_gpu *)gpu)->device, queue->fence);
    *idle = result != VK_NOT_READY;
    queue->pending = result != VK_SUCCESS;
    return lc_vulkan_checked(result, "GetFenceStatus");
}

const lc_platform lc_vulkan_platform = {"vulkan",  lc_vulkan_count, lc_vulkan_open, lc_vulkan_close,
                                        allocate,  free_block,      program_new,    program_free,
                                        queue_new, queue_free,      submit,         poll};
