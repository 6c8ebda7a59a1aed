"""Correct kernels with no faulty twin, each of which rounds differently from its truth."""

import math

import numpy as np
import torch

from .. import ops
from ..planting import planted
from ..tensors import positions
from .host_code import USUAL


@planted(ops.softmax, "torch", **USUAL)
def softmax_from_logsumexp(x):
    return (x.float() - x.float().logsumexp(-1, keepdim=True)).exp().to(x.dtype)


@planted(ops.softmax, "torch", **USUAL)
def softmax_in_own_dtype(x):
    e = (x - x.amax(-1, keepdim=True)).exp()
    return (e / e.sum(-1, keepdim=True, dtype=torch.float32)).to(x.dtype)


@planted(ops.layer_norm, "torch", **USUAL)
def layer_norm_welford(x, weight):
    count, mean, squares = 0, 0.0, 0.0
    for chunk in x.float().split(256, 1):
        size, own = chunk.shape[1], chunk.mean(1, keepdim=True)
        step, share = own - mean, size / (count + size)
        squares = squares + (chunk - own).square().sum(1, keepdim=True) + step * (count * share) * step
        count, mean = count + size, mean + step * share
    return ((x - mean) * (squares / count + ops.EPSILON).rsqrt() * weight).to(x.dtype)


@planted(ops.rms_norm, "torch", **USUAL)
def rms_norm_from_norm(x, eps):
    norm = torch.linalg.vector_norm(x.float(), dim=1, keepdim=True)
    return (x / (norm * norm / x.shape[1] + eps).sqrt()).to(x.dtype)


@planted(ops.row_sum, "numpy", **USUAL)
def row_sum_sequential(x):
    return x[:, ::-1].astype(np.float32).cumsum(1)[:, -1].astype(x.dtype)


@planted(ops.cumsum, "torch", **USUAL)
def cumsum_by_doubling(x, reverse, exclusive):
    sums = (x.flip(1) if reverse else x).float()
    sums = torch.nn.functional.pad(sums, (1, 0))[:, :-1] if exclusive else sums
    for level in range(math.ceil(math.log2(x.shape[1]))):
        sums = sums + torch.nn.functional.pad(sums[:, : -(2**level)], (2**level, 0))
    return (sums.flip(1) if reverse else sums).to(x.dtype)


@planted(ops.swiglu, "torch", **USUAL)
def swiglu_exp2(gate, up):
    return (gate * (1 + (gate.float() * -math.log2(math.e)).exp2()).reciprocal() * up).to(gate.dtype)


@planted(ops.cross_entropy, "torch", **USUAL)
def cross_entropy_log_softmax(x, labels, smoothing):
    loss = torch.nn.functional.cross_entropy(x.float(), labels, reduction="none", label_smoothing=smoothing)
    return loss.to(x.dtype)


@planted(ops.scatter_add, "torch", **USUAL)
def scatter_add_one_hot(table, index, updates):
    return (table + (positions(table)[:, None] == index).float() @ updates.float()).to(table.dtype)


@planted(ops.grouped_attention, "torch", **USUAL)
def attention_split_keys(q, k, v):
    """Flash decoding: each share of the keys gives a result and a maximum, and these are merged."""
    k, v = (each.float().repeat_interleave(len(q) // len(each), 0) for each in (k, v))
    scores = (q.float() @ k.mT * q.shape[-1] ** -0.5).split(64, -1)
    tops = torch.stack([share.amax(-1, keepdim=True) for share in scores])
    weights = [(share - top).exp() for share, top in zip(scores, tops, strict=True)]
    mixed = torch.stack([p @ values for p, values in zip(weights, v.split(64, 1), strict=True)])
    totals, rescale = torch.stack([p.sum(-1, keepdim=True) for p in weights]), (tops - tops.amax(0)).exp()
    return ((mixed * rescale).sum(0) / (totals * rescale).sum(0)).to(q.dtype)


@planted(ops.rotary, "torch", **USUAL)
def rotary_complex(x, base, interleaved):
    half = x.shape[1] // 2
    angles = positions(x)[:, None] * float(base) ** (-positions(x, 1)[:half].double() / half)
    axis = -1 if interleaved else 1
    pairs = x.float().reshape((len(x), half, 2) if interleaved else (len(x), 2, half))
    turned = torch.complex(*pairs.unbind(axis)) * (1j * angles).exp().to(torch.complex64)
    return torch.stack([turned.real, turned.imag], axis).reshape(x.shape).to(x.dtype)
