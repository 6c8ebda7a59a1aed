"""The model gives the blocks that a TPU v4 gave."""

import numpy as np
import pytest

from kernfuzz_targets import matmul
from kernfuzz_targets.kernels import matrix_unit

LHS = np.random.default_rng(0).integers(-8, 8, (32, 128))
RHS, PREVIOUS = np.random.default_rng(1).integers(-8, 8, (2, 128, 128))


@pytest.mark.parametrize(
    ("target", "fresh", "after_another"),
    [
        (matmul.faulty_matmul_reused_model, ["correct", "zero"], ["stale", "correct"]),
        (matmul.faulty_matmul_transposed_model, ["zero", "zero"], ["stale", "zero"]),
        (matmul.matmul_reused_model, ["correct", "correct"], ["correct", "correct"]),
        (matmul.matmul_transposed_model, ["correct", "correct"], ["correct", "correct"]),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_blocks_depend_on_the_kernel_before(monkeypatch, target, fresh, after_another):
    meanings = {
        "correct": target.op(LHS, RHS),
        "stale": target.op(LHS, PREVIOUS),
        "zero": np.zeros((32, 128)),
    }

    def labels():
        out = target(LHS, RHS)
        blocks = (slice(0, 16), slice(16, 32))
        return [
            name for block in blocks for name, value in meanings.items() if (out[block] == value[block]).all()
        ]

    monkeypatch.setattr(matrix_unit, "UNIT", matrix_unit.MatrixUnit())
    assert labels() == fresh
    matmul.matmul_reused_model(LHS, PREVIOUS)
    assert labels() == after_another
