// In place of the headers of c10::cuda and at::cuda that need torch's library for CUDA.
// There is one device, and work is done when a call returns, so a guard has nothing to restore.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/Stream.h>
#include <c10/util/Exception.h>
#include <c10/util/irange.h>
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <optional>

#ifndef KERNFUZZ_LEAN
#include <ATen/Context.h>
#include <c10/util/Logging.h>
#endif

#define C10_CUDA_CHECK(call) ::c10::cuda::require_success(call)
#define AT_CUDA_CHECK(call) C10_CUDA_CHECK(call)
#define C10_CUDA_KERNEL_LAUNCH_CHECK() C10_CUDA_CHECK(cudaGetLastError())
#define C10_CUDA_CLEAR_ERROR() static_cast<void>(cudaGetLastError())
#define C10_CUDA_IGNORE_ERROR(call) static_cast<void>((call) && cudaGetLastError())
#define C10_CUDA_CHECK_WARN(call) C10_CUDA_IGNORE_ERROR(call)
#define C10_CUDA_ERROR_HANDLED(call) call

namespace c10::cuda {

inline void require_success(cudaError_t error) {
  if (error != cudaSuccess) {
    cudaGetLastError();
    TORCH_CHECK(false, "CUDA error: ", cudaGetErrorString(error));
  }
}

inline DeviceIndex device_count() { return 1; }
inline DeviceIndex current_device() { return 0; }
inline void set_device(DeviceIndex index) { C10_CUDA_CHECK(cudaSetDevice(index)); }
inline void device_synchronize() {}
inline void stream_synchronize(cudaStream_t) {}
inline cudaError_t GetDevice(DeviceIndex* index) { return *index = 0, cudaSuccess; }
inline cudaError_t SetDevice(DeviceIndex index) { return cudaSetDevice(index); }

struct CUDAStream {
  CUDAStream() = default;
  explicit CUDAStream(Stream) {}
  cudaStream_t stream() const { return nullptr; }
  operator cudaStream_t() const { return stream(); }
  Stream unwrap() const { return Stream(Stream::DEFAULT, device()); }
  operator Stream() const { return unwrap(); }
  Device device() const { return Device(kCUDA, 0); }
  DeviceIndex device_index() const { return 0; }
  StreamId id() const { return 0; }
  bool query() const { return true; }
  void synchronize() const {}
  bool operator==(const CUDAStream&) const { return true; }
};

inline CUDAStream getCurrentCUDAStream(DeviceIndex = -1) { return {}; }
inline CUDAStream getDefaultCUDAStream(DeviceIndex = -1) { return {}; }
inline CUDAStream getStreamFromPool(int = 0, DeviceIndex = -1) { return {}; }
inline CUDAStream getStreamFromExternal(cudaStream_t, DeviceIndex) { return {}; }
inline void setCurrentCUDAStream(CUDAStream) {}

struct CUDAGuard {
  explicit CUDAGuard(DeviceIndex index) { set_index(index); }
  explicit CUDAGuard(Device device) { set_device(device); }
  void set_index(DeviceIndex index) { cuda::set_device(index < 0 ? 0 : index); }
  void set_device(Device device) {
    TORCH_CHECK(device.is_cuda(), "a CUDAGuard is given the device ", device);
    set_index(device.index());
  }
  void reset_device(Device device) { set_device(device); }
  Device current_device() const { return Device(kCUDA, 0); }
  Device original_device() const { return current_device(); }
};

struct OptionalCUDAGuard {
  OptionalCUDAGuard() = default;
  explicit OptionalCUDAGuard(std::optional<Device> device) { if (device) set_device(*device); }
  explicit OptionalCUDAGuard(std::optional<DeviceIndex> index) { if (index) set_index(*index); }
  void set_index(DeviceIndex index) { CUDAGuard guard(index); }
  void set_device(Device device) { CUDAGuard guard(device); }
  void reset_device(Device device) { set_device(device); }
  void reset() {}
};

struct CUDAStreamGuard {
  explicit CUDAStreamGuard(Stream) {}
  void reset_stream(Stream) {}
};

}  // namespace c10::cuda

namespace at::cuda {

using namespace c10::cuda;

inline bool is_available() { return true; }
inline int64_t getNumGPUs() { return 1; }
inline int warp_size() { return 32; }

inline cudaDeviceProp* getDeviceProperties(c10::DeviceIndex index) {
  static cudaDeviceProp properties;
  C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, index < 0 ? 0 : index));
  return &properties;
}

inline cudaDeviceProp* getCurrentDeviceProperties() { return getDeviceProperties(0); }

}  // namespace at::cuda
