"""Each thread computes one expression, which is held to Python's integers, to numpy or to torch."""

import math

import numpy as np
import pytest
import torch

from kernfuzz.declare.options import Skip

N = 256
RANDOM = np.random.default_rng(5)
EDGES = [0, 1, -1, 2, 31, 32, 33, 63, 64, 255, -128, 2**31 - 1, -(2**31), 2**31, 2**63 - 1, -(2**63)]


def computed(cuda, expressions, type, inputs, result=None, head=""):
    """A row for each expression of a, b and c."""
    rows = "".join(f"out[{i * N} + t] = {text};\n" for i, text in enumerate(expressions))
    out, inputs = (
        torch.zeros(len(expressions), N, dtype=(result or (0, inputs.dtype))[1]),
        inputs.contiguous(),
    )
    source = f"""{head}
    __global__ void k(const {type}* x, {(result or (type,))[0]}* out) {{
        int t = threadIdx.x; {type} a = x[t], b = x[{N} + t], c = x[{2 * N} + t];
        {rows} }}"""
    assert cuda(source, 1, N, inputs, out).faults == []
    return dict(zip(expressions, out, strict=True))


def signed(value, bits):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def integers(bits):
    values = RANDOM.integers(-(2**63), 2**63 - 1, (3, N))
    values[0], values[1, ::2] = np.where(np.arange(N) % 3, values[0], RANDOM.choice(EDGES, N)), EDGES * 8
    return torch.from_numpy(values.astype(f"i{bits // 8}"))


def byte(value, position):
    return value >> 8 * position & 255


def u32(value):
    return value % 2**32


ANY_WIDTH = {
    "(U)a * b + c": lambda a, b, c, w: a * b + c,
    "(U)a - b": lambda a, b, c, w: a - b,
    "a / (b & 1023 | 2)": lambda a, b, c, w: quotient(a, b & 1023 | 2),
    "(a >> 1) % (b | 1)": lambda a, b, c, w: (a >> 1) - quotient(a >> 1, b | 1) * (b | 1),
    "(U)a / (U)(b | 1)": lambda a, b, c, w: a % 2**w // ((b | 1) % 2**w),
    "a / 7": lambda a, b, c, w: quotient(a, 7),
    "(U)a % 10": lambda a, b, c, w: a % 2**w % 10,
    "a >> (b & 31)": lambda a, b, c, w: a >> (b & 31),
    "(U)a >> (b & 31)": lambda a, b, c, w: a % 2**w >> (b & 31),
    "(U)a << (b & 31)": lambda a, b, c, w: a << (b & 31),
    "(a >> 5) & 63": lambda a, b, c, w: a >> 5 & 63,
    "(signed char)(a >> 8)": lambda a, b, c, w: signed(a >> 8, 8),
    "(short)a * (short)b": lambda a, b, c, w: signed(a, 16) * signed(b, 16),
    "a & ~b | c ^ a": lambda a, b, c, w: a & ~b | c ^ a,
    "min(a, b) ^ max((U)a, (U)c)": lambda a, b, c, w: min(a, b) ^ max(a % 2**w, c % 2**w),
    "(a < b) + 2 * ((U)a >= (U)c && b != 1)": lambda a, b, c, w: (
        (a < b) + 2 * (a % 2**w >= c % 2**w and b != 1)
    ),
}
BY_WIDTH = {
    32: {
        "__mulhi(a, b)": lambda a, b, c, w: a * b >> 32,
        "__umulhi(a, b)": lambda a, b, c, w: u32(a) * u32(b) >> 32,
        "__mul24(a, b)": lambda a, b, c, w: signed(a, 24) * signed(b, 24),
        "__sad(a, b, c)": lambda a, b, c, w: abs(a - b) + c,
        "__popc(b) + 64 * __clz(b)": lambda a, b, c, w: u32(b).bit_count() + 64 * (32 - u32(b).bit_length()),
        "__ffs(b)": lambda a, b, c, w: (b & -b).bit_length(),
        "__brev(a)": lambda a, b, c, w: int(f"{u32(a):032b}"[::-1], 2),
        "__funnelshift_l(a, c, b)": lambda a, b, c, w: (c << 32 | u32(a)) << (b & 31) >> 32,
        "__funnelshift_rc(a, c, b)": lambda a, b, c, w: (c << 32 | u32(a)) >> min(u32(b), 32),
        "__byte_perm(a, b, c)": lambda a, b, c, w: sum(
            byte(b << 32 | u32(a), c >> 4 * i & 7) << 8 * i for i in range(4)
        ),
        "__dp4a(a, b, c)": lambda a, b, c, w: (
            c + sum(signed(byte(a, i), 8) * signed(byte(b, i), 8) for i in range(4))
        ),
        "__vsub4(a, b)": lambda a, b, c, w: sum((byte(a, i) - byte(b, i)) % 256 << 8 * i for i in range(4)),
        "__fns(a, 0, 3)": lambda a, b, c, w: [*(i for i in range(32) if a >> i & 1), -1, -1, -1][2],
    },
    64: {
        "__mul64hi(a, b)": lambda a, b, c, w: a * b >> 64,
        "__popcll(b) + 128 * __clzll(b)": lambda a, b, c, w: (
            (b % 2**64).bit_count() + 128 * (64 - (b % 2**64).bit_length())
        ),
        "(long long)(int)a * (int)b": lambda a, b, c, w: signed(a, 32) * signed(b, 32),
        "sum_carry(a, b)": lambda a, b, c, w: a % 2**64 + b % 2**64 >> 64,
    },
}
CARRY = """__device__ long long sum_carry(long long a, long long b) {
    long long low, high;
    asm("add.cc.u64 %0, %2, %3; addc.u64 %1, 0, 0;" : "=l"(low), "=l"(high) : "l"(a), "l"(b));
    return high; }"""


@pytest.mark.parametrize(("bits", "type"), [(32, "int"), (64, "long long")])
def test_integers_are_exact(cuda, bits, type):
    inputs, table = integers(bits), ANY_WIDTH | BY_WIDTH[bits]
    got = computed(cuda, table, type, inputs, head=f"typedef unsigned {type} U; {CARRY}")
    for text, truth in table.items():
        assert got[text].tolist() == [signed(truth(*each, bits), bits) for each in inputs.T.tolist()], text


LIBRARY = {
    "exp(a)": torch.exp,
    "expm1(a)": torch.expm1,
    "log(fabs(a))": lambda a: a.abs().log(),
    "log1p(fabs(a))": lambda a: a.abs().log1p(),
    "sin(a)": torch.sin,
    "cos(a * 1048576)": lambda a: (a * 1048576).cos(),  # reduced by a slow path, in local memory
    "tan(a)": torch.tan,
    "atan(a)": torch.atan,
    "tanh(a)": torch.tanh,
    "erf(a)": torch.erf,
    "erfc(a)": torch.erfc,
    "rsqrt(fabs(a))": lambda a: a.abs().rsqrt(),
    "cbrt(fabs(a))": lambda a: torch.from_numpy(np.cbrt(a.abs().numpy())),
    "pow(fabs(a), (decltype(a))1.75)": lambda a: a.abs() ** 1.75,
    "fmod(a, (decltype(a))0.375)": lambda a: a.fmod(0.375),
    "round(a)": lambda a: (a + 0.5 * a.sign()).trunc(),
    "rint(a) + floor(a) * 64": lambda a: a.round() + a.floor() * 64,
    "copysign(1 / a, -a)": lambda a: -1 / a,
}


@pytest.mark.parametrize(("dtype", "type"), [(torch.float32, "float"), (torch.float64, "double")])
def test_cudas_math_library_is_as_accurate_as_on_a_gpu(cuda, dtype, type):
    """It leans on fused and directed rounding, and on tricks with bits, so any slip in those shows."""
    inputs = torch.from_numpy(RANDOM.normal(size=(3, N)) * 10 ** RANDOM.uniform(-3, 0.5, N)).to(dtype)
    inputs[0, :4] = torch.tensor([0.0, math.inf, math.nan, -2.5])
    got = computed(cuda, LIBRARY, type, inputs)
    for text, truth in LIBRARY.items():
        options = {"rtol": 5 * torch.finfo(dtype).eps, "atol": 0, "equal_nan": True, "msg": text}
        torch.testing.assert_close(got[text], truth(inputs[0].double()).to(dtype), **options)


def test_each_rounding_mode_goes_its_way(cuda):
    inputs = torch.from_numpy(RANDOM.normal(size=(3, N))).float()
    a, b, c = inputs.double()
    for name, exact in {
        "__fadd_%s(a, b)": a + b,
        "__fdiv_%s(a, b)": a / b,
        "__fmaf_%s(a, b, c)": a * b + c,
    }.items():
        down, up, inward = computed(
            cuda, [name % mode for mode in ("rd", "ru", "rz")], "float", inputs
        ).values()
        assert ((down <= exact) & (exact <= up) & (up <= down.nextafter(up))).all()
        assert (down < up).any() and inward.equal(torch.where(exact > 0, down, up))


def test_floats_become_integers_as_on_a_gpu(cuda):
    inputs = torch.zeros(3, N)
    inputs[0, :7] = torch.tensor([2.5, -2.5, 3.5, math.nan, math.inf, -3e10, 0.75])
    texts = [
        "(int)a",
        "__float2int_rn(a)",
        "__float2int_rd(a)",
        "__float2uint_ru(a)",
        "(int)(4 * __saturatef(a))",
    ]
    assert [
        row[:7].tolist() for row in computed(cuda, texts, "float", inputs, ("int", torch.int32)).values()
    ] == [
        [2, -2, 3, 0, 2**31 - 1, -(2**31), 0],
        [2, -2, 4, 0, 2**31 - 1, -(2**31), 1],
        [2, -3, 3, 0, 2**31 - 1, -(2**31), 0],
        [3, 0, 4, 0, -1, 0, 1],
        [4, 0, 4, 0, 4, 0, 3],
    ]


@pytest.mark.parametrize(
    ("dtype", "type", "header"),
    [(torch.float16, "__half", "fp16"), (torch.bfloat16, "__nv_bfloat16", "bf16")],
)
def test_sixteen_bits_round_once_alone_and_in_pairs(cuda, dtype, type, header):
    inputs = torch.from_numpy(RANDOM.normal(size=(3, N))).to(dtype)
    a, b, c = inputs.double()
    pair = f"{type}2"
    table = {
        "__hadd(a, b)": a + b,
        "__hmul(a, b)": a * b,
        "__hfma(a, b, c)": a * b + c,
        "__hmax(__habs(a), __hneg(b))": a.abs().maximum(-b),
        "__hgt(a, b) ? a : c": torch.where(a > b, a, c),
        f"__hmul2({pair}(a, b), {pair}(c, c)).y": b * c,
        f"__hsub2({pair}(a, b), {pair}(c, c)).x": a - c,
        f"__hlt2({pair}(a, b), {pair}(c, c)).y": b < c,
        f"{type}(float(a) * 1.001f)": a.float() * 1.001,
        f"{type}(t * 129)": torch.arange(N) * 129,
    }
    got = computed(cuda, table, type, inputs, head=f"#include <cuda_{header}.h>")
    for text, truth in table.items():
        assert got[text].equal(truth.to(dtype)), text


def test_eight_bit_floats_stop_at_their_largest_value(cuda):
    inputs = torch.from_numpy(RANDOM.normal(size=(3, N)) * 10 ** RANDOM.uniform(-4, 5, N)).float()
    texts = ["float(__nv_fp8_e4m3(a))", "float2(__nv_fp8x2_e5m2(make_float2(b, a))).y"]
    got = computed(cuda, texts, "float", inputs, head="#include <cuda_fp8.h>")
    for text, dtype in zip(texts, (torch.float8_e4m3fn, torch.float8_e5m2), strict=True):
        largest = torch.finfo(dtype).max
        assert got[text].equal(inputs[0].clamp(-largest, largest).to(dtype).float())


def test_a_warp_shuffles_votes_and_reduces(cuda):
    inputs = torch.from_numpy(RANDOM.integers(0, 5, (3, N))).int()
    a, t = inputs[0].tolist(), range(N)

    def ballot(i, holds, width=32):
        return signed(sum(holds(a[j]) << j % 32 for j in range(i - i % width, i - i % width + width)), 32)

    table = {
        "__shfl_sync(~0u, a, 3, 8)": [a[i - i % 8 + 3] for i in t],
        "__shfl_up_sync(~0u, a, 2, 16)": [a[i - 2 * (i % 16 >= 2)] for i in t],
        "__shfl_down_sync(~0u, a, 5)": [a[i + 5 * (i % 32 < 27)] for i in t],
        "__shfl_xor_sync(~0u, a, 9)": [a[i ^ 9] for i in t],
        "__ballot_sync(~0u, a > 2)": [ballot(i, lambda x: x > 2) for i in t],
        "__ballot_sync(15u << (t & 28), a)": [ballot(i, bool, 4) for i in t],
        "__all_sync(15u << (t & 28), a)": [all(a[i - i % 4 :][:4]) for i in t],
        "__match_any_sync(~0u, a)": [ballot(i, a[i].__eq__) for i in t],
        "__reduce_add_sync(255u << (t & 24), a)": [sum(a[i - i % 8 :][:8]) for i in t],
        "__reduce_max_sync(~0u, -a)": [-min(a[i - i % 32 :][:32]) for i in t],
        "a == 1 ? __activemask() : 0": [ballot(i, (1).__eq__) * (a[i] == 1) for i in t],
        "__syncthreads_count(a)": [N - a.count(0)] * N,
    }
    got = computed(cuda, table, "int", inputs)
    assert {text: row.tolist() for text, row in got.items()} == table


def test_atomics_take_turns(cuda):
    source = """__global__ void k(unsigned* cells, unsigned* found, float* sum) {
        int t = blockIdx.x * blockDim.x + threadIdx.x;
        found[t] = atomicAdd(cells + t % 2, 1); atomicMax(cells + 2, t); atomicInc(cells + 3, 6);
        unsigned old = cells[4], seen;
        do { seen = old; old = atomicCAS(cells + 4, seen, seen + t); } while (old != seen);
        atomicAdd(sum, 0.5f); }"""
    cells, found, total = (
        torch.zeros(5, dtype=torch.int32),
        torch.zeros(300, dtype=torch.int32),
        torch.zeros(1),
    )
    assert cuda(source, 3, 100, cells, found, total, schedule=3).faults == []
    assert cells.tolist() == [150, 150, 299, 300 % 7, sum(range(300))] and total.item() == 150
    assert sorted(found[::2].tolist()) == sorted(found[1::2].tolist()) == list(range(150))


def test_calls_switches_structs_and_every_space(cuda, capsys):
    source = """
    __constant__ int steps[4] = {1, 10, 100, 1000};
    __device__ int launches; __device__ int* counter = &launches;
    struct Pair { int low, high; };
    __noinline__ __device__ Pair around(const int* place) { return {*place - 1, *place + 1}; }
    __global__ void k(int* out, int pick) {
        __shared__ int common[8];
        int t = threadIdx.x + 4 * threadIdx.y, own[8];
        for (int i = 0; i < 8; ++i) own[i] = i * t;
        common[t] = -t;
        const int* places[] = {own + (pick & 7), common + t, steps + t % 4};
        switch (t) { case 0: out[t] = 7; break; case 1: out[t] = pick; break;
                     default: out[t] = around(places[t % 3]).high; }
        if (t == 5) printf("%s %d %.1f%%\\n", "launch", ++*counter, 2.5f); }"""
    out = torch.zeros(8, dtype=torch.int32)
    for _ in range(2):
        assert cuda(source, 1, (4, 2), out, 3).faults == []
    assert out.tolist() == [7, 3, 101, 10, -3, 11, 19, -6]
    assert capsys.readouterr().out == "launch 1 2.5%\nlaunch 2 2.5%\n"


WMMA = """#include <cuda_bf16.h>
#include <mma.h>
using namespace nvcuda::wmma;
template <typename T, typename F, typename R, int M, int N, int K>
__global__ void k(const T* a, const T* b, R* c) {
    fragment<matrix_a, M, N, K, F, row_major> left; fragment<matrix_b, M, N, K, F, col_major> right;
    fragment<accumulator, M, N, K, R> total;
    load_matrix_sync(left, a, K); load_matrix_sync(right, b, K);
    load_matrix_sync(total, c, M, mem_col_major);
    mma_sync(total, left, right, total);
    store_matrix_sync(c, total, N, mem_row_major); }"""


@pytest.mark.parametrize(
    ("types", "dtype", "result", "sizes"),
    [
        ("half, half, float", torch.float16, torch.float32, (16, 16, 16)),
        ("half, half, half", torch.float16, torch.float16, (32, 8, 16)),
        ("__nv_bfloat16, __nv_bfloat16, float", torch.bfloat16, torch.float32, (8, 32, 16)),
        ("float, precision::tf32, float", torch.float32, torch.float32, (16, 16, 8)),
        ("signed char, signed char, int", torch.int8, torch.int32, (16, 16, 16)),
    ],
)
def test_wmma_multiplies(cuda, types, dtype, result, sizes):
    m, n, k = sizes
    a, b, c = (torch.from_numpy(RANDOM.integers(-4, 5, shape)) for shape in ((m, k), (n, k), (n, m)))
    out = c.to(result)
    assert cuda(WMMA, 1, 32, a.to(dtype), b.to(dtype), out, name=f"k<{types}, {m}, {n}, {k}>").faults == []
    assert out.view(m, n).equal((a @ b.T + c.T).to(result))


def test_cub_and_cooperative_groups(cuda):
    source = """#include <cooperative_groups.h>
    #include <cooperative_groups/reduce.h>
    #include <cub/block/block_radix_sort.cuh>
    #include <cub/block/block_reduce.cuh>
    #include <cub/block/block_scan.cuh>
    namespace cg = cooperative_groups;
    __global__ void k(const int* x, int* out) {
        using Sum = cub::BlockReduce<int, 96>; using Scan = cub::BlockScan<int, 96>;
        using Sort = cub::BlockRadixSort<int, 96, 1>;
        __shared__ union { Sum::TempStorage sum; Scan::TempStorage scan; Sort::TempStorage sort; } space;
        int t = threadIdx.x, keys[] = {x[t]}, sum = Sum(space.sum).Sum(x[t]);
        out[t] = t ? 0 : sum;
        auto block = cg::this_thread_block();
        block.sync();
        Scan(space.scan).InclusiveSum(x[t], out[96 + t]);
        __syncthreads();
        Sort(space.sort).Sort(keys);
        out[192 + t] = keys[0];
        out[288 + t] = cg::reduce(cg::tiled_partition<8>(block), x[t], cg::plus<int>()); }"""
    x, out = torch.from_numpy(RANDOM.integers(-99, 99, 96)).int(), torch.zeros(4, 96, dtype=torch.int32)
    assert cuda(source, 1, 96, x, out).faults == []
    assert out[0, 0] == x.sum() and out[1].equal(x.cumsum(0).int()) and out[2].equal(x.sort().values)
    assert out[3].equal(x.view(-1, 8).sum(1).repeat_interleave(8).int())


@pytest.mark.parametrize("opcode", ["vadd.s32.s32.s32 %0, %0, %0", "prmt.b32.f4e %0, %0, %0, %0"])
def test_what_is_not_modelled_is_named_and_only_if_it_is_reached(cuda, opcode):
    source = f'__global__ void k(int* x) {{ if (*x) asm volatile("{opcode};" : "+r"(*x)); }}'
    assert cuda(source, 1, 1, torch.zeros(1, dtype=torch.int32)).faults == []
    with pytest.raises(Skip, match=f"does not model {opcode.split()[0]} at kernel.cu:1"):
        cuda(source, 1, 1, torch.ones(1, dtype=torch.int32))
