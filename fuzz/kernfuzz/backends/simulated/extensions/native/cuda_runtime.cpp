// In place of libcudart. Work is done when a call returns. A call that is not here is a skip that names it.
#include <cuda_runtime_api.h>

#include <chrono>
#include <map>

#include "bridge.h"

namespace kernfuzz {
namespace {

// A kernel or a variable: the fat binary that holds its PTX, and its name there.
struct Symbol {
  const void* binary = nullptr;
  const char* name = "";
};

// By their addresses on the host. They are listed while the library loads, when nothing may be thrown.
Symbol& symbol(const void* address) {
  static auto& symbols = *new std::map<const void*, Symbol>;
  return symbols[address];
}

struct Configuration {
  dim3 grid, block;
  size_t shared;
};

// A stack, since the arguments of one launch may make another.
thread_local std::vector<Configuration> configurations;

template <typename... Arguments>
cudaError_t status(const char* name, const char* format, Arguments... arguments) {
  return static_cast<cudaError_t>(ask(name, format, arguments...));
}

cudaError_t launch(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared, bool together) {
  auto [binary, name] = symbol(kernel);
  return status("launch", "(Kss(III)(III)KKi)", binary, name, c10::demangle(name).c_str(), grid.x, grid.y,
                grid.z, block.x, block.y, block.z, arguments, shared, together);
}

long long figure(const char* name) { return ask("figure", "(s)", name); }

template <typename Handle>
cudaError_t create(Handle* handle) {
  *handle = reinterpret_cast<Handle>(new double());  // an event keeps its time there
  return cudaSuccess;
}

cudaError_t destroy(void* handle) { return delete static_cast<double*>(handle), cudaSuccess; }

}  // namespace

extern "C" {

// What nvcc's own code calls.

void** __cudaRegisterFatBinary(void* binary) { return static_cast<void**>(binary); }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterManagedVar() {}
char __cudaInitModule(void**) { return ask("not_modelled", "(s)", "a __managed__ variable on the host"); }

void __cudaRegisterFunction(void** binary, const char* host, char*, const char* name) {
  symbol(host) = {binary, name};
}

void __cudaRegisterVar(void** binary, char* host, char*, const char* name) { symbol(host) = {binary, name}; }

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t) {
  return configurations.push_back({grid, block, shared}), 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
  if (configurations.empty()) return cudaErrorMissingConfiguration;
  const Configuration last = configurations.back();
  configurations.pop_back();
  *grid = last.grid, *block = last.block, *shared = last.shared, *stream = nullptr;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* host) { return *kernel = host, cudaSuccess; }

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared) {
  return launch(kernel, grid, block, arguments, shared, false);
}

}  // extern "C"
}  // namespace kernfuzz

using namespace kernfuzz;

// Kernels.

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared,
                             cudaStream_t) {
  return launch(kernel, grid, block, arguments, shared, false);
}

cudaError_t cudaLaunchCooperativeKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                                        size_t shared, cudaStream_t) {
  return launch(kernel, grid, block, arguments, shared, true);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** arguments) {
  bool together = false;
  for (const auto& each : c10::ArrayRef(config->attrs, config->numAttrs)) {
    if (each.id == cudaLaunchAttributeClusterDimension) return status("not_modelled", "(s)", "clusters");
    together |= each.id == cudaLaunchAttributeCooperative && each.val.cooperative;
  }
  return launch(kernel, config->gridDim, config->blockDim, arguments, config->dynamicSmemBytes, together);
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;  // the others only tune
  return status("allow_shared", "(Ksi)", symbol(kernel).binary, symbol(kernel).name, value);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  auto of_kernel = [&](const char* what) {
    return ask("kernel_figure", "(Kss)", symbol(kernel).binary, symbol(kernel).name, what);
  };
  *attributes = {};
  attributes->sharedSizeBytes = of_kernel("static_shared");
  attributes->maxDynamicSharedSizeBytes = of_kernel("dynamic_shared");
  attributes->maxThreadsPerBlock = of_kernel("most_threads");
  attributes->ptxVersion = of_kernel("architecture");
  attributes->binaryVersion = 10 * figure("major") + figure("minor");
  attributes->numRegs = 32;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* kernel, int threads,
                                                          size_t shared) {
  *blocks = ask("occupancy", "(KsiK)", symbol(kernel).binary, symbol(kernel).name, threads, shared);
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* kernel,
                                                                   int threads, size_t shared, unsigned) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, shared);
}

cudaError_t cudaFuncSetCacheConfig(const void*, cudaFuncCache) { return cudaSuccess; }
cudaError_t cudaDeviceSetCacheConfig(cudaFuncCache) { return cudaSuccess; }
cudaError_t cudaDeviceSetLimit(cudaLimit, size_t) { return cudaSuccess; }

// Memory.

cudaError_t cudaMalloc(void** pointer, size_t size) { return status("allocate", "(KK)", pointer, size); }
cudaError_t cudaMallocAsync(void** pointer, size_t size, cudaStream_t) { return cudaMalloc(pointer, size); }
cudaError_t cudaMallocManaged(void** pointer, size_t size, unsigned) { return cudaMalloc(pointer, size); }
cudaError_t cudaMallocHost(void** pointer, size_t size) { return cudaMalloc(pointer, size); }
cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) { return cudaMalloc(pointer, size); }
cudaError_t cudaHostGetDevicePointer(void** pointer, void* host, unsigned) { return *pointer = host, cudaSuccess; }
cudaError_t cudaFree(void* pointer) { return status("free", "(K)", pointer); }
cudaError_t cudaFreeAsync(void* pointer, cudaStream_t) { return cudaFree(pointer); }
cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }

cudaError_t cudaMemset(void* to, int byte, size_t size) { return status("fill", "(KiK)", to, byte, size); }
cudaError_t cudaMemsetAsync(void* to, int byte, size_t size, cudaStream_t) { return cudaMemset(to, byte, size); }

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  return status("copy", "(KKKi)", to, from, size, kind);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t) {
  return cudaMemcpy(to, from, size, kind);
}

cudaError_t cudaMemcpy2D(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width,
                         size_t height, cudaMemcpyKind kind) {
  for (size_t row = 0; row < height; ++row) {
    auto error = cudaMemcpy(static_cast<char*>(to) + row * to_pitch,
                            static_cast<const char*>(from) + row * from_pitch, width, kind);
    if (error) return error;
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width,
                              size_t height, cudaMemcpyKind kind, cudaStream_t) {
  return cudaMemcpy2D(to, to_pitch, from, from_pitch, width, height, kind);
}

cudaError_t cudaGetSymbolAddress(void** pointer, const void* variable) {
  return status("locate", "(KKs)", pointer, symbol(variable).binary, symbol(variable).name);
}

cudaError_t cudaMemcpyToSymbol(const void* variable, const void* from, size_t size, size_t offset,
                               cudaMemcpyKind kind) {
  void* to;
  auto error = cudaGetSymbolAddress(&to, variable);
  return error ? error : cudaMemcpy(static_cast<char*>(to) + offset, from, size, kind);
}

cudaError_t cudaMemcpyFromSymbol(void* to, const void* variable, size_t size, size_t offset,
                                 cudaMemcpyKind kind) {
  void* from;
  auto error = cudaGetSymbolAddress(&from, variable);
  return error ? error : cudaMemcpy(to, static_cast<char*>(from) + offset, size, kind);
}

cudaError_t cudaMemcpyToSymbolAsync(const void* variable, const void* from, size_t size, size_t offset,
                                    cudaMemcpyKind kind, cudaStream_t) {
  return cudaMemcpyToSymbol(variable, from, size, offset, kind);
}

cudaError_t cudaMemcpyFromSymbolAsync(void* to, const void* variable, size_t size, size_t offset,
                                      cudaMemcpyKind kind, cudaStream_t) {
  return cudaMemcpyFromSymbol(to, variable, size, offset, kind);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = figure("total_memory");
  *free = figure("free_memory");
  return cudaSuccess;
}

// The device.

cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
cudaError_t cudaGetDevice(int* index) { return *index = 0, cudaSuccess; }
cudaError_t cudaSetDevice(int index) { return index ? status("other_device", "(i)", index) : cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* result, int index) {
  static const cudaDeviceProp known = [] {
    cudaDeviceProp p = {};
    ask("write_name", "(K)", p.name);
    p.major = figure("major"), p.minor = figure("minor");
    p.totalGlobalMem = figure("total_memory"), p.l2CacheSize = figure("L2_cache_size");
    p.multiProcessorCount = figure("multi_processor_count"), p.warpSize = figure("warp_size");
    p.regsPerBlock = p.regsPerMultiprocessor = figure("regs_per_multiprocessor");
    p.sharedMemPerBlock = figure("shared_memory_per_block");
    p.sharedMemPerBlockOptin = figure("shared_memory_per_block_optin");
    p.sharedMemPerMultiprocessor = figure("shared_memory_per_multiprocessor");
    p.reservedSharedMemPerBlock = p.sharedMemPerMultiprocessor - p.sharedMemPerBlockOptin;
    p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = figure("max_threads_per_block");
    p.maxThreadsPerMultiProcessor = figure("max_threads_per_multi_processor");
    p.maxBlocksPerMultiProcessor = figure("most_blocks");
    p.maxThreadsDim[2] = 64, p.maxGridSize[0] = INT_MAX, p.maxGridSize[1] = p.maxGridSize[2] = 65535;
    p.totalConstMem = 65536, p.memoryBusWidth = 384;
    p.cooperativeLaunch = p.unifiedAddressing = p.concurrentKernels = p.memoryPoolsSupported = 1;
    return p;
  }();
  *result = known;
  return cudaSetDevice(index);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int index) {
  cudaDeviceProp p;
  if (auto error = cudaGetDeviceProperties(&p, index)) return error;
#define ANSWER(name, field) \
  case cudaDevAttr##name: return *value = p.field, cudaSuccess
  switch (attribute) {
    ANSWER(ComputeCapabilityMajor, major);
    ANSWER(ComputeCapabilityMinor, minor);
    ANSWER(MultiProcessorCount, multiProcessorCount);
    ANSWER(WarpSize, warpSize);
    ANSWER(L2CacheSize, l2CacheSize);
    ANSWER(TotalConstantMemory, totalConstMem);
    ANSWER(MaxRegistersPerBlock, regsPerBlock);
    ANSWER(MaxRegistersPerMultiprocessor, regsPerMultiprocessor);
    ANSWER(MaxSharedMemoryPerBlock, sharedMemPerBlock);
    ANSWER(MaxSharedMemoryPerBlockOptin, sharedMemPerBlockOptin);
    ANSWER(MaxSharedMemoryPerMultiprocessor, sharedMemPerMultiprocessor);
    ANSWER(ReservedSharedMemoryPerBlock, reservedSharedMemPerBlock);
    ANSWER(MaxThreadsPerBlock, maxThreadsPerBlock);
    ANSWER(MaxThreadsPerMultiProcessor, maxThreadsPerMultiProcessor);
    ANSWER(MaxBlocksPerMultiprocessor, maxBlocksPerMultiProcessor);
    ANSWER(MaxBlockDimX, maxThreadsDim[0]);
    ANSWER(MaxBlockDimY, maxThreadsDim[1]);
    ANSWER(MaxBlockDimZ, maxThreadsDim[2]);
    ANSWER(MaxGridDimX, maxGridSize[0]);
    ANSWER(MaxGridDimY, maxGridSize[1]);
    ANSWER(MaxGridDimZ, maxGridSize[2]);
    ANSWER(CooperativeLaunch, cooperativeLaunch);
    ANSWER(UnifiedAddressing, unifiedAddressing);
    ANSWER(MemoryPoolsSupported, memoryPoolsSupported);
    default:
      return status("not_modelled", "(s)", ("device attribute " + std::to_string(attribute)).c_str());
  }
#undef ANSWER
}

// Errors.

cudaError_t cudaGetLastError() { return status("last_error", "(i)", true); }
cudaError_t cudaPeekAtLastError() { return status("last_error", "(i)", false); }

namespace {
std::pair<const char*, const char*> words_for(cudaError_t error) {
#define WORDS(name, text) \
  case name: return {#name, text}
  switch (error) {
    WORDS(cudaSuccess, "no error");
    WORDS(cudaErrorInvalidValue, "invalid argument");
    WORDS(cudaErrorMemoryAllocation, "out of memory");
    WORDS(cudaErrorInvalidConfiguration, "invalid configuration argument");
    WORDS(cudaErrorInvalidSymbol, "invalid device symbol");
    WORDS(cudaErrorInvalidDeviceFunction, "invalid device function");
    WORDS(cudaErrorInvalidDevice, "invalid device ordinal");
    default: return {"cudaErrorUnknown", "unknown error"};
  }
#undef WORDS
}
}  // namespace

const char* cudaGetErrorName(cudaError_t error) { return words_for(error).first; }
const char* cudaGetErrorString(cudaError_t error) { return words_for(error).second; }

// Streams have nothing to wait for, and events time the host.

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return create(stream); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return create(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return create(stream); }
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return destroy(stream); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamQuery(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaSuccess; }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* most) { return *least = *most = 0, cudaSuccess; }

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* capturing) {
  return *capturing = cudaStreamCaptureStatusNone, cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return create(event); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return create(event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return destroy(event); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventQuery(cudaEvent_t) { return cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) {
  std::chrono::duration<double, std::milli> now = std::chrono::steady_clock::now().time_since_epoch();
  return *reinterpret_cast<double*>(event) = now.count(), cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return *milliseconds = *reinterpret_cast<double*>(end) - *reinterpret_cast<double*>(start), cudaSuccess;
}
