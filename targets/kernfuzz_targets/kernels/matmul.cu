// Matmuls with a float32 result, which keep operands in shared memory. Strides count elements.

struct bfloat16 { unsigned short bits; };

__device__ inline float widen(float x) { return x; }
__device__ inline float widen(bfloat16 x) { return __uint_as_float(static_cast<unsigned>(x.bits) << 16); }

constexpr int TILE = 16;

// A block of TILE x TILE threads makes one tile of the result.
template <typename T>
__global__ void tiled(const T* lhs, const T* rhs, float* out, int rows, int depth, int columns,
                      long long lhs_row, long long lhs_step, long long rhs_step, long long rhs_column) {
    __shared__ float left[TILE][TILE], right[TILE][TILE];
    const int y = threadIdx.y, x = threadIdx.x;
    const int row = blockIdx.y * TILE + y, column = blockIdx.x * TILE + x;
    float sum = 0.0f;
    for (int start = 0; start < depth; start += TILE) {
        left[y][x] = row < rows && start + x < depth ? widen(lhs[row * lhs_row + (start + x) * lhs_step]) : 0.0f;
        right[y][x] = column < columns && start + y < depth
                          ? widen(rhs[(start + y) * rhs_step + column * rhs_column]) : 0.0f;
        __syncthreads();
        for (int k = 0; k < TILE; ++k) sum += left[y][k] * right[k][x];
        __syncthreads();
    }
    if (row < rows && column < columns) out[static_cast<long long>(row) * columns + column] = sum;
}

// Each block holds the whole right-hand side, and makes every gridDim.x-th column of the result.
// EARLY_ROWS rows are multiplied before the load, so any value but 0 is a fault: they get whatever the
// last kernel left in this multiprocessor's shared memory.
template <typename T, int EARLY_ROWS>
__global__ void resident(const T* lhs, const T* rhs, float* out, int rows, int depth, int columns,
                         long long lhs_row, long long lhs_step, long long rhs_step, long long rhs_column) {
    extern __shared__ float operand[];
    const int own_columns = (columns + gridDim.x - 1 - blockIdx.x) / gridDim.x;
    auto multiply = [&](int first, int end) {
        for (int i = threadIdx.x; i < (end - first) * own_columns; i += blockDim.x) {
            const int row = first + i / own_columns, column = blockIdx.x + i % own_columns * gridDim.x;
            float sum = 0.0f;
            for (int k = 0; k < depth; ++k) {
                sum += widen(lhs[row * lhs_row + k * lhs_step]) * operand[k * columns + column];
            }
            out[static_cast<long long>(row) * columns + column] = sum;
        }
    };
    const int early = rows < EARLY_ROWS ? rows : EARLY_ROWS;
    multiply(0, early);
    __syncthreads();
    for (int i = threadIdx.x; i < depth * columns; i += blockDim.x) {
        operand[i] = widen(rhs[i / columns * rhs_step + i % columns * rhs_column]);
    }
    __syncthreads();
    multiply(early, rows);
}
