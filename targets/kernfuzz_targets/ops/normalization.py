"""Softmax and the norms."""

import kernfuzz as kf
from kernfuzz_oracles.truths import normalization as truths

ROWS, COLS = kf.Dim("rows", 0, 256), kf.Dim("cols", 1, 8192)
BATCH, GROUPS, GROUP_SIZE = kf.Dim("batch", 1, 8), kf.Dim("groups", 1, 32), kf.Dim("group_size", 1, 64)
HEIGHT, WIDTH = kf.Dim("height", 1, 64), kf.Dim("width", 1, 64)

softmax = kf.op(x=kf.Tensor(ROWS, COLS))(truths.softmax)
layer_norm = kf.op(x=kf.Tensor(ROWS, COLS), weight=kf.Tensor(COLS), bias=kf.Tensor(COLS))(truths.layer_norm)
group_norm = kf.op(x=kf.Tensor(BATCH, GROUPS * GROUP_SIZE, HEIGHT, WIDTH), groups=GROUPS)(truths.group_norm)
