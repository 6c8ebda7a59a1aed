"""Matmul with a reused or a transposed right-hand side, and kernels that multiply by a stale one."""

from typing import Any

import numpy as np

import kernfuzz as kf
from kernfuzz_oracles.truths import matmul as truths
from kernfuzz_targets.kernels import matrix_unit
from kernfuzz_targets.requirements import tpu_or_interpreter

ROWS, DEPTH, COLUMNS = kf.Dim("rows", 1, 256), kf.Dim("depth", 1, 512), kf.Dim("columns", 1, 384)

matmul = kf.op(lhs=kf.Tensor(ROWS, DEPTH), rhs=kf.Tensor(DEPTH, COLUMNS))(truths.matmul)
matmul_transposed = kf.op(lhs=kf.Tensor(ROWS, DEPTH), rhs=kf.Tensor(COLUMNS, DEPTH))(truths.matmul_transposed)

# Two blocks of 16 rows. With integers in [-8, 8) the float32 product is exact, so one wrong bit fails.
TWO_BLOCKS = {"rows": 32, "depth": 128, "columns": 128}
_random = np.random.default_rng(0)
EXACT = {"lhs": _random.integers(-8, 8, (32, 128)), "rhs": _random.integers(-8, 8, (128, 128))}

WIDENING: dict[str, Any] = {
    "outputs": {"out": kf.Output(dtype="float32")},
    "precision": kf.Precision(compute="float32"),
}
CORRECT: dict[str, Any] = WIDENING | {
    "dtypes": ["bfloat16", "float32"],
    "deterministic": True,
    "examples": [kf.Example(inputs=EXACT, dtype="bfloat16")],
    "max_elements": 2**21,
}
# Random integers make every operand distinct, so that a wrong block can be traced to the one that made it.
FAULTY: dict[str, Any] = WIDENING | {
    "dtypes": ["bfloat16"],
    "dims": TWO_BLOCKS,
    "contiguous": True,
    "inputs": {"lhs": kf.Input(values="integers"), "rhs": kf.Input(values="integers")},
}
# What the matrix unit holds, and 64 KiB of shared memory as float32.
ONE_OPERAND = {"depth": kf.Dim("depth", 1, 128), "columns": kf.Dim("columns", 1, 128)}


@kf.target(matmul, backend="jax", requires=tpu_or_interpreter, **CORRECT)
def matmul_reused_pallas(lhs: Any, rhs: Any) -> Any:
    from kernfuzz_targets.kernels import matmul_pallas

    return matmul_pallas.matmul(lhs, rhs)


@kf.target(matmul_transposed, backend="jax", requires=tpu_or_interpreter, **CORRECT)
def matmul_transposed_pallas(lhs: Any, rhs: Any) -> Any:
    from kernfuzz_targets.kernels import matmul_pallas

    return matmul_pallas.matmul(lhs, rhs, transposed=True)


@kf.target(matmul, backend="torch", requires="cuda", **CORRECT)
def matmul_tiled_cuda(lhs: Any, rhs: Any) -> Any:
    from kernfuzz_targets.kernels import matmul_cuda

    return matmul_cuda.tiled(lhs, rhs)


@kf.target(matmul_transposed, backend="torch", requires="cuda", **CORRECT)
def matmul_transposed_cuda(lhs: Any, rhs: Any) -> Any:
    from kernfuzz_targets.kernels import matmul_cuda

    return matmul_cuda.tiled(lhs, rhs.T)


@kf.target(matmul, backend="torch", requires="cuda", dims=ONE_OPERAND, **CORRECT)
def matmul_reused_cuda(lhs: Any, rhs: Any) -> Any:
    from kernfuzz_targets.kernels import matmul_cuda

    return matmul_cuda.resident(lhs, rhs)


@kf.target(
    matmul, backend="torch", requires="cuda", examples=[kf.Example(after=matmul_reused_cuda)], **FAULTY
)
def faulty_matmul_reused_cuda(lhs: Any, rhs: Any) -> Any:
    """Multiplies the first 16 rows by shared memory that it has not yet filled."""
    from kernfuzz_targets.kernels import matmul_cuda

    return matmul_cuda.resident(lhs, rhs, early_rows=16)


@kf.target(matmul, backend="numpy", dims=ONE_OPERAND, **CORRECT)
def matmul_reused_model(lhs: Any, rhs: Any) -> Any:
    return matrix_unit.repaired(lhs, rhs, transposed=False)


@kf.target(matmul_transposed, backend="numpy", dims=ONE_OPERAND, **CORRECT)
def matmul_transposed_model(lhs: Any, rhs: Any) -> Any:
    return matrix_unit.repaired(lhs, rhs, transposed=True)


@kf.target(matmul, backend="numpy", examples=[kf.Example(after=matmul_reused_model)], **FAULTY)
def faulty_matmul_reused_model(lhs: Any, rhs: Any) -> Any:
    return matrix_unit.miscompiled_reused(lhs, rhs)


@kf.target(matmul_transposed, backend="numpy", examples=[kf.Example(after=matmul_transposed_model)], **FAULTY)
def faulty_matmul_transposed_model(lhs: Any, rhs: Any) -> Any:
    return matrix_unit.miscompiled_transposed(lhs, rhs)
