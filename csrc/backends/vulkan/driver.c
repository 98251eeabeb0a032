// Finding the Vulkan devices that can run the kernels, and opening one.
#include "backends/vulkan/driver.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_DEVICES = 64, MAX_FAMILIES = 32, SHARED_BYTES = 32 << 10 };

struct lc_vulkan_functions lc_vk;

// The usable devices are found once, and kept until the process ends. Discrete GPUs come first, and
// software last.
static VkPhysicalDevice usable[MAX_DEVICES];
static int n_usable;
static const char *start_error;

lc_status lc_vulkan_checked(VkResult result, const char *call) {
    if (result >= VK_SUCCESS) return LC_OK;
    if (result == VK_ERROR_OUT_OF_HOST_MEMORY || result == VK_ERROR_OUT_OF_DEVICE_MEMORY ||
        result == VK_ERROR_TOO_MANY_OBJECTS)
        return lc_fail(LC_NO_MEMORY, "Vulkan: out of memory in vk%s", call);
    return lc_fail(LC_BACKEND_FAILED, "Vulkan: %s in vk%s (%d)",
                   result == VK_ERROR_DEVICE_LOST ? "the device was lost" : "a failure", call,
                   result);
}

typedef struct {
    VkPhysicalDeviceFeatures2 core;
    VkPhysicalDeviceVulkan11Features v11;
    VkPhysicalDeviceVulkan12Features v12;
} features;

static void chain(features *f) {
    *f = (features){
        {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, .pNext = &f->v11},
        {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES, .pNext = &f->v12},
        {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES},
    };
}

#define NEEDED_FEATURES(X)                                                                         \
    X(core.features.shaderInt64)                                                                   \
    X(v11.storageBuffer16BitAccess) X(v12.storageBuffer8BitAccess) X(v12.bufferDeviceAddress)

// Returns a compute queue family, or MAX_FAMILIES if there is none. It prefers one without
// graphics, which does not queue behind the desktop.
static uint32_t compute_family(VkPhysicalDevice device) {
    VkQueueFamilyProperties families[MAX_FAMILIES];
    uint32_t count = MAX_FAMILIES, best = MAX_FAMILIES;
    lc_vk.GetPhysicalDeviceQueueFamilyProperties(device, &count, families);
    for (uint32_t i = 0; i < count; i++)
        if (families[i].queueFlags & VK_QUEUE_COMPUTE_BIT &&
            (best == MAX_FAMILIES || families[best].queueFlags & VK_QUEUE_GRAPHICS_BIT))
            best = i;
    return best;
}

static bool is_usable(VkPhysicalDevice device, VkPhysicalDeviceType type) {
    VkPhysicalDeviceProperties properties;
    lc_vk.GetPhysicalDeviceProperties(device, &properties);
    if (properties.deviceType != type || properties.apiVersion < VK_API_VERSION_1_2 ||
        properties.limits.maxComputeWorkGroupInvocations < LC_GROUP_SIZE ||
        properties.limits.maxComputeWorkGroupSize[0] < LC_GROUP_SIZE ||
        properties.limits.maxComputeSharedMemorySize < SHARED_BYTES)
        return false;
    features has;
    chain(&has);
    lc_vk.GetPhysicalDeviceFeatures2(device, &has.core);
#define HAS(feature) &&has.feature
    return compute_family(device) < MAX_FAMILIES NEEDED_FEATURES(HAS);
}

// Loads Vulkan and lists the usable devices. Returns NULL, or an error message.
static const char *start(void) {
    void *library = lc_load_library("libvulkan.so.1", "libvulkan.1.dylib", "vulkan-1.dll");
    if (!library) return "libvulkan.so.1 is missing";
    PFN_vkGetInstanceProcAddr find =
        (PFN_vkGetInstanceProcAddr)lc_find_symbol(library, "vkGetInstanceProcAddr");
    VkApplicationInfo application = {VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                     .pApplicationName = "llamacy",
                                     .apiVersion = VK_API_VERSION_1_2};
    VkInstanceCreateInfo wanted = {VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                   .pApplicationInfo = &application};
    VkInstance instance;
    if (!find || ((PFN_vkCreateInstance)find(NULL, "vkCreateInstance"))(&wanted, NULL, &instance) !=
                     VK_SUCCESS)
        return "no driver is installed";
#define FIND(name) &&(lc_vk.name = (PFN_vk##name)find(instance, "vk" #name))
    if (!(true LC_VULKAN_FUNCTIONS(FIND))) return "the loader is older than Vulkan 1.2";

    VkPhysicalDevice all[MAX_DEVICES];
    uint32_t count = MAX_DEVICES;
    if (lc_vk.EnumeratePhysicalDevices(instance, &count, all) < VK_SUCCESS) count = 0;
    static const VkPhysicalDeviceType ORDER[] = {
        VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU, VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU,
        VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU, VK_PHYSICAL_DEVICE_TYPE_OTHER,
        VK_PHYSICAL_DEVICE_TYPE_CPU};
    for (int rank = 0; rank < LC_COUNT(ORDER); rank++)
        for (uint32_t i = 0; i < count; i++)
            if (is_usable(all[i], ORDER[rank])) usable[n_usable++] = all[i];
    return NULL;
}

static void start_once(void) { start_error = start(); }

lc_status lc_vulkan_count(int *count) {
    static lc_once once = LC_ONCE_INIT;
    lc_call_once(&once, start_once);
    *count = n_usable;
    return start_error ? lc_fail(LC_BACKEND_FAILED, "Vulkan: %s", start_error) : LC_OK;
}

void lc_vulkan_close(void *object) {
    lc_vulkan_gpu *gpu = object;
    if (gpu->layout) lc_vk.DestroyPipelineLayout(gpu->device, gpu->layout, NULL);
    if (gpu->device) lc_vk.DestroyDevice(gpu->device, NULL);
    lc_mutex_destroy(&gpu->queue_lock);
    free(gpu);
}

static lc_status set_up(lc_vulkan_gpu *gpu, VkPhysicalDevice physical, char description[256]) {
    VkPhysicalDeviceVulkan11Properties limits = {
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES};
    VkPhysicalDeviceProperties2 properties = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2,
                                              .pNext = &limits};
    lc_vk.GetPhysicalDeviceProperties2(physical, &properties);
    memcpy(description, properties.properties.deviceName, 256);
    gpu->largest_allocation = limits.maxMemoryAllocationSize;
    lc_vk.GetPhysicalDeviceMemoryProperties(physical, &gpu->memory);
    gpu->family = compute_family(physical);

    features needed;
    chain(&needed);
#define NEED(feature) needed.feature = VK_TRUE;
    NEEDED_FEATURES(NEED)
    VkDeviceQueueCreateInfo queue = {VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                     .queueFamilyIndex = gpu->family, .queueCount = 1,
                                     .pQueuePriorities = &(float){1}};
    VkDeviceCreateInfo device = {VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO, &needed.core,
                                 .queueCreateInfoCount = 1, .pQueueCreateInfos = &queue};
    VkDevice made;
    LC_TRY(LC_VK(CreateDevice, physical, &device, NULL, &made));
    lc_vk.GetDeviceQueue(gpu->device = made, gpu->family, 0, &gpu->queue);
    VkPushConstantRange arguments = {VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof(lc_arguments)};
    VkPipelineLayoutCreateInfo layout = {VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                         .pushConstantRangeCount = 1,
                                         .pPushConstantRanges = &arguments};
    return LC_VK(CreatePipelineLayout, gpu->device, &layout, NULL, &gpu->layout);
}

lc_status lc_vulkan_open(int index, void **result, char description[256]) {
    lc_vulkan_gpu *gpu = lc_allocate(1, sizeof *gpu);
    if (!gpu) return lc_fail_memory();
    lc_mutex_init(&gpu->queue_lock);
    lc_status status = set_up(gpu, usable[index], description);
    if (status == LC_OK) *result = gpu;
    else lc_vulkan_close(gpu);
    return status;
}
