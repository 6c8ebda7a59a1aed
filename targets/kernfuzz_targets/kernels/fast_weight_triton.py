"""The fused decode step in Triton: a program for each head of each batch entry, computing in float32."""

from typing import Any

import torch
import triton
import triton.language as tl

from kernfuzz_oracles.truths.fast_weight import NORM_EPSILON

# Above this head size, the [d, d] tile needs more than the default four warps' registers.
WIDE = 64


@triton.jit
def widened(pointers, mask):  # type: ignore[no-untyped-def]
    return tl.where(mask, tl.load(pointers, mask).to(tl.float32), 0.0)


@triton.jit
def step_kernel(  # type: ignore[no-untyped-def]
    q, w0, w1, w2, gain, out, size, mean_over, EPSILON: tl.constexpr, BLOCK: tl.constexpr
):
    lane = tl.arange(0, BLOCK)
    live = lane < size
    vector = tl.program_id(0).to(tl.int64) * size + lane
    matrix, inside = vector[:, None] * size + lane[None, :], live[:, None] & live[None, :]
    x = widened(q + vector, live)
    x = (x / (tl.sqrt(tl.sum(x * x)) + EPSILON))[:, None]
    gate = tl.sum(x * widened(w0 + matrix, inside), 0)
    linear = tl.sum(x * widened(w2 + matrix, inside), 0)
    hidden = gate / (1 + tl.exp(-gate)) * linear
    y = tl.sum(hidden[:, None] * widened(w1 + matrix, inside), 0)
    y = y / tl.sqrt(tl.sum(y * y) / mean_over + EPSILON) * widened(gain + lane, live)
    tl.store(out + vector, y, live)


def step(q: Any, w0: Any, w1: Any, w2: Any, gain: Any, *, padded_mean: bool = False) -> Any:
    """`padded_mean` is a fault: the RMS norm then counts the padding of the block."""
    batch, heads, size = q.shape
    block = triton.next_power_of_2(size)
    # The interpreter truncates where it should round to bfloat16, so there the last rounding is torch's.
    out = q.new_empty(q.shape, dtype=torch.float32 if q.is_cpu else q.dtype)
    inputs = [tensor.contiguous() for tensor in (q, w0, w1, w2, gain)]
    mean_over = float(block if padded_mean else size)
    step_kernel[(batch * heads,)](
        *inputs, out, size, mean_over, NORM_EPSILON, block, num_warps=8 if size > WIDE else 4
    )
    return out.to(q.dtype)
