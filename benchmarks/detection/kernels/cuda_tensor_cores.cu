// c[m, n] = a[m, k] b[k, n], all dense, from half to float. A block is one warp, and makes one tile of c.

#include <cuda_fp16.h>
#include <mma.h>

enum Fault { none, edges_not_zeroed, right_not_transposed, rows_padded_by_one };

constexpr int TILE = 16, WARP = 32;

template <Fault FAULT, int PITCH>
__device__ void stage(half (&tile)[TILE][PITCH], const half* matrix, int top, int left, int rows, int cols) {
    for (int i = threadIdx.x; i < TILE * TILE; i += WARP) {
        const int y = i / TILE, x = i % TILE;
        if (top + y < rows && left + x < cols) tile[y][x] = matrix[(top + y) * cols + left + x];
        else if (FAULT != edges_not_zeroed) tile[y][x] = __float2half(0.0f);
    }
}

template <Fault FAULT> __global__ void fragments(const half* a, const half* b, float* c, int m, int k, int n) {
    using namespace nvcuda::wmma;
    __shared__ __align__(32) half left[TILE][TILE], right[TILE][TILE];
    __shared__ __align__(32) float result[TILE][TILE];
    const int top = blockIdx.y * TILE, first = blockIdx.x * TILE;
    fragment<matrix_a, TILE, TILE, TILE, half, row_major> from_left;
    fragment<matrix_b, TILE, TILE, TILE, half, row_major> from_right;
    fragment<accumulator, TILE, TILE, TILE, float> sum;
    fill_fragment(sum, 0.0f);
    for (int start = 0; start < k; start += TILE) {
        stage<FAULT>(left, a, top, start, m, k);
        stage<FAULT>(right, b, start, first, k, n);
        __syncwarp();
        load_matrix_sync(from_left, left[0], TILE);
        load_matrix_sync(from_right, right[0], TILE);
        mma_sync(sum, from_left, from_right, sum);
        __syncwarp();
    }
    store_matrix_sync(result[0], sum, TILE, mem_row_major);
    __syncwarp();
    for (int i = threadIdx.x; i < TILE * TILE; i += WARP) {
        const int y = i / TILE, x = i % TILE;
        if (top + y < m && first + x < n) c[(top + y) * n + first + x] = result[y][x];
    }
}

// The four 8 x 8 quarters of a tile: top left, bottom left, top right, bottom right.
template <bool TRANSPOSED, int PITCH> __device__ void load_quarters(unsigned (&to)[4], half (&tile)[TILE][PITCH]) {
    const unsigned row = __cvta_generic_to_shared(&tile[threadIdx.x % TILE][threadIdx.x / TILE * 8]);
    if (TRANSPOSED) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory");
    }
}

template <Fault FAULT> __global__ void registers(const half* a, const half* b, float* c, int m, int k, int n) {
    // Padding spreads the rows over the banks, and must keep each at a multiple of 16 bytes.
    constexpr int PITCH = TILE + (FAULT == rows_padded_by_one ? 1 : 8);
    __shared__ __align__(16) half left[TILE][PITCH], right[TILE][PITCH];
    const int top = blockIdx.y * TILE, first = blockIdx.x * TILE;
    float sums[2][4] = {};
    for (int start = 0; start < k; start += TILE) {
        stage<FAULT>(left, a, top, start, m, k);
        stage<FAULT>(right, b, start, first, k, n);
        __syncwarp();
        unsigned l[4], r[4];
        load_quarters<false>(l, left);
        load_quarters<FAULT != right_not_transposed>(r, right);
        for (int side = 0; side < 2; ++side) {
            float* sum = sums[side];
            asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
                         " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                         : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
                         : "r"(l[0]), "r"(l[1]), "r"(l[2]), "r"(l[3]), "r"(r[2 * side]), "r"(r[2 * side + 1]));
        }
        __syncwarp();
    }
    for (int side = 0; side < 2; ++side) {
        for (int i = 0; i < 4; ++i) {
            const int row = top + threadIdx.x / 4 + i / 2 * 8, col = first + side * 8 + threadIdx.x % 4 * 2 + i % 2;
            if (row < m && col < n) c[row * n + col] = sums[side][i];
        }
    }
}
