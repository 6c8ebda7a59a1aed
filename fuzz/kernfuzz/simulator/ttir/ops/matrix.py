"""Matrix products, with the rounding that tensor cores apply to their operands."""

import ml_dtypes
import numpy as np

from kernfuzz.simulator.numbers import as_tf32, nearest, unsigned, widened
from kernfuzz.simulator.ttir.ir import DTYPES, Op
from kernfuzz.simulator.ttir.ops.shapes import pure
from kernfuzz.simulator.ttir.ops.table import Function, whole

# The others (tf32x3 and bf16x6) are about as good as ieee.
_TF32, _IEEE, _BF16X3 = 0, 2, 3
_FP4, _FP16 = 4, 6  # formats of a scaled product


def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """In float64, where the order of the sum does not show, and integers are quick and exact.

    BLAS orders it by an element's place. A GPU does not, so there the two halves of x·xᵀ are equal.
    """
    return np.asarray(a.astype(float, copy=False) @ b.astype(float, copy=False))


def _in_two_parts(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    high = widened(x.astype(DTYPES["bf16"]))
    return high, np.nan_to_num(widened((x - high).astype(DTYPES["bf16"])))


def _bf16x3(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    (a_high, a_low), (b_high, b_low) = _in_two_parts(a), _in_two_parts(b)
    small = _product(a_low, b_high) + _product(a_high, b_low)
    return np.where(np.isnan(small), 0, small) + _product(a_high, b_high)


def scalar_products(op: Op) -> int:
    """How many a `tt.dot` compiles to, where tensor cores cannot take it."""
    plain = op.operand(0).element == "f32" and op.attributes.get("inputPrecision", _IEEE) == _IEEE
    return op.type.lanes * op.operand(0).shape[-1] if plain else 0


@pure("tt.dot")
def _dot(op: Op) -> Function:
    left, right, dtype = op.operand(0), op.operand(1), op.type.dtype
    precision = op.attributes.get("inputPrecision") if left.element == "f32" else None
    multiply: Function = _bf16x3 if precision == _BF16X3 else _product
    prepare: Function = as_tf32 if precision == _TF32 else widened

    def dot(a: np.ndarray, b: np.ndarray, total: np.ndarray) -> np.ndarray:
        product = multiply(whole(prepare(a), left.shape), whole(prepare(b), right.shape))
        if dtype.kind == "i":
            return product.astype(np.int64).astype(dtype) + total
        return nearest(product + widened(total), dtype)

    return dot


def _from_nibbles(x: np.ndarray, axis: int) -> np.ndarray:
    """Two fp4 values a byte, the first in its low bits. The axis counts from the end."""
    pairs = np.stack([unsigned(x) & 15, unsigned(x) >> 4], axis).view(ml_dtypes.float4_e2m1fn)
    shape = list(x.shape)
    shape[axis] *= 2
    return pairs.reshape(shape)


def _scaled(x: np.ndarray, scales: np.ndarray, narrow: np.dtype, keeps_nan: bool) -> np.ndarray:
    """Each scale serves a run of the last axis. A byte is the exponent of a float32, and 255 is NaN."""
    if scales.dtype.kind == "i":
        scales = (unsigned(scales).astype(np.uint32) << 23).view(np.float32)
        scales = np.where(np.isinf(scales) & keeps_nan, np.nan, scales)
    scales = np.repeat(widened(widened(scales).astype(narrow)), x.shape[-1] // scales.shape[-1], -1)
    return widened((x * scales).astype(narrow))


@pure("tt.dot_scaled")
def _dot_scaled(op: Op) -> Function:
    """As on a GPU with no instruction for it: both sides are scaled in 16 bits, and then multiplied."""
    formats = op.attributes["a_elem_type"], op.attributes["b_elem_type"]
    along_k = op.attributes.get("lhs_k_pack", True), op.attributes.get("rhs_k_pack", True)
    has_scales, keeps_nan = op.attributes["operandSegmentSizes"][3:], not op.attributes["fastMath"]
    narrow, tiles = DTYPES["f16" if _FP16 in formats else "bf16"], [each.type.shape for each in op.operands]

    def dot(*operands: np.ndarray) -> np.ndarray:
        a, b, total, *scales = map(whole, operands, tiles)
        sides = []
        for side, x in enumerate((a, b.mT)):  # both with K last, as their scales are
            x = widened(_from_nibbles(x, -1 if along_k[side] else -2) if formats[side] == _FP4 else x)
            x = widened(x.astype(narrow))
            sides.append(_scaled(x, scales.pop(0), narrow, keeps_nan) if has_scales[side] else x)
        return nearest(_product(sides[0], sides[1].mT) + total, total.dtype)

    return dot
