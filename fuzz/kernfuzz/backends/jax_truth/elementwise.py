"""Primitives that treat each element by itself."""

from typing import Any

import ml_dtypes
import numpy as np
from jax import lax

from kernfuzz.backends.jax_truth.arrays import SUB_BYTE, is_constant
from kernfuzz.backends.jax_truth.table import Function, map_each, maps
from kernfuzz_oracles import Format, cast
from kernfuzz_oracles.following.complex_array import as_complex
from kernfuzz_oracles.following.elementwise import STEPS
from kernfuzz_oracles.following.operands import lift_float, nominal, note_widening, settle
from kernfuzz_oracles.following.refusal import unfollowable
from kernfuzz_oracles.following.tracked import Tracked, is_complex, track
from kernfuzz_oracles.primitives.leaves import stop


def _step(name: str) -> Function:
    """A primitive of the graph for which numpy has no function."""
    return lambda x: Tracked(STEPS[name](lift_float(x)))


def _tracked(x: Any) -> Any:
    """A kernel rounds the steps to a constant too, and a later step may make much of that."""
    return track(x) if x.dtype.kind in "fc" else x


def _of_tracked(function: Function) -> Function:
    return lambda first, *rest: function(_tracked(first), *rest)


def _divide(x: Any, y: Any) -> Any:
    # Integers round towards zero.
    return (x - np.fmod(x, y)) // y if x.dtype.kind in "iu" else x / y


def _shift_in_zeros(x: Any, by: Any) -> Any:
    unsigned = np.dtype(f"u{x.dtype.itemsize}")
    return x.astype(unsigned) >> by.astype(unsigned)


def _is_below(x: Any, y: Any) -> Any:
    """In the order of a sort, where NaN comes last."""
    return (x < y) | (np.isnan(y) & ~np.isnan(x))


def detached(x: Any) -> Any:
    if is_complex(x):
        return as_complex(detached(x.real), detached(x.imag))
    return Tracked(stop(x.read())) if isinstance(x, Tracked) and x.read().active else x


_ARITHMETIC: dict[str, Function] = {
    "add": np.add,
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "pow": np.power,
    "square": np.square,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "cbrt": np.cbrt,
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "logistic": _step("expit"),
    "erf": _step("erf"),
    "erfc": _step("erfc"),
    "lgamma": _step("gammaln"),
    "digamma": _step("psi"),
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
}
map_each("arithmetic", {name: _of_tracked(function) for name, function in _ARITHMETIC.items()})
map_each(
    "exact",
    {
        "neg": np.negative,
        "abs": np.absolute,
        "sign": np.sign,
        "floor": np.floor,
        "ceil": np.ceil,
        "max": np.maximum,
        "min": np.minimum,
        "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
        "eq": np.equal,
        "ne": np.not_equal,
        "lt": np.less,
        "le": np.less_equal,
        "gt": np.greater,
        "ge": np.greater_equal,
        "lt_to": _is_below,
        "le_to": lambda x, y: ~_is_below(y, x),
        "is_finite": np.isfinite,
        "and": np.bitwise_and,
        "or": np.bitwise_or,
        "xor": np.bitwise_xor,
        "not": np.invert,
        "shift_left": np.left_shift,
        "shift_right_arithmetic": lambda x, by: x.astype(f"i{x.dtype.itemsize}") >> by.astype(np.int8),
        "shift_right_logical": _shift_in_zeros,
        "population_count": lambda x: np.bitwise_count(settle(x).astype(f"u{x.dtype.itemsize}")),
        "complex": as_complex,
        "real": np.real,
        "imag": np.imag,
        "conj": np.conjugate,
        "stop_gradient": detached,
    },
)


@maps("arithmetic", "integer_pow")
def _integer_pow(x: Any, *, y: int, **_: Any) -> Any:
    return _tracked(x) ** y


@maps("exact", "round")
def _round(x: Any, *, rounding_method: Any, **_: Any) -> Any:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return np.rint(x)
    return np.trunc(x + np.copysign(0.5, x))


@maps("exact", "select_n")
def _select(which: Any, *cases: Any, **_: Any) -> Any:
    if which.dtype.kind == "b":
        return np.where(which, cases[-1], cases[0])
    return np.select([which == index for index in range(1, len(cases))], list(cases[1:]), cases[0])


@maps("exact", "convert_element_type")
def _convert(x: Any, *, new_dtype: Any, **_: Any) -> Any:
    """Only what differs from numpy. Every result is brought to its dtype afterwards."""
    kind = np.dtype(new_dtype).kind
    if is_complex(x) and kind != "c":
        x = x.real
    if np.dtype(new_dtype) in SUB_BYTE:
        limits = ml_dtypes.iinfo(new_dtype)
        if x.dtype.kind == "f":
            return np.clip(np.trunc(x), limits.min, limits.max)
        return (x.astype(np.int64) - limits.min) % 2**limits.bits + limits.min
    if kind in "iu" and x.dtype.kind == "f" and is_constant(x):
        limits = ml_dtypes.iinfo(new_dtype)  # jax saturates, where numpy wraps
        return np.clip(np.nan_to_num(nominal(x)), limits.min, limits.max)
    if kind == "f" and np.dtype(new_dtype).itemsize > 2:
        note_widening(x)
    return x


@maps("exact", "bitcast_convert_type")
def _bitcast(x: Any, *, new_dtype: Any, **_: Any) -> Any:
    wanted = np.dtype(new_dtype)
    if x.dtype.kind not in "iu" or wanted.kind not in "iu":
        raise unfollowable("a view of a float's bits", "To round to a narrower format, use astype.")
    bits = np.array(settle(x), order="C")
    if wanted.itemsize > bits.itemsize:
        return bits.view(wanted)[..., 0]
    return bits[..., None].view(wanted) if wanted.itemsize < bits.itemsize else bits.view(wanted)


@maps("exact", "reduce_precision")
def _reduce_precision(x: Any, *, exponent_bits: int, mantissa_bits: int, **_: Any) -> Any:
    return cast(x, Format(exponent_bits, mantissa_bits))
