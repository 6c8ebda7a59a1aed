// In place of torch's umbrella headers, which cost half a minute in each of nvcc's three passes.
// A source gets this core and the parts that it mentions. If that does not compile, it gets the real ones.
#pragma once

// While this is defined, two includes of every op's header are left out. No op needs them.
#define KERNFUZZ_OPS_ALONE
#include <ATen/TensorOperators.h>
#undef KERNFUZZ_OPS_ALONE

#include <ATen/Dispatch.h>
#include <ATen/core/Formatting.h>
#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <torch/version.h>

#include <cassert>
#include <cfloat>
#include <iostream>
#include <map>

#include <kernfuzz_aliases.h>

namespace at {
// All that most sources want of ATen/DeviceGuard.h. As a template, it gives way to the real one.
template <typename = void>
std::optional<Device> device_of(const Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor.device()) : std::nullopt;
}
}  // namespace at

#include <kernfuzz_mentioned.h>
