// How an extension's stand-ins reach Python. `runtime.py` has a function for each name that they ask for.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

namespace kernfuzz {

// The linker's glue defines it. False for a library of plain C functions, whose caller catches nothing.
extern const bool may_throw;

// The arguments are those of `Py_BuildValue`. What Python raises is thrown, and pybind raises it again.
long long ask(const char* name, const char* format, ...);

void saw(const at::TensorBase& tensor);
void throws();
at::Tensor from_blob(at::Tensor (*make)(void*), void* maker);

// An op that is told where to put its result runs on the CPU, and the result is marked.
class Placing {
 public:
  void read(const at::Tensor& tensor) { source_ = source_.defined() ? source_ : tensor; }
  void read(c10::Device& device);
  void read(std::optional<c10::Device>& device) { if (device) read(*device); }
  void read(std::optional<bool>& pinned) { pinned_ = std::exchange(pinned, std::nullopt).value_or(false); }
  void read(c10::TensorOptions& options);
  template <typename Other> void read(const Other&) {}
  at::Tensor mark(const at::Tensor& result) const;

 private:
  at::Tensor source_;
  std::string device_;
  bool pinned_ = false;
};

template <typename Op, typename... Arguments>
at::Tensor placed(Op op, Arguments... arguments) {
  Placing placing;
  (placing.read(arguments), ...);
  return placing.mark(op(arguments...));
}

}  // namespace kernfuzz
