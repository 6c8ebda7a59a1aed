"""One extension with every kernel of test_extensions.py, faulty and correct, so that it is built once."""

import functools

import torch
from torch.utils.cpp_extension import load_inline

import kernfuzz as kf

CUDA = r"""
#include <ATen/cuda/Atomic.cuh>
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>

template <typename T>
using Vector = torch::PackedTensorAccessor32<T, 1, torch::RestrictPtrTraits>;

template <typename T>
__global__ void add_up(const Vector<T> terms, T* total, bool atomic) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= terms.size(0)) return;
  if (atomic) gpuAtomicAdd(total, terms[i]);
  else *total += terms[i];  // the race
}

torch::Tensor sum(torch::Tensor x, bool atomic) {
  TORCH_CHECK(x.is_cuda() && x.device().is_cuda() && x.type().is_cuda(), "x must be a CUDA tensor");
  const at::cuda::OptionalCUDAGuard guard(device_of(x));
  auto total = torch::zeros({}, torch::dtype(x.scalar_type()).device(torch::kCUDA));
  int threads = at::cuda::getCurrentDeviceProperties()->warpSize;
  int blocks = (x.size(0) + threads - 1) / threads;
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "sum_cuda", [&] {
    add_up<scalar_t><<<blocks, threads, 0, at::cuda::getCurrentCUDAStream()>>>(
        x.packed_accessor32<scalar_t, 1, torch::RestrictPtrTraits>(), total.data_ptr<scalar_t>(), atomic);
  });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return total;
}

__constant__ float factor;

__global__ void scale(const float* from, float* to, int count) {
  int i = threadIdx.x;
  assert(count != 13);
  if (i < count) to[i] = from[i] * factor + SHIFT;  // the store
}

// Through memory from cudaMalloc. `how` plants a fault.
torch::Tensor scaled(torch::Tensor x, float by, std::string how, int threads, int shared) {
  int count = x.numel(), bytes = count * sizeof(float);
  auto y = how == "host" ? torch::empty({count}) : torch::empty_like(x);
  float* scratch;
  cudaMalloc(&scratch, bytes);
  cudaMemcpyToSymbol(factor, &by, sizeof by);
  if (how == "opt in") cudaFuncSetAttribute(scale, cudaFuncAttributeMaxDynamicSharedMemorySize, shared);
  if (how == "freed") cudaFree(scratch);
  if (how == "graph") cudaStreamBeginCapture(nullptr, cudaStreamCaptureModeGlobal);
  if (how == "blas") at::cuda::getCurrentCUDABlasHandle();
  float* to = how == "host" || how == "long" ? y.data_ptr<float>() : scratch;
  auto copy = x.clone();
  float* from = how == "dead" || how == "kept" ? copy.data_ptr<float>() : x.data_ptr<float>();
  if (how == "dead") copy.reset();
  scale<<<1, threads, shared>>>(from, to, count + (how == "long"));
  if (how == "forgiven") cudaGetLastError();
  cudaMemcpyAsync(y.data_ptr(), scratch, bytes + 4 * (how == "long copy"), cudaMemcpyDeviceToDevice);
  if (how != "freed") cudaFree(scratch);
  return y;
}
"""
CPP = """
torch::Tensor sum(torch::Tensor x, bool atomic);
torch::Tensor scaled(torch::Tensor x, float by, std::string how, int threads, int shared);

void swallowing(torch::Tensor x, std::string how) {
  try { scaled(x, 1, how, 32, 0); } catch (const std::exception&) {}
}

torch::Tensor on_the_host(torch::Tensor x) { return x.cpu().add_(1); }

torch::Tensor spectrum(torch::Tensor x) { return torch::fft_rfft(x); }
"""


@functools.cache
def extension():
    return load_inline(
        "checks",
        CPP,
        CUDA,
        functions=["sum", "scaled", "swallowing", "on_the_host", "spectrum"],
        extra_cuda_cflags=["-O3", "-gencode arch=compute_80,code=sm_80", "-DSHIFT=1", "--use_fast_math"],
    )


@kf.op(x=kf.Tensor(kf.Dim("n", 1, 64)))
def total(x):
    return x.sum()


ON_CUDA = {"backend": "torch", "requires": "cuda", "dtypes": ["float32"]}


@kf.target(total, **ON_CUDA)
def atomic_sum(x):
    return extension().sum(x, True)


@kf.target(total, **ON_CUDA)
def faulty_sum(x):
    return extension().sum(x, False)


@kf.target(total, **ON_CUDA)
def faulty_source(x):
    source = """
    __global__ void nothing(float* x) { x[0] = misspelt; }
    """
    load_inline("broken", "", source, no_implicit_headers=True)
    return torch.zeros(())
