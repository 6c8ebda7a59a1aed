"""Triton and CUDA kernels with one fault each, which the variable MENDED repairs."""

import os

import torch
import triton
import triton.language as tl

import kernfuzz as kf

FAULTY = "MENDED" not in os.environ
double = kf.op(x=kf.Tensor(kf.Dim("n", 4, 4)))(lambda x: 2 * x)
total = kf.op(x=kf.Tensor(kf.Dim("n", 4, 4)))(lambda x: x.sum(keepdims=True))


def target(op=double, **options):
    return kf.target(op, backend="torch", dtypes=["float32"], **{"contiguous": True} | options)


@triton.jit
def add_up(x, out, ATOMIC: tl.constexpr):
    value = tl.load(x + tl.program_id(0))
    if ATOMIC:
        tl.atomic_add(out, value)
    else:
        tl.store(out, tl.load(out) + value)


@target(total)
def race(x):
    add_up[(4,)](x, out := torch.zeros(1), not FAULTY)
    return out


@triton.jit
def scale(x, out, loaded, stored, factor):
    i = tl.arange(0, 8)
    tl.store(out + i, factor * tl.load(x + i, mask=i < loaded, other=0.0), mask=i < stored)


def scaled(x, loaded=4, stored=4, factor=2.0):
    scale[(1,)](x, out := torch.empty_like(x), loaded, stored, factor)
    return out


@target(buffers={"out": kf.Out(like="x")})
def overrun(x, out):
    scale[(1,)](x, out, 4, 4 + FAULTY, 2.0)


@target()
def stray_load(x):
    return scaled(x, loaded=4 + FAULTY)


@target(requires="cuda")
def on_cuda(x):
    assert x.is_cuda
    return scaled(x, factor=2.0 + FAULTY)


@target(requires="cuda")
def unwritten_on_cuda(x):
    return scaled(x, stored=4 - FAULTY)


@target(requires="cuda")
def raises_on_cuda(x):
    if FAULTY and x.is_cuda:
        raise ValueError("before any launch")
    return scaled(x)


@target(grads=["x"])
def race_backward(x):
    return scaled(x)


@race_backward.backward
def _(grad_out):
    race(grad_out)
    return {"x": scaled(grad_out)}


@triton.jit
def read_word(raw, out, offset):
    tl.store(out, tl.load((raw + offset).to(tl.pointer_type(tl.int32))))


@target()
def misaligned(x):
    read_word[(1,)](torch.zeros(8, dtype=torch.int8), torch.zeros(1, dtype=torch.int32), 4 - 2 * FAULTY)
    return scaled(x)


@triton.jit
def take_lock(lock, FREE: tl.constexpr):
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    if FREE:
        tl.atomic_xchg(lock, 0)


@target()
def stuck(x):
    take_lock[(2,)](torch.zeros(1, dtype=torch.int32), not FAULTY)
    return scaled(x)


@kf.op(table=kf.Tensor(1, 1), rows=kf.Indices(2, below=1), updates=kf.Tensor(2, 1))
def scatter(table, rows, updates):
    return kf.any_winner(table, rows, updates, elementwise=True)


@triton.jit
def put(table, rows, updates, shift):
    i = tl.program_id(0)
    tl.store(table + tl.load(rows + i), tl.load(updates + i + shift))


@target(scatter)
def colliding(table, rows, updates):
    put[(2,)](out := table.clone(), rows, updates, 2 * FAULTY)
    return out


@triton.jit
def add_twice(x, out, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out + i, 2 * tl.load(x + i, mask=i < 4, other=0.0), mask=i < 4)


BLOCKS = [triton.Config({"BLOCK": block}) for block in (4, 2)]
tuned = triton.autotune(BLOCKS, key=[], reset_to_zero=["out"])(add_twice)
unreset = triton.autotune(BLOCKS, key=[], reset_to_zero=[] if FAULTY else ["out"])(add_twice)


@target()
def configuration(x):
    tuned[lambda meta: (1 if FAULTY else 4 // meta["BLOCK"],)](x, out := torch.zeros_like(x))
    return out


@target()
def first_call(x):
    unreset[lambda meta: (4 // meta["BLOCK"],)](x, out := torch.zeros_like(x))
    return out


@triton.jit
def first_column(x, out, stride, WIDE: tl.constexpr):
    row = tl.program_id(0)
    tl.store(out + row, tl.load(x + (row.to(tl.int64) if WIDE else row) * stride))


column = kf.op(x=kf.Tensor(kf.Dim("rows", 1, 8), kf.Dim("width", 1, 2**30)))(lambda x: x[:, 0])


@target(column, contiguous=False, max_elements=64, requires="cuda")
def wrap_on_cuda(x):
    first_column[(len(x),)](x, out := x.new_empty(len(x)), x.stride(0), not FAULTY)
    return out


REVERSING = kf.CudaKernel(
    """__global__ void k(const float* x, float* out, int barrier) {
        __shared__ float s[4]; s[threadIdx.x] = 2 * x[3 - threadIdx.x];
        if (barrier) __syncthreads();
        out[threadIdx.x] = s[3 - threadIdx.x]; }""",
    "k",
)
SUMMING = """__global__ void k(const float* x, float* out, int clear) {
    __shared__ volatile float s[4]; if (clear) s[threadIdx.x] = 0;
    out[threadIdx.x] = s[threadIdx.x] + 2 * x[threadIdx.x]; }"""


@target()
def cuda_race(x):
    REVERSING.launch(1, 4, x, out := torch.empty_like(x), int(not FAULTY))
    return out


@target(requires="cuda")
def cuda_unwritten(x):
    kf.CudaKernel(SUMMING, "k").launch(1, 4, x, out := torch.empty_like(x), int(not FAULTY))
    return out
