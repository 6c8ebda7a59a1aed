"""Stock operators with real faults in the versions that docs/upstream-faults.md names.

The declarations are ordinary ones, and say nothing of what triggers a fault.
"""

from typing import Any

import numpy as np

import kernfuzz as kf
from kernfuzz_oracles.truths.normalization import EPSILON
from kernfuzz_targets import ops, stock_torch
from kernfuzz_targets.stock_jax import jitted
from kernfuzz_targets.stock_torch import functional, stock

BATCH, CHANNELS, LENGTH = kf.Dim("batch", 1, 8), kf.Dim("channels", 1, 64), kf.Dim("length", 1, 1024)
AMOUNT = kf.Choice(0, 1, 2, 3, 8, -1, -2, -3)
AXES = kf.Shape("axes", 1, 16, min_rank=1, max_rank=8)
POINTS = kf.Dim("points", 1, 131_072)
# Triton's interpreter runs one program at a time.
FEW_GROUPS = {name: kf.Dim(name, 1, 4) for name in ("batch", "groups", "group_size")}
FEW_ROWS, LIGER = {"rows": kf.Dim("rows", 1, 9)}, ("triton", "liger_kernel")


@kf.op(x=kf.Tensor(BATCH, CHANNELS, LENGTH), before=AMOUNT, after=AMOUNT)
def circular_pad(x: np.ndarray, before: int, after: int) -> np.ndarray:
    """Along the last axis. A negative amount crops, and what is left is what wraps around."""
    kept = x[..., max(-before, 0) : max(x.shape[-1] - max(-after, 0), 0)]
    length = kept.shape[-1]
    kf.assume(length > 0 and max(before, after) <= x.shape[-1])
    return kept[..., np.arange(-max(before, 0), length + max(after, 0)) % length]


@kf.op(a=kf.Tensor(AXES), b=kf.Tensor(AXES), axis=kf.Choice(*range(8)))
def product_sum(a: np.ndarray, b: np.ndarray, axis: int) -> np.ndarray:
    kf.assume(axis < a.ndim)
    return (a * b).sum(axis)


@kf.op(matrix=kf.Tensor(3, 3), points=kf.Tensor(POINTS, 3))
def squared_norms(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Of points in space, after a linear map."""
    return ((points @ matrix.T) ** 2).sum(-1)


@kf.op(x=kf.Tensor(LENGTH), y=kf.Tensor(LENGTH))
def fmod(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.fmod(x, y)


@kf.op(x=kf.Tensor(BATCH, CHANNELS, LENGTH), weight=kf.Tensor(CHANNELS))
def frozen_batch_norm(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """With running statistics of 0 and 1, and no bias."""
    return x / np.sqrt(1 + EPSILON) * weight[:, None]


@kf.op(x=kf.Tensor(LENGTH), labels=kf.Tensor(LENGTH, low=-1, high=1))
def soft_margin(x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return np.logaddexp(0, -x * labels)


stock(ops.group_norm, dtypes=["float32"], name="faulty_torch_group_norm")(stock_torch.group_norm)
stock(ops.conv2d, dtypes=["float32"], name="faulty_torch_conv2d")(stock_torch.convolution)
stock(ops.segment_max, "x", dtypes=["float32"], name="faulty_torch_segment_max")(stock_torch.segment_max)


def _attention(q: Any, k: Any, v: Any, causal: bool) -> Any:
    return functional().scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


# Accuracy limits: on the CPU these keep a running sum in 16 bits.
stock(ops.attention, "q", "k", "v", name="faulty_torch_attention")(_attention)
stock(ops.scatter_add, name="faulty_torch_index_add")(stock_torch.index_add)
stock(ops.cross_entropy, name="faulty_torch_cross_entropy")(stock_torch.cross_entropy)
stock(ops.segment_sum, name="faulty_torch_segment_sum")(stock_torch.segment_sum)
stock(ops.embedding, "weight", name="faulty_torch_embedding")(stock_torch.embedding)
stock(ops.layer_norm, "x", "weight", "bias", name="faulty_torch_layer_norm")(stock_torch.layer_norm)
stock(ops.max_pool2d, "x", name="faulty_torch_max_pool2d")(stock_torch.max_pool2d)
stock(ops.avg_pool2d, "x", name="faulty_torch_avg_pool2d")(stock_torch.avg_pool2d)
stock(ops.conv1d, "x", "weight", "bias", name="faulty_torch_conv1d")(stock_torch.convolution)


@kf.target(ops.embedding_bag, backend="torch", grads=["weight"])
def faulty_torch_embedding_bag(
    weight: Any, ids: Any, offsets: Any, mode: str, scale_grad_by_freq: bool
) -> Any:
    return functional().embedding_bag(
        ids, weight, offsets, mode=mode, scale_grad_by_freq=scale_grad_by_freq, include_last_offset=True
    )


@kf.target(circular_pad, backend="torch")
def faulty_torch_circular_pad(x: Any, before: int, after: int) -> Any:
    try:
        return functional().pad(x, (before, after), mode="circular")
    except RuntimeError:  # an error is a fair answer to a pad that is longer than what a crop leaves
        if max(before, after) <= x.shape[-1] + min(before, after, 0):
            raise
        kf.skip("torch rejects this pad")


@kf.target(fmod, backend="torch")
def faulty_torch_fmod(x: Any, y: Any) -> Any:
    return x.fmod(y)


@kf.target(frozen_batch_norm, backend="torch", dtypes="float32", grads="x")
def faulty_torch_batch_norm(x: Any, weight: Any) -> Any:
    mean = x.new_zeros(len(weight))
    return functional().batch_norm(x, mean, mean + 1, weight, eps=EPSILON)


@kf.target(soft_margin, backend="torch", dtypes="float32")
def faulty_torch_soft_margin(x: Any, labels: Any) -> Any:
    return functional().soft_margin_loss(x, labels, reduction="none")


@kf.target(ops.group_norm, backend="torch", dims=FEW_GROUPS, requires=LIGER)
def faulty_liger_group_norm(x: Any, weight: Any, bias: Any, groups: int) -> Any:
    from liger_kernel.ops.group_norm import LigerGroupNormFunction

    return LigerGroupNormFunction.apply(x, weight, bias, x.shape[1], groups, EPSILON)


@kf.target(ops.group_norm, backend="torch", dtypes="bfloat16", dims=FEW_GROUPS, grads="bias", requires=LIGER)
def faulty_liger_group_norm_sums(x: Any, weight: Any, bias: Any, groups: int) -> Any:
    return faulty_liger_group_norm(x, weight, bias, groups)


@kf.target(
    ops.cross_entropy, backend="torch", dims=FEW_ROWS, grads="logits", mutates="logits", requires=LIGER
)
def faulty_liger_cross_entropy(logits: Any, labels: Any) -> Any:
    """It keeps the gradient in the logits, by design."""
    from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction

    return LigerCrossEntropyFunction.apply(logits, labels, None, -100, 0.0, 0.0, "none")[0]


@kf.target(product_sum, backend="jax")
@jitted("axis")
def faulty_jax_product_sum(a: Any, b: Any, axis: int) -> Any:
    return (a * b).sum(axis)


@kf.target(ops.layer_norm, backend="jax")
@jitted()
def faulty_jax_standardize(x: Any, weight: Any, bias: Any) -> Any:
    import jax

    return jax.nn.standardize(x) * weight + bias


@kf.target(squared_norms, backend="jax")
@jitted()
def faulty_jax_squared_norms(matrix: Any, points: Any) -> Any:
    import jax

    with jax.default_matmul_precision("highest"):
        return jax.vmap(lambda point: ((matrix @ point) ** 2).sum())(points)
