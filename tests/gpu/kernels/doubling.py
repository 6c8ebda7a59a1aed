"""The op of most kernels here, in which only the way of running is of interest."""

import kernfuzz as kf

DENSE = {"backend": "torch", "contiguous": True}


@kf.op(x=kf.Tensor(kf.Dim("size", 1, 4096)))
def double(x):
    return 2 * x
