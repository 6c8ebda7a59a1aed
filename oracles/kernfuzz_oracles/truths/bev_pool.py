"""Bird's-eye-view pooling: points are summed into the cells of a [batch, planes, height, width] grid."""

import math
from collections.abc import Sequence

import numpy as np


def _pooled(points: np.ndarray, rows: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    table = np.zeros((math.prod(shape[:-1]), shape[-1]))
    np.add.at(table, rows, points)
    return table.reshape(shape).transpose(0, 4, 1, 2, 3)


def bev_pool(
    depth: np.ndarray,
    feat: np.ndarray,
    ranks_depth: np.ndarray,
    ranks_feat: np.ndarray,
    ranks_bev: np.ndarray,
    shape: Sequence[int],
) -> np.ndarray:
    """Each point is a row of `feat` times an element of `depth`. `shape` is [B, D, H, W, C]."""
    points = depth.reshape(-1, 1)[ranks_depth] * feat.reshape(-1, shape[-1])[ranks_feat]
    return _pooled(points, ranks_bev, shape)


def bev_pool_without_depth(feat: np.ndarray, ranks_bev: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Each point is a row of `feat`, and the same row of `ranks_bev` holds its (h, w, d, b)."""
    if ranks_bev.ndim != 2:
        raise ValueError(f"without depth, ranks_bev must be [points, 4], not {list(ranks_bev.shape)}")
    h, w, d, b = ranks_bev.T
    _, planes, height, width, _ = shape
    return _pooled(feat, ((b * planes + d) * height + h) * width + w, shape)
