"""Arithmetic on floats. An approximate op gives the rounded true value, which a GPU may just miss."""

import functools

import ml_dtypes
import numpy as np

from kernfuzz.simulator.numbers import directed, sticky_sum, widened
from kernfuzz.simulator.ptx.ir import PRED, Op
from kernfuzz.simulator.ptx.ops.table import Form, Function, alike, models
from kernfuzz.simulator.regions import BITS

floating = functools.partial(models, floats=True)
MODES = {"rn": "rn", "rz": "rz", "rm": "rd", "rp": "ru"}
_UPPER_HALF = np.uint64(2**64 - 2**27)
# From here on, the reciprocal that an approximate division multiplies by is flushed to zero.
_VAST_DIVISOR = 2.0**126


def flushed(x: np.ndarray) -> np.ndarray:
    small = np.abs(x) < ml_dtypes.finfo(x.dtype).smallest_normal
    return np.where(small, x * x.dtype.type(0), x) if small.any() else x


def finished(op: Op, function: Function, dtype: np.dtype, mode: str = "") -> Function:
    """With the op's words applied: rounding to `dtype`, flushing subnormals to zero, and clamping."""
    flushes, saturates, rectifies = op.word("ftz"), op.word("sat"), op.word("relu")
    mode = MODES[mode or "rn"]
    if not (flushes or saturates or rectifies) and mode == "rn":
        return function

    def finish(*values: np.ndarray) -> np.ndarray:
        result = directed(function(*(map(flushed, values) if flushes else values)), dtype, mode)
        if saturates:
            return np.fmin(np.fmax(widened(result), 0), 1)
        if rectifies:
            result = np.maximum(result, dtype.type(0))
        return flushed(result) if flushes else result

    return finish


def _halves(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    high = (x.view(np.uint64) & _UPPER_HALF).view(float)
    return high, x - high


def _fused(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """In a wider type. For float64 that cannot hold the product, so its error is carried beside it."""
    if a.itemsize < 8:
        return np.multiply(widened(a), widened(b), dtype=float) + widened(c)
    product, (a1, a2), (b1, b2) = a * b, _halves(a), _halves(b)
    error = a1 * b1 - product + a1 * b2 + a2 * b1 + a2 * b2
    total = product + c
    part = total - product
    rest = (product - (total - part)) + (c - part) + error
    exact = total.astype(np.longdouble) + rest
    return np.where(
        np.isfinite(exact) & (rest != 0),
        exact,
        np.where(np.isfinite(product), total, a.astype(np.longdouble) * b + c),
    )


def _in_wider(function: Function) -> Function:
    return lambda *values: function(*(x.astype(np.longdouble if x.itemsize == 8 else float) for x in values))


_ROUNDED: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
}
# As the two terms of a sum.
_TERMS: dict[str, Function] = {
    "add": lambda a, b: (a, b),
    "sub": lambda a, b: (a, -b),
    "fma": lambda a, b, c: (a * b, c),
}
_APPROXIMATE: dict[str, Function] = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}


@floating(*_ROUNDED, "fma", "mad")
def _rounded(op: Op) -> Form:
    mode, quick = op.word(*MODES), op.word("approx", "full")
    function = _ROUNDED.get(op.name, _fused)
    if op.name == "div" and quick == "approx":
        function = lambda a, b: np.where(np.abs(b) > _VAST_DIVISOR, a * (0 / b), a / b)  # noqa: E731
    elif mode not in ("", "rn") and function is not _fused and op.name not in _TERMS:
        function = _in_wider(function)
    elif mode not in ("", "rn") and (function is not _fused or op.type.size < 8):
        terms = _TERMS.get(op.name, _TERMS["fma"])
        function = _in_wider(lambda *values: sticky_sum(*terms(*values), narrower=op.type.dtype))  # type: ignore[misc]
    return alike(op, finished(op, function, op.type.dtype, mode))


@floating(*_APPROXIMATE)
def _approximate(op: Op) -> Form:
    op.word("approx")
    return alike(op, finished(op, _in_wider(_APPROXIMATE[op.name]), op.type.dtype))


def _extreme(function: Function, join: np.ufunc) -> Function:
    """Minus zero is the lesser, where numpy may give either. Other equal numbers have equal bits."""

    def extreme(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if not (equal := a == b).any():
            return function(a, b)
        return np.where(
            equal, join(a.view(BITS[a.itemsize]), b.view(BITS[a.itemsize])).view(a.dtype), function(a, b)
        )

    return extreme


@floating("abs", "neg", "copysign", "min", "max")
def _exact(op: Op) -> Form:
    keeps_nan = op.word("NaN")
    functions: dict[str, Function] = {
        "abs": np.abs,
        "neg": np.negative,
        "copysign": lambda sign, size: np.copysign(size, sign),
        "min": _extreme(np.minimum if keeps_nan else np.fmin, np.bitwise_or),
        "max": _extreme(np.maximum if keeps_nan else np.fmax, np.bitwise_and),
    }
    if len(op.sources) > 2:
        raise op.refused()
    return alike(op, finished(op, functions[op.name], op.type.dtype))


def _is_subnormal(x: np.ndarray) -> np.ndarray:
    return (x != 0) & (np.abs(x) < np.finfo(x.dtype).smallest_normal)


_TESTS: dict[str, Function] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda x: ~np.isnan(x),
    "notanumber": np.isnan,
    "normal": lambda x: np.isfinite(x) & ~_is_subnormal(x),
    "subnormal": _is_subnormal,
}


@floating("testp")
def _test(op: Op) -> Form:
    return Form(_TESTS[op.word(*_TESTS)], [op.type], [PRED])
