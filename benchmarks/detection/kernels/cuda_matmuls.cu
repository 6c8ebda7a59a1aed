// c[m, n] = a[m, k] b[k, n], all dense. A block of TILE x TILE threads makes one tile of c.

enum Fault {
    none,
    no_barrier_after_the_product, depth_unguarded,
    prefetch_into_the_live_buffer,
    last_copy_not_awaited, barrier_before_the_wait,
};

constexpr int TILE = 16;
using Tile = float[TILE][TILE];

__device__ float element(const float* matrix, int row, int col, int rows, int cols) {
    return row < rows && col < cols ? matrix[row * cols + col] : 0.0f;
}

__device__ float product(const Tile& left, const Tile& right, float sum) {
    for (int i = 0; i < TILE; ++i) sum += left[threadIdx.y][i] * right[i][threadIdx.x];
    return sum;
}

template <Fault FAULT> __global__ void tiled(const float* a, const float* b, float* c, int m, int k, int n) {
    __shared__ Tile left, right;
    const int y = threadIdx.y, x = threadIdx.x, row = blockIdx.y * TILE + y, col = blockIdx.x * TILE + x;
    float sum = 0.0f;
    for (int start = 0; start < k; start += TILE) {
        // The zeros in `right` hide what an unguarded load brings, unless that is not finite.
        if (FAULT == depth_unguarded) left[y][x] = row < m ? a[row * k + start + x] : 0.0f;
        else left[y][x] = element(a, row, start + x, m, k);
        right[y][x] = element(b, start + y, col, k, n);
        __syncthreads();
        sum = product(left, right, sum);
        if (FAULT != no_barrier_after_the_product) __syncthreads();
    }
    if (row < m && col < n) c[row * n + col] = sum;
}

// One barrier a step is enough, as the next tiles go into the other buffer.
template <Fault FAULT>
__global__ void double_buffered(const float* a, const float* b, float* c, int m, int k, int n) {
    __shared__ Tile left[2], right[2];
    const int y = threadIdx.y, x = threadIdx.x, row = blockIdx.y * TILE + y, col = blockIdx.x * TILE + x;
    auto fetch = [&](int buffer, int start) {
        left[buffer][y][x] = element(a, row, start + x, m, k);
        right[buffer][y][x] = element(b, start + y, col, k, n);
    };
    float sum = 0.0f;
    fetch(0, 0);
    for (int step = 0; step * TILE < k; ++step) {
        __syncthreads();
        const int next = FAULT == prefetch_into_the_live_buffer ? 1 : (step + 1) % 2;
        if ((step + 1) * TILE < k) fetch(next, (step + 1) * TILE);
        sum = product(left[step % 2], right[step % 2], sum);
    }
    if (row < m && col < n) c[row * n + col] = sum;
}

// Outside the matrix no byte is read, and the copy fills with zeros.
__device__ void start_copy(float* to, const float* matrix, int row, int col, int rows, int cols) {
    const bool inside = row < rows && col < cols;
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
                 :: "r"(static_cast<unsigned>(__cvta_generic_to_shared(to))),
                    "l"(inside ? matrix + row * cols + col : matrix), "r"(inside ? 4 : 0) : "memory");
}

template <int PENDING> __device__ void await_copies() {
    asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
}

template <Fault FAULT> __global__ void pipelined(const float* a, const float* b, float* c, int m, int k, int n) {
    __shared__ Tile left[2], right[2];
    const int y = threadIdx.y, x = threadIdx.x, row = blockIdx.y * TILE + y, col = blockIdx.x * TILE + x;
    const int steps = (k + TILE - 1) / TILE;
    auto fetch = [&](int step) {
        start_copy(&left[step % 2][y][x], a, row, step * TILE + x, m, k);
        start_copy(&right[step % 2][y][x], b, step * TILE + y, col, k, n);
        asm volatile("cp.async.commit_group;" ::: "memory");
    };
    float sum = 0.0f;
    if (steps > 0) fetch(0);
    for (int step = 0; step < steps; ++step) {
        const bool more = step + 1 < steps;
        if (more) fetch(step + 1);
        if (FAULT == barrier_before_the_wait) __syncthreads();
        if (more || FAULT == last_copy_not_awaited) await_copies<1>();
        else await_copies<0>();
        if (FAULT != barrier_before_the_wait) __syncthreads();
        sum = product(left[step % 2], right[step % 2], sum);
        __syncthreads();
    }
    if (row < m && col < n) c[row * n + col] = sum;
}
