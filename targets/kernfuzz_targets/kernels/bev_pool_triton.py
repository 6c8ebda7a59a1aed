"""BEV pooling in Triton: a program takes a tile of points by channels, and adds it with atomics."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from kernfuzz_targets.kernels.bev_pool_torch import channels_first, new_table

POINTS, CHANNELS = 128, 64


@triton.jit
def forward_kernel(  # type: ignore[no-untyped-def]
    depth,
    feat,
    ranks_depth,
    ranks_feat,
    rows,
    table,
    points,
    channels,
    WITH_DEPTH: tl.constexpr,
    POINTS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    point = tl.program_id(0).to(tl.int64) * POINTS + tl.arange(0, POINTS)
    channel = (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    live = point < points
    inside = live[:, None] & (channel < channels)
    source = point
    if WITH_DEPTH:
        source = tl.load(ranks_feat + point, live, other=0).to(tl.int64)
    values = tl.load(feat + source[:, None] * channels + channel, inside).to(tl.float32)
    if WITH_DEPTH:
        values *= tl.load(depth + tl.load(ranks_depth + point, live, other=0), live).to(tl.float32)[:, None]
    row = tl.load(rows + point, live, other=0).to(tl.int64)
    tl.atomic_add(table + row[:, None] * channels + channel, values, inside, sem="relaxed")


@triton.jit
def backward_kernel(  # type: ignore[no-untyped-def]
    depth,
    feat,
    ranks_depth,
    ranks_feat,
    rows,
    grad_table,
    grad_depth,
    grad_feat,
    points,
    channels,
    WITH_DEPTH: tl.constexpr,
    ATOMIC: tl.constexpr,
    POINTS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    point = tl.program_id(0).to(tl.int64) * POINTS + tl.arange(0, POINTS)
    channel = (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    live = point < points
    inside = live[:, None] & (channel < channels)
    row = tl.load(rows + point, live, other=0).to(tl.int64)
    grad = tl.load(grad_table + row[:, None] * channels + channel, inside).to(tl.float32)
    if WITH_DEPTH:
        cell = tl.load(ranks_depth + point, live, other=0)
        source = tl.load(ranks_feat + point, live, other=0).to(tl.int64)[:, None] * channels + channel
        # Masked lanes hold anything on a GPU, and this is the one sum across lanes.
        products = tl.where(inside, grad * tl.load(feat + source, inside).to(tl.float32), 0.0)
        tl.atomic_add(grad_depth + cell, tl.sum(products, 1), live, sem="relaxed")
        weighted = grad * tl.load(depth + cell, live).to(tl.float32)[:, None]
        if ATOMIC:
            tl.atomic_add(grad_feat + source, weighted, inside, sem="relaxed")
        else:
            tl.store(grad_feat + source, tl.load(grad_feat + source, inside) + weighted, inside)
    else:
        tl.store(grad_feat + point[:, None] * channels + channel, grad, inside)


def _grid(points: int, channels: int) -> tuple[int, int]:
    return triton.cdiv(points, POINTS), triton.cdiv(channels, CHANNELS)


def _dense(*tensors: Any) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def pool(depth: Any, feat: Any, ranks_depth: Any, ranks_feat: Any, rows: Any, shape: Sequence[int]) -> Any:
    """Without depth, the three arguments that belong to it are None."""
    table, sizes = new_table(feat, shape), (len(rows), shape[-1])
    inputs = _dense(depth, feat, ranks_depth, ranks_feat, rows)
    forward_kernel[_grid(*sizes)](*inputs, table, *sizes, depth is not None, POINTS, CHANNELS)
    return channels_first(table, shape, feat.dtype)


def gradients(
    grad_out: Any, depth: Any, feat: Any, ranks_depth: Any, ranks_feat: Any, rows: Any, *, atomic: bool = True
) -> dict[str, Any]:
    """`atomic=False` is a fault: of the points that share a row of `feat`, some are lost."""
    sizes = (len(rows), feat.shape[-1])
    grad_feat = feat.new_zeros(feat.shape, dtype=torch.float32)
    grad_depth = None if depth is None else depth.new_zeros(depth.shape, dtype=torch.float32)
    inputs = _dense(depth, feat, ranks_depth, ranks_feat, rows, grad_out.permute(0, 2, 3, 4, 1))
    backward_kernel[_grid(*sizes)](
        *inputs, grad_depth, grad_feat, *sizes, depth is not None, atomic, POINTS, CHANNELS
    )
    return {
        "feat": grad_feat.to(feat.dtype),
        "depth": None if grad_depth is None else grad_depth.to(depth.dtype),
    }
