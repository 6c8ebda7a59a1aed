"""Matrix products, with the rounding that tensor cores apply to their operands."""

import numpy as np

from kernfuzz.simulator.ttir.ir import DTYPES, Op
from kernfuzz.simulator.ttir.ops.numbers import as_tf32, nearest, widened
from kernfuzz.simulator.ttir.ops.shapes import pure
from kernfuzz.simulator.ttir.ops.table import Function, whole

# The others (tf32x3, ieee and bf16x6) are about as good as float32.
_TF32, _BF16X3 = 0, 3


def _in_two_parts(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    high = widened(x.astype(DTYPES["bf16"]))
    return high, np.nan_to_num(widened((x - high).astype(DTYPES["bf16"])))


def _bf16x3(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    (a_high, a_low), (b_high, b_low) = _in_two_parts(a), _in_two_parts(b)
    small = a_low @ b_high + a_high @ b_low
    return np.where(np.isnan(small), 0, small) + a_high @ b_high


@pure("tt.dot")
def _dot(op: Op) -> Function:
    left, right, dtype = op.operand(0), op.operand(1), op.type.dtype
    precision = op.attributes.get("inputPrecision") if left.element == "f32" else None
    multiply: Function = _bf16x3 if precision == _BF16X3 else np.matmul
    prepare: Function = as_tf32 if precision == _TF32 else widened
    if dtype.kind == "i":  # numpy has no quick product of integers, and these are exact in float64
        prepare = lambda x: x.astype(float)  # noqa: E731

    def dot(a: np.ndarray, b: np.ndarray, total: np.ndarray) -> np.ndarray:
        product = multiply(whole(prepare(a), left.shape), whole(prepare(b), right.shape))
        if dtype.kind == "i":
            return product.astype(np.int64).astype(dtype) + total
        return nearest(product + widened(total), dtype)

    return dot
