"""Bird's-eye-view pooling, with and without depth: sums with duplicate indices, forward and backward."""

from typing import Any

import numpy as np

import kernfuzz as kf
from kernfuzz_oracles.truths import bev_pool as truths

BATCH, PLANES = kf.Dim("batch", 1, 8), kf.Dim("planes", 1, 8)
HEIGHT, WIDTH = kf.Dim("height", 1, 33), kf.Dim("width", 1, 33)
CHANNELS, POINTS = kf.Dim("channels", 1, 160), kf.Dim("points", 0, 16384)
CELL = kf.Indices(POINTS, below=BATCH * PLANES * HEIGHT * WIDTH, dtype="int32")
SHAPE = kf.Derived(lambda batch, planes, height, width, channels: (batch, planes, height, width, channels))


def _coordinates(cells: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    b, d, h, w = np.unravel_index(cells, shape[:-1])
    return np.stack([h, w, d, b], axis=1).astype(np.int32)


bev_pool = kf.op(
    depth=kf.Tensor(BATCH, 1, PLANES, HEIGHT, WIDTH),
    feat=kf.Tensor(BATCH, 1, HEIGHT, WIDTH, CHANNELS),
    ranks_depth=CELL,
    ranks_feat=kf.Indices(POINTS, below=BATCH * HEIGHT * WIDTH, dtype="int32"),
    ranks_bev=CELL,
    shape=SHAPE,
)(truths.bev_pool)

# Drawing whole cells, and not four coordinates apart, gives every pattern of duplicates.
bev_pool_without_depth = kf.op(
    feat=kf.Tensor(POINTS, CHANNELS), cells=CELL, ranks_bev=kf.Derived(_coordinates), shape=SHAPE
)(truths.bev_pool_without_depth)

FIXED_SIZES = [
    (1, 1, 1, 1, 8, 1),
    (3, 3, 3, 3, 16, 3),
    (3, 3, 15, 15, 32, 33),
    (1, 5, 17, 23, 8, 777),
    (32, 7, 11, 17, 64, 9999),
]


def _fixed_examples(with_depth: bool) -> list[kf.Example]:
    """In float32, with values uniform in [-5, 5)."""
    random, examples = np.random.default_rng(0), []
    for sizes in FIXED_SIZES:
        b, d, h, w, c, n = sizes
        shapes = {"depth": (b, 1, d, h, w), "feat": (b, 1, h, w, c)} if with_depth else {"feat": (n, c)}
        values = {name: random.random(shape, np.float32) * 10 - 5 for name, shape in shapes.items()}
        dims = dict(zip(("batch", "planes", "height", "width", "channels", "points"), sizes, strict=True))
        examples.append(kf.Example(dims=dims, inputs=values, dtype="float32"))
    return examples


FLAT_RANKS = kf.Example(
    dims={"channels": 8}, inputs={"ranks_bev": np.zeros(1, np.int32)}, dtype="float32", raises=ValueError
)
# The cap bounds the output, of which the truth holds several copies in float64.
LIMITS: dict[str, Any] = {"max_elements": 2**20}
WITH_DEPTH: dict[str, Any] = LIMITS | {"grads": ["depth", "feat"], "examples": _fixed_examples(True)}
WITHOUT_DEPTH: dict[str, Any] = LIMITS | {
    "grads": ["feat"],
    "examples": [*_fixed_examples(False), FLAT_RANKS],
}
DTYPES = ["float32", "bfloat16", "float16"]


@kf.target(bev_pool, backend="torch", dtypes=DTYPES, **WITH_DEPTH)
def bev_pool_torch(
    depth: Any, feat: Any, ranks_depth: Any, ranks_feat: Any, ranks_bev: Any, shape: Any
) -> Any:
    from kernfuzz_targets.kernels.bev_pool_torch import pool

    return pool(depth, feat, ranks_depth, ranks_feat, ranks_bev, shape)


@kf.target(bev_pool_without_depth, backend="torch", dtypes=DTYPES, **WITHOUT_DEPTH)
def bev_pool_without_depth_torch(feat: Any, ranks_bev: Any, shape: Any) -> Any:
    from kernfuzz_targets.kernels.bev_pool_torch import pool, rows_of

    return pool(None, feat, None, None, rows_of(ranks_bev, shape), shape)


@kf.target(bev_pool, backend="jax", dtypes=DTYPES, **WITH_DEPTH)
def bev_pool_jax(depth: Any, feat: Any, ranks_depth: Any, ranks_feat: Any, ranks_bev: Any, shape: Any) -> Any:
    from kernfuzz_targets.kernels.bev_pool_jax import pool

    return pool(depth, feat, ranks_depth, ranks_feat, ranks_bev, shape)


@kf.target(bev_pool_without_depth, backend="jax", dtypes=DTYPES, **WITHOUT_DEPTH)
def bev_pool_without_depth_jax(feat: Any, ranks_bev: Any, shape: Any) -> Any:
    from kernfuzz_targets.kernels.bev_pool_jax import pool

    return pool(None, feat, None, None, ranks_bev, shape)


TRITON: dict[str, Any] = {"backend": "torch", "dtypes": DTYPES, "requires": "triton"}


@kf.target(bev_pool, **TRITON, **WITH_DEPTH)
def bev_pool_triton(
    depth: Any, feat: Any, ranks_depth: Any, ranks_feat: Any, ranks_bev: Any, shape: Any
) -> Any:
    from kernfuzz_targets.kernels.bev_pool_triton import pool

    return pool(depth, feat, ranks_depth, ranks_feat, ranks_bev, shape)


@bev_pool_triton.backward
def _(grad_out: Any, depth: Any, feat: Any, ranks_depth: Any, ranks_feat: Any, ranks_bev: Any) -> Any:
    from kernfuzz_targets.kernels.bev_pool_triton import gradients

    return gradients(grad_out, depth, feat, ranks_depth, ranks_feat, ranks_bev)


@kf.target(bev_pool_without_depth, **TRITON, **WITHOUT_DEPTH)
def bev_pool_without_depth_triton(feat: Any, ranks_bev: Any, shape: Any) -> Any:
    from kernfuzz_targets.kernels.bev_pool_torch import rows_of
    from kernfuzz_targets.kernels.bev_pool_triton import pool

    return pool(None, feat, None, None, rows_of(ranks_bev, shape), shape)


@bev_pool_without_depth_triton.backward
def _(grad_out: Any, feat: Any, ranks_bev: Any, shape: Any) -> Any:
    from kernfuzz_targets.kernels.bev_pool_torch import rows_of
    from kernfuzz_targets.kernels.bev_pool_triton import gradients

    return gradients(grad_out, None, feat, None, None, rows_of(ranks_bev, shape))


ASCEND: dict[str, Any] = {
    "backend": "torch",
    "requires": ["npu", "mx_driving"],
    "contiguous": True,
    "dims": {"channels": kf.Dim("channels", 8, 160, multiple_of=8), "points": kf.Dim("points", 1, 16384)},
}


@kf.target(bev_pool, **ASCEND, **WITH_DEPTH)
def bev_pool_ascend(
    depth: Any, feat: Any, ranks_depth: Any, ranks_feat: Any, ranks_bev: Any, shape: Any
) -> Any:
    from kernfuzz_targets.kernels.bev_pool_ascend import pool

    return pool(depth, feat, ranks_depth, ranks_feat, ranks_bev, list(shape))


@bev_pool_ascend.backward
def _(grad_out: Any, depth: Any, feat: Any, ranks_depth: Any, ranks_feat: Any, ranks_bev: Any) -> Any:
    from kernfuzz_targets.kernels.bev_pool_ascend import gradients

    return gradients(grad_out, depth, feat, ranks_depth, ranks_feat, ranks_bev)


@kf.target(bev_pool_without_depth, **ASCEND, **WITHOUT_DEPTH)
def bev_pool_without_depth_ascend(feat: Any, ranks_bev: Any, shape: Any) -> Any:
    from kernfuzz_targets.kernels.bev_pool_ascend import pool

    return pool(None, feat, None, None, ranks_bev, list(shape))


@bev_pool_without_depth_ascend.backward
def _(grad_out: Any, feat: Any, ranks_bev: Any, shape: Any) -> Any:
    from kernfuzz_targets.kernels.bev_pool_ascend import gradients
    from kernfuzz_targets.kernels.bev_pool_torch import rows_of

    return gradients(grad_out, None, feat, None, None, rows_of(ranks_bev, shape))


faulty_bev_pool_triton = kf.target(
    bev_pool, name="faulty_bev_pool_triton", grads=["depth", "feat"], **TRITON, **LIMITS
)(bev_pool_triton)


@faulty_bev_pool_triton.backward
def _(grad_out: Any, depth: Any, feat: Any, ranks_depth: Any, ranks_feat: Any, ranks_bev: Any) -> Any:
    """Loads, adds and stores where it needs an atomic, which is right until two points share a feature."""
    from kernfuzz_targets.kernels.bev_pool_triton import gradients

    return gradients(grad_out, depth, feat, ranks_depth, ranks_feat, ranks_bev, atomic=False)


@kf.target(bev_pool_without_depth, backend="torch", **LIMITS)
def faulty_bev_pool_without_depth_torch(feat: Any, ranks_bev: Any, shape: Any) -> Any:
    """Misplaces every plane but the first, on a grid that is higher than it is wide."""
    from kernfuzz_targets.kernels.bev_pool_torch import pool, rows_of

    batch, planes, height, width, channels = shape
    rows = rows_of(ranks_bev, (batch, planes, min(height, width), width, channels))
    return pool(None, feat, None, None, rows, shape)
