"""Each source has a fault where FAULT is 1, and is correct where it is 0."""

import contextlib
import re

import pytest
import torch

from kernfuzz.backends.cuda.compiler import CudaCompileError
from kernfuzz.simulator.report import Stopped

HEAD = "template <int FAULT> __global__ void k(const int* x, int* y, int* flags) { int t = threadIdx.x;"
COPY = (
    'asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"'
    ' :: "r"((int)__cvta_generic_to_shared(s + t)), "l"(x + t));'
)
WAIT = 'asm volatile("cp.async.wait_all;" ::: "memory");'

# The body, then the fault's symptom and words of its message. The first line is 1.
TWINS = {
    "a load before the barrier": (
        """__shared__ int s[64]; s[t] = x[t];
        if (!FAULT) __syncthreads();
        y[blockIdx.x * 64 + t] = s[63 - t];""",
        "race",
        r"thread 0 of block 0 stores shared s\[0\] at kernel.cu:1, and thread 63 .* loads it at kernel.cu:3",
    ),
    "a store before the others have loaded": (
        """__shared__ int s[64]; int sum = 0;
        for (int i = 0; i < x[3]; ++i) {
            s[t] = x[t] + i; __syncthreads(); sum += s[t ^ 32]; if (!FAULT) __syncthreads(); }
        y[blockIdx.x * 64 + t] = sum;""",
        "race",
        "shared s",
    ),
    "a warp that is assumed to be in step": (
        """__shared__ volatile int s[64]; s[t] = x[t]; __syncthreads();
        if (t < 32) for (int step = 32; step; step /= 2) {
            int sum = s[t] + s[t + step]; if (!FAULT) __syncwarp(); s[t] = sum; if (!FAULT) __syncwarp(); }
        if (!t) y[blockIdx.x] = s[0];""",
        "race",
        "nothing orders them",
    ),
    "a warp's barrier between two warps": (
        """__shared__ int s[64]; s[t] = x[t]; __syncwarp();
        y[blockIdx.x * 64 + t] = s[t ^ (FAULT ? 32 : 16)];""",
        "race",
        "thread 32 of block 0",
    ),
    "a mask that leaves out the reader": (
        """__shared__ int s[64]; s[t] = x[t];
        if (t < 8) __syncwarp(0xFF);
        if (t == (FAULT ? 9 : 7)) y[blockIdx.x] = s[0];""",
        "race",
        "thread 9 of block 0 loads",
    ),
    "a block's barrier between two blocks": (
        """y[blockIdx.x * 64 + t] = t + 1; __syncthreads();
        y[256 + blockIdx.x * 64 + t] = y[(blockIdx.x ^ FAULT) * 64 + 63 - t];""",
        "race",
        r"thread 0 of block 0 stores y\[0\] .* thread 63 of block 1 loads it",
    ),
    "a histogram without atomics": (
        """__shared__ int s[4]; if (t < 4) s[t] = 0; __syncthreads();
        if (FAULT) ++s[x[t] % 4]; else atomicAdd(s + x[t] % 4, 1);
        __syncthreads(); if (t < 4) atomicAdd(y + t, s[t]);""",
        "race",
        "is lost when",
    ),
    "a last block that nobody fenced for": (
        """__shared__ bool last; y[blockIdx.x * 64 + t] = x[t] + 1;
        __threadfence_block(); if (!FAULT) __threadfence(); __syncthreads();
        if (!t) last = atomicAdd(flags, 1) == gridDim.x - 1;
        __syncthreads(); if (last) y[256 + t] = y[t] + y[64 + t] + y[128 + t] + y[192 + t];""",
        "race",
        "stores y.* loads it at kernel.cu:4",
    ),
    "a block that signals before all its threads have stored": (
        """y[blockIdx.x * 64 + t] = x[t] + 1; if (!FAULT) __syncthreads();
        if (!t) { __threadfence(); atomicAdd(flags, 1); while (*(volatile int*)flags < gridDim.x); }
        __syncthreads(); y[256 + blockIdx.x * 64 + t] = y[(blockIdx.x ^ 1) * 64 + t];""",
        "race",
        "thread 1 of block 0 stores",
    ),
    "a lock that is freed with no fence": (
        """if (t % 16 == 0) { while (atomicCAS(flags, 0, 1)); __threadfence();
            y[0] += x[t] + 1; if (!FAULT) __threadfence(); atomicExch(flags, 0); }""",
        "race",
        r"y\[0\]",
    ),
    "a copy that is not waited for": (
        f"""__shared__ int s[64]; {COPY} if (!FAULT) {WAIT}
        __syncthreads(); y[blockIdx.x * 64 + t] = s[63 - t]; {WAIT}""",
        "race",
        "at kernel.cu:2, while an asynchronous copy",
    ),
    "another thread's copy, with no barrier after the wait": (
        f"""__shared__ int s[64]; {COPY} __syncthreads(); {WAIT}
        y[blockIdx.x * 64 + t] = s[t ^ FAULT];""",
        "race",
        "nothing orders them",
    ),
    "a barrier that some threads go round": (
        """if (!FAULT && t >= 40) { y[blockIdx.x * 64 + t] = 0; return; }
        if (t < 40) __syncthreads();
        y[blockIdx.x * 64 + t] = x[t];""",
        "stuck",
        "thread 0 of block 0 waits at the barrier at kernel.cu:2, and thread 40 of block 0 goes round it",
    ),
    "a barrier in a loop of unequal lengths": (
        """for (int i = FAULT ? t : 0; i < x[40] + 40; i += 64)
            __syncthreads();
        __syncthreads();""",
        "stuck",
        "barrier at kernel.cu:2, and thread 16 of block 0 waits at the barrier at kernel.cu:3",
    ),
    "a shuffle whose mask names lanes that wait elsewhere": (
        """int v = x[t]; if (t < 16) v += __shfl_xor_sync(FAULT ? ~0u : 0xFFFF, v, 1);
        __syncthreads(); y[blockIdx.x * 64 + t] = v;""",
        "stuck",
        "thread 0 of block 0 waits at shfl.sync for its warp at kernel.cu:1",
    ),
    "a spin on a flag that nobody sets": (
        """if (blockIdx.x == 3 && !FAULT) atomicExch(flags, 1);
        while (!*(volatile int*)flags) __nanosleep(20);""",
        "stuck",
        "nothing changes for thread 0 of block 0 and 255 more in the loop at kernel.cu:2",
    ),
    "a store into the next shared array": (
        """__shared__ int s[64], r[64]; s[t + FAULT] = t; r[t] = x[t]; __syncthreads();
        y[blockIdx.x * 64 + t] = s[x[t]] + r[63 - t];""",
        "overrun",
        r"thread 63 of block 0 stores shared s\[64\] at kernel.cu:1, outside it; it has 256 bytes",
    ),
    "more dynamic shared memory than the launch gave": (
        """extern __shared__ int s[];
        if (t < 8 + FAULT) { s[t] = t; __syncwarp(255 + 256 * FAULT); y[blockIdx.x * 64 + t] = s[0]; }""",
        "overrun",
        "it has 32 bytes",
    ),
    "an index past a local array": (
        """int own[8]; for (int i = 0; i < 8; ++i) own[i] = x[i];
        y[blockIdx.x * 64 + t] = own[x[t] % (8 + FAULT)];""",
        "stray load",
        r"thread 8 of block 0 loads local memory\[.\]",
    ),
    "a vector that reaches past the end": (
        """if (t < 16 + FAULT) { int4 v = ((const int4*)x)[t];
        y[blockIdx.x * 64 + t] = v.x + v.y + v.z + v.w; }""",
        "stray load",
        r"thread 16 of block 0 loads x \+ 64 at kernel.cu:1, 1 past its last element",
    ),
    "three neighbours that the compiler loads as four": (
        """__shared__ __align__(16) int s[4]; if (t < 3) s[t] = x[t]; __syncthreads();
        if (t == 9) s[3] = 1; y[blockIdx.x * 64 + t] = s[0] + s[1] + s[2] + (FAULT ? s[3] : 0);""",
        "race",
        r"thread 9 of block 0 stores shared s\[3\]",
    ),
    "a vector that is partly dropped": (
        """if (t == 0) { int v[4]; extern __shared__ __align__(16) char s[]; int* own = (int*)s;
        for (int i = 0; i < 8; ++i) own[i] = x[i];
        asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]),
            "=r"(v[3]) : "r"((int)__cvta_generic_to_shared(s + 16 + 16 * FAULT)) : "memory");
        y[blockIdx.x] = v[0] + v[2]; }""",
        "stray load",
        r"loads shared s\[8\]",
    ),
    "a vector at an odd address": (
        """int2 v = *(const int2*)(x + x[2 - FAULT]); y[blockIdx.x * 64 + t] = v.x + v.y;""",
        "misaligned",
        "loads 8 bytes of x at kernel.cu:1, at no multiple of 8",
    ),
}


def run(cuda, body, fault, **options):
    x, y = torch.arange(64, dtype=torch.int32), torch.zeros(512, dtype=torch.int32)
    with contextlib.suppress(*[Stopped] * fault):
        cuda(f"{HEAD} {body} }}", 4, 64, x, y, y.new_zeros(1), shared=32, name=f"k<{fault}>", **options)
    return cuda.watch, y


@pytest.mark.parametrize("name", TWINS)
def test_a_fault_is_named_and_its_twin_is_quiet(cuda, name):
    body, symptom, words = TWINS[name]
    for schedule in range(6):
        quiet, _ = run(cuda, body, 0, schedule=schedule)
        assert (quiet.faults, quiet.hints) == ([], [])
        assert run(cuda, body, 1, schedule=schedule)[0].faults[0].symptom == symptom
    assert re.search(words, (message := run(cuda, body, 1)[0].faults[0].message)), message


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (
            "__shared__ int s[64]; if (t < 64 - FAULT) s[t] = 1; __syncthreads();"
            "y[blockIdx.x * 64 + t] = s[63 - t];",
            "thread 0 of block 0 loads shared s[63] at kernel.cu:1, where its block has stored nothing",
        ),
        (
            "if (t < 64 - FAULT) y[blockIdx.x * 64 + t] = __shfl_xor_sync(~0u, x[t] >= 0, 1);",
            "thread 62 of block 0 gets an undefined value from shfl at kernel.cu:1: lane 31 takes no part",
        ),
        (
            "int v = 1; if (!t) { v = 0; while (x[v] < 1) ++v; } __syncthreads();"
            "if (t < 64 - 16 * FAULT) { if (t == 32) { v = 0; while (x[v] < 1) ++v; }"
            "y[blockIdx.x * 64 + t] = __shfl_xor_sync(~0u, v, 16); }",
            "thread 32 of block 0 gets an undefined value from shfl at kernel.cu:1: lane 16 takes no part",
        ),
    ],
)
def test_an_undefined_value_is_dirty_and_explained(cuda, body, words):
    watch, y = run(cuda, body, 1, fill=0x7B)
    assert (watch.faults, watch.hints) == ([], [words]) and 0x7B7B7B7B in y.tolist()
    watch, y = run(cuda, body, 0)
    assert (watch.faults, watch.hints) == ([], []) and y[:256].eq(1).all()


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("if (FAULT) atomicAdd_block(y, 1); else atomicAdd_block(y + blockIdx.x, 1);", "scope is one block"),
        ("if (FAULT || t % 32 < 16) y[blockIdx.x * 64 + t] = __any_sync(0xFFFF, x[t]);", "leaves it out"),
    ],
)
def test_what_cuda_leaves_undefined_and_a_gpu_forgives_is_a_warning(cuda, body, words):
    (watch, _), (quiet, _) = run(cuda, body, 1), run(cuda, body, 0)
    (warning,) = watch.warnings
    assert words in warning and not (watch.faults or quiet.faults or quiet.warnings)


def test_a_register_that_was_never_written_is_dirty(cuda):
    body = "int v; if (t < 64 - FAULT) v = x[t]; y[blockIdx.x * 64 + t] = __shfl_xor_sync(~0u, v, 1);"
    assert [0x7B7B7B7B in run(cuda, body, fault, fill=0x7B)[1].tolist() for fault in (0, 1)] == [False, True]


def test_shared_memory_keeps_the_last_launchs_bytes(cuda):
    source = """__global__ void k(int* y, int value) {
        extern __shared__ int s[]; y[blockIdx.x] = s[1]; s[1] = value; }"""
    y = torch.zeros(4, dtype=torch.int32)
    cuda(source, 2, 1, y, 7, shared=8, fill=0xFF)
    cuda(source, 4, 1, y, 8, shared=8, fill=0)
    assert y.tolist() == [7, 7, -1, -1]


def test_a_barrier_across_a_grid_of_many_waves_keeps_each_blocks_memory(cuda):
    source = """__global__ void k(int* y, int* count) {
        __shared__ int s[256]; s[threadIdx.x] = blockIdx.x; __syncthreads();
        if (!threadIdx.x) { atomicAdd(count, 1); while (atomicAdd(count, 0) < gridDim.x); }
        __syncthreads(); y[blockIdx.x * 256 + threadIdx.x] = s[255 - threadIdx.x]; }"""
    y = torch.zeros(19, 256, dtype=torch.int32)
    assert cuda(source, 19, 256, y, y.new_zeros(1), schedule=2).faults == []
    assert y.eq(torch.arange(19)[:, None]).all()


def test_the_grids_own_barrier_orders_blocks_and_needs_a_cooperative_launch(cuda):
    source = """#include <cooperative_groups.h>
    __global__ void k(int* parts, int* y, int waits) {
        int i = blockIdx.x * 64 + threadIdx.x; parts[i] = i + 1;
        if (waits) cooperative_groups::this_grid().sync();
        y[i] = parts[319 - i]; }"""

    def launch(waits, **options):
        y = torch.zeros(320, dtype=torch.int32)
        return cuda(source, 5, 64, y.clone(), y, waits, **options).faults, y.tolist()

    for schedule in range(3):
        assert launch(1, cooperative=True, schedule=schedule) == ([], list(range(320, 0, -1)))
    assert launch(0, cooperative=True)[0][0].symptom == "race"
    with pytest.raises(Stopped, match="needs a cooperative launch"):
        launch(1)


def test_a_wild_store_touches_no_real_memory(cuda):
    source = "__global__ void k(int* y, long long distance) { y[distance] = 1; }"
    y, bystander = torch.zeros(4, dtype=torch.int32), torch.zeros(4, dtype=torch.int32)
    (fault,) = cuda(source, 1, 1, y, (bystander.data_ptr() - y.data_ptr()) // 4).faults
    assert fault.symptom == "overrun" and not bystander.any()


@pytest.mark.parametrize(
    ("grid", "block", "shared", "words"),
    [
        ((1, 65_536), 1, 0, r"its grid is \(1, 65536, 1\)"),
        (1, (16, 16), 0, "its block has 256 threads, and may have 128"),
        (1, 1, 2**17, "131,072 bytes of dynamic shared memory"),
    ],
)
def test_a_launch_that_cuda_refuses_raises(cuda, grid, block, shared, words):
    source = "__global__ void __launch_bounds__(128) k() {}"
    with pytest.raises(RuntimeError, match=words):
        cuda(source, grid, block, shared=shared)
    assert cuda(source, (1, 9), 128, shared=2**16).faults == []


def test_an_assertion_and_a_compile_error_have_their_own_words(cuda):
    source = "__global__ void k(int n) {\n assert(threadIdx.x < n); }"
    with pytest.raises(
        Stopped, match=r"assert triggered in thread 3 of block 0 at kernel.cu:2: threadIdx.x < n"
    ):
        cuda(source, 1, 8, 3)
    assert cuda(source, 1, 8, 8).faults == []
    with pytest.raises(CudaCompileError, match='identifier "m" is undefined'):
        cuda(source.replace("< n", "< m"), 1, 8, 8)
