"""A block-scaled fp8 matmul: activations are quantised on the fly, and weights come with their scales."""

import numpy as np
import torch

import kernfuzz as kf

BLOCK, FP8, FP8_MAX = 32, "float8_e4m3fn", 448.0
ROWS, COLUMNS, BLOCKS = kf.Dim("rows", 1, 48), kf.Dim("columns", 1, 48), kf.Dim("blocks", 1, 6)
# A matrix unit may sum fp8 products in fewer bits than float32 has.
ACCUMULATOR = kf.Format(exponent_bits=8, mantissa_bits=13)


def block_scales(x):
    """The power of two that brings each block's largest element into fp8's range."""
    largest = np.maximum(abs(x).reshape(len(x), -1, BLOCK).max(-1), 1e-4)
    return 2.0 ** np.ceil(np.log2(largest / FP8_MAX))


@kf.op(
    x=kf.Tensor(ROWS, BLOCKS * BLOCK),
    x_scales=kf.Derived(block_scales, dtype="float32"),
    w=kf.Tensor(COLUMNS, BLOCKS * BLOCK, dtype=FP8),
    w_scales=kf.Tensor(COLUMNS, BLOCKS, dtype="float32", low=2**-12, high=4),
    out_dtype=kf.DType(),
)
def block_scaled_matmul(x, x_scales, w, w_scales):
    x8 = kf.cast(x.reshape(len(x), -1, BLOCK) / x_scales[..., None], FP8)
    partial = np.einsum("rbk,cbk->rcb", x8, w.reshape(len(w), -1, BLOCK))
    return (partial * x_scales[:, None] * w_scales).sum(-1)


def narrowed(x):
    """Round to the accumulator's 13 bits."""
    return ((x.view(torch.int32) + 2**9) & -(2**10)).view(torch.float32)


def matmul(x, x_scales, w, w_scales, out_dtype, *, quantised=torch.float8_e4m3fn):
    out = x.new_zeros((len(x), len(w)), dtype=torch.float32)
    for block, (left, right) in enumerate(zip(x.split(BLOCK, 1), w.split(BLOCK, 1), strict=True)):
        scale = x_scales[:, block, None]
        x8 = (left.float() / scale).to(quantised)
        out += narrowed(x8.float() @ right.float().T) * scale * w_scales[:, block]
    return out.to(getattr(torch, out_dtype))


OPTIONS = {
    "backend": "torch",
    "dtypes": ["bfloat16", "float32"],
    "precision": kf.Precision(compute="float32", accumulate=ACCUMULATOR),
}


@kf.target(block_scaled_matmul, **OPTIONS)
def fp8_matmul(x, x_scales, w, w_scales, out_dtype):
    return matmul(x, x_scales, w, w_scales, out_dtype)


@kf.target(block_scaled_matmul, **OPTIONS)
def faulty_fp8_matmul(x, x_scales, w, w_scales, out_dtype):
    """Quantises to the other fp8, which has one bit less."""
    return matmul(x, x_scales, w, w_scales, out_dtype, quantised=torch.float8_e5m2)
