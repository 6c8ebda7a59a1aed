"""Corners of the instruction set, where a simple model gives a wrong value or a wrong name."""

import contextlib
import math

import pytest
import torch

from kernfuzz.declare.options import Skip
from kernfuzz.simulator.report import Stopped


def test_nan_as_an_integer_signed_zeros_and_differences_of_bytes(cuda):
    source = """__global__ void k(const float* x, const unsigned* u, long long* y) {
        y[0] = __float2int_rz(x[0]); y[1] = __float2ll_rz(x[0]); y[2] = __double2int_rz(x[0] + 0.1);
        y[3] = signbit(fminf(x[1], x[2])) + signbit(fminf(x[3], x[4]));
        y[4] = signbit(fmaxf(x[1], x[2])) + signbit(fmaxf(x[3], x[4]));
        y[5] = __vabsdiffu4(u[0], u[1]); y[6] = __vsadu4(u[0], u[1]); }"""
    x, y = torch.tensor([math.nan, 0.0, -0.0, -0.0, 0.0]), torch.zeros(7, dtype=torch.int64)
    cuda(source, 1, 1, x, torch.tensor([0x01FF0010, 0x7F000020], dtype=torch.int32), y)
    assert y.tolist() == [0, -(2**63), -(2**31), 2, 0, 0x7EFF0010, 0x7E + 0xFF + 0x10]


def test_pointers_and_numbers_that_one_instruction_stores_are_each_right(cuda):
    source = """__global__ void k(long long* y, long long number, int first) {
        y[threadIdx.x] = threadIdx.x == first ? (long long)y : number; }"""
    y, number = torch.zeros(2, dtype=torch.int64), 0x4009_21FB_5444_2D18
    for first in (0, 1):
        cuda(source, 1, 2, y, number, first)
        assert (y[first], y[1 - first]) == (y.data_ptr(), number)


def test_every_row_of_a_wmma_fragment_must_be_aligned(cuda):
    source = """__global__ void k(const short* x, int* y, int stride) { int r[8];
        asm("wmma.load.a.sync.aligned.row.m16n16k16.f16 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8], %9;"
            : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]), "=r"(r[4]), "=r"(r[5]), "=r"(r[6]), "=r"(r[7])
            : "l"(x), "r"(stride));
        y[threadIdx.x] = r[0]; }"""
    arguments = torch.zeros(16, 24, dtype=torch.int16), torch.zeros(32, dtype=torch.int32)
    assert cuda(source, 1, 32, *arguments, 24).faults == []
    with contextlib.suppress(Stopped):
        cuda(source, 1, 32, *arguments, 17)
    assert [each.symptom for each in cuda.watch.faults] == ["misaligned"]


def test_reserved_shared_memory_is_a_blocks_own_and_costs_it_nothing(cuda):
    source = """__global__ void k(int* y) { unsigned start; extern __shared__ int s[];
        asm("mov.u32 %0, %%reserved_smem_offset_1;" : "=r"(start));
        int* own = (int*)__cvta_shared_to_generic(start);
        own[threadIdx.x] = blockIdx.x; s[threadIdx.x] = 7; __syncthreads();
        y[blockIdx.x] = own[1 - threadIdx.x] + s[1 - threadIdx.x]; }"""
    y = torch.zeros(2, dtype=torch.int32)
    assert cuda(source, 2, 2, y, shared=99 * 2**10).faults == [] and y.tolist() == [7, 8]


@pytest.mark.parametrize(
    "instruction",
    [
        "wgmma.mma_async.sync.aligned.m64n8k16.f16.f16.f16 {%0, %0}, %1, %1, 1, 1, 1, 0, 0",
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%1, {%0, %0}], [%0]",
        "mbarrier.arrive.expect_tx.shared.b64 _, [%0], 16",
        "add.rn.f32.f16 %0, %0, %0",
    ],
)
def test_what_came_after_sm_89_is_a_skip_that_names_it(cuda, instruction):
    source = f'__global__ void k(int* x) {{ asm volatile("{instruction};" : "+r"(*x) : "l"(x)); }}'
    with pytest.raises(Skip, match=f"does not model {instruction.split()[0]} at kernel.cu:1"):
        cuda(source, 1, 32, torch.zeros(1, dtype=torch.int32))
