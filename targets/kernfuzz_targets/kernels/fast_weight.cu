// The fused decode step: a block for each head of each batch entry, computing in float32. Arrays are dense.

struct bfloat16 { unsigned short bits; };

__device__ inline float widen(float x) { return x; }
__device__ inline float widen(bfloat16 x) { return __uint_as_float(static_cast<unsigned>(x.bits) << 16); }

__device__ inline void store(float* place, float x) { *place = x; }
__device__ inline void store(bfloat16* place, float x) {
    const unsigned bits = __float_as_uint(x);
    // To nearest, ties to even. A NaN's payload could carry into the sign.
    place->bits = static_cast<unsigned short>(x != x ? 0x7FC0u : (bits + 0x7FFFu + (bits >> 16 & 1u)) >> 16);
}

// The block's size, a power of two.
constexpr int THREADS = 128;

// Every thread of the block must call this, and every thread gets the sum.
__device__ inline float block_sum(float own) {
    __shared__ float partial[THREADS];
    partial[threadIdx.x] = own;
    __syncthreads();
    for (unsigned half = THREADS / 2; half > 0; half /= 2) {
        if (threadIdx.x < half) partial[threadIdx.x] += partial[threadIdx.x + half];
        __syncthreads();
    }
    const float sum = partial[0];
    __syncthreads();  // before the next call overwrites it
    return sum;
}

// Neighbouring threads take neighbouring columns, so that their reads coalesce.
template <typename T>
__device__ inline float times_column(const float* vector, const T* matrix, int column, int size) {
    float sum = 0.0f;
    for (int row = 0; row < size; ++row) sum += vector[row] * widen(matrix[row * size + column]);
    return sum;
}

// Needs 2 * size floats of dynamic shared memory.
template <typename T>
__global__ void step(const T* q, const T* w0, const T* w1, const T* w2, const T* gain, T* out, int size,
                     float epsilon) {
    extern __shared__ float vectors[];
    float* const x = vectors;  // q, and later f(q)
    float* const hidden = vectors + size;
    const long long vector = static_cast<long long>(blockIdx.x) * size, matrix = vector * size;

    float squares = 0.0f;
    for (int i = threadIdx.x; i < size; i += THREADS) {
        x[i] = widen(q[vector + i]);
        squares += x[i] * x[i];
    }
    const float length = sqrtf(block_sum(squares)) + epsilon;
    for (int i = threadIdx.x; i < size; i += THREADS) x[i] /= length;
    __syncthreads();

    for (int i = threadIdx.x; i < size; i += THREADS) {
        const float gate = times_column(x, w0 + matrix, i, size);
        hidden[i] = gate / (1.0f + expf(-gate)) * times_column(x, w2 + matrix, i, size);
    }
    __syncthreads();

    squares = 0.0f;
    for (int i = threadIdx.x; i < size; i += THREADS) {
        x[i] = times_column(hidden, w1 + matrix, i, size);
        squares += x[i] * x[i];
    }
    const float root_mean_square = sqrtf(block_sum(squares) / size + epsilon);
    for (int i = threadIdx.x; i < size; i += THREADS) {
        store(out + vector + i, x[i] / root_mean_square * widen(gain[i]));
    }
}
