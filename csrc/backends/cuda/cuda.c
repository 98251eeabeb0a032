// The CUDA platform, over the driver API, which is loaded at run time.
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>

#include "backends/device/platform.h"

#include "kernels_image.h"

// clang-format off
#define FUNCTIONS(X)                                                                               \
    X(cuInit) X(cuDriverGetVersion) X(cuGetErrorString)                                            \
    X(cuDeviceGetCount) X(cuDeviceGet) X(cuDeviceGetName) X(cuDeviceGetAttribute)                  \
    X(cuDevicePrimaryCtxRetain) X(cuDevicePrimaryCtxRelease)                                       \
    X(cuCtxPushCurrent) X(cuCtxPopCurrent)                                                         \
    X(cuModuleLoadData) X(cuModuleUnload) X(cuModuleGetFunction) X(cuLaunchKernelEx)               \
    X(cuMemAlloc) X(cuMemFree) X(cuMemHostAlloc) X(cuMemFreeHost) X(cuMemHostGetDevicePointer)     \
    X(cuStreamCreate) X(cuStreamDestroy) X(cuStreamQuery) X(cuStreamSynchronize)                   \
    X(cuStreamBeginCapture) X(cuStreamEndCapture)                                                  \
    X(cuGraphInstantiateWithFlags) X(cuGraphDestroy) X(cuGraphExecDestroy) X(cuGraphLaunch)
// clang-format on

// cuda.h renames a function to its current version, and these macros follow it.
#define DECLARE(name) __typeof__(name) *name;
#define SPELLED(name) #name
#define FIND(name) &&(*(void **)&driver.name = lc_find_symbol(library, SPELLED(name)))
static struct {
    FUNCTIONS(DECLARE)
} driver;
static bool driver_found;

static void find_driver(void) {
    void *library = lc_load_library("libcuda.so.1", "libcuda.dylib", "nvcuda.dll");
    driver_found = library FUNCTIONS(FIND);
}

typedef struct {
    CUdevice device;
    CUcontext context;
    CUmodule module;
    bool overlaps; // a kernel may start before the one ahead of it has finished
} cuda_gpu;

typedef struct {
    CUstream stream;
    CUgraphExec graph; // the last submission as a graph, once it has been repeated
} cuda_queue;

static lc_status checked(CUresult result) {
    if (result == CUDA_SUCCESS) return LC_OK;
    const char *text = NULL;
    driver.cuGetErrorString(result, &text);
    return lc_fail(result == CUDA_ERROR_OUT_OF_MEMORY ? LC_NO_MEMORY : LC_BACKEND_FAILED,
                   "CUDA: %s (%d)", text ? text : "unknown error", result);
}

#define CU_TRY(call) LC_TRY(checked(driver.call))

// Makes the GPU's context current. `leave` restores the calling thread's own, such as PyTorch's.
static lc_status enter(const cuda_gpu *gpu) {
    return checked(driver.cuCtxPushCurrent(gpu->context));
}

static lc_status leave(lc_status status) {
    driver.cuCtxPopCurrent(&(CUcontext){0});
    return status;
}

static lc_status count_devices(int *count) {
    static lc_once once = LC_ONCE_INIT;
    lc_call_once(&once, find_driver);
    if (!driver_found)
        return lc_fail(LC_BACKEND_FAILED,
                       "CUDA: the driver (libcuda.so.1 or nvcuda.dll) is missing, or is older than "
                       "CUDA 12");
    CU_TRY(cuInit(0));
    return checked(driver.cuDeviceGetCount(count));
}

static void close_gpu(void *object) {
    cuda_gpu *gpu = object;
    if (gpu->module && enter(gpu) == LC_OK) {
        driver.cuModuleUnload(gpu->module);
        leave(LC_OK);
    }
    if (gpu->context) driver.cuDevicePrimaryCtxRelease(gpu->device);
    free(gpu);
}

static lc_status set_up(cuda_gpu *gpu, int index, char description[256]) {
    int major, minor, version;
    CU_TRY(cuDeviceGet(&gpu->device, index));
    CU_TRY(cuDeviceGetName(description, 256, gpu->device));
    CU_TRY(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, gpu->device));
    CU_TRY(cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, gpu->device));
    if (10 * major + minor < 75)
        return lc_fail(LC_BACKEND_FAILED, "CUDA: %.99s has compute capability %d.%d; 7.5 is needed",
                       description, major, minor);
    CU_TRY(cuDriverGetVersion(&version));
    // Programmatic dependent launch needs kernels that were built to wait for their inputs, and
    // older drivers cannot put it in a graph.
    gpu->overlaps = major >= 9 && LC_NEWEST_ARCHITECTURE >= 90 && version >= 12030;
    CU_TRY(cuDevicePrimaryCtxRetain(&gpu->context, gpu->device));
    LC_TRY(enter(gpu));
    return leave(checked(driver.cuModuleLoadData(&gpu->module, kernels_image)));
}

static lc_status open_gpu(int index, void **result, char description[256]) {
    cuda_gpu *gpu = lc_allocate(1, sizeof *gpu);
    if (!gpu) return lc_fail_memory();
    lc_status status = set_up(gpu, index, description);
    if (status == LC_OK) *result = gpu;
    else close_gpu(gpu);
    return status;
}

static lc_status allocate(void *gpu, size_t size, bool mapped, lc_allocation *block) {
    LC_TRY(enter(gpu));
    CUdeviceptr address = 0;
    void *host = NULL;
    CUresult result = mapped ? driver.cuMemHostAlloc(&host, size, CU_MEMHOSTALLOC_DEVICEMAP)
                             : driver.cuMemAlloc(&address, size);
    if (mapped && result == CUDA_SUCCESS &&
        (result = driver.cuMemHostGetDevicePointer(&address, host, 0)))
        driver.cuMemFreeHost(host);
    if (result == CUDA_SUCCESS) *block = (lc_allocation){address, host, size, {0}};
    return leave(checked(result));
}

static void free_block(void *gpu, lc_allocation block) {
    if (enter(gpu) != LC_OK) return;
    if (block.mapped) driver.cuMemFreeHost(block.mapped);
    else driver.cuMemFree(block.address);
    leave(LC_OK);
}

static lc_status program_new(void *gpu, lc_kernel kernel, uint32_t type, uint32_t size,
                             void **program) {
#define NAME(name, kind) #name,
    static const char *const NAMES[] = {LC_DEVICE_KERNELS(NAME)};
    char name[64];
    snprintf(name, sizeof name, "%s_%u_%u", NAMES[kernel], type, size);
    LC_TRY(enter(gpu));
    return leave(checked(
        driver.cuModuleGetFunction((CUfunction *)program, ((cuda_gpu *)gpu)->module, name)));
}

// Does nothing, as a kernel is freed with its module.
static void program_free(void *gpu, void *program) { (void)gpu, (void)program; }

static lc_status queue_new(void *gpu, void **result) {
    LC_TRY(enter(gpu));
    cuda_queue *queue = lc_allocate(1, sizeof *queue);
    lc_status status = queue
                           ? checked(driver.cuStreamCreate(&queue->stream, CU_STREAM_NON_BLOCKING))
                           : lc_fail_memory();
    if (status == LC_OK) *result = queue;
    else free(queue);
    return leave(status);
}

static void drop_graph(cuda_queue *queue) {
    if (queue->graph) driver.cuGraphExecDestroy(queue->graph);
    queue->graph = NULL;
}

static void queue_free(void *gpu, void *object) {
    cuda_queue *queue = object;
    if (enter(gpu) == LC_OK) {
        driver.cuStreamSynchronize(queue->stream);
        drop_graph(queue);
        driver.cuStreamDestroy(queue->stream);
        leave(LC_OK);
    }
    free(queue);
}

static lc_status launch_all(const cuda_gpu *gpu, CUstream stream, const lc_launch *launches,
                            int64_t count) {
    CUlaunchAttribute overlap = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                 .value.programmaticStreamSerializationAllowed = 1};
    for (const lc_launch *launch = launches; launch < launches + count; launch++) {
        CUlaunchConfig shape = {
            launch->arguments.n_groups,        1, 1, LC_GROUP_SIZE, 1, 1, 0, stream, &overlap,
            gpu->overlaps && launch > launches};
        CU_TRY(cuLaunchKernelEx(&shape, launch->program, (void *[]){(void *)&launch->arguments},
                                NULL));
    }
    return LC_OK;
}

// Captures the launches as a CUDA graph. That may fail on a healthy GPU, if another library's
// thread synchronises meanwhile. Nothing has run then, and there is no graph.
static void capture(const cuda_gpu *gpu, cuda_queue *queue, const lc_launch *launches,
                    int64_t count) {
    if (driver.cuStreamBeginCapture(queue->stream, CU_STREAM_CAPTURE_MODE_RELAXED)) return;
    lc_status status = launch_all(gpu, queue->stream, launches, count);
    CUgraph graph = NULL;
    if (driver.cuStreamEndCapture(queue->stream, &graph) || status != LC_OK ||
        driver.cuGraphInstantiateWithFlags(&queue->graph, graph, 0))
        queue->graph = NULL;
    if (graph) driver.cuGraphDestroy(graph);
}

// Submits the launches. Capturing a graph costs more than launching its kernels, so that waits
// until the same ones come again.
static lc_status submit(void *gpu, void *object, const lc_launch *launches, int64_t count,
                        bool again) {
    cuda_queue *queue = object;
    LC_TRY(enter(gpu));
    if (!again) drop_graph(queue);
    if (again && count > 1 && !queue->graph) capture(gpu, queue, launches, count);
    lc_status status = queue->graph ? checked(driver.cuGraphLaunch(queue->graph, queue->stream))
                                    : launch_all(gpu, queue->stream, launches, count);
    // Some may have been launched, and their memory is about to be reused.
    if (status != LC_OK) driver.cuStreamSynchronize(queue->stream);
    return leave(status);
}

static lc_status poll(void *gpu, void *queue, bool *idle) {
    LC_TRY(enter(gpu));
    CUresult result = driver.cuStreamQuery(((cuda_queue *)queue)->stream);
    *idle = result != CUDA_ERROR_NOT_READY;
    return leave(*idle ? checked(result) : LC_OK);
}

const lc_platform lc_cuda_platform = {"cuda",    count_devices, open_gpu,    close_gpu,
                                      allocate,  free_block,    program_new, program_free,
                                      queue_new, queue_free,    submit,      poll};
