"""Softmax, its kin, and the norms."""

import kernfuzz as kf
from kernfuzz_oracles.truths import normalization as truths

ROWS, COLS = kf.Dim("rows", 0, 256), kf.Dim("cols", 1, 8192)
CLASSES = kf.Dim("classes", 1, 65_536)
BATCH, GROUPS, GROUP_SIZE = kf.Dim("batch", 1, 8), kf.Dim("groups", 1, 32), kf.Dim("group_size", 1, 64)
HEIGHT, WIDTH = kf.Dim("height", 1, 64), kf.Dim("width", 1, 64)
MATRIX, PER_COLUMN, PER_CHANNEL = kf.Tensor(ROWS, COLS), kf.Tensor(COLS), kf.Tensor(GROUPS * GROUP_SIZE)

softmax = kf.op(x=MATRIX)(truths.softmax)
log_softmax = kf.op(x=MATRIX)(truths.log_softmax)
logsumexp = kf.op(x=MATRIX)(truths.logsumexp)
cross_entropy = kf.op(
    logits=kf.Tensor(ROWS, CLASSES), labels=kf.Indices(ROWS, below=CLASSES, sentinel=truths.IGNORED)
)(truths.cross_entropy)
layer_norm = kf.op(x=MATRIX, weight=PER_COLUMN, bias=PER_COLUMN)(truths.layer_norm)
rms_norm = kf.op(x=MATRIX, weight=PER_COLUMN)(truths.rms_norm)
group_norm = kf.op(
    x=kf.Tensor(BATCH, GROUPS * GROUP_SIZE, HEIGHT, WIDTH),
    weight=PER_CHANNEL,
    bias=PER_CHANNEL,
    groups=GROUPS,
)(truths.group_norm)
