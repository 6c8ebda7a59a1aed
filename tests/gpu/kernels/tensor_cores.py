"""One Triton product in every format that tensor cores take: under the budget, and against `hopper.py`."""

import functools

import hopper
import numpy as np
import torch
import triton
import triton.language as tl

import kernfuzz as kf
from kernfuzz_oracles import round_to

M, K, N = kf.Dim("m", 1, 70), kf.Dim("k", 1, 8192), kf.Dim("n", 1, 70)
TILE, FP8 = 64, "float8_e4m3fn"


@triton.jit(do_not_specialize=["m", "k", "n"], do_not_specialize_on_alignment=["a", "b", "m", "k", "n"])
def _product(a, b, out, m, k, n, PRECISION: tl.constexpr, EVERY: tl.constexpr, TILE: tl.constexpr):
    lane = tl.arange(0, TILE)
    rows, columns = tl.program_id(0) * TILE + lane[:, None], tl.program_id(1) * TILE + lane[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, TILE):
        inner = start + lane
        left = tl.load(a + rows * k + inner[None, :], (rows < m) & (inner[None, :] < k), 0.0)
        right = tl.load(b + inner[:, None] * n + columns, (columns < n) & (inner[:, None] < k), 0.0)
        total = tl.dot(left, right, total, input_precision=PRECISION, max_num_imprecise_acc=EVERY)
    tl.store(out + rows * n + columns, total, (rows < m) & (columns < n))


def product(a, b, *, precision=None, every=None):
    (m, k), n = a.shape, b.shape[1]
    out = a.new_empty(m, n, dtype=torch.float32)
    grid = triton.cdiv(m, TILE), triton.cdiv(n, TILE)
    _product[grid](a, b, out, m, k, n, precision, every, TILE, num_stages=2)
    return out


def declare(name, operands, precision=None, **launch):
    @kf.op(a=kf.Tensor(M, K, dtype=operands), b=kf.Tensor(K, N, dtype=operands))
    def matmul(a, b):
        return a @ b

    kernel = functools.partial(product, **launch)
    kf.target(matmul, backend="torch", name=name, contiguous=True, precision=precision)(kernel)


declare("cores_float16", "float16")
declare("cores_bfloat16", "bfloat16")
declare("cores_tf32", "float32", kf.Precision(matmul="tf32"))
declare("cores_fp8", FP8, every=TILE)
declare("cores_fp8_declared", FP8, kf.Precision(accumulate=kf.Format(8, 13)))
declare("faulty_fp8_never_promoted", FP8)
declare("faulty_tf32_undeclared", "float32")


@kf.target(kf.op(a=kf.Tensor(M, K), b=kf.Tensor(K, N))(lambda a, b: a @ b), backend="torch", contiguous=True)
def cores_tf32x3(a, b):
    return product(a, b, precision="tf32x3")


def _operands(dtype):
    """Ordinary values; positive ones, whose losses add up; and a wide range with zeros and subnormals."""
    random = np.random.default_rng(0)
    a, b = random.normal(size=(2, TILE, 3 * TILE))
    spread = np.exp2(random.integers(-9 if "float8" in dtype else -20, 5, (2, *a.shape)))
    spread *= random.random(spread.shape) < 0.3
    for left, right in ((a, b), (abs(a), abs(b)), (a * spread[0], b * spread[1])):
        yield round_to(left, dtype), round_to(right.T.copy(), dtype)


@kf.op(x=kf.Tensor(1))
def agreement(x):
    return {kind: np.ones(1, np.int64) for kind in hopper.UNITS}


@kf.target(agreement, backend="torch", requires="cuda")
def agrees_with_the_model(x):
    """One, less the elements that differ."""
    results = dict.fromkeys(hopper.UNITS, 1)
    for kind in hopper.UNITS:
        dtype = "float32" if kind == "tf32" else kind
        for pair in _operands(dtype):
            placed = (
                torch.from_numpy(each.astype(np.float32)).to(getattr(torch, dtype)).cuda() for each in pair
            )
            results[kind] -= np.count_nonzero(product(*placed).cpu().numpy() != hopper.product(*pair, kind))
    return {kind: torch.tensor([result]) for kind, result in results.items()}
