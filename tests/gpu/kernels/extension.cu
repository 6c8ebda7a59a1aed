// It includes nothing of torch, whose headers take a minute to compile.

// The pause is bounded. It makes a reader that does not wait for this stream come too early.
__global__ void twice(const float* x, float* out, int size, long long pause) {
    for (const long long start = clock64(); clock64() - start < pause;) {}
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < size) out[i] = 2 * x[i];
}

// Like many extensions, it does not ask whether its launch was accepted.
extern "C" void launch(const float* x, float* out, int size, int threads, long long pause, cudaStream_t stream) {
    twice<<<(size + threads - 1) / threads, threads, 0, stream>>>(x, out, size, pause);
}
