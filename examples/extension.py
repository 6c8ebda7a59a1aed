"""A torch extension in CUDA C++. With no GPU it needs nvcc and g++, and its first call builds it."""

import functools

from torch.utils.cpp_extension import load_inline

import kernfuzz as kf

SOURCE = r"""
#include <c10/cuda/CUDAStream.h>

constexpr int TILE = 16;

__global__ void transpose_tiles(const float* x, float* y, int rows, int cols, bool waits) {
  __shared__ float tile[TILE][TILE + 1];
  int top = blockIdx.y * TILE, left = blockIdx.x * TILE, i = threadIdx.y, j = threadIdx.x;
  if (top + i < rows && left + j < cols) tile[i][j] = x[(top + i) * cols + left + j];
  if (waits) __syncthreads();
  if (left + i < cols && top + j < rows) y[(left + i) * rows + top + j] = tile[j][i];
}

torch::Tensor transposed(torch::Tensor x, bool waits) {
  TORCH_CHECK(x.is_cuda(), "x must be a CUDA tensor");
  x = x.contiguous();
  int rows = x.size(0), cols = x.size(1);
  auto y = torch::empty({cols, rows}, x.options());
  dim3 grid((cols + TILE - 1) / TILE, (rows + TILE - 1) / TILE), block(TILE, TILE);
  transpose_tiles<<<grid, block, 0, c10::cuda::getCurrentCUDAStream()>>>(
      x.data_ptr<float>(), y.data_ptr<float>(), rows, cols, waits);
  return y;
}
"""


@functools.cache
def extension():
    declared = "torch::Tensor transposed(torch::Tensor x, bool waits);"
    return load_inline("transposing", declared, SOURCE, functions=["transposed"])


@kf.op(x=kf.Tensor(kf.Dim("rows", 1, 256), kf.Dim("cols", 1, 256)))
def transpose(x):
    return x.T


@kf.target(transpose, backend="torch", dtypes=["float32"], requires="cuda")
def tiled_transpose(x):
    return extension().transposed(x, True)


@kf.target(transpose, backend="torch", dtypes=["float32"], requires="cuda")
def faulty_tiled_transpose(x):
    return extension().transposed(x, False)  # the fault: no barrier between the store and the load
