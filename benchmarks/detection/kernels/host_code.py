"""Kernels in torch and numpy: the mistakes of wrappers, caches, index arithmetic and backward passes."""

import numpy as np
import torch

from .. import ops
from ..planting import KEPT, needs, planted
from ..tensors import positions

USUAL = {"dtypes": ["float32", "bfloat16", "float16"], "max_elements": 2**16}


def _kept(key, make):
    """A small cache, which starts again when it is full."""
    if key not in KEPT:
        if len(KEPT) >= 256:
            KEPT.clear()
        KEPT[key] = make()
    return KEPT[key]


def _as_dense(x):
    """What a kernel sees if it is given only the address and the shape. Reads stay inside the storage."""
    stored = x.untyped_storage().nbytes() // x.element_size()
    places = (x.storage_offset() + torch.arange(x.numel(), device=x.device)).clamp(max=stored - 1)
    return x.as_strided((stored,), (1,), 0)[places].view(x.shape)


@planted(
    ops.linear,
    "torch",
    {
        "weight_cached_by_address": needs("order", lambda c: c.k > 0),
        "shared_output": needs("order"),
        "empty_product_is_zero": needs("empty", lambda c: c.k == 0),
        "strided_means_transposed": needs("layout", lambda c: not (c.dense("x") or c.dense("x", 1, 0)), k=2),
        "relu_in_each_chunk": needs("options shape", lambda c: c.relu and c.k > 256, k=257),
        "vector_path_without_relu": needs("options shape", lambda c: c.relu and c.m == 1 and c.k >= 64, k=64),
    },
    **USUAL,
)
def linear_chunked(x, weight, bias, relu, fault=""):
    (m, k), n = x.shape, len(weight)
    if k == 0 and fault == "empty_product_is_zero":
        return x.new_zeros(m, n)
    if fault == "strided_means_transposed" and not x.is_contiguous():
        x = _as_dense(x.T).T
    packed = weight.T.to(torch.float32, copy=True)
    if fault == "weight_cached_by_address":
        packed = _kept((fault, weight.data_ptr(), weight.shape, weight.dtype), lambda: packed)
    y = bias.float().expand(m, n)
    for start in range(0, k, 256):
        y = y + x[:, start : start + 256].float() @ packed[start : start + 256]
        y = y.relu() if relu and fault == "relu_in_each_chunk" else y
    if relu and not (fault == "vector_path_without_relu" and m == 1 and k >= 64):
        y = y.relu()
    if fault == "shared_output":
        return _kept((fault, m, n, x.dtype), lambda: x.new_empty(m, n)).copy_(y)
    return y.to(x.dtype, copy=True)


@planted(
    ops.rotary,
    "torch",
    {
        "table_ignores_base": needs("order options", lambda c: c.length > 1 and c.half > 1, length=2, half=2),
        "table_keeps_first_dtype": needs("order", lambda c: c.length > 1 and c.dtype != "bfloat16", length=2),
        "positions_in_half": needs(
            "shape values", lambda c: c.length > 257 and c.dtype == "bfloat16", length=258
        ),
        "storage_offset_dropped": needs("layout", lambda c: c.placed("x").offset > 0),
    },
    **USUAL,
)
def rotary_from_table(x, base, interleaved, fault=""):
    length, half = len(x), x.shape[1] // 2

    def table():
        places, pairs = (torch.arange(count, device=x.device) for count in (length, half))
        places = places.to(x.dtype if fault == "positions_in_half" else torch.float64)
        angles = places.double()[:, None] * float(base) ** (-pairs.double() / half)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)

    key = {"table_ignores_base": x.dtype, "table_keeps_first_dtype": base}.get(fault, (x.dtype, base))
    cos, sin = _kept(("rotary", fault, length, half, key), table)
    wide = (x.as_strided(x.shape, x.stride(), 0) if fault == "storage_offset_dropped" else x).float()
    a, b = (wide[:, 0::2], wide[:, 1::2]) if interleaved else (wide[:, :half], wide[:, half:])
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else 1)
    return turned.reshape(x.shape).to(x.dtype)


def _learns(case):
    """Whether any row of the table has a gradient."""
    return case.rows > 1 or case.padding is None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(context, table, ids, padding, fault):
        context.saved = table.shape, ids, padding, fault
        return table[ids]

    @staticmethod
    def backward(context, grad_out):
        shape, ids, padding, fault = context.saved
        updates = (_as_dense(grad_out) if fault == "dense_grad_out" else grad_out).float()
        ids, order = (ids, slice(None)) if fault == "ids_assumed_sorted" else ids.sort(stable=True)
        rows, run = ids.unique_consecutive(return_inverse=True)
        dtype = grad_out.dtype if fault == "half_sums" else torch.float32
        sums = updates.new_zeros(len(rows), shape[1], dtype=dtype)
        sums.index_put_((run,), updates[order].to(dtype), accumulate=True)
        gradient = (torch.empty if fault == "unused_rows_unwritten" else torch.zeros)(
            shape, device=ids.device
        )
        gradient[rows] = sums.float()
        if padding if fault == "padding_zero_is_false" else padding is not None:
            gradient[padding] = 0
        return gradient.to(grad_out.dtype), None, None, None


@planted(
    ops.embedding,
    "torch",
    {
        "dense_grad_out": needs(
            "layout", lambda c: _learns(c) and not c.dense("grad_out", shape=(c.count, c.width)), count=2
        ),
        "ids_assumed_sorted": needs("duplicates", lambda c: c.rows > 1 and c.count > 2, rows=2, count=3),
        "half_sums": needs(
            "duplicates sums", lambda c: _learns(c) and c.count > 2 and c.dtype != "float32", count=3
        ),
        "unused_rows_unwritten": needs("dirty", lambda c: c.rows > 1 or (c.count == 0 and _learns(c))),
        "padding_zero_is_false": needs("options", lambda c: c.padding == 0 and c.count > 0),
    },
    grads=["table"],
    **USUAL,
)
def embedding_sorted(table, ids, padding, fault=""):
    return _Embedding.apply(table, ids, padding, fault)


@planted(
    ops.segment_reduce,
    "numpy",
    {
        "empty_takes_next_row": needs("empty", lambda c: c.segments > 1 and c.count > 0, segments=2),
        "mean_of_nothing": needs(
            "empty options", lambda c: c.mode == "mean" and (c.segments > 1 or c.count == 0)
        ),
        "sums_by_prefix": needs(
            "values", lambda c: c.mode != "max" and c.segments > 1 and c.count > 1, segments=2, count=2
        ),
        "narrow_length": needs("overflow options", lambda c: c.mode == "mean" and c.count > 255, count=256),
    },
    dtypes=["float32", "float16"],
    max_elements=2**16,
)
def segment_reduceat(x, offsets, mode, fault=""):
    lengths, wide = np.diff(offsets)[:, None], np.pad(x.astype(np.float32), ((0, 1), (0, 0)))
    if fault == "sums_by_prefix" and mode != "max":
        out = np.diff(np.pad(wide.cumsum(0), ((1, 0), (0, 0)))[offsets], axis=0)
    else:
        out = (np.maximum if mode == "max" else np.add).reduceat(wide, offsets)[:-1]
    out = out if fault == "empty_takes_next_row" else np.where(lengths > 0, out, 0)
    if mode == "mean":
        lengths = lengths.astype(np.uint8) if fault == "narrow_length" else lengths
        out = out / (lengths if fault == "mean_of_nothing" else np.maximum(lengths, 1))
    return out.astype(x.dtype)


@planted(
    ops.expert_slots,
    "numpy",
    {
        "one_count_a_warp": needs("duplicates shape", lambda c: c.count > 32, count=33),
        "narrow_counter": needs("duplicates overflow", lambda c: c.count > 256, count=257),
        "only_neighbours_compared": needs("duplicates", lambda c: c.count > 2, count=3),
    },
)
def expert_slots_by_warp(experts, total, fault=""):
    counts = np.zeros(total, np.uint8 if fault == "narrow_counter" else np.int64)
    slots = np.empty(len(experts), np.int64)
    for start in range(0, len(experts), 32):
        warp = experts[start : start + 32]
        earlier = np.tril(warp[:, None] == warp, -1)
        earlier = np.triu(earlier, -1) if fault == "only_neighbours_compared" else earlier
        slots[start : start + 32] = counts[warp] + earlier.sum(1).astype(counts.dtype)
        if fault == "one_count_a_warp":
            counts[warp] += 1
        else:
            np.add.at(counts, warp, 1)
    return slots


@planted(
    ops.top_values,
    "torch",
    {"ties_removed_together": needs("duplicates values", lambda c: c.cols > 1 and c.k > 1, cols=2)},
    **USUAL,
)
def top_by_repeated_maximum(x, k, fault=""):
    found = []
    for _ in range(min(k, x.shape[1])):
        top, place = x.max(1, keepdim=True)
        found.append(top)
        taken = x == top if fault == "ties_removed_together" else positions(x, 1) == place
        x = x.masked_fill(taken, -torch.inf)
    return torch.cat(found, 1)


@planted(
    ops.pool,
    "torch",
    {"maximum_with_zeros": needs("options values", lambda c: c.mode == "max" and c.pad)},
    **USUAL,
)
def pool_unfolded(x, mode, stride, pad, fault=""):
    def windows(of, fill):
        return torch.nn.functional.pad(of.float(), (pad, pad), value=fill).unfold(1, 3, stride)

    if mode == "max":
        return windows(x, 0 if fault == "maximum_with_zeros" else -torch.inf).amax(-1).to(x.dtype)
    return (windows(x, 0).sum(-1) * (1 / windows(torch.ones_like(x), 0).sum(-1))).to(x.dtype)


@planted(
    ops.group_norm,
    "torch",
    {
        "channels_last_as_dense": needs(
            "layout", lambda c: c.dense("x", 0, 2, 3, 1) and not c.dense("x"), group=2, width=2
        )
    },
    **USUAL,
)
def group_norm_var_mean(x, groups, fault=""):
    if fault == "channels_last_as_dense" and x.is_contiguous(memory_format=torch.channels_last):
        x = _as_dense(x)
    grouped = x.float().reshape(len(x), groups, -1)
    variance, mean = torch.var_mean(grouped, -1, correction=0, keepdim=True)
    return ((grouped - mean) * (variance + ops.EPSILON).rsqrt()).reshape(x.shape).to(x.dtype)


@planted(
    ops.grouped_attention,
    "torch",
    {"heads_interleaved": needs("shape", lambda c: c.heads > 1 and c.group > 1, heads=2, group=2)},
    **USUAL,
)
def attention_half_probabilities(q, k, v, fault=""):
    heads = positions(q)
    source = heads % len(k) if fault == "heads_interleaved" else heads // (len(q) // len(k))
    p = (q.float() @ k[source].float().mT * q.shape[-1] ** -0.5).softmax(-1).to(q.dtype)
    return (p.float() @ v[source].float()).to(q.dtype)


@planted(
    ops.row_sum,
    "torch",
    {
        "half_partials": needs("sums", lambda c: c.cols > 1024 and c.dtype != "float32", cols=1025),
        "halving_drops_odd_partial": needs("shape", lambda c: 2048 < c.cols <= 3072, cols=2049),
    },
    **USUAL,
)
def row_sum_two_stage(x, fault=""):
    partials = torch.stack([chunk.float().sum(1) for chunk in x.split(1024, 1)])
    partials = partials.to(x.dtype).float() if fault == "half_partials" else partials
    while len(partials) > 1:
        if len(partials) % 2 and fault != "halving_drops_odd_partial":
            partials = torch.cat([partials, torch.zeros_like(partials[:1])])
        half = len(partials) // 2
        partials = partials[:half] + partials[half : 2 * half]
    return partials[0].to(x.dtype)
