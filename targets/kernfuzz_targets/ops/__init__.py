"""Ready-made ops: `@kf.target(ops.softmax, backend="torch")` needs no truth of your own."""

from kernfuzz_targets.ops.indexing import circular_pad, embedding_bag, scatter_add
from kernfuzz_targets.ops.linear import matmul, product_sum
from kernfuzz_targets.ops.normalization import group_norm, layer_norm, softmax

__all__ = [
    "circular_pad",
    "embedding_bag",
    "group_norm",
    "layer_norm",
    "matmul",
    "product_sum",
    "scatter_add",
    "softmax",
]
