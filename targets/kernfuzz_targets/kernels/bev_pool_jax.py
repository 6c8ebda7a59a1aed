"""BEV pooling in jax. `shape` is (B, D, H, W, C), and the result [B, C, D, H, W]."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp


@functools.partial(jax.jit, static_argnames="shape")
def pool(
    depth: Any, feat: Any, ranks_depth: Any, ranks_feat: Any, ranks_bev: Any, shape: tuple[int, ...]
) -> Any:
    # Widening comes before the gather, whose backward pass is itself a sum with duplicates.
    points, rows = feat.astype(jnp.float32).reshape(-1, shape[-1]), ranks_bev
    if depth is not None:
        points = depth.astype(jnp.float32).reshape(-1, 1)[ranks_depth] * points[ranks_feat]
    elif ranks_bev.ndim != 2:
        raise ValueError(f"without depth, ranks_bev must be [points, 4], not {list(ranks_bev.shape)}")
    else:
        h, w, d, b = ranks_bev.T
        rows = ((b * shape[1] + d) * shape[2] + h) * shape[3] + w
    table = jax.ops.segment_sum(points, rows, math.prod(shape[:-1]))
    return table.astype(feat.dtype).reshape(shape).transpose(0, 4, 1, 2, 3)
