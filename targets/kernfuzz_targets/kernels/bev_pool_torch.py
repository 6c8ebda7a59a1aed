"""BEV pooling in torch. `shape` is [B, D, H, W, C], and the result [B, C, D, H, W]."""

import math
from collections.abc import Sequence
from typing import Any

import torch


def rows_of(coordinates: Any, shape: Sequence[int]) -> Any:
    """The table's row for each (h, w, d, b)."""
    if coordinates.ndim != 2:
        raise ValueError(f"without depth, ranks_bev must be [points, 4], not {list(coordinates.shape)}")
    _, planes, height, width, _ = shape
    h, w, d, b = coordinates.unbind(1)
    return ((b * planes + d) * height + h) * width + w


def new_table(like: Any, shape: Sequence[int]) -> Any:
    """In float32 whatever the inputs are: a bfloat16 sum of ones stops at 256."""
    return like.new_zeros((math.prod(shape[:-1]), shape[-1]), dtype=torch.float32)


def channels_first(table: Any, shape: Sequence[int], dtype: Any) -> Any:
    return table.to(dtype).view(*shape).permute(0, 4, 1, 2, 3)


def pool(depth: Any, feat: Any, ranks_depth: Any, ranks_feat: Any, rows: Any, shape: Sequence[int]) -> Any:
    # Widening comes before the gather, whose backward pass is itself a sum with duplicates.
    points = feat.float().reshape(-1, shape[-1])
    if depth is not None:
        points = depth.float().reshape(-1, 1)[ranks_depth] * points[ranks_feat]
    return channels_first(new_table(feat, shape).index_add(0, rows, points), shape, feat.dtype)
