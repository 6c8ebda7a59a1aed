"""Reading, summing and ranking by index."""

import numpy as np

import kernfuzz as kf
from kernfuzz_oracles.truths import indexing as truths
from kernfuzz_targets.ops import normalization

ROWS, UPDATES = kf.Dim("rows", 1, 4096), kf.Dim("updates", 0, 262_144)
ROW = kf.Shape("row", 1, 256, min_rank=0, max_rank=2)
WIDTH, IDS, BAGS = kf.Dim("width", 1, 256), kf.Dim("ids", 0, 4096), kf.Dim("bags", 1, 256)
TOTAL, SEGMENTS = kf.Dim("total", 0, 65_536), kf.Dim("segments", 1, 256)
PICKS, K, REST = kf.Dim("picks", 0, 1024), kf.Dim("k", 1, 256), kf.Dim("rest", 0, 8192)

embedding = kf.op(weight=kf.Tensor(ROWS, WIDTH), ids=kf.Indices(IDS, below=ROWS))(truths.embedding)

embedding_bag = kf.op(
    weight=kf.Tensor(ROWS, WIDTH),
    ids=kf.Indices(IDS, below=ROWS),
    offsets=kf.Offsets(BAGS, IDS),
    mode=kf.Choice("sum", "mean"),
    scale_grad_by_freq=kf.Choice(False, True),
)(truths.embedding_bag)
embedding_bag.vjp(truths.embedding_bag_vjp)

gather = kf.op(x=normalization.MATRIX, index=kf.Indices(normalization.ROWS, PICKS, below=normalization.COLS))(
    truths.gather
)

scatter_add = kf.op(
    table=kf.Tensor(ROWS, ROW), rows=kf.Indices(UPDATES, below=ROWS), updates=kf.Tensor(UPDATES, ROW)
)(truths.scatter_add)

_segmented = kf.op(x=kf.Tensor(TOTAL, WIDTH), offsets=kf.Offsets(SEGMENTS, TOTAL))
segment_sum = _segmented(truths.segment_sum)
segment_mean = _segmented(truths.segment_mean)
segment_max = _segmented(truths.segment_max)

top_k = kf.op(x=kf.Tensor(normalization.ROWS, K + REST), k=K)(truths.top_k)


@top_k.check
def _indices_are_distinct_and_hold_the_values(result: tuple[np.ndarray, np.ndarray], x: np.ndarray) -> None:
    values, indices = result
    assert ((indices >= 0) & (indices < x.shape[-1])).all(), "an index is out of range"
    assert np.diff(np.sort(indices)).all(), "an index is repeated"
    # A kernel may flush subnormals.
    held = np.isclose(truths.gather(x, indices), values, 0, np.finfo(np.float32).tiny, equal_nan=True)
    assert held.all(), "a value is not the element at its index"
