"""Arithmetic, comparisons and the functions that Triton has ops for. Each result is rounded to its type."""

import functools
import math
from typing import Any

import numpy as np

from kernfuzz.simulator.numbers import high_product, nearest, signed, unsigned, widened, wrapped
from kernfuzz.simulator.ttir.ir import Op
from kernfuzz.simulator.ttir.ops.table import Function, Nature, models

lanewise = functools.partial(models, nature=Nature.LANEWISE)


def in_double(function: Function, arity: int = 1) -> Function:
    """One of Python's functions of floats, on arrays."""
    each = np.frompyfunc(function, arity, 1)
    return lambda *arrays: each(*(array.astype(float) for array in arrays)).astype(float)


def fused(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    return np.multiply(a, b, dtype=np.longdouble if a.itemsize > 4 else float) + c


_FLOAT: dict[str, Function] = {
    "arith.addf": np.add,
    "arith.subf": np.subtract,
    "arith.mulf": np.multiply,
    "arith.divf": np.divide,
    "tt.precise_divf": np.divide,
    "tt.approx_divf": np.divide,
    "arith.remf": np.fmod,
    "arith.negf": np.negative,
    "arith.maxnumf": np.fmax,
    "arith.minnumf": np.fmin,
    "arith.maximumf": np.maximum,
    "arith.minimumf": np.minimum,
    "math.absf": np.abs,
    "math.floor": np.floor,
    "math.ceil": np.ceil,
    "math.sqrt": np.sqrt,
    "tt.precise_sqrt": np.sqrt,
    "math.rsqrt": lambda x: 1 / np.sqrt(x),
    "math.exp": np.exp,
    "math.exp2": np.exp2,
    "math.log": np.log,
    "math.log2": np.log2,
    "math.sin": np.sin,
    "math.cos": np.cos,
    "math.erf": in_double(math.erf),
    "math.fma": fused,
}
_SIGNED: dict[str, Function] = {
    "arith.addi": np.add,
    "arith.subi": np.subtract,
    "arith.muli": np.multiply,
    "arith.divsi": lambda a, b: a // b if min(a.min(), b.min()) >= 0 else (a - np.fmod(a, b)) // b,
    "arith.remsi": np.fmod,
    "arith.maxsi": np.maximum,
    "arith.minsi": np.minimum,
    "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift,
    "math.absi": np.abs,
}
_UNSIGNED: dict[str, Function] = {
    "arith.divui": np.floor_divide,
    "arith.remui": np.remainder,
    "arith.maxui": np.maximum,
    "arith.minui": np.minimum,
    "arith.shrui": np.right_shift,
    "tt.mulhiui": high_product,
}
_BITWISE: dict[str, Function] = {
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
}
# By the number of the predicate. Those from 6 on read integers as unsigned.
_ORDERS = (np.less, np.less_equal, np.greater, np.greater_equal)
_INTEGER_PREDICATES = (np.equal, np.not_equal, *_ORDERS, *_ORDERS)
# Those from 8 on also hold where an operand is NaN, so each is the negation of one of these.
_FLOAT_PREDICATES: tuple[Function, ...] = (
    lambda a, b: (a < b) & (a > b),
    np.equal,
    np.greater,
    np.greater_equal,
    np.less,
    np.less_equal,
    lambda a, b: (a < b) | (a > b),
    lambda a, b: (a == a) & (b == b),
)
_NEGATION_OF = {8: 6, 9: 5, 10: 4, 11: 3, 12: 2, 13: 1, 14: 7, 15: 0}


def rounded(function: Function, dtype: np.dtype) -> Function:
    """float32 has over twice the digits of a narrower format, so rounding a sum or product twice is safe."""
    if dtype.itemsize >= 4 and isinstance(function, np.ufunc):
        return function
    return lambda *operands: nearest(function(*map(widened, operands)), dtype)


@lanewise(*_FLOAT)
def _float(op: Op) -> Function:
    return rounded(_FLOAT[op.name], op.type.dtype)


@lanewise(*_SIGNED)
def _signed(op: Op) -> Function:
    function, dtype = _SIGNED[op.name], op.type.dtype
    return function if dtype.kind == "i" else lambda *bits: wrapped(function(*map(signed, bits)), dtype)


@lanewise(*_UNSIGNED)
def _unsigned(op: Op) -> Function:
    function, dtype = _UNSIGNED[op.name], op.type.dtype
    return lambda a, b: function(unsigned(a), unsigned(b)).view(dtype)


@lanewise(*_BITWISE)
def _bitwise(op: Op) -> Function:
    return _BITWISE[op.name]


@lanewise("arith.cmpi")
def _compare_integers(op: Op) -> Function:
    number = op.attributes["predicate"]
    holds = _INTEGER_PREDICATES[number]
    if number < 6 and op.operand(0).element != "i1":
        return holds
    read = signed if number < 6 else unsigned
    return lambda a, b: holds(read(a), read(b))


@lanewise("arith.cmpf")
def _compare_floats(op: Op) -> Function:
    number = op.attributes["predicate"]
    holds = _FLOAT_PREDICATES[_NEGATION_OF.get(number, number)]
    if number in _NEGATION_OF:
        return lambda a, b: ~holds(widened(a), widened(b))
    return lambda a, b: holds(widened(a), widened(b))


@lanewise("arith.select")
def _select(op: Op) -> Function:
    if op.operand(0).shape == op.type.shape:
        return np.where
    axes: Any = (slice(None), *[None] * len(op.type.shape))
    return lambda condition, yes, no: np.where(condition[axes], yes, no)


@lanewise("tt.clampf")
def _clamp(op: Op) -> Function:
    most, least = (np.maximum, np.minimum) if op.attributes["propagateNan"] else (np.fmax, np.fmin)
    return rounded(lambda x, low, high: least(most(x, low), high), op.type.dtype)
