"""Faults of torch 2.11 and jax 0.11 on a Hopper GPU. Each declaration leads to its fault, to save time."""

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import kernfuzz as kf
from kernfuzz_targets import ops

ONE_HEAD = {"batch": 1, "kv_heads": 1, "group": 1, "head_dim": 64}
FOURS = np.full((1, 1, 192, 64), 4.0)


def only(kernel, q):
    return sdpa_kernel(kernel if q.is_cuda else SDPBackend.MATH)


@kf.target(
    ops.attention,
    backend="torch",
    dtypes=["bfloat16"],
    grads=["q"],
    dims=ONE_HEAD | {"length": 192},
    inputs={name: kf.Input(layouts="dense") for name in ("q", "k", "v", "grad_out")},
    examples=[kf.Example(inputs={"q": FOURS, "k": -FOURS, "causal": False})],
)
def faulty_cudnn_attention(q, k, v, causal):
    """With a mask, half a tile of keys and very negative scores, the gradient of q is not finite."""
    everything = q.new_ones(1, 1, q.shape[-2], k.shape[-2], dtype=torch.bool)
    with only(SDPBackend.CUDNN_ATTENTION, q):
        return functional.scaled_dot_product_attention(q, k, v, everything.tril() if causal else everything)


@kf.target(ops.attention, backend="torch", dims=ONE_HEAD | {"length": 64}, contiguous=True)
def faulty_unaligned_attention(q, k, v, causal):
    with only(SDPBackend.EFFICIENT_ATTENTION, q):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=causal)


@kf.target(
    ops.avg_pool2d,
    backend="torch",
    grads=["x"],
    dims={"batch": 1, "channels": 2, "height": 4, "width": 4},
    examples=[kf.Example(inputs={"window": 2, "stride": 2, "padding": 1})],
)
def faulty_channels_last_pool(x, window, stride, padding):
    return functional.avg_pool2d(x.contiguous(memory_format=torch.channels_last), window, stride, padding)


@kf.target(ops.cumsum, backend="torch", dtypes=["bfloat16"], dims={"rows": 2, "cols": 8192})
def faulty_cumsum(x):
    return x.cumsum(-1)


@kf.target(ops.gather, backend="torch", dtypes=["bfloat16"], grads=["x"], dims={"cols": 2, "picks": 1024})
def faulty_gather(x, index):
    return x.gather(-1, index)


@kf.target(ops.matmul, backend="jax", dtypes=["bfloat16"], dims={"m": 255, "k": 8, "n": 1})
def faulty_jax_vector_product(a, b):
    return a @ b
