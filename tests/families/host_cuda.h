// Enough of CUDA to run simple kernels as host C++: a thread for each thread, and one block at a time.
#include <barrier>
#include <bit>
#include <cmath>
#include <cstring>
#include <thread>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __shared__ static

struct Extent { unsigned x, y, z; };
thread_local Extent threadIdx, blockIdx;
Extent blockDim, gridDim;
std::barrier<>* block_barrier;
void* dynamic_shared_memory;

void __syncthreads() { block_barrier->arrive_and_wait(); }
float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }

Extent position(unsigned index, Extent extent) {
    return {index % extent.x, index / extent.x % extent.y, index / extent.x / extent.y};
}

template <typename T> T read(const char* bytes) {
    T value;
    std::memcpy(&value, bytes, sizeof value);
    return value;
}

template <typename... Parameters>
void run(void (*kernel)(Parameters...), const Extent* extents, const char** arguments, void* shared) {
    gridDim = extents[0], blockDim = extents[1], dynamic_shared_memory = shared;
    const unsigned count = blockDim.x * blockDim.y * blockDim.z;
    std::barrier<> barrier(count);
    block_barrier = &barrier;
    std::vector<std::jthread> threads;
    for (unsigned thread = 0; thread < count; ++thread) {
        threads.emplace_back([=] {
            threadIdx = position(thread, blockDim);
            for (unsigned block = 0; block < gridDim.x * gridDim.y * gridDim.z; ++block) {
                blockIdx = position(block, gridDim);
                [&]<std::size_t... I>(std::index_sequence<I...>) {
                    kernel(read<Parameters>(arguments[I])...);
                }(std::index_sequence_for<Parameters...>{});
                __syncthreads();
            }
        });
    }
}
