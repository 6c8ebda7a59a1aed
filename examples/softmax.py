"""A first finding: `kernfuzz run examples/softmax.py`."""

import numpy as np

import kernfuzz as kf

ROWS, COLS = kf.Dim("rows", 1, 256), kf.Dim("cols", 1, 8192)


@kf.op(x=kf.Tensor(ROWS, COLS))
def softmax(x):  # the truth, in plain numpy
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


@kf.target(softmax, backend="torch", dtypes=["float32", "bfloat16"])
def fused_softmax(x):  # the kernel under test
    y = x.softmax(-1)
    tiles = max((x.shape[1] + 126) // 128, 1)  # the fault: 126 should be 127
    y[:, tiles * 128 :] = 0
    return y
