"""Triton kernels for matrix products, attention and scatters."""

import torch
import triton
import triton.language as tl

from .. import ops
from ..planting import needs, planted

DTYPES = ["float32", "float16"]


@triton.jit
def _matmul(A, B, C, m, k, n, a_down, a_across, b_down, b_across, FAULT: tl.constexpr):
    # Programs go down groups of two tiles, which keeps B in the cache.
    per_group = 2 * ((n + 127) // 128)
    first, within = tl.program_id(0) // per_group * 2, tl.program_id(0) % per_group
    group = 2 if FAULT == "short_last_group" else tl.minimum((m + 127) // 128 - first, 2)
    r = (first + within % group) * 128 + tl.arange(0, 128)[:, None]
    c = within // group * 128 + tl.arange(0, 128)[None, :]
    total = tl.zeros([128, 128], tl.float32)
    for start in range(0, k, 128):
        inner = start + tl.arange(0, 128)
        a_mask = r < m if FAULT == "one_operand_masked" else (r < m) & (inner[None, :] < k)
        a = tl.load(A + r * a_down + inner[None, :] * a_across, a_mask, 0.0)
        b = tl.load(B + inner[:, None] * b_down + c * b_across, (inner[:, None] < k) & (c < n), 0.0)
        total += tl.dot(a.to(tl.float32), b.to(tl.float32), input_precision="ieee")
        if FAULT == "half_accumulator":
            total = total.to(C.dtype.element_ty).to(tl.float32)
    tl.store(C + r * n + c, total, (r < m) & (c < n))


@planted(
    ops.matmul,
    "triton",
    {
        "short_last_group": needs("shape", lambda c: c.m <= 128 < c.n, n=129),
        "one_operand_masked": needs("shape dirty", lambda c: c.k % 128),
        "half_accumulator": needs("sums", lambda c: c.k > 128 and c.dtype == "float16", k=129),
        "row_stride_from_shape": needs(
            "layout", lambda c: c.k > 1 and c.placed("b").strides[1] == 1 and not c.dense("b"), k=2
        ),
    },
    dtypes=DTYPES,
    max_elements=2**18,
)
def matmul_tiled(a, b, fault=""):
    (m, k), n = a.shape, b.shape[1]
    c, b = torch.empty(m, n, dtype=a.dtype), b if b.stride(1) == 1 else b.contiguous()
    b_strides = (n, 1) if fault == "row_stride_from_shape" else b.stride()
    _matmul[(triton.cdiv(m, 128) * triton.cdiv(n, 128),)](a, b, c, m, k, n, *a.stride(), *b_strides, fault)
    return c


@triton.jit
def _split_k(A, B, C, m, k, n, share, H: tl.constexpr, D: tl.constexpr, W: tl.constexpr):
    r, c, lane = tl.arange(0, H)[:, None], tl.arange(0, W)[None, :], tl.arange(0, D)
    inner = tl.program_id(0) * share + lane
    mine = (lane < share) & (inner < k)
    a = tl.load(A + r * k + inner[None, :], (r < m) & mine[None, :], 0.0).to(tl.float32)
    b = tl.load(B + inner[:, None] * n + c, mine[:, None] & (c < n), 0.0).to(tl.float32)
    tl.atomic_add(C + r * n + c, tl.dot(a, b, input_precision="ieee"), (r < m) & (c < n))


@planted(
    ops.matmul,
    "triton",
    {
        "output_not_zeroed": needs("dirty"),
        "floored_share": needs("shape", lambda c: c.k >= 256 and c.k % 4, k=257),
    },
    dtypes=DTYPES,
    max_elements=2**18,
)
def matmul_split_k(a, b, fault=""):
    (m, k), n = a.shape, b.shape[1]
    c = (torch.empty if fault == "output_not_zeroed" else torch.zeros)(m, n)
    splits = 4 if k >= 256 else 1
    share = k // splits if fault == "floored_share" else triton.cdiv(k, splits)
    tile = [max(triton.next_power_of_2(size), 16) for size in (m, share, n)]
    _split_k[(splits,)](a.contiguous(), b.contiguous(), c, m, k, n, share, *tile)
    return c.to(a.dtype)


@triton.jit
def _attention(
    Q, K, V, Y, queries, keys, CAUSAL: tl.constexpr, WINDOW: tl.constexpr,
    H: tl.constexpr, D: tl.constexpr, FAULT: tl.constexpr,
):  # fmt: skip
    r, d = tl.arange(0, H)[:, None], tl.arange(0, D)[None, :]
    q = tl.load(Q + r * D + d, r < queries, 0.0).to(tl.float32)
    position = r if FAULT == "mask_from_top_left" else r + (keys - queries)
    top, total = tl.full([H, 1], -float("inf"), tl.float32), tl.zeros([H, 1], tl.float32)
    mixed = tl.zeros([H, D], tl.float32)
    for start in range(0, keys, 128):
        key = start + tl.arange(0, 128)
        k = tl.load(K + key[:, None] * D + d, key[:, None] < keys, 0.0).to(tl.float32)
        v = tl.load(V + key[:, None] * D + d, key[:, None] < keys, 0.0).to(tl.float32)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * D**-0.5
        scores = tl.where(key[None, :] < keys, scores, -float("inf"))
        behind = position - key[None, :]
        if CAUSAL:
            scores += tl.where(behind >= 0, 0.0, -1e6 if FAULT == "finite_mask" else -float("inf"))
        if WINDOW:
            near = behind <= WINDOW if FAULT == "window_too_wide" else behind < WINDOW
            scores = tl.where(near, scores, -float("inf"))
        new = tl.maximum(top, tl.max(scores, 1)[:, None])
        shift = tl.where(new == -float("inf"), 0.0, new)
        p, rescale = tl.exp(scores - shift), tl.exp(top - shift)
        total = total * rescale + tl.sum(p, 1)[:, None]
        mixed = mixed * rescale + tl.dot(p.to(V.dtype.element_ty).to(tl.float32), v, input_precision="ieee")
        top = new
    tl.store(Y + r * D + d, mixed / total, r < queries)


@planted(
    ops.attention,
    "triton",
    {
        "mask_from_top_left": needs(
            "options shape", lambda c: c.past and (c.causal or (c.window and c.past + c.queries > 64)), past=1
        ),
        "finite_mask": needs("options values", lambda c: c.causal and c.queries > 1, queries=2),
        "window_too_wide": needs("options shape", lambda c: c.window and c.past + c.queries > 64, past=64),
    },
    dtypes=DTYPES,
    contiguous=True,
)
def attention_flash(q, k, v, causal, window, fault=""):
    """Online, with 16-bit probabilities in float16."""
    y, height = torch.empty_like(q), max(triton.next_power_of_2(len(q)), 16)
    _attention[(1,)](q, k, v, y, len(q), len(k), causal, window, height, q.shape[1], fault)
    return y


@triton.jit
def _scatter_add(T, X, U, rows, count, width, step, H: tl.constexpr, W: tl.constexpr, FAULT: tl.constexpr):
    i, c = tl.program_id(0) * H + tl.arange(0, H)[:, None], tl.arange(0, W)[None, :]
    row = tl.load(X + (i if FAULT == "index_stride" else i * step), i < count, -1)
    mask = (row >= 0) & (row < rows) & (c < width)
    update, place = tl.load(U + i * width + c, mask).to(T.dtype.element_ty), T + row * width + c
    if FAULT == "no_atomics":
        tl.store(place, tl.load(place, mask) + update, mask)
    else:
        tl.atomic_add(place, update, mask)


@planted(
    ops.scatter_add,
    "triton",
    {
        "no_atomics": needs("duplicates", lambda c: c.count > 1, count=2),
        "half_atomics": needs("duplicates sums", lambda c: c.count > 1 and c.dtype == "float16", count=2),
        "index_stride": needs("layout", lambda c: not c.dense("index"), count=2),
    },
    dtypes=DTYPES,
    max_elements=2**18,
)
def scatter_add_atomic(table, index, updates, fault=""):
    dtype = table.dtype if fault == "half_atomics" else torch.float32
    out = torch.empty(table.shape, dtype=dtype).copy_(table)
    tile = min(triton.next_power_of_2(len(index) + 1), 1024), triton.next_power_of_2(table.shape[1])
    arguments = out, index, updates.contiguous(), len(table), *updates.shape, *index.stride()
    _scatter_add[(triton.cdiv(len(index), tile[0]),)](*arguments, *tile, fault)
    return out.to(table.dtype)
