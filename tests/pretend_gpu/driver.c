// CUDA's bookkeeping, for devices whose memory is the host's. It is preloaded, and so answers in the real libraries' place.
// Work is done by the time that a call returns, so streams and events have nothing to wait for. kernels.py does the sums.

#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static const size_t GIB = 1UL << 30;
static const size_t ALIGNMENT = 512;
static const int CUDA_13 = 13000;
static const int HOPPER = 9;
static const int MULTIPROCESSORS = 132;

// The process

static pid_t first_user;
static __thread int current_device;
static _Atomic unsigned devices_in_use;  // One bit for each.

// A real driver is lost to any fork of a process that has used it.
static cudaError_t enter(void) {
    if (!first_user) first_user = getpid();
    return first_user == getpid() ? cudaSuccess : cudaErrorInitializationError;
}

static cudaError_t use_current_device(void) {
    devices_in_use |= 1u << current_device;
    return enter();
}

static void *new_handle(void) { return malloc(1); }

// Devices

static int device_count(void) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (!visible) return 2;
    int count = *visible != '\0';
    for (; *visible; visible++) count += *visible == ',';
    return count;
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = device_count();
    return *count ? enter() : cudaErrorNoDevice;
}

cudaError_t cudaGetDevice(int *device) {
    *device = current_device;
    return enter();
}

cudaError_t cudaSetDevice(int device) {
    if (device >= device_count()) return cudaErrorInvalidDevice;
    current_device = device;
    return use_current_device();
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .name = "Pretend GPU",  // No real model's name, so that nobody takes its figures for that one's.
        .major = HOPPER,
        .totalGlobalMem = 80 * GIB,
        .multiProcessorCount = MULTIPROCESSORS,
        .warpSize = 32,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 2048,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {INT32_MAX, 65535, 65535},
        .sharedMemPerBlock = 48 * 1024,
        .regsPerMultiprocessor = 65536,
    };
    return enter();
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    *value = 0;
    if (attribute == cudaDevAttrComputeCapabilityMajor) *value = HOPPER;
    if (attribute == cudaDevAttrMultiProcessorCount) *value = MULTIPROCESSORS;
    return enter();
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = CUDA_13;
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    *can = 0;
    return enter();
}

// Memory

cudaError_t cudaMalloc(void **memory, size_t size) {
    return posix_memalign(memory, ALIGNMENT, size) ? cudaErrorMemoryAllocation : use_current_device();
}

cudaError_t cudaFree(void *memory) {
    free(memory);
    return enter();
}

cudaError_t cudaMemGetInfo(size_t *unused, size_t *total) {
    *unused = 79 * GIB;
    *total = 80 * GIB;
    return enter();
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    memmove(to, from, size);
    return enter();
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
    return cudaMemcpy(to, from, size, kind);
}

cudaError_t cudaMemsetAsync(void *memory, int value, size_t size, cudaStream_t stream) {
    memset(memory, value, size);
    return enter();
}

// Pinned memory. torch keeps it for reuse, so it is never given back here.

static struct Pinned {
    const char *start;
    size_t size;
    struct Pinned *next;
} *pinned;
static pthread_mutex_t pinning = PTHREAD_MUTEX_INITIALIZER;

cudaError_t cudaHostAlloc(void **memory, size_t size, unsigned flags) {
    cudaError_t error = cudaMalloc(memory, size);
    if (error) return error;
    struct Pinned *block = malloc(sizeof *block);
    pthread_mutex_lock(&pinning);
    *block = (struct Pinned){*memory, size, pinned};
    pinned = block;
    pthread_mutex_unlock(&pinning);
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *memory) { return enter(); }

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
    const char *address = pointer;
    *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
    for (struct Pinned *block = pinned; block; block = block->next)
        if (block->start <= address && address < block->start + block->size) attributes->type = cudaMemoryTypeHost;
    return cudaSuccess;
}

// Expandable segments. The range that torch reserves is usable at once, and the system backs what is touched.

CUresult cuMemAddressReserve(CUdeviceptr *start, size_t size, size_t alignment, CUdeviceptr wish, unsigned long long flags) {
    void *range = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    *start = (CUdeviceptr)range;
    return range == MAP_FAILED ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *kind, unsigned long long flags) {
    *handle = (CUmemGenericAllocationHandle)new_handle();
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *kind, CUmemAllocationGranularity_flags flags) {
    *bytes = 2 << 20;
    return CUDA_SUCCESS;
}

// Streams

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    *stream = new_handle();
    return enter();
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -3;
    return enter();
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = cudaStreamCaptureStatusNone;
    return enter();
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                     size_t *count) {
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) { return enter(); }
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) { return enter(); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return enter(); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return enter(); }
cudaError_t cudaDeviceSynchronize(void) { return enter(); }

// Events

struct CUevent_st {
    struct timespec recorded;
};

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    *event = calloc(1, sizeof **event);
    return enter();
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    clock_gettime(CLOCK_MONOTONIC, &event->recorded);
    return enter();
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    *milliseconds = 1e3 * (end->recorded.tv_sec - start->recorded.tv_sec);
    *milliseconds += 1e-6 * (end->recorded.tv_nsec - start->recorded.tv_nsec);
    return enter();
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    free(event);
    return enter();
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return enter(); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return enter(); }

// Kernels. One that gets here has no replacement in kernels.py, and must not seem to have run.

static __thread cudaError_t last_error;

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t stream) {
    return last_error = cudaErrorNoKernelImageForDevice;
}

cudaError_t __cudaLaunchKernel(void) { return last_error = cudaErrorNoKernelImageForDevice; }
cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

// The lower interface, whose functions torch looks up by name

CUresult cuInit(unsigned flags) { return (CUresult)enter(); }
CUresult cuDriverGetVersion(int *version) { return (CUresult)cudaDriverGetVersion(version); }
CUresult cuCtxSetCurrent(CUcontext context) { return CUDA_SUCCESS; }

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = (CUcontext)&devices_in_use;  // Anything but null.
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    *value = 0;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
    *flags = 0;
    *is_active = (devices_in_use >> device) & 1;
    return CUDA_SUCCESS;
}

static CUresult succeed(void) { return CUDA_SUCCESS; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *result) {
    void *ours = dlsym(RTLD_DEFAULT, name);
    *function = ours ? ours : succeed;
    if (result) *result = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}
