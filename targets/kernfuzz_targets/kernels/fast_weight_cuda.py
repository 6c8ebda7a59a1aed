"""Launching the kernel of fast_weight.cu."""

from pathlib import Path
from typing import Any

import torch

import kernfuzz as kf
from kernfuzz_oracles.truths.fast_weight import NORM_EPSILON

SOURCE = Path(__file__).with_name("fast_weight.cu").read_text()
KERNELS = {
    torch.float32: kf.CudaKernel(SOURCE, "step<float>"),
    torch.bfloat16: kf.CudaKernel(SOURCE, "step<bfloat16>"),
}
THREADS = 128  # as in the source


def step(q: Any, w0: Any, w1: Any, w2: Any, gain: Any) -> Any:
    batch, heads, size = q.shape
    inputs, out = [tensor.contiguous() for tensor in (q, w0, w1, w2, gain)], q.new_empty(q.shape)
    KERNELS[q.dtype].launch(batch * heads, THREADS, *inputs, out, size, NORM_EPSILON, shared=2 * 4 * size)
    return out
