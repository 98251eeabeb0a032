// Vulkan's loader, which is loaded at run time, and an open device.
#pragma once

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include "backends/device/platform.h"

// clang-format off
#define LC_VULKAN_FUNCTIONS(X)                                                                     \
    X(EnumeratePhysicalDevices) X(GetPhysicalDeviceProperties) X(GetPhysicalDeviceProperties2)     \
    X(GetPhysicalDeviceFeatures2) X(GetPhysicalDeviceQueueFamilyProperties)                        \
    X(GetPhysicalDeviceMemoryProperties) X(CreateDevice) X(DestroyDevice) X(GetDeviceQueue)        \
    X(CreatePipelineLayout) X(DestroyPipelineLayout) X(CreateShaderModule) X(DestroyShaderModule)  \
    X(CreateComputePipelines) X(DestroyPipeline) X(CreateBuffer) X(DestroyBuffer)                  \
    X(GetBufferMemoryRequirements) X(AllocateMemory) X(FreeMemory) X(BindBufferMemory)             \
    X(MapMemory) X(GetBufferDeviceAddress) X(CreateCommandPool) X(DestroyCommandPool)              \
    X(ResetCommandPool) X(AllocateCommandBuffers) X(BeginCommandBuffer) X(EndCommandBuffer)        \
    X(CmdBindPipeline) X(CmdPushConstants) X(CmdDispatch) X(CmdPipelineBarrier) X(CreateFence)     \
    X(DestroyFence) X(ResetFences) X(GetFenceStatus) X(WaitForFences) X(QueueSubmit)
// clang-format on

#define LC_VULKAN_MEMBER(name) PFN_vk##name name;
extern struct lc_vulkan_functions {
    LC_VULKAN_FUNCTIONS(LC_VULKAN_MEMBER)
} lc_vk;

typedef struct {
    VkDevice device;
    uint32_t family;
    VkQueue queue;
    lc_mutex queue_lock;
    VkPipelineLayout layout;
    VkPhysicalDeviceMemoryProperties memory;
    VkDeviceSize largest_allocation;
} lc_vulkan_gpu;

lc_status lc_vulkan_checked(VkResult result, const char *call);
#define LC_VK(name, ...) lc_vulkan_checked(lc_vk.name(__VA_ARGS__), #name)

lc_status lc_vulkan_count(int *count);
lc_status lc_vulkan_open(int index, void **gpu, char description[256]);
void lc_vulkan_close(void *gpu);
