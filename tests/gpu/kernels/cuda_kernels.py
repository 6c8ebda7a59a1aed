"""kf.CudaKernel, with faults that each end at once."""

import torch
from doubling import DENSE, double

import kernfuzz as kf

SOURCE = """
__device__ int place() { return blockIdx.x * blockDim.x + threadIdx.x; }

__global__ void plain(const float* x, float* out, int size) {
    if (place() < size) out[place()] = 2 * x[place()];
}

__global__ void overrun(const float* x, float* out, int size) {
    if (place() <= size) out[place()] = place() < size ? 2 * x[place()] : 1;
}

__global__ void trapping(const float* x, float* out, int size) { __trap(); }

template <bool CLEAR> __global__ void summing(const float* x, float* out, int size) {
    __shared__ volatile float sums[128];
    if (CLEAR) sums[threadIdx.x] = 0;
    if (place() < size) out[place()] = sums[threadIdx.x] + 2 * x[place()];
}

// 32 KiB of each kind: neither passes 48 KiB by itself.
__global__ void both_kinds(const float* x, float* out, int size) {
    __shared__ volatile float fixed[8192];
    extern __shared__ float given[];
    const int slot = 64 * threadIdx.x + 63;
    fixed[slot] = given[slot] = place() < size ? x[place()] : 0;
    if (place() < size) out[place()] = fixed[slot] + given[slot];
}
"""
TENSOR_CORES = """
#include <mma.h>
using namespace nvcuda;

__global__ void fragments(const float* x, float* out, int size) {
    __shared__ __align__(32) float twos[16 * 16];
#if __CUDA_ARCH__ == 900
    asm volatile("wgmma.fence.sync.aligned;");
#endif
    if (threadIdx.x < 32) {
        wmma::fragment<wmma::accumulator, 16, 16, 16, float> tile;
        wmma::fill_fragment(tile, 2.0f);
        wmma::store_matrix_sync(twos, tile, 16, wmma::mem_row_major);
    }
    __syncthreads();
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < size) out[i] = twos[threadIdx.x] * x[i];
}
"""
GRID_BARRIER = """
#include <cooperative_groups.h>

__global__ void relay(const float* x, float* reversed, float* out, int size) {
    const auto grid = cooperative_groups::this_grid();
    for (int i = grid.thread_rank(); i < size; i += grid.size()) reversed[size - 1 - i] = x[i];
    grid.sync();
    for (int i = grid.thread_rank(); i < size; i += grid.size()) out[i] = 2 * reversed[size - 1 - i];
}
"""
THREADS = 128  # as in the sources


def launch(name, x, out=None, source=SOURCE, shared=0):
    out = torch.empty_like(x) if out is None else out
    kf.CudaKernel(source, name).launch(len(x) // THREADS + 1, THREADS, x, out, len(x), shared=shared)
    return out


@kf.target(double, **DENSE)
def doubled(x):
    return launch("plain", x)


@kf.target(double, buffers={"out": kf.Out(like="x")}, **DENSE)
def faulty_overrun(x, out):
    launch("overrun", x, out)


# Every attempt at shrinking it costs a new context, so there is little to shrink.
@kf.target(double, dims={"size": 1}, inputs={"x": kf.Input(values="ones", aligned=True)}, **DENSE)
def faulty_trap(x):
    return launch("trapping", x)


@kf.target(double, **DENSE)
def cleared_shared_memory(x):
    return launch("summing<true>", x)


@kf.target(double, **DENSE)
def faulty_stale_shared_memory(x):
    return launch("summing<false>", x)


@kf.target(double, **DENSE)
def static_and_dynamic_shared_memory(x):
    return launch("both_kinds", x, shared=32 * 2**10)


@kf.target(double, **DENSE)
def tensor_cores(x):
    return launch("fragments", x, source=TENSOR_CORES)


@kf.target(double, **DENSE)
def grid_barrier(x):
    between, out = torch.empty_like(x), torch.empty_like(x)
    kf.CudaKernel(GRID_BARRIER, "relay").launch(4, THREADS, x, between, out, len(x), cooperative=True)
    return out
