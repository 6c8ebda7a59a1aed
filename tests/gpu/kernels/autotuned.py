"""Autotuned Triton kernels that add into their output, which every trial launch does again."""

import torch
import triton
import triton.language as tl
from doubling import DENSE, double

import kernfuzz as kf

CONFIGURATIONS = [triton.Config({"BLOCK": block}, num_warps=1) for block in (1024, 256, 32)]


@triton.jit
def add_twice(x, out, size, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out + i, 2 * tl.load(x + i, mask=i < size, other=0.0), mask=i < size)


resetting = triton.autotune(CONFIGURATIONS, key=["size"], reset_to_zero=["out"])(add_twice)
accumulating = triton.autotune(CONFIGURATIONS, key=["size"])(add_twice)
# An atomic sum flushes subnormal numbers to zero.
ORDINARY = DENSE | {"inputs": {"x": kf.Input(values="integers")}}


def launch(kernel, x):
    out = torch.zeros_like(x)
    kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, len(x))
    return out


class BothWays(torch.autograd.Function):
    forward = staticmethod(lambda context, x: 2 * x)
    backward = staticmethod(lambda context, grad: launch(resetting, grad.contiguous()))


@kf.target(double, **ORDINARY)
def tuned(x):
    return launch(resetting, x)


@kf.target(double, grads=["x"], inputs={"grad_out": kf.Input(values="integers")}, **DENSE)
def tuned_in_the_backward_pass(x):
    return BothWays.apply(x)


@kf.target(double, **ORDINARY)
def faulty_accumulating(x):
    return launch(accumulating, x)


@kf.target(double, **ORDINARY)
def faulty_grid(x):
    """Its grid is too small for the last configuration."""
    out = torch.zeros_like(x)
    resetting[(triton.cdiv(len(x), 256),)](x, out, len(x))
    return out
