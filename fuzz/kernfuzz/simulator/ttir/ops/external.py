"""The functions of libdevice.

Each is computed in float64 and rounded once. A GPU's own may be a few ulps off, and its fast forms more.
"""

import ctypes
import ctypes.util
import functools
import math
import re
import statistics
from collections.abc import Callable

import numpy as np

from kernfuzz.simulator.numbers import (
    TO_WHOLE,
    directed,
    high_product,
    leading_zeros,
    permuted_bytes,
    reversed_bits,
    saturated,
    signed_high_product,
    sticky_sum,
    unsigned,
)
from kernfuzz.simulator.regions import BITS
from kernfuzz.simulator.ttir.ir import Op
from kernfuzz.simulator.ttir.ops.arithmetic import fused, in_double, lanewise
from kernfuzz.simulator.ttir.ops.table import Function


def _total(function: Callable[[float], float], otherwise: Callable[[float], float]) -> Function:
    """Python raises where C gives an infinity or NaN."""

    def value(x: float) -> float:
        try:
            return function(x)
        except (ValueError, OverflowError):
            return otherwise(x)

    return in_double(value)


_quantile = _total(statistics.NormalDist().inv_cdf, lambda p: {0: -math.inf, 1: math.inf}.get(p, math.nan))  # type: ignore[call-overload]
_erf, _erfc = in_double(math.erf), in_double(math.erfc)


def _inverse_erf(x: np.ndarray) -> np.ndarray:
    """Near zero, 1 - x has lost the digits that the series keeps."""
    series = math.sqrt(math.pi) / 2 * x * (1 + math.pi / 12 * x**2)
    return np.where(np.abs(x) < 1e-4, series, np.copysign(_quantile((1 - np.abs(x)) / 2), x) / math.sqrt(2))


def _half_away(x: np.ndarray) -> np.ndarray:
    whole = np.trunc(x)
    return whole + np.copysign(np.abs(x - whole) >= 0.5, x)


def _norm(*parts: np.ndarray) -> np.ndarray:
    return np.hypot.reduce(np.broadcast_arrays(*parts))


def _scaled_erfc(x: np.ndarray) -> np.ndarray:
    """Before erfc underflows, its asymptotic series has become exact."""
    series = sum(math.prod(range(1, 2 * n, 2)) / (-2 * x**2) ** n for n in range(9))
    return np.where(x > 25, series / x / math.sqrt(math.pi), np.exp(x**2) * _erfc(x))


@functools.cache
def _of_c(name: str) -> Function:
    """A function of an int and a double in C's own library."""
    function = ctypes.CDLL(ctypes.util.find_library("m"))[name]
    function.argtypes, function.restype = [ctypes.c_int, ctypes.c_double], ctypes.c_double
    return np.frompyfunc(function, 2, 1)


def _bessel(name: str, order: np.ndarray | int, x: np.ndarray) -> np.ndarray:
    """libdevice has no negative orders."""
    return np.where(order < 0, np.nan, _of_c(name)(order, x).astype(float))


def _bessel_i1(x: np.ndarray) -> np.ndarray:
    """Its series, whose terms have one sign. It overflows before 720."""
    term = total = x / 2
    for n in range(1, 30 + int(np.fmin(np.abs(x), 720).max())):
        term = term * (x**2 / (4 * n * (n + 1)))
        total = total + term
    return total


def _exponent(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x) & (x != 0), np.frexp(x)[1] - 1, np.log2(np.abs(x)))


def _wide(x: np.ndarray, bits: int = 32, sign: bool = True) -> np.ndarray:
    """The low bits of a word, in 64."""
    top = x.astype(np.int64) << 64 - bits
    return top >> 64 - bits if sign else (unsigned(top) >> 64 - bits).view(np.int64)


_IN_NUMPY = """acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh exp exp2 expm1 fabs floor
    fmod hypot isinf isnan ldexp log log10 log1p log2 pow rint signbit sin sinh sqrt tan tanh trunc"""
# By the name of the form for float64. Float operands arrive in that format.
_OF_FLOATS: dict[str, Function] = {name: getattr(np, name) for name in _IN_NUMPY.split()} | {
    "cospi": lambda x: np.where(x % 1 == 0.5, 0, np.cos(np.pi * (x % 2))),
    "sinpi": lambda x: np.where(x % 1 == 0, 0 * x, np.sin(np.pi * np.fmod(x, 2))),
    "cyl_bessel_i0": np.i0,
    "cyl_bessel_i1": _bessel_i1,
    **{f"{kind}n": functools.partial(_bessel, f"{kind}n") for kind in "jy"},
    **{f"{kind}{n}": functools.partial(_bessel, f"{kind}n", n) for kind in "jy" for n in (0, 1)},
    "erf": _erf,
    "erfc": _erfc,
    "erfinv": _inverse_erf,
    "erfcinv": lambda x: -_quantile(x / 2) / math.sqrt(2),
    "normcdf": lambda x: _erfc(-x / math.sqrt(2)) / 2,
    "normcdfinv": _quantile,
    "exp10": lambda x: 10.0**x,
    "fdim": lambda a, b: np.maximum(a - b, 0),
    "fdivide": np.divide,
    "finite": np.isfinite,
    "isfinite": np.isfinite,
    "fma": fused,
    "lgamma": _total(math.lgamma, lambda x: math.inf),
    "tgamma": _total(math.gamma, lambda x: math.copysign(math.inf, x) if x >= 0 else math.nan),
    "logb": _exponent,
    "ilogb": lambda x: np.where(np.isnan(x), -np.inf, _exponent(x)),
    "erfcx": _scaled_erfc,
    "nearbyint": np.rint,
    "round": _half_away,
    "llrint": np.rint,
    "llround": _half_away,
    "norm3d": _norm,
    "norm4d": _norm,
    "rnorm3d": lambda *parts: 1 / _norm(*parts),
    "rnorm4d": lambda *parts: 1 / _norm(*parts),
    "rhypot": lambda *parts: 1 / _norm(*parts),
    "powi": np.power,
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "rcp": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "remainder": lambda a, b: np.where(np.isinf(b) & np.isfinite(a), a, a - b * np.rint(a / b)),
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "scalbn": np.ldexp,
    "add": sticky_sum,
    "sub": lambda a, b: sticky_sum(a, -b),
    "mul": np.multiply,
    "div": np.divide,
}
# These take their operands as they are.
_OF_BITS: dict[str, Function] = {
    "abs": np.abs,
    "llabs": np.abs,
    "nextafter": np.nextafter,
    "popc": lambda x: np.bitwise_count(unsigned(x)),
    "clz": leading_zeros,
    "ffs": lambda x: np.bitwise_count(unsigned(x ^ (x - 1))) * (x != 0),
    "brev": reversed_bits,
    "mulhi": signed_high_product,
    "mul64hi": signed_high_product,
    "umulhi": lambda a, b: high_product(unsigned(a), unsigned(b)),
    "umul64hi": lambda a, b: high_product(unsigned(a), unsigned(b)),
    "mul24": lambda a, b: _wide(a, 24) * _wide(b, 24),
    "umul24": lambda a, b: _wide(a, 24, False) * _wide(b, 24, False),
    "hadd": lambda a, b: _wide(a) + _wide(b) >> 1,
    "rhadd": lambda a, b: _wide(a) + _wide(b) + 1 >> 1,
    "uhadd": lambda a, b: _wide(a, sign=False) + _wide(b, sign=False) >> 1,
    "urhadd": lambda a, b: _wide(a, sign=False) + _wide(b, sign=False) + 1 >> 1,
    "sad": lambda a, b, c: np.abs(_wide(a) - _wide(b)) + c,
    "usad": lambda a, b, c: np.abs(_wide(a, sign=False) - _wide(b, sign=False)) + c,
    "byte_perm": lambda a, b, which: permuted_bytes(*(x.astype(np.uint64) for x in (a, b, which & 0x7777))),
    "double2hiint": lambda x: x.view(np.int64) >> 32,
    "double2loint": lambda x: x.view(np.int64),
    "hiloint2double": lambda high, low: (_wide(high) << 32 | _wide(low, sign=False)).view(float),
}
_CONVERSION = re.compile(r"(float|double|u?int|u?ll)2(float|double|u?int|u?ll)_(r[nzud])")
_DIRECTED = re.compile(r"[fd]?(add|sub|mul|div|rcp|sqrt|rsqrt|fma)f?_(r[nzud])")


def _named(table: dict[str, Function], name: str) -> Function | None:
    """A suffix names the operands' type."""
    return next(filter(None, (table.get(name.removesuffix(suffix)) for suffix in ("", "f", "d", "ll"))), None)


def _of_floats(function: Function, dtype: np.dtype, mode: str = "rn") -> Function:
    wide = float if mode == "rn" else np.longdouble

    def compute(*operands: np.ndarray) -> np.ndarray:
        result = function(*(x if x.dtype.kind == "i" else x.astype(wide) for x in operands))
        return saturated(result, dtype) if dtype.kind == "i" else directed(result, dtype, mode)

    return compute


def _converting(source: str, target: str, mode: str, dtype: np.dtype) -> Function:
    if dtype.kind == "f":
        return lambda x: directed((unsigned(x) if source[0] == "u" else x).astype(np.longdouble), dtype, mode)
    through = BITS[dtype.itemsize] if target[0] == "u" else dtype
    return lambda x: saturated(TO_WHOLE[mode](x), through).view(dtype)


@lanewise("tt.extern_elementwise")
def _libdevice(op: Op) -> Function:
    symbol, dtype = op.attributes["symbol"], op.type.dtype
    name = symbol.removeprefix("__nv_").removeprefix("fast_") if symbol.startswith("__nv_") else ""
    if "_as_" in name:
        return lambda x: x.view(dtype)
    if match := _CONVERSION.fullmatch(name):
        return _converting(match[1], match[2], match[3], dtype)
    if match := _DIRECTED.fullmatch(name):
        return _of_floats(_OF_FLOATS[match[1]], dtype, match[2])
    if of_bits := _named(_OF_BITS, name):
        return lambda *operands: of_bits(*operands).astype(dtype)
    if function := _named(_OF_FLOATS, name):
        return _of_floats(function, dtype)
    raise op.refused(f"the external function {symbol}")
