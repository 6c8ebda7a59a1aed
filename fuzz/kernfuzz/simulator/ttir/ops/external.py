"""libdevice, and the few lines of inline assembly that only name a function.

Each is computed in float64 and rounded once. A GPU's own may be a few ulps off, and its fast forms more.
"""

import math
import re
import statistics
from collections.abc import Callable

import numpy as np

from kernfuzz.simulator.regions import BITS
from kernfuzz.simulator.ttir.ir import Op
from kernfuzz.simulator.ttir.ops.arithmetic import fused, in_double, lanewise
from kernfuzz.simulator.ttir.ops.numbers import as_tf32, directed, high_product, saturated, unsigned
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


def _leading_zeros(x: np.ndarray) -> np.ndarray:
    smeared = unsigned(x)
    for shift in (1, 2, 4, 8, 16, 32):
        smeared = smeared | smeared >> shift
    return np.bitwise_count(~smeared)


def _reversed_bits(x: np.ndarray) -> np.ndarray:
    bits = np.unpackbits(x.byteswap()[..., None].view(np.uint8), -1)
    return np.packbits(bits, -1, bitorder="little").view(x.dtype)[..., 0]


def _signed_high(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return high_product(unsigned(a), unsigned(b)).view(a.dtype) - b * (a < 0) - a * (b < 0)


_IN_NUMPY = """acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh exp exp2 expm1 fabs floor
    fmod hypot isinf isnan ldexp log log10 log1p log2 pow rint signbit sin sinh sqrt tan tanh trunc"""
# By the name of the form for float64. Float operands arrive in that format.
_OF_FLOATS: dict[str, Function] = {name: getattr(np, name) for name in _IN_NUMPY.split()} | {
    "cospi": lambda x: np.where(x % 1 == 0.5, 0, np.cos(np.pi * (x % 2))),
    "sinpi": lambda x: np.where(x % 1 == 0, 0 * x, np.sin(np.pi * np.fmod(x, 2))),
    "cyl_bessel_i0": np.i0,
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
    "logb": lambda x: np.where(np.isfinite(x) & (x != 0), np.frexp(x)[1] - 1, np.log2(np.abs(x))),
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
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
}
# These take their operands as they are.
_OF_BITS: dict[str, Function] = {
    "abs": np.abs,
    "llabs": np.abs,
    "nextafter": np.nextafter,
    "popc": lambda x: np.bitwise_count(unsigned(x)),
    "clz": _leading_zeros,
    "ffs": lambda x: np.bitwise_count(unsigned(x ^ (x - 1))) * (x != 0),
    "brev": _reversed_bits,
    "mulhi": _signed_high,
    "mul64hi": _signed_high,
    "umulhi": lambda a, b: high_product(unsigned(a), unsigned(b)),
    "umul64hi": lambda a, b: high_product(unsigned(a), unsigned(b)),
}
_CONVERSION = re.compile(r"(float|double|u?int|u?ll)2(float|double|u?int|u?ll)_(r[nzud])")
_DIRECTED = re.compile(r"[fd]?(add|sub|mul|div|rcp|sqrt|rsqrt|fma)f?_(r[nzud])")
_TO_WHOLE = {"rn": np.rint, "rz": np.trunc, "ru": np.ceil, "rd": np.floor}
_INSTRUCTION = re.compile(r"(\w+)\.(?:approx|full)(?:\.ftz)?\.f32 \$0, ?\$1(?:, ?\$2)?;?")
_PTX_NAMES = {"ex2": "exp2", "lg2": "log2"}
_TO_TF32 = re.compile(r"cvt\.rna\.tf32\.f32 \$0, ?\$1;?")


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
    return lambda x: saturated(_TO_WHOLE[mode](x), through).view(dtype)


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


@lanewise("tt.elementwise_inline_asm")
def _assembly(op: Op) -> Function:
    text = " ".join(op.attributes["asm_string"].strip("{} \n\t").split())
    types = {value.type.element for value in (*op.operands, *op.results)}
    if types == {"f32"} and len(op.results) == op.attributes["packed_element"] == 1:
        if _TO_TF32.fullmatch(text):
            return lambda x: as_tf32(unsigned(x) + np.uint32(0x1000) * np.isfinite(x))
        match = _INSTRUCTION.fullmatch(text)
        if match and (function := _OF_FLOATS.get(_PTX_NAMES.get(match[1], match[1]))):
            return _of_floats(function, op.type.dtype)
    raise op.refused(f"the inline assembly {text[:60]!r}")
