"""Triton kernels whose faults need programs that overlap, true rounding, or a watch on every access."""

import torch
import triton
import triton.language as tl

import kernfuzz as kf

from .. import ops
from ..planting import needs, planted
from ..tensors import empty, zeros

DENSE = {"dtypes": ["float32"], "max_elements": 2**14, "contiguous": True}
IN_FLOAT32 = DENSE | {"dtypes": ["bfloat16"], "precision": kf.Precision(compute="float32")}
TILE = tl.constexpr(128)


def _tiles(cols):
    return triton.cdiv(cols, TILE.value)


def _several_tiles(case):
    return case.cols > TILE.value


TILES_RACE = needs("shape overlap", _several_tiles, kind="race", cols=129)


def _flags(x, *shape):
    return x.new_zeros(shape, dtype=torch.int32)


@triton.jit
def _tile_of_row(X, cols):
    c = tl.program_id(1) * TILE + tl.arange(0, TILE)
    return tl.load(X + tl.program_id(0) * cols + c, c < cols, 0.0), c


@triton.jit
def _scatter(T, index, U, width, W: tl.constexpr, FAULT: tl.constexpr):
    update, c = tl.program_id(0), tl.arange(0, W)
    place = T + tl.load(index + update) * width + c
    value = tl.load(U + update * width + c, c < width, 0.0)
    if FAULT == "load_and_store":
        tl.store(place, tl.load(place, c < width, 0.0) + value, c < width)
    else:
        tl.atomic_add(place, value, c < width, sem="relaxed")


@planted(
    ops.scatter_add,
    "triton",
    {"load_and_store": needs("duplicates overlap", lambda c: c.count > 1, kind="race", count=2)},
    **DENSE,
)
def simulated_scatter(table, index, updates, fault=""):
    out, width = table.clone(), table.shape[1]
    _scatter[(len(index),)](out, index, updates, width, triton.next_power_of_2(width), fault)
    return out


@triton.jit
def _locked_sum(X, Y, locks, cols, FAULT: tl.constexpr):
    row, part = tl.program_id(0), tl.sum(_tile_of_row(X, cols)[0])
    while tl.atomic_cas(locks + row, 0, 1, sem="relaxed" if FAULT == "relaxed_lock" else "acquire") == 1:
        pass
    total = tl.load(Y + row) + part
    if FAULT == "early_unlock":
        tl.atomic_xchg(locks + row, 0, sem="release")
    tl.store(Y + row, total)
    tl.debug_barrier()
    if FAULT != "early_unlock":
        tl.atomic_xchg(locks + row, 0, sem="release")


@planted(
    ops.row_sum,
    "triton",
    {
        "relaxed_lock": TILES_RACE,
        "early_unlock": TILES_RACE,
    },
    **DENSE,
)
def simulated_locked_sum(x, fault=""):
    (rows, cols), y = x.shape, zeros(x, len(x))
    _locked_sum[rows, _tiles(cols)](x, y, _flags(x, rows), cols, fault)
    return y


@triton.jit
def _last_one_sums(X, Y, parts, counts, cols, FAULT: tl.constexpr):
    row, tiles, lane = tl.program_id(0), tl.num_programs(1), tl.arange(0, 32)
    if FAULT == "counts_before_storing":
        arrived = tl.atomic_add(counts + row, 1)
    tl.store(parts + row * tiles + tl.program_id(1), tl.sum(_tile_of_row(X, cols)[0]))
    tl.debug_barrier()
    if FAULT != "counts_before_storing":
        arrived = tl.atomic_add(counts + row, 1, sem="relaxed" if FAULT == "relaxed_counter" else "acq_rel")
    if tl.program_id(1) == tiles - 1 if FAULT == "highest_is_last" else arrived == tiles - 1:
        tl.store(Y + row, tl.sum(tl.load(parts + row * tiles + lane, lane < tiles, 0.0)))


@planted(
    ops.row_sum,
    "triton",
    {
        "relaxed_counter": TILES_RACE,
        "counts_before_storing": TILES_RACE,
        "highest_is_last": TILES_RACE,
    },
    **DENSE,
)
def simulated_split_sum(x, fault=""):
    (rows, cols), y = x.shape, empty(x, len(x))
    _last_one_sums[rows, _tiles(cols)](x, y, empty(x, rows, _tiles(cols)), _flags(x, rows), cols, fault)
    return y


@triton.jit
def _atomic_sum(X, Y, cols, FAULT: tl.constexpr):
    if FAULT == "zeroed_in_the_kernel" and tl.program_id(1) == 0:
        tl.store(Y + tl.program_id(0), 0.0)
    tl.atomic_add(Y + tl.program_id(0), tl.sum(_tile_of_row(X, cols)[0]))


@planted(ops.row_sum, "triton", {"zeroed_in_the_kernel": TILES_RACE}, **DENSE)
def simulated_atomic_sum(x, fault=""):
    y = zeros(x, len(x))
    _atomic_sum[len(x), _tiles(x.shape[1])](x, y, x.shape[1], fault)
    return y


@triton.jit
def _chained_scan(X, Y, flags, cols, FAULT: tl.constexpr):
    row, tile = tl.program_id(0), tl.program_id(1)
    x, c = _tile_of_row(X, cols)
    flag = flags + row * tl.num_programs(1) + tile
    sums = tl.cumsum(x)
    if tile > 0:
        if FAULT != "does_not_wait":
            while tl.atomic_add(flag - 1, 0, sem="acquire") == 0:
                pass
        sums += tl.load(Y + row * cols + tile * TILE - 1)
    tl.store(Y + row * cols + c, sums, c < cols)
    tl.debug_barrier()
    tl.atomic_xchg(flag, 1, sem="release", scope="cta" if FAULT == "narrow_scope" else "gpu")


@planted(
    ops.running_sum,
    "triton",
    {
        "does_not_wait": TILES_RACE,
        "narrow_scope": TILES_RACE,
    },
    **DENSE,
)
def simulated_chained_scan(x, fault=""):
    (rows, cols), y = x.shape, torch.empty_like(x)
    _chained_scan[rows, _tiles(cols)](x, y, _flags(x, rows, _tiles(cols)), cols, fault)
    return y


@triton.jit
def _differences(X, Y, cols):
    x, c = _tile_of_row(X, cols)
    place = tl.program_id(0) * cols + c
    tl.store(Y + place, tl.load(X + place + 1, c + 1 < cols, 0.0) - x, c < cols)


@planted(ops.differences, "triton", {"in_place": TILES_RACE}, **DENSE)
def simulated_differences(x, fault=""):
    y = x.clone()
    _differences[len(x), _tiles(x.shape[1])](y if fault == "in_place" else x, y, x.shape[1])
    return y


@triton.jit
def _swiglu(G, U, Y, cols, FAULT: tl.constexpr):
    gate, c = _tile_of_row(G, cols)
    place = tl.program_id(0) * cols + c
    up = tl.load(U + place) if FAULT == "unmasked_load" else tl.load(U + place, c < cols, 0.0)
    gate = gate.to(tl.float32)
    y = gate * tl.sigmoid(gate) * up.to(tl.float32)
    tl.store(Y + place, y.to(tl.bfloat16, "rtz" if FAULT == "truncated" else "rtne"), c < cols)


@planted(
    ops.swiglu,
    "triton",
    {
        "truncated": needs("values", kind="mismatch"),
        "unmasked_load": needs("shape", lambda c: c.cols % TILE.value, kind="out-of-bounds"),
    },
    **IN_FLOAT32,
)
def simulated_swiglu(gate, up, fault=""):
    y = torch.empty_like(gate)
    _swiglu[len(y), _tiles(y.shape[1])](gate, up, y, y.shape[1], fault)
    return y


@triton.jit
def _looped_sum(X, Y, cols, FAULT: tl.constexpr):
    total = tl.zeros([TILE], tl.bfloat16 if FAULT == "sums_in_bfloat16" else tl.float32)
    for start in range(0, cols, TILE):
        c = start + tl.arange(0, TILE)
        total += tl.load(X + tl.program_id(0) * cols + c, c < cols, 0.0)
    tl.store(Y + tl.program_id(0), tl.sum(total.to(tl.float32)))


@planted(
    ops.row_sum,
    "triton",
    {"sums_in_bfloat16": needs("shape sums", _several_tiles, kind="mismatch", cols=129)},
    **IN_FLOAT32,
)
def simulated_looped_sum(x, fault=""):
    y = x.new_empty(len(x))
    _looped_sum[(len(x),)](x, y, x.shape[1], fault)
    return y


@triton.jit
def _product(A, B, C, m, k, n, PRECISION: tl.constexpr):
    r, c = tl.program_id(0) * 32 + tl.arange(0, 32)[:, None], tl.program_id(1) * 32 + tl.arange(0, 32)
    total = tl.zeros([32, 32], tl.float32)
    for start in range(0, k, 32):
        i = start + tl.arange(0, 32)
        a = tl.load(A + r * k + i, (r < m) & (i < k), 0.0)
        b = tl.load(B + i[:, None] * n + c, (i[:, None] < k) & (c < n), 0.0)
        total = tl.dot(a, b, total, input_precision=PRECISION)
    tl.store(C + r * n + c, total, (r < m) & (c < n))


@planted(
    ops.matmul,
    "triton",
    {"tf32_by_default": needs("values", lambda c: c.k > 0, kind="mismatch", k=1)},
    **DENSE,
)
def simulated_product(a, b, fault=""):
    (m, k), n = a.shape, b.shape[1]
    c = empty(a, m, n)
    _product[triton.cdiv(m, 32), triton.cdiv(n, 32)](a, b, c, m, k, n, None if fault else "ieee")
    return c


@triton.jit
def _strided_sum(X, Y, cols, down, across, FAULT: tl.constexpr):
    row = tl.program_id(0) if FAULT == "offset_in_32_bits" else tl.program_id(0).to(tl.int64)
    total = tl.zeros([TILE], tl.float32)
    for start in range(0, cols, TILE):
        c = (start + tl.arange(0, TILE)).to(tl.int64)
        total += tl.load(X + row * down + c * across, c < cols, 0.0)
    tl.store(Y + row, tl.sum(total))


def _last_row_is_far(case):
    return case.rows > 2 and (case.rows - 1) * case.placed("x").strides[0] >= 2**31


@planted(
    ops.vast_row_sum,
    "triton",
    {"offset_in_32_bits": needs("layout overflow", _last_row_is_far, kind="out-of-bounds", rows=3)},
    **DENSE | {"contiguous": False},
)
def simulated_strided_sum(x, fault=""):
    y = empty(x, len(x))
    _strided_sum[(len(x),)](x, y, x.shape[1], *x.stride(), fault)
    return y
