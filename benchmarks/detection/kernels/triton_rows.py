"""Triton kernels that work along rows. A program takes many rows, as the interpreter is slow to start one."""

import torch
import triton
import triton.language as tl

import kernfuzz as kf

from .. import ops
from ..planting import needs, planted

SMALL = {"dtypes": ["float32", "float16"], "max_elements": 2**14}
# Offsets of 16 bits stand in for 32, and so 2**17 elements for 2**33.
LARGE = {"dtypes": ["float32", "float16"], "max_elements": 2**17, "contiguous": True}


def _tile(rows, cols):
    """Whole rows: the grid, and a tile's height and width."""
    width = triton.next_power_of_2(cols)
    height = min(triton.next_power_of_2(rows), max(2**15 // width, 1))
    return (triton.cdiv(rows, height),), height, width


def _like(x):
    return torch.empty(x.shape, dtype=x.dtype)


@triton.jit
def _softmax(X, Y, rows, cols, down, across, H: tl.constexpr, W: tl.constexpr, FAULT: tl.constexpr):
    r, c = tl.program_id(0) * H + tl.arange(0, H)[:, None], tl.arange(0, W)[None, :]
    mask = (r < rows) & (c < cols)
    padding = -1e4 if FAULT == "finite_padding" else -float("inf")
    x = tl.load(X + r * down + (c if FAULT == "unit_stride" else c * across), mask, padding).to(tl.float32)
    e = tl.exp(x if FAULT == "no_maximum" else x - tl.max(x, 1)[:, None])
    tl.store(Y + r * cols + c, e / tl.sum(e, 1)[:, None], mask)


@planted(
    ops.softmax,
    "triton",
    {
        "finite_padding": needs("shape values", lambda c: c.cols.bit_count() > 1, cols=3),
        "unit_stride": needs("layout", lambda c: c.cols > 1 and c.placed("x").strides[1] != 1, cols=2),
        "no_maximum": needs("values"),
        "capped_block": needs("shape", lambda c: c.cols > 2048, cols=2049),
        "floored_grid": needs("shape", lambda c: c.rows > 64 and c.rows % 64, rows=65),
    },
    **SMALL,
)
def softmax_whole_rows(x, fault=""):
    (rows, cols), y = x.shape, _like(x)
    height, width = min(triton.next_power_of_2(rows), 64), triton.next_power_of_2(cols)
    programs = max(rows // height, 1) if fault == "floored_grid" else triton.cdiv(rows, height)
    width = min(width, 2048) if fault == "capped_block" else width
    _softmax[(programs,)](x, y, rows, cols, *x.stride(), height, width, fault)
    return y


@triton.jit
def _online_softmax(X, Y, rows, cols, H: tl.constexpr, W: tl.constexpr, FAULT: tl.constexpr):
    r, lane = tl.arange(0, H)[:, None], tl.arange(0, W)[None, :]
    top = tl.full([H, 1], 0.0 if FAULT == "maximum_from_zero" else -float("inf"), tl.float32)
    total = tl.zeros([H, 1], tl.float32)
    for start in range(0, cols, W):
        c = start + lane
        x = tl.load(X + r * cols + c, (r < rows) & (c < cols), -float("inf")).to(tl.float32)
        new = tl.maximum(top, tl.max(x, 1)[:, None])
        shift = new if FAULT == "masked_first_tile" else tl.where(new == -float("inf"), 0.0, new)
        if FAULT != "no_rescale":
            total *= tl.exp2((top - shift) * 1.4426950408889634)
        total += tl.sum(tl.exp2((x - shift) * 1.4426950408889634), 1)[:, None]
        top = new
    for start in range(0, cols, W):
        c = start + lane
        mask = (r < rows) & (c < cols)
        x = tl.load(X + r * cols + c, mask).to(tl.float32)
        tl.store(Y + r * cols + c, tl.exp2((x - top) * 1.4426950408889634) / total, mask)


@planted(
    ops.softmax,
    "triton",
    {
        "maximum_from_zero": needs("values"),
        "masked_first_tile": needs("shape values", lambda c: c.cols > 512, cols=513),
        "no_rescale": needs("shape values", lambda c: c.cols > 512, cols=513),
    },
    nonfinite=True,
    **SMALL,
)
def softmax_online_exp2(x, fault=""):
    y = _like(x)
    _online_softmax[(1,)](x.contiguous(), y, *x.shape, triton.next_power_of_2(len(x)), 512, fault)
    return y


@triton.jit
def _layer_norm(X, G, Y, rows, cols, step, H: tl.constexpr, W: tl.constexpr, FAULT: tl.constexpr):
    r, c = tl.program_id(0) * H + tl.arange(0, H)[:, None], tl.arange(0, W)[None, :]
    mask = (r < rows) & (c < cols)
    x = tl.load(X + r * cols + c, mask, 0.0).to(tl.float32)
    mean = tl.sum(x, 1)[:, None] / cols
    centred = x - mean if FAULT == "padding_in_variance" else tl.where(mask, x - mean, 0.0)
    if FAULT == "one_pass_variance":
        variance = tl.sum(x * x, 1)[:, None] / cols - mean * mean
    else:
        variance = tl.sum(centred * centred, 1)[:, None] / cols
    deviation = tl.sqrt(variance) + 1e-5 if FAULT == "epsilon_outside" else tl.sqrt(variance + 1e-5)
    weight = tl.load(G + (c if FAULT == "weight_stride" else c * step), c < cols).to(tl.float32)
    tl.store(Y + r * cols + c, centred / deviation * weight, mask)


@planted(
    ops.layer_norm,
    "triton",
    {
        "padding_in_variance": needs("shape", lambda c: c.cols.bit_count() > 1, cols=3),
        "one_pass_variance": needs("values", lambda c: c.cols > 1, cols=2),
        "epsilon_outside": needs("values", lambda c: c.cols > 1, cols=2),
        "weight_stride": needs("layout", lambda c: not c.dense("weight"), cols=2),
    },
    **SMALL,
)
def layer_norm_two_pass(x, weight, fault=""):
    y, (grid, *tile) = _like(x), _tile(*x.shape)
    _layer_norm[grid](x.contiguous(), weight, y, *x.shape, *weight.stride(), *tile, fault)
    return y


@triton.jit
def _rms_norm(X, Y, rows, cols, eps, H: tl.constexpr, W: tl.constexpr, FAULT: tl.constexpr):
    r, c = tl.program_id(0) * H + tl.arange(0, H)[:, None], tl.arange(0, W)[None, :]
    mask = (r < rows) & (c < cols)
    row_start = (r * cols).to(tl.uint16).to(tl.int32) if FAULT == "narrow_row_offset" else r * cols
    x = tl.load(X + row_start + c, mask, 0.0)
    wide = x.to(tl.float32)
    squares = (x * x).to(tl.float32) if FAULT == "squares_in_half" else wide * wide
    tl.store(Y + r * cols + c, wide * tl.rsqrt(tl.sum(squares, 1)[:, None] / cols + eps), mask)


@planted(
    ops.rms_norm,
    "triton",
    {
        "narrow_row_offset": needs("overflow", lambda c: (c.rows - 1) * c.cols >= 2**16, rows=256, cols=258),
        "squares_in_half": needs("values", lambda c: c.dtype == "float16"),
        "fixed_epsilon": needs("options values", lambda c: c.eps != 1e-5),
    },
    **LARGE,
)
def rms_norm_rsqrt(x, eps, fault=""):
    y, (grid, *tile) = _like(x), _tile(*x.shape)
    _rms_norm[grid](x, y, *x.shape, 1e-5 if fault == "fixed_epsilon" else eps, *tile, fault)
    return y


@triton.jit
def _cross_entropy(X, L, Y, rows, cols, smoothing, H: tl.constexpr, W: tl.constexpr, FAULT: tl.constexpr):
    r, c = tl.program_id(0) * H + tl.arange(0, H), tl.arange(0, W)[None, :]
    mask = (r[:, None] < rows) & (c < cols)
    x = tl.load(X + r[:, None] * cols + c, mask, -float("inf")).to(tl.float32)
    top = tl.max(x, 1)
    lse = top + tl.log(tl.sum(tl.exp(x - top[:, None]), 1))
    label = tl.load(L + r, r < rows, -100)
    place = (
        (r * cols + label).to(tl.uint16).to(tl.int32) if FAULT == "narrow_label_offset" else r * cols + label
    )
    picked = tl.load(X + place, label >= 0).to(tl.float32)
    mean = tl.sum(tl.where(mask, x, 0.0), 1) / (W if FAULT == "smoothing_over_block" else cols)
    loss = tl.where(label >= 0, lse - (1 - smoothing) * picked - smoothing * mean, 0.0)
    tl.store(Y + r, loss, label >= 0 if FAULT == "ignored_unwritten" else r < rows)


@planted(
    ops.cross_entropy,
    "triton",
    {
        "narrow_label_offset": needs("overflow", lambda c: c.rows * c.cols > 2**16, rows=66, cols=993),
        "smoothing_over_block": needs(
            "options shape", lambda c: c.smoothing and c.cols.bit_count() > 1, cols=3
        ),
        "ignored_unwritten": needs("dirty options"),
    },
    **LARGE,
)
def cross_entropy_fused(x, labels, smoothing, fault=""):
    y, (grid, *tile) = torch.empty(len(x), dtype=x.dtype), _tile(*x.shape)
    _cross_entropy[grid](x, labels, y, *x.shape, smoothing, *tile, fault)
    return y


@triton.jit
def _cumsum(
    X, Y, rows, cols, REVERSE: tl.constexpr, SHIFT: tl.constexpr, H: tl.constexpr, FAULT: tl.constexpr
):
    r, carry = tl.arange(0, H)[:, None], tl.zeros([H, 1], tl.float32)
    for start in range(0, cols, 512):
        c = start + tl.arange(0, 512)[None, :]
        mask = (r < rows) & (c < cols)
        place = r * cols + (cols - 1 - c if REVERSE else c)
        x = tl.load(X + place + (SHIFT if REVERSE else -SHIFT), mask & (c >= SHIFT), 0.0).to(tl.float32)
        tl.store(Y + place, carry + tl.cumsum(x, 1), mask)
        carry = tl.sum(x, 1)[:, None] if FAULT == "carry_replaced" else carry + tl.sum(x, 1)[:, None]
        if FAULT == "carry_in_half":
            carry = carry.to(X.dtype.element_ty).to(tl.float32)


@planted(
    ops.cumsum,
    "triton",
    {
        "carry_replaced": needs("shape", lambda c: c.cols > 1024, cols=1025),
        "carry_in_half": needs("sums", lambda c: c.cols > 512 and c.dtype == "float16", cols=513),
        "reverse_is_inclusive": needs("options", lambda c: c.reverse and c.exclusive),
    },
    **SMALL,
)
def cumsum_tiled(x, reverse, exclusive, fault=""):
    y, shift = _like(x), int(exclusive and not (reverse and fault == "reverse_is_inclusive"))
    _cumsum[(1,)](x.contiguous(), y, *x.shape, reverse, shift, triton.next_power_of_2(len(x)), fault)
    return y


@triton.jit
def _swiglu(G, U, Y, count, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = place <= count if FAULT == "inclusive_mask" else place < count
    gate, up = tl.load(G + place, mask).to(tl.float32), tl.load(U + place, mask).to(tl.float32)
    sigmoid = tl.exp(gate) / (1 + tl.exp(gate)) if FAULT == "exp_over_exp" else 1 / (1 + tl.exp(-gate))
    tl.store(Y + place, gate * sigmoid * up, mask)


@planted(
    ops.swiglu,
    "triton",
    {
        "inclusive_mask": needs("shape", lambda c: c.rows * c.cols % 4096),
        "exp_over_exp": needs("values"),
        "dense_in_any_order": needs(
            "layout",
            lambda c: any(c.dense(x, 1, 0) and not c.dense(x) for x in ("gate", "up")),
            rows=2,
            cols=2,
        ),
    },
    buffers={"out": kf.Out(like="gate")},
    inputs={"out": kf.Input(contiguous=True)},
    **SMALL,
)
def swiglu_flat(gate, up, out, fault=""):
    # `clone` keeps the strides of a transposed tensor, and `contiguous` does not.
    gate, up = (x.clone() if fault == "dense_in_any_order" else x.contiguous() for x in (gate, up))
    _swiglu[(triton.cdiv(out.numel(), 4096),)](gate, up, out, out.numel(), 4096, fault)
