#include <cooperative_groups.h>

#include <cub/device/device_scan.cuh>

#include "common.h"

static __global__ void step(const float* x, float* parts, int n) {
  auto grid = cooperative_groups::this_grid();
  float sum = 0;
  for (int i = grid.thread_rank(); i < n; i += grid.size()) sum += x[i];
  parts[1 + grid.thread_rank()] = sum;
  grid.sync();
  if (grid.thread_rank() == 0) {
    for (int k = 1; k <= grid.size(); ++k) parts[0] += parts[k];
  }
}

torch::Tensor grid_sum(torch::Tensor x) {
  int multiprocessors, each, n = x.numel();
  cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, 0);
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, step, 512, 0);
  auto parts = torch::zeros({1 + multiprocessors * each * 32}, x.options());
  float *from = x.data_ptr<float>(), *to = parts.data_ptr<float>();
  void* arguments[] = {&from, &to, &n};
  cudaLaunchCooperativeKernel((void*)step, multiprocessors * each, 32, arguments);
  return parts[0];
}

torch::Tensor prefix_sums(torch::Tensor x) {
  auto y = torch::empty_like(x);
  size_t bytes = 0;
  cub::DeviceScan::InclusiveSum(nullptr, bytes, x.data_ptr<int>(), y.data_ptr<int>(), int(x.numel()));
  auto room = torch::empty({int64_t(bytes)}, x.options().dtype(torch::kByte));
  cub::DeviceScan::InclusiveSum(room.data_ptr(), bytes, x.data_ptr<int>(), y.data_ptr<int>(), int(x.numel()));
  return y;
}
