"""Matrix products and running sums."""

import numpy as np

import kernfuzz as kf
from kernfuzz_targets.ops.normalization import MATRIX

M, K, N = kf.Dim("m", 0, 1024), kf.Dim("k", 0, 8192), kf.Dim("n", 0, 1024)
BATCH = kf.Dim("batch", 1, 32)


@kf.op(a=kf.Tensor(M, K), b=kf.Tensor(K, N))
def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a @ b."""
    return a @ b


@kf.op(a=kf.Tensor(BATCH, M, K), b=kf.Tensor(BATCH, K, N))
def batched_matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a @ b, for each member of the batch."""
    return a @ b


@kf.op(x=MATRIX)
def cumsum(x: np.ndarray) -> np.ndarray:
    """Along the last axis."""
    return x.cumsum(axis=-1)
