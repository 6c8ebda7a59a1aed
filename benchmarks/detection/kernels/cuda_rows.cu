// Scans and a softmax, with a block of THREADS threads for each row of a dense matrix; and a histogram.

enum Fault {
    none,
    one_barrier_a_step, carry_of_one_tile,
    low_lanes_add_themselves,
    scratch_reused_at_once, shared_size_in_elements,
    plain_increment, merged_before_all_have_counted, one_bin_a_thread_cleared,
};

constexpr int THREADS = 128, WARP = 32, WARPS = THREADS / WARP, MOST_BINS = 256;
constexpr unsigned ALL_LANES = 0xffffffffu;

// Each step doubles the distance, in place.
template <Fault FAULT> __global__ void block_scan(const float* x, float* y, int cols) {
    __shared__ float tile[THREADS];
    const int t = threadIdx.x, row = blockIdx.x * cols;
    float carry = 0.0f;
    for (int start = 0; start < cols; start += THREADS) {
        tile[t] = start + t < cols ? x[row + start + t] : 0.0f;
        __syncthreads();
        for (int distance = 1; distance < THREADS; distance *= 2) {
            const float before = t >= distance ? tile[t - distance] : 0.0f;
            if (FAULT != one_barrier_a_step) __syncthreads();
            tile[t] += before;
            __syncthreads();
        }
        if (start + t < cols) y[row + start + t] = carry + tile[t];
        carry = (FAULT == carry_of_one_tile ? 0.0f : carry) + tile[THREADS - 1];
        __syncthreads();
    }
}

template <Fault FAULT> __global__ void shuffle_scan(const float* x, float* y, int cols) {
    __shared__ float totals[WARPS];
    const int t = threadIdx.x, lane = t % WARP, warp = t / WARP, row = blockIdx.x * cols;
    float carry = 0.0f;
    for (int start = 0; start < cols; start += THREADS) {
        float sum = start + t < cols ? x[row + start + t] : 0.0f;
        for (int distance = 1; distance < WARP; distance *= 2) {
            const float before = __shfl_up_sync(ALL_LANES, sum, distance);
            if (FAULT == low_lanes_add_themselves || lane >= distance) sum += before;
        }
        if (lane == WARP - 1) totals[warp] = sum;
        __syncthreads();
        for (int other = 0; other < WARPS; ++other) {
            if (other == warp && start + t < cols) y[row + start + t] = carry + sum;
            carry += totals[other];
        }
        __syncthreads();
    }
}

// Every thread gets the result.
template <Fault FAULT, typename Join> __device__ float across_block(float value, float* scratch, Join join) {
    for (int mask = WARP / 2; mask > 0; mask /= 2) value = join(value, __shfl_xor_sync(ALL_LANES, value, mask));
    if (threadIdx.x % WARP == 0) scratch[threadIdx.x / WARP] = value;
    __syncthreads();
    value = scratch[0];
    for (int warp = 1; warp < WARPS; ++warp) value = join(value, scratch[warp]);
    if (FAULT != scratch_reused_at_once) __syncthreads();
    return value;
}

// The row is read once, into dynamic shared memory.
template <Fault FAULT> __global__ void softmax(const float* x, float* y, int cols) {
    extern __shared__ float kept[];
    __shared__ float scratch[WARPS];
    const int row = blockIdx.x * cols;
    float top = __int_as_float(0xff800000), sum = 0.0f;
    for (int c = threadIdx.x; c < cols; c += THREADS) top = fmaxf(top, kept[c] = x[row + c]);
    top = across_block<FAULT>(top, scratch, [](float a, float b) { return fmaxf(a, b); });
    for (int c = threadIdx.x; c < cols; c += THREADS) sum += kept[c] = expf(kept[c] - top);
    sum = across_block<FAULT>(sum, scratch, [](float a, float b) { return a + b; });
    for (int c = threadIdx.x; c < cols; c += THREADS) y[row + c] = kept[c] / sum;
}

// Each block counts its share of the keys in shared memory, and adds that to the result.
template <Fault FAULT> __global__ void histogram(const int* keys, unsigned long long* y, int count, int bins) {
    __shared__ unsigned own[MOST_BINS];
    const int t = threadIdx.x;
    for (int bin = t; bin < (FAULT == one_bin_a_thread_cleared ? THREADS : bins); bin += THREADS) own[bin] = 0;
    __syncthreads();
    for (int i = blockIdx.x * THREADS + t; i < count; i += gridDim.x * THREADS) {
        if (FAULT == plain_increment) ++own[keys[i]];
        else atomicAdd(own + keys[i], 1);
    }
    if (FAULT != merged_before_all_have_counted) __syncthreads();
    for (int bin = t; bin < bins; bin += THREADS) atomicAdd(y + bin, own[bin]);
}
