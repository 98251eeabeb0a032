// A libcuda.so.1 whose one device is this processor, running the real kernels' source.
//
// Work runs only once it has been waited for, new memory is full of NaNs, and an allocation ends
// at a page that cannot be touched. The stand_in_ functions let a test look in and break things.
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include <map>
#include <mutex>
#include <vector>

#include "threads.h"

namespace {
struct arguments {
    uint64_t words[16];
};

struct launch {
    void (*kernel)(arguments);
    uint32_t n_blocks;
    arguments given;
};

struct stream {
    std::vector<launch> waiting, captured;
    bool capturing, asked;
};

enum { PAGE = 4096 };

std::mutex lock;
std::map<uint64_t, size_t> allocations;
int64_t n_objects, n_graph_launches, allocations_left = -1;
thread_local int n_pushed;
CUresult sticky;
bool captures_fail;
const launch *current;

#define CALL                                                                                       \
    std::lock_guard<std::mutex> guard(lock);                                                       \
    if (!n_pushed) return CUDA_ERROR_INVALID_CONTEXT

template <class Handle, class T> CUresult create(Handle *handle, T *object) {
    n_objects++;
    *handle = reinterpret_cast<Handle>(object);
    return CUDA_SUCCESS;
}

template <class T, class Handle> CUresult destroy(Handle handle) {
    n_objects--;
    delete reinterpret_cast<T *>(handle);
    return CUDA_SUCCESS;
}

// Runs a stream's waiting launches, and returns the sticky error, if any.
CUresult finish(stream *s) {
    for (const launch &each : s->waiting)
        if (current = &each;
            !sticky && !run_grid([] { current->kernel(current->given); }, each.n_blocks))
            sticky = CUDA_ERROR_LAUNCH_FAILED;
    s->waiting.clear();
    s->asked = false;
    return sticky;
}

size_t whole_pages(size_t size) { return (size + PAGE - 1) / PAGE * PAGE; }

CUresult allocate(uint64_t *address, size_t size) {
    CALL;
    if (sticky) return sticky;
    if (size > size_t(1) << 32 || allocations_left == 0) return CUDA_ERROR_OUT_OF_MEMORY;
    allocations_left -= allocations_left > 0;
    char *start =
        (char *)mmap(NULL, whole_pages(size) + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(start, whole_pages(size), PROT_READ | PROT_WRITE);
    *address = uint64_t(memset(start + whole_pages(size) - size, 0xff, size));
    allocations[*address] = size;
    return CUDA_SUCCESS;
}

CUresult release(uint64_t address) {
    CALL;
    munmap((void *)(address / PAGE * PAGE), whole_pages(allocations.at(address)) + PAGE);
    allocations.erase(address);
    return CUDA_SUCCESS;
}
} // namespace

extern "C" {
int64_t stand_in_objects() { return n_objects + allocations.size(); }
int64_t stand_in_graph_launches() { return n_graph_launches; }
void stand_in_fail_captures(bool fail) { captures_fail = fail; }
// Makes every allocation after the next `count` fail, or none if `count` is negative.
void stand_in_allow_allocations(int count) { allocations_left = count; }
void stand_in_set_lost(int lost) { sticky = lost ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS; }

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char **text) { return *text = "a failure", CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { return *count = 1, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int index) { return *device = index, CUDA_SUCCESS; }
CUresult cuDeviceGetName(char *name, int size, CUdevice) {
    return snprintf(name, size, "stand-in"), CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice) {
    return *value = which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9 : 0, CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice) { return create(context, &lock); }
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return n_objects--, CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext) { return n_pushed++, CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext *) { return n_pushed--, CUDA_SUCCESS; }

CUresult cuModuleLoadData(CUmodule *module, const void *) {
    CALL;
    return create(module, new int);
}

CUresult cuModuleUnload(CUmodule module) {
    CALL;
    return destroy<int>(module);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule, const char *name) {
    *function = (CUfunction)dlsym(RTLD_DEFAULT, name);
    return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    return allocate((uint64_t *)address, size);
}
CUresult cuMemFree(CUdeviceptr address) { return release(address); }
CUresult cuMemHostAlloc(void **memory, size_t size, unsigned) {
    return allocate((uint64_t *)memory, size);
}
CUresult cuMemFreeHost(void *memory) { return release(uint64_t(memory)); }
CUresult cuMemHostGetDevicePointer(CUdeviceptr *address, void *memory, unsigned) {
    return *address = uint64_t(memory), CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *handle, unsigned) {
    CALL;
    return create(handle, new stream());
}

CUresult cuStreamDestroy(CUstream handle) {
    CALL;
    return destroy<stream>(handle);
}

CUresult cuStreamSynchronize(CUstream handle) {
    CALL;
    return finish((stream *)handle);
}

CUresult cuStreamQuery(CUstream handle) {
    CALL;
    stream *s = (stream *)handle;
    if (s->waiting.empty() || s->asked) return finish(s);
    s->asked = true;
    return CUDA_ERROR_NOT_READY;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *shape, CUfunction kernel, void **given, void **) {
    CALL;
    stream *s = (stream *)shape->hStream;
    if (shape->blockDimX != 256 || !shape->gridDimX) return CUDA_ERROR_INVALID_VALUE;
    (s->capturing ? s->captured : s->waiting)
        .push_back({(void (*)(arguments))kernel, shape->gridDimX, *(arguments *)given[0]});
    return sticky;
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode) {
    CALL;
    ((stream *)handle)->capturing = true;
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph *graph) {
    CALL;
    stream *s = (stream *)handle;
    s->capturing = false;
    if (captures_fail) return s->captured.clear(), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    return create(graph, new std::vector<launch>(std::move(s->captured)));
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *ready, CUgraph graph, unsigned long long) {
    CALL;
    return create(ready, new std::vector<launch>(*(std::vector<launch> *)graph));
}

CUresult cuGraphDestroy(CUgraph graph) {
    CALL;
    return destroy<std::vector<launch>>(graph);
}

CUresult cuGraphExecDestroy(CUgraphExec ready) { return cuGraphDestroy((CUgraph)ready); }

CUresult cuGraphLaunch(CUgraphExec ready, CUstream handle) {
    CALL;
    n_graph_launches++;
    for (const launch &each : *(std::vector<launch> *)ready)
        ((stream *)handle)->waiting.push_back(each);
    return sticky;
}
}
