"""Correct kernels, each with one line that few cases run. The line is marked `# rare`.

All double their input. They differ in the kind of condition that guards the line.
"""

import torch
import triton
import triton.language as tl

import kernfuzz as kf

X = kf.Tensor(kf.Dim("rows", 1, 128), kf.Dim("cols", 1, 1024))


@kf.op(x=X)
def double(x):
    return x * 2


@kf.op(x=X, window=kf.Choice(*range(0, 200, 5)), causal=kf.Choice(False, True))
def double_with_options(x, window, causal):
    return x * 2


@triton.jit
def row_of(x, cols):
    lane = tl.arange(0, 1024)
    place, live = tl.program_id(0) * cols + lane, lane < cols
    return tl.load(x + place, mask=live, other=0.0), place, live


@triton.jit
def one_size(x, out, rows, cols):
    row, place, live = row_of(x, cols)
    y = row * 2
    if cols == 777:
        y = row + row  # rare
    tl.store(out + place, y, mask=live)


@triton.jit
def remainder_and_size(x, out, rows, cols):
    row, place, live = row_of(x, cols)
    y = row * 2
    if cols % 96 == 41 and rows == 24:
        y = row + row  # rare
    tl.store(out + place, y, mask=live)


@triton.jit
def related_sizes(x, out, rows, cols):
    row, place, live = row_of(x, cols)
    y = row * 2
    skewed = (cols == 3 * rows + 50) & (rows > 20)
    if skewed:
        y = row + row  # rare
    tl.store(out + place, y, mask=live)


@triton.jit
def nested_tiles(x, out, rows, cols):
    row, place, live = row_of(x, cols)
    y = row * 2
    if tl.cdiv(cols, 32) == 21:
        y = 2 * row
        if tl.program_id(0) == 70:
            y = row + row  # rare
    tl.store(out + place, y, mask=live)


@triton.jit
def short_loop(x, out, rows, cols):
    row, place, live = row_of(x, cols)
    y = row * 2
    for _ in range(tl.abs(cols - 600) + tl.abs(rows - 40), 6):
        y = row + row  # rare
    tl.store(out + place, y, mask=live)


@triton.jit
def band_of_values(x, out, rows, cols):
    row, place, live = row_of(x, cols)
    y, top = row * 2, tl.max(tl.abs(row))
    if top > 3e12 and top < 5e12:
        y = row + row  # rare
    tl.store(out + place, y, mask=live)


@triton.jit
def constant_from_host(x, out, cols, GROUPS: tl.constexpr):
    row, place, live = row_of(x, cols)
    y = row * 2
    if GROUPS == 27:
        y = row + row  # rare
    tl.store(out + place, y, mask=live)


@triton.jit
def flag_from_host(x, out, cols, SPECIAL: tl.constexpr):
    row, place, live = row_of(x, cols)
    y = row * 2
    if SPECIAL:
        y = row + row  # rare
    tl.store(out + place, y, mask=live)


@triton.jit
def options_and_size(x, out, cols, window, causal):
    row, place, live = row_of(x, cols)
    y = row * 2
    if causal == 1 and window >= 150 and cols == window + 2:
        y = row + row  # rare
    tl.store(out + place, y, mask=live)


def declare(kernel, arguments=lambda rows, cols: (rows, cols), op=double):
    def launch(x, **options):
        out = torch.empty_like(x)
        kernel[(len(x),)](x, out, *arguments(*x.shape, **options))
        return out

    plain = (
        (lambda x: launch(x))
        if op is double
        else lambda x, window, causal: launch(x, window=window, causal=causal)
    )
    return kf.target(op, name=kernel.__name__, backend="torch", contiguous=True, dtypes=["float32"])(plain)


TARGETS = [
    *map(declare, (one_size, remainder_and_size, related_sizes, nested_tiles, short_loop, band_of_values)),
    declare(constant_from_host, lambda rows, cols: (cols, cols // 25 if rows > 40 else 0)),
    declare(flag_from_host, lambda rows, cols: (cols, cols % 50 == 37)),
    declare(
        options_and_size, lambda rows, cols, window, causal: (cols, window, int(causal)), double_with_options
    ),
]
