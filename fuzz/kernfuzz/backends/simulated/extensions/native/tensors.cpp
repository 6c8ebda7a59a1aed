// What an extension's host code sees of tensors. Their bytes are the host's, and Python knows their places.
// The linker puts the functions with C names in place of torch's inline ones: see `linking.py`.
#include <ATen/TensorUtils.h>
#include <ATen/core/DeprecatedTypePropertiesRegistry.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <torch/cuda.h>

#include "bridge.h"

PyObject* THPVariable_Wrap(const at::TensorBase&);

namespace kernfuzz {
namespace {

const c10::Device GPU(c10::kCUDA, 0);

PyObject* wrapped(void* tensor) { return THPVariable_Wrap(*static_cast<at::TensorBase*>(tensor)); }

bool claims_gpu(const at::TensorBase& tensor) {
  if (!tensor.defined() || !tensor.unsafeGetTensorImpl()->is_cpu()) return false;
  return !reaches_python() || ask("claims_gpu", "(O&)", wrapped, &tensor);
}

}  // namespace

void saw(const at::TensorBase& tensor) {
  if (tensor.defined() && reaches_python()) ask("saw", "(O&)", wrapped, &tensor);
}

void Placing::read(c10::Device& device) {
  device_ = device.str();
  if (device.is_cuda()) device = c10::kCPU;
}

void Placing::read(c10::TensorOptions& options) {
  c10::Device device = options.device();
  read(device);
  pinned_ = options.pinned_memory();
  options = options.device(device).pinned_memory(std::nullopt);
}

at::Tensor Placing::mark(const at::Tensor& result) const {
  if (!reaches_python()) return result;
  py::gil_scoped_acquire gil;
  py::object marked = answer(
      "placed", Py_BuildValue("(O&O&si)", wrapped, &result, wrapped, &source_, device_.c_str(), pinned_));
  return marked ? marked.cast<at::Tensor>() : result;
}

at::Tensor from_blob(at::Tensor (*make)(void*), void* pointer) {
  auto& maker = *static_cast<at::TensorMaker*>(pointer);
  Placing placing;
  placing.read(maker.opts_);
  placing.read(maker.device_);
  return placing.mark(make(pointer));
}

extern "C" {

bool kernfuzz_is_cuda(const at::TensorBase& tensor) { return claims_gpu(tensor); }

bool kernfuzz_is_cpu(const at::TensorBase& tensor) {
  return tensor.unsafeGetTensorImpl()->is_cpu() && !claims_gpu(tensor);
}

c10::Device kernfuzz_device(const at::TensorBase& tensor) {
  return claims_gpu(tensor) ? GPU : tensor.unsafeGetTensorImpl()->device();
}

c10::DeviceIndex kernfuzz_get_device(const at::TensorBase& tensor) { return kernfuzz_device(tensor).index(); }

at::DeprecatedTypeProperties& kernfuzz_type(const at::TensorBase& tensor) {
  auto real = c10::dispatchKeyToBackend(c10::legacyExtractDispatchKey(tensor.key_set()));
  return at::globalDeprecatedTypePropertiesRegistry().getDeprecatedTypeProperties(
      claims_gpu(tensor) ? c10::Backend::CUDA : real, tensor.scalar_type());
}

const void* kernfuzz_const_data(const at::TensorBase& tensor) {
  return saw(tensor), tensor.unsafeGetTensorImpl()->data();
}

void* kernfuzz_mutable_data(const at::TensorBase& tensor) {
  return saw(tensor), tensor.unsafeGetTensorImpl()->mutable_data();
}

const c10::impl::DeviceGuardImplInterface* kernfuzz_guard(c10::DeviceType type) {
  static const c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> ours;
  const auto* real = c10::impl::device_guard_impl_registry[static_cast<size_t>(type)].load();
  return type == c10::kCUDA || !real ? &ours : real;
}

}  // extern "C"
}  // namespace kernfuzz

// These are in torch's library, where they would see CPU tensors. The extension is linked to ours.

void at::checkSameGPU(CheckedFrom caller, const TensorArg& one, const TensorArg& other) {
  checkAllSameGPU(caller, {one, other});
}

void at::checkAllSameGPU(CheckedFrom caller, ArrayRef<TensorArg> tensors) {
  for (const TensorArg& each : tensors) checkDeviceType(caller, {each.tensor}, kCUDA);
}

void at::checkDeviceType(CheckedFrom caller, ArrayRef<Tensor> tensors, DeviceType type) {
  for (const Tensor& each : tensors) {
    TORCH_CHECK(!each.defined() || each.device().type() == type, caller, " wants a tensor on ", type);
  }
}

at::Tensor at::_ops::pin_memory::call(const Tensor& tensor, ::std::optional<Device>) {
  kernfuzz::Placing placing;
  TensorOptions pinned = TensorOptions().pinned_memory(true);
  placing.read(pinned);
  return placing.mark(tensor.clone());
}

bool at::_ops::is_pinned::call(const Tensor& tensor, ::std::optional<Device>) {
  return kernfuzz::ask("is_pinned", "(O&)", kernfuzz::wrapped, &tensor);
}

void at::_ops::record_stream::call(Tensor&, Stream) {}

bool torch::cuda::is_available() { return true; }
void torch::cuda::synchronize(int64_t) {}
