#include <ATen/AccumulateType.h>
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAMathCompat.h>
#include <cublas_v2.h>

#include <thread>

#include "common.h"

// The other file has a kernel of this name too.
static __global__ void step(const float* __restrict__ x, float* __restrict__ y, int n) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) y[i] = FACTOR * x[i];
}

torch::Tensor twice(torch::Tensor x) {
  CHECK_INPUT(x);
  at::cuda::CUDAGuard guard(x.get_device());
  auto y = torch::empty_like(x);
  int blocks, threads;
  AT_CUDA_CHECK(cudaOccupancyMaxPotentialBlockSize(&blocks, &threads, step));
  cudaStream_t stream;
  cudaEvent_t done;
  cudaStreamCreate(&stream), cudaEventCreate(&done);
  step<<<blocks, threads, 0, stream>>>(x.const_data_ptr<float>(), y.mutable_data_ptr<float>(), x.numel());
  cudaEventRecord(done, stream), cudaEventSynchronize(done);
  cudaEventDestroy(done), cudaStreamDestroy(stream);
  return y;
}

torch::Tensor through_a_dead_temporary(torch::Tensor x) {
  const float* dense = x.contiguous().data_ptr<float>();
  auto y = torch::empty(x.sizes(), x.options());
  step<<<1, 32>>>(dense, y.data_ptr<float>(), x.numel());
  return y;
}

torch::Tensor from_a_thread(torch::Tensor x) {
  auto y = torch::empty_like(x);
  std::thread([&] { step<<<1, 32>>>(x.data_ptr<float>(), y.data_ptr<float>(), x.numel()); }).join();
  return y;
}

torch::Tensor wrapped(torch::Tensor x) {
  float* memory;
  C10_CUDA_CHECK(cudaMalloc(&memory, x.nbytes()));
  auto y = torch::from_blob(memory, x.sizes(), [](void* each) { cudaFree(each); }, x.options());
  step<<<1, 32>>>(static_cast<float*>(x.data_ptr()), y.data_ptr<float>(), x.numel());
  return y;
}

namespace {
struct Table {
  const float** terms;
  float* total;
  int count;
};

__global__ void gather(Table table) {
  for (int k = 0; k < table.count; ++k) table.total[threadIdx.x] += table.terms[k][threadIdx.x];
}

__device__ int launched;

__global__ void count() { ++launched; }
}  // namespace

torch::Tensor add_all(std::vector<torch::Tensor> terms) {
  std::vector<const float*> addresses;
  for (auto& each : terms) addresses.push_back(each.data_ptr<float>());
  auto total = torch::empty_like(terms[0]);
  Table table = {nullptr, total.data_ptr<float>(), int(terms.size())};
  cudaMemsetAsync(table.total, 0, total.nbytes());
  cudaMallocAsync(&table.terms, 8 * terms.size(), 0);
  cudaMemcpy(table.terms, addresses.data(), 8 * terms.size(), cudaMemcpyHostToDevice);
  gather<<<1, total.numel()>>>(table);
  cudaFreeAsync(table.terms, 0);
  return total;
}

torch::Tensor counted(int64_t launches) {
  int seen = 0;
  cudaMemcpyToSymbol(launched, &seen, sizeof seen);
  while (launches--) count<<<1, 1>>>();
  cudaMemcpyFromSymbol(&seen, launched, sizeof seen);
  return torch::scalar_tensor(seen);
}
