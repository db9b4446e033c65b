/* Eight H100s that compute nothing. null_gpu.py loads this ahead of CUDA's runtime, driver and libraries.
 *
 * Device memory is address space that the host may not touch, and a copy from it gives zeros. A launch is checked
 * against the card's limits and counted. Every function that is not here just reports success.
 */
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

long null_launches, null_waits, null_loads;

/* ---- The card ---- */

#define MEMORY (79ul << 30)
static const struct cudaDeviceProp CARD = {
    .name = "Null GPU", .major = 9, .minor = 0, .totalGlobalMem = MEMORY, .multiProcessorCount = 132, .warpSize = 32,
    .sharedMemPerBlock = 48 << 10, .sharedMemPerBlockOptin = 227 << 10, .sharedMemPerMultiprocessor = 228 << 10,
    .regsPerBlock = 65536, .regsPerMultiprocessor = 65536, .l2CacheSize = 50 << 20, .memoryBusWidth = 5120,
    .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .maxBlocksPerMultiProcessor = 32,
    .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {2147483647, 65535, 65535},
};
static __thread int device, last_error;

static int attribute(int which) { /* the runtime and the driver number them alike */
    switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return CARD.major;
    case cudaDevAttrMultiProcessorCount: return CARD.multiProcessorCount;
    case cudaDevAttrWarpSize: return CARD.warpSize;
    case cudaDevAttrMaxSharedMemoryPerBlock: return CARD.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return CARD.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return CARD.sharedMemPerMultiprocessor;
    case cudaDevAttrMaxRegistersPerBlock: return CARD.regsPerBlock;
    case cudaDevAttrMaxRegistersPerMultiprocessor: return CARD.regsPerMultiprocessor;
    case cudaDevAttrMaxThreadsPerBlock: return CARD.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return CARD.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxGridDimX: return CARD.maxGridSize[0];
    case cudaDevAttrMaxGridDimY: return CARD.maxGridSize[1];
    case cudaDevAttrMaxGridDimZ: return CARD.maxGridSize[2];
    case cudaDevAttrGlobalMemoryBusWidth: return CARD.memoryBusWidth;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    default: return 0;
    }
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *out, int d) { *out = CARD; return 0; }
cudaError_t cudaDeviceGetAttribute(int *out, enum cudaDeviceAttr a, int d) { *out = attribute(a); return 0; }
CUresult cuDeviceGetAttribute(int *out, CUdevice_attribute a, CUdevice d) { *out = attribute(a); return 0; }
cudaError_t cudaSetDevice(int d) { device = d; return 0; }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *most) { *least = 0, *most = -5; return 0; }
CUresult cuDevicePrimaryCtxGetState(CUdevice d, unsigned *flags, int *active) { *active = d == device; return 0; }

/* ---- Memory: the device's, and the host's pinned. No address is given out twice. ---- */

#define SPACE (1ul << 42)
struct pool { int access; size_t limit, used, next, *sizes; char *start; }; /* sizes: by MiB of the space */
static struct pool card = {PROT_NONE, MEMORY}, pinned = {PROT_READ | PROT_WRITE, SPACE};
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int holds(struct pool *pool, const void *p) { return pool->start && (size_t)((char *)p - pool->start) < SPACE; }
static int on_device(const void *p) { return holds(&card, p); }

static cudaError_t take(struct pool *pool, void **out, size_t size) {
    pthread_mutex_lock(&lock);
    if (!pool->start) {
        pool->start = mmap(0, SPACE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        pool->sizes = calloc(SPACE >> 20, sizeof *pool->sizes);
    }
    int fits = pool->start != MAP_FAILED && pool->used + size <= pool->limit && pool->next + size < SPACE;
    if (fits && (fits = !mprotect(*out = pool->start + pool->next, size, pool->access))) {
        pool->used += pool->sizes[pool->next >> 20] = size;
        pool->next += ((size >> 20) + 1) << 20;
    }
    pthread_mutex_unlock(&lock);
    return fits ? cudaSuccess : cudaErrorMemoryAllocation;
}

static cudaError_t give_back(struct pool *pool, void *p) {
    pthread_mutex_lock(&lock);
    if (holds(pool, p)) {
        size_t size = pool->sizes[((char *)p - pool->start) >> 20];
        pool->used -= size;
        madvise(p, size, MADV_DONTNEED);
    }
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **out, size_t size) { return take(&card, out, size); }
cudaError_t cudaFree(void *p) { return give_back(&card, p); }
cudaError_t cudaHostAlloc(void **out, size_t size, unsigned flags) { return take(&pinned, out, size); }
cudaError_t cudaFreeHost(void *p) { return give_back(&pinned, p); }
cudaError_t cudaMemGetInfo(size_t *left, size_t *total) { *left = MEMORY - card.used, *total = MEMORY; return 0; }

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t s) {
    if (!on_device(to)) on_device(from) ? memset(to, 0, size) : memmove(to, from, size);
    return 0;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    null_waits++;
    return cudaMemcpyAsync(to, from, size, kind, 0);
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *out, const void *p) {
    *out = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
    if (on_device(p) || holds(&pinned, p)) out->type = on_device(p) ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
    return 0;
}

CUresult cuPointerGetAttribute(void *out, CUpointer_attribute which, CUdeviceptr p) { /* Triton's check of a tensor */
    *(CUdeviceptr *)out = p;
    return on_device((void *)p) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

/* ---- Kernels ---- */

static int launch(unsigned y, unsigned z, size_t shared) { /* 1 is "invalid value" to the runtime and the driver */
    null_launches++;
    return y > CARD.maxGridSize[1] || z > CARD.maxGridSize[2] || shared > CARD.sharedMemPerBlockOptin;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) { /* kernel<<<...>>> */
    last_error |= launch(grid.y, grid.z, shared);
    return 0;
}

CUresult cuLaunchKernel(CUfunction f, unsigned x, unsigned y, unsigned z, unsigned bx, unsigned by, unsigned bz,
                        unsigned shared, CUstream s, void **arguments, void **extra) {
    return launch(y, z, shared);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction f, void **arguments, void **extra) {
    return launch(c->gridDimY, c->gridDimZ, c->sharedMemBytes);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *out, const void *f) {
    *out = (struct cudaFuncAttributes){.ptxVersion = 90, .binaryVersion = 90, .maxThreadsPerBlock = 1024, .numRegs = 32};
    return 0;
}

CUresult cuFuncGetAttribute(int *out, CUfunction_attribute which, CUfunction f) {
    *out = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
    return 0;
}

cudaError_t cudaGetLastError(void) { int error = last_error; last_error = 0; return error; }
CUresult cuGetErrorString(CUresult error, const char **out) { *out = "invalid argument"; return 0; }
cudaError_t cudaStreamSynchronize(cudaStream_t s) { null_waits++; return 0; }
cudaError_t cudaEventSynchronize(cudaEvent_t e) { null_waits++; return 0; }
cudaError_t cudaDeviceSynchronize(void) { null_waits++; return 0; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **out, unsigned version, unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *found) {
    *out = dlsym(RTLD_DEFAULT, name);
    if (found) *found = cudaDriverEntryPointSuccess;
    return 0;
}

/* ---- Functions that only fill in one result. The label gives each its name without the headers' prototype. ---- */

#define GIVES(name, value, ...) \
    int null_##name(__VA_ARGS__) __asm__(#name); \
    int null_##name(__VA_ARGS__) { *out = value; return 0; }
#define SKIP4(x) void *x##1, void *x##2, void *x##3, void *x##4

GIVES(cudaGetDeviceCount, 8, int *out)
GIVES(cudaGetDevice, device, int *out)
GIVES(cuDeviceGet, ordinal, int *out, int ordinal)
GIVES(cudaDriverGetVersion, CUDA_VERSION, int *out)
GIVES(cuDriverGetVersion, CUDA_VERSION, int *out)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2, int *out)
GIVES(cuOccupancyMaxActiveBlocksPerMultiprocessor, 2, int *out)
GIVES(cuOccupancyMaxActiveClusters, 2, int *out)
GIVES(cudaStreamIsCapturing, 0, void *stream, int *out)
GIVES(cudaStreamGetCaptureInfo, 0, void *stream, int *out)
GIVES(cudaEventElapsedTime, 50, float *out) /* so long that the autotuners repeat little */
GIVES(cuCtxGetCurrent, (void *)&CARD, void **out)
GIVES(cuDevicePrimaryCtxRetain, (void *)&CARD, void **out)
GIVES(cuModuleLoad, (null_loads++, (void *)&CARD), void **out)
GIVES(cuModuleLoadData, (null_loads++, (void *)&CARD), void **out)
GIVES(cuModuleGetFunction, (void *)&CARD, void **out)
GIVES(cudaEventCreateWithFlags, (void *)&CARD, void **out)
GIVES(cudaStreamCreateWithPriority, malloc(1), void **out)
GIVES(cublasCreate_v2, malloc(1), void **out)
GIVES(cublasLtMatmulAlgoGetHeuristic, 1, SKIP4(a), SKIP4(b), void *results, int *out)
GIVES(cufftXtMakePlanMany, 0, SKIP4(a), SKIP4(b), SKIP4(c), size_t *out)
GIVES(ncclCommInitRankConfig, malloc(1), void **out)
GIVES(ncclCommGetAsyncError, 0, void *communicator, int *out)
