"""Torch extensions. A flag of the call plants the fault. A first trial's time holds the build."""

import functools

from .. import ops
from ..planting import needs, planted

ON_CUDA = {"dtypes": ["float32"], "max_elements": 2**14, "contiguous": True, "requires": "cuda"}
THREADS = 128  # as in the sources

SOFTMAX = r"""
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>

constexpr int THREADS = 128;

template <typename Combine>
__device__ float over_the_block(float value, float* partials, Combine combine) {
  for (int step = 16; step; step /= 2) value = combine(value, __shfl_xor_sync(~0u, value, step));
  if (threadIdx.x % 32 == 0) partials[threadIdx.x / 32] = value;
  __syncthreads();
  value = partials[0];
  for (int warp = 1; warp < THREADS / 32; ++warp) value = combine(value, partials[warp]);
  return value;
}

template <typename T>
__global__ void softmax_rows(const T* x, T* y, int cols, bool hasty) {
  __shared__ float partials[THREADS / 32];
  x += blockIdx.x * cols, y += blockIdx.x * cols;
  float top = -INFINITY, sum = 0;
  for (int c = threadIdx.x; c < cols; c += THREADS) top = fmaxf(top, x[c]);
  top = over_the_block(top, partials, [](float a, float b) { return fmaxf(a, b); });
  if (!hasty) __syncthreads();
  for (int c = threadIdx.x; c < cols; c += THREADS) sum += expf(float(x[c]) - top);
  sum = over_the_block(sum, partials, [](float a, float b) { return a + b; });
  for (int c = threadIdx.x; c < cols; c += THREADS) y[c] = expf(float(x[c]) - top) / sum;
}

torch::Tensor run(torch::Tensor x, bool faulty) {
  TORCH_CHECK(x.is_cuda() && x.is_contiguous(), "x must be a dense CUDA tensor");
  const c10::cuda::CUDAGuard guard(x.device());
  auto y = torch::empty_like(x);
  AT_DISPATCH_REDUCED_FLOATING_TYPES(x.scalar_type(), "softmax", [&] {
    softmax_rows<<<x.size(0), THREADS, 0, at::cuda::getCurrentCUDAStream()>>>(
        x.data_ptr<scalar_t>(), y.data_ptr<scalar_t>(), x.size(1), faulty);
  });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return y;
}
"""
TWO_STAGE_SUM = r"""
#include <ATen/cuda/CUDAContext.h>

constexpr int THREADS = 128;

__global__ void sum_tiles(const float* x, float* partials, int cols, int tiles) {
  __shared__ float terms[THREADS];
  int c = blockIdx.y * THREADS + threadIdx.x;
  terms[threadIdx.x] = c < cols ? x[blockIdx.x * cols + c] : 0;
  for (int half = THREADS / 2; half; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) terms[threadIdx.x] += terms[threadIdx.x + half];
  }
  if (threadIdx.x == 0) partials[blockIdx.x * tiles + blockIdx.y] = terms[0];
}

torch::Tensor run(torch::Tensor x, bool faulty) {
  int rows = x.size(0), cols = x.size(1), tiles = (cols + THREADS - 1) / THREADS;
  auto y = torch::empty({rows}, x.options());
  float* partials;
  cudaMalloc(&partials, sizeof(float) * rows * (faulty ? std::max(cols / THREADS, 1) : tiles));
  auto stream = at::cuda::getCurrentCUDAStream();
  sum_tiles<<<dim3(rows, tiles), THREADS, 0, stream>>>(x.data_ptr<float>(), partials, cols, tiles);
  sum_tiles<<<rows, THREADS, 0, stream>>>(partials, y.data_ptr<float>(), tiles, 1);
  cudaFree(partials);
  return y;
}
"""


@functools.cache
def _extension(name, source):
    from torch.utils.cpp_extension import load_inline

    return load_inline(name, "torch::Tensor run(torch::Tensor x, bool faulty);", source, functions=["run"])


@planted(
    ops.softmax,
    "cuda",
    {"partials_reused_at_once": needs("overlap", kind="race")},
    **ON_CUDA | {"dtypes": ["float16", "bfloat16"]},
)
def cuda_extension_softmax(x, fault=""):
    return _extension("softmax", SOFTMAX).run(x, bool(fault))


@planted(
    ops.row_sum,
    "cuda",
    {
        "workspace_for_whole_tiles": needs(
            "shape", lambda c: c.cols > THREADS and c.cols % THREADS, kind="out-of-bounds", cols=THREADS + 1
        )
    },
    **ON_CUDA,
)
def cuda_extension_sum(x, fault=""):
    return _extension("two_stage_sum", TWO_STAGE_SUM).run(x, bool(fault))
