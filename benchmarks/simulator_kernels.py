"""The launches that simulator_speed.py times. Each function makes its inputs, and gives a call."""

import torch
import triton
import triton.language as tl


@triton.jit
def _softmax(x, y, cols, BLOCK: tl.constexpr):
    lane = tl.arange(0, BLOCK)
    place = tl.program_id(0) * cols + lane
    row = tl.load(x + place, lane < cols, -float("inf"))
    e = tl.exp(row - tl.max(row))
    tl.store(y + place, e / tl.sum(e), lane < cols)


def softmax(rows, cols):
    x, y = torch.randn(rows, cols), torch.empty(rows, cols)
    return lambda: _softmax[(rows,)](x, y, cols, triton.next_power_of_2(cols))


@triton.jit
def _matmul(a, b, c, n, T: tl.constexpr):
    row, col = (
        tl.program_id(0) * T + tl.arange(0, T)[:, None],
        tl.program_id(1) * T + tl.arange(0, T)[None, :],
    )
    total = tl.zeros([T, T], tl.float32)
    for start in range(0, n, T):
        i = start + tl.arange(0, T)
        left = tl.load(a + row * n + i[None, :], (row < n) & (i[None, :] < n), 0.0)
        right = tl.load(b + i[:, None] * n + col, (i[:, None] < n) & (col < n), 0.0)
        total += tl.dot(left, right)
    tl.store(c + row * n + col, total, (row < n) & (col < n))


def matmul(n):
    a, b, c, tiles = torch.randn(n, n), torch.randn(n, n), torch.empty(n, n), triton.cdiv(n, 32)
    return lambda: _matmul[tiles, tiles](a, b, c, n, 32)


@triton.jit
def _scatter(table, rows, updates, width, ATOMIC: tl.constexpr):
    update, lane = tl.program_id(0), tl.arange(0, 64)
    place = table + tl.load(rows + update) * width + lane
    value = tl.load(updates + update * width + lane, lane < width, 0.0)
    if ATOMIC:
        tl.atomic_add(place, value, lane < width)
    else:
        tl.store(place, tl.load(place, lane < width, 0.0) + value, lane < width)


def scatter(count, atomic=True):
    table, rows, updates = (
        torch.zeros(count // 4, 50),
        torch.randint(count // 4, (count,)),
        torch.randn(count, 50),
    )
    return lambda: _scatter[(count,)](table, rows, updates, 50, atomic)


def racing_scatter(count):
    return scatter(count, atomic=False)


@triton.jit
def _flat_scatter(table, index, updates, count):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.atomic_add(table + tl.load(index + i, i < count, 0), tl.load(updates + i, i < count, 0.0), i < count)


def flat_scatter(count):
    table, index, updates = torch.zeros(count // 4), torch.randint(count // 4, (count,)), torch.randn(count)
    return lambda: _flat_scatter[(triton.cdiv(count, 128),)](table, index, updates, count)


@triton.jit
def _locked_sum(x, total, lock):
    lane = tl.arange(0, 64)
    row = tl.load(x + tl.program_id(0) * 64 + lane)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total + lane, tl.load(total + lane) + row)
    tl.atomic_xchg(lock, 0)


def locked_sum(rows):
    x, total, lock = torch.randn(rows, 64), torch.zeros(64), torch.zeros(1, dtype=torch.int32)
    return lambda: _locked_sum[(rows,)](x, total, lock)
