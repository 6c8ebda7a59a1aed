"""The launches that simulator_speed.py times. Each function makes its inputs, and gives a call."""

import torch
import triton
import triton.language as tl

import kernfuzz as kf


@triton.jit
def _softmax(x, y, cols, BLOCK: tl.constexpr):
    lane = tl.arange(0, BLOCK)
    place = tl.program_id(0) * cols + lane
    row = tl.load(x + place, lane < cols, -float("inf"))
    e = tl.exp(row - tl.max(row))
    tl.store(y + place, e / tl.sum(e), lane < cols)


def softmax(rows, cols):
    x, y = torch.randn(rows, cols), torch.empty(rows, cols)
    return lambda: _softmax[(rows,)](x, y, cols, triton.next_power_of_2(cols))


@triton.jit
def _matmul(a, b, c, n, T: tl.constexpr):
    row, col = (
        tl.program_id(0) * T + tl.arange(0, T)[:, None],
        tl.program_id(1) * T + tl.arange(0, T)[None, :],
    )
    total = tl.zeros([T, T], tl.float32)
    for start in range(0, n, T):
        i = start + tl.arange(0, T)
        left = tl.load(a + row * n + i[None, :], (row < n) & (i[None, :] < n), 0.0)
        right = tl.load(b + i[:, None] * n + col, (i[:, None] < n) & (col < n), 0.0)
        total += tl.dot(left, right)
    tl.store(c + row * n + col, total, (row < n) & (col < n))


def matmul(n):
    a, b, c, tiles = torch.randn(n, n), torch.randn(n, n), torch.empty(n, n), triton.cdiv(n, 32)
    return lambda: _matmul[tiles, tiles](a, b, c, n, 32)


@triton.jit
def _scatter(table, rows, updates, width, ATOMIC: tl.constexpr):
    update, lane = tl.program_id(0), tl.arange(0, 64)
    place = table + tl.load(rows + update) * width + lane
    value = tl.load(updates + update * width + lane, lane < width, 0.0)
    if ATOMIC:
        tl.atomic_add(place, value, lane < width)
    else:
        tl.store(place, tl.load(place, lane < width, 0.0) + value, lane < width)


def scatter(count, atomic=True):
    table, rows, updates = (
        torch.zeros(count // 4, 50),
        torch.randint(count // 4, (count,)),
        torch.randn(count, 50),
    )
    return lambda: _scatter[(count,)](table, rows, updates, 50, atomic)


def racing_scatter(count):
    return scatter(count, atomic=False)


@triton.jit
def _flat_scatter(table, index, updates, count):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.atomic_add(table + tl.load(index + i, i < count, 0), tl.load(updates + i, i < count, 0.0), i < count)


def flat_scatter(count):
    table, index, updates = torch.zeros(count // 4), torch.randint(count // 4, (count,)), torch.randn(count)
    return lambda: _flat_scatter[(triton.cdiv(count, 128),)](table, index, updates, count)


@triton.jit
def _locked_sum(x, total, lock):
    lane = tl.arange(0, 64)
    row = tl.load(x + tl.program_id(0) * 64 + lane)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total + lane, tl.load(total + lane) + row)
    tl.atomic_xchg(lock, 0)


def locked_sum(rows):
    x, total, lock = torch.randn(rows, 64), torch.zeros(64), torch.zeros(1, dtype=torch.int32)
    return lambda: _locked_sum[(rows,)](x, total, lock)


@triton.jit
def _histogram(values, counts, count):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.atomic_add(counts + tl.load(values + i, i < count, 0), 1, i < count)


def _bins(count):
    return torch.randint(256, (count,), dtype=torch.int32), torch.zeros(256, dtype=torch.int32)


def histogram(count):
    values, counts = _bins(count)
    return lambda: _histogram[(triton.cdiv(count, 256),)](values, counts, count)


CUDA = """
__global__ void matmul(const float* a, const float* b, float* c, int n) {
    __shared__ float left[16][16], right[16][16];
    int y = threadIdx.y, x = threadIdx.x, row = blockIdx.y * 16 + y, col = blockIdx.x * 16 + x;
    float total = 0;
    for (int start = 0; start < n; start += 16) {
        left[y][x] = row < n && start + x < n ? a[row * n + start + x] : 0;
        right[y][x] = col < n && start + y < n ? b[(start + y) * n + col] : 0;
        __syncthreads();
        for (int k = 0; k < 16; ++k) total += left[y][k] * right[k][x];
        __syncthreads();
    }
    if (row < n && col < n) c[row * n + col] = total;
}

template <bool SUM> __device__ float of_block(float own) {
    __shared__ float parts[128];
    int t = threadIdx.x;
    parts[t] = own;
    __syncthreads();
    for (int half = 64; half; half /= 2) {
        if (t < half) parts[t] = SUM ? parts[t] + parts[t + half] : fmaxf(parts[t], parts[t + half]);
        __syncthreads();
    }
    return parts[0];
}

__global__ void softmax(const float* x, float* y, int cols) {
    x += blockIdx.x * cols, y += blockIdx.x * cols;
    float most = -3e38f, total = 0;
    for (int i = threadIdx.x; i < cols; i += 128) most = fmaxf(most, x[i]);
    most = of_block<false>(most);
    for (int i = threadIdx.x; i < cols; i += 128) total += y[i] = expf(x[i] - most);
    total = of_block<true>(total);
    for (int i = threadIdx.x; i < cols; i += 128) y[i] /= total;
}

__global__ void histogram(const int* values, int* counts, int count) {
    __shared__ int own[256];
    int t = threadIdx.x, i = blockIdx.x * 256 + t;
    own[t] = 0;
    __syncthreads();
    if (i < count) atomicAdd(own + values[i], 1);
    __syncthreads();
    if (own[t]) atomicAdd(counts + t, own[t]);
}
"""


def cuda_matmul(n):
    a, b, c, tiles = torch.randn(n, n), torch.randn(n, n), torch.empty(n, n), triton.cdiv(n, 16)
    return lambda: kf.CudaKernel(CUDA, "matmul").launch((tiles, tiles), (16, 16), a, b, c, n)


def cuda_softmax(rows, cols):
    x, y = torch.randn(rows, cols), torch.empty(rows, cols)
    return lambda: kf.CudaKernel(CUDA, "softmax").launch(rows, 128, x, y, cols)


def cuda_histogram(count):
    values, counts = _bins(count)
    return lambda: kf.CudaKernel(CUDA, "histogram").launch(
        triton.cdiv(count, 256), 256, values, counts, count
    )
