"""Sums by index, and padding."""

import numpy as np

import kernfuzz as kf
from kernfuzz_oracles.truths import indexing as truths

ROWS, UPDATES = kf.Dim("rows", 1, 4096), kf.Dim("updates", 0, 262_144)
ROW = kf.Shape("row", 1, 256, min_rank=0, max_rank=2)
WIDTH, IDS, BAGS = kf.Dim("width", 1, 256), kf.Dim("ids", 0, 4096), kf.Dim("bags", 1, 256)
BATCH, CHANNELS, LENGTH = kf.Dim("batch", 1, 8), kf.Dim("channels", 1, 64), kf.Dim("length", 1, 1024)
AMOUNTS = (0, 1, 2, 3, 8, -1, -2, -3)

scatter_add = kf.op(
    table=kf.Tensor(ROWS, ROW), rows=kf.Indices(UPDATES, below=ROWS), updates=kf.Tensor(UPDATES, ROW)
)(truths.scatter_add)

embedding_bag = kf.op(
    weight=kf.Tensor(ROWS, WIDTH),
    ids=kf.Indices(IDS, below=ROWS),
    offsets=kf.Offsets(BAGS, IDS),
    mode=kf.Choice("sum", "mean"),
    scale_grad_by_freq=kf.Choice(False, True),
)(truths.embedding_bag)
embedding_bag.vjp(truths.embedding_bag_vjp)


@kf.op(x=kf.Tensor(BATCH, CHANNELS, LENGTH), before=kf.Choice(*AMOUNTS), after=kf.Choice(*AMOUNTS))
def circular_pad(x: np.ndarray, before: int, after: int) -> np.ndarray:
    length = x.shape[-1]
    kf.assume(max(before, after) <= length and length + min(before, 0) + min(after, 0) > 0)
    return truths.circular_pad(x, before, after)
