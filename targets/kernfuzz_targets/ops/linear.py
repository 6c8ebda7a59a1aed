"""Sums of products."""

import numpy as np

import kernfuzz as kf

M, K, N = kf.Dim("m", 0, 1024), kf.Dim("k", 0, 8192), kf.Dim("n", 0, 1024)
AXES = kf.Shape("axes", 1, 16, min_rank=1, max_rank=8)


@kf.op(a=kf.Tensor(M, K), b=kf.Tensor(K, N))
def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a @ b


@kf.op(a=kf.Tensor(AXES), b=kf.Tensor(AXES), axis=kf.Choice(*range(8)))
def product_sum(a: np.ndarray, b: np.ndarray, axis: int) -> np.ndarray:
    kf.assume(axis < a.ndim)
    return (a * b).sum(axis)
