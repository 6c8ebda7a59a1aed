// The sum of each row of a dense matrix, in four ways. A block has THREADS threads.

enum Fault {
    none,
    no_barrier_between_levels, last_warp_in_step, barrier_inside_the_branch, idle_threads_store_nothing,
    idle_lanes_leave, partials_of_absent_warps,
    no_fence, counter_never_reset,
    alignment_assumed, tail_as_a_vector,
};

constexpr int THREADS = 128, WARP = 32, MOST_ROWS = 256;
constexpr unsigned ALL_LANES = 0xffffffffu;

__device__ float strided_sum(const float* row, int first, int end, int stride) {
    float sum = 0.0f;
    for (int c = first; c < end; c += stride) sum += row[c];
    return sum;
}

// Lane 0 gets the sum.
__device__ float warp_sum(float value) {
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        value += __shfl_down_sync(ALL_LANES, value, distance);
    }
    return value;
}

template <Fault FAULT> __global__ void tree_sum(const float* x, float* y, int cols) {
    __shared__ volatile float sums[THREADS];
    const int t = threadIdx.x;
    if (FAULT != idle_threads_store_nothing || t < cols) {
        sums[t] = strided_sum(x + blockIdx.x * cols, t, cols, THREADS);
    }
    __syncthreads();
    for (int half = THREADS / 2; half > 0; half /= 2) {
        if (t < half) {
            sums[t] = sums[t] + sums[t + half];
            if (FAULT == barrier_inside_the_branch) __syncthreads();
        }
        if (FAULT == no_barrier_between_levels || FAULT == barrier_inside_the_branch) continue;
        if (half > WARP) __syncthreads();
        else if (FAULT != last_warp_in_step) __syncwarp();
    }
    if (t == 0) y[blockIdx.x] = sums[0];
}

template <Fault FAULT> __global__ void shuffle_sum(const float* x, float* y, int cols) {
    __shared__ float partials[WARP];
    const int t = threadIdx.x, lane = t % WARP, warp = t / WARP;
    if (FAULT == idle_lanes_leave && t >= cols) return;
    const float own = warp_sum(strided_sum(x + blockIdx.x * cols, t, cols, THREADS));
    if (lane == 0) partials[warp] = own;
    __syncthreads();
    if (warp == 0) {
        const bool present = FAULT == partials_of_absent_warps || lane < blockDim.x / WARP;
        const float total = warp_sum(present ? partials[lane] : 0.0f);
        if (lane == 0) y[blockIdx.x] = total;
    }
}

// Zero between launches: the last block of a row puts it back.
__device__ unsigned arrivals[MOST_ROWS];

// A block is one warp, and sums THREADS columns of the row blockIdx.y.
template <Fault FAULT> __global__ void last_block_sum(const float* x, float* y, float* parts, int cols) {
    const int lane = threadIdx.x, row = blockIdx.y, start = blockIdx.x * THREADS;
    const float part = warp_sum(strided_sum(x + row * cols, start + lane, min(start + THREADS, cols), WARP));
    __shared__ bool last;
    parts += row * gridDim.x;
    if (lane == 0) {
        parts[blockIdx.x] = part;
        if (FAULT != no_fence) __threadfence();
        last = atomicAdd(arrivals + row, 1) == gridDim.x - 1;
        if (FAULT != no_fence) __threadfence();
    }
    __syncthreads();
    if (!last) return;
    const float total = warp_sum(strided_sum(parts, lane, gridDim.x, WARP));
    if (lane == 0) {
        y[row] = total;
        if (FAULT != counter_never_reset) arrivals[row] = 0;
    }
}

// A block is one warp. Scalars lead up to the first multiple of 16 bytes, and follow the last whole vector.
template <Fault FAULT> __global__ void vector_sum(const float* x, float* y, int cols) {
    const float* row = x + blockIdx.x * cols;
    const int lane = threadIdx.x, past = reinterpret_cast<unsigned long long>(row) / sizeof(float) % 4;
    const int head = FAULT == alignment_assumed ? 0 : min((4 - past) % 4, cols);
    const int vectors = (cols - head + (FAULT == tail_as_a_vector ? 3 : 0)) / 4;
    float sum = strided_sum(row, lane, head, WARP) + strided_sum(row, head + 4 * vectors + lane, cols, WARP);
    for (int v = lane; v < vectors; v += WARP) {
        const float4 four = reinterpret_cast<const float4*>(row + head)[v];
        sum += (four.x + four.y) + (four.z + four.w);
    }
    sum = warp_sum(sum);
    if (lane == 0) y[blockIdx.x] = sum;
}
