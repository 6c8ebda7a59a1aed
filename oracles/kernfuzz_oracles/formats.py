"""Number formats: their names, their limits, and rounding to them."""

from __future__ import annotations

import functools
import math
from typing import Any

import attrs
import ml_dtypes
import numpy as np

from .errors import DeclarationError

FLOAT_DTYPES = ("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
_EXACT_DTYPES = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "bool")
_DTYPES = {name: np.dtype(getattr(ml_dtypes, name, name)) for name in FLOAT_DTYPES + _EXACT_DTYPES}

# Truths are computed in float64, so no format may be wider than that.
MOST_EXPONENT_BITS = 11
MOST_MANTISSA_BITS = 52


def numpy_dtype(name: str) -> np.dtype[Any]:
    """The numpy dtype of a name such as "bfloat16" or "int32"."""
    if not isinstance(name, str) or name not in _DTYPES:
        if isinstance(name, str) and name.startswith("complex"):
            raise DeclarationError(
                f"{name} is no dtype of an input or output: give the real and imaginary parts on a last "
                "axis of 2, and join them inside the truth and the kernel"
            )
        raise DeclarationError(f"unknown dtype {name!r}; the known ones are {', '.join(_DTYPES)}")
    return _DTYPES[name]


@functools.cache
def is_float(dtype: Any) -> bool:
    """Whether a dtype, or its name, is a real floating-point one. Those of ml_dtypes count."""
    if isinstance(dtype, str) and dtype in _DTYPES:
        return dtype in FLOAT_DTYPES
    try:
        resolved = np.dtype(dtype)
    except TypeError:
        return False
    return resolved.kind == "f" or resolved.name.startswith(("float", "bfloat"))


@attrs.frozen
class Format:
    """A binary floating-point format. The mantissa bits are the stored ones: 23 for float32."""

    exponent_bits: int
    mantissa_bits: int
    # Without an infinity the top exponent holds numbers too, as in float8_e4m3fn.
    has_infinity: bool = attrs.field(default=True, kw_only=True)
    # Matrix units may drop the low bits instead of rounding, which doubles the error.
    may_truncate: bool = attrs.field(default=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        for name, least, most in (
            ("exponent_bits", 2, MOST_EXPONENT_BITS),
            ("mantissa_bits", 0, MOST_MANTISSA_BITS),
        ):
            bits = getattr(self, name)
            if type(bits) is not int or not least <= bits <= most:
                raise DeclarationError(f"Format: {name} must be an int from {least} to {most}, not {bits!r}")

    @property
    def name(self) -> str:
        return _NAMES.get(self, f"e{self.exponent_bits}m{self.mantissa_bits}")

    @functools.cached_property
    def unit_roundoff(self) -> float:
        """The largest relative error of one rounding."""
        return 2.0 ** -(self.mantissa_bits + (0 if self.may_truncate else 1))

    @functools.cached_property
    def largest(self) -> float:
        top = 2 ** (self.exponent_bits - 1) - 1
        if self.has_infinity:
            return math.ldexp(2 - 2.0**-self.mantissa_bits, top)
        return math.ldexp(2 - 2.0 ** (1 - self.mantissa_bits), top + 1)

    @functools.cached_property
    def smallest_normal(self) -> float:
        return 2.0 ** (2 - 2 ** (self.exponent_bits - 1))

    @functools.cached_property
    def smallest(self) -> float:
        """The smallest subnormal."""
        return math.ldexp(self.smallest_normal, -self.mantissa_bits)


_FORMATS = {
    "float64": Format(11, 52),
    "float32": Format(8, 23),
    "float16": Format(5, 10),
    "bfloat16": Format(8, 7),
    "float8_e4m3fn": Format(4, 3, has_infinity=False),
    "float8_e5m2": Format(5, 2),
    "tf32": Format(8, 10, may_truncate=True),
}
_NAMES = {known: name for name, known in _FORMATS.items()}
_FORMATS_BY_DTYPE = {_DTYPES[name]: _FORMATS[name] for name in FLOAT_DTYPES}
FLOAT32 = _FORMATS["float32"]
FLOAT64 = _FORMATS["float64"]


def format_of(what: Any) -> Format:
    """The format of a float dtype, of its name, or of "tf32"."""
    found = None
    if isinstance(what, str):
        found = _FORMATS.get(what)
    elif isinstance(what, Format):
        return what
    elif isinstance(what, (np.dtype, type)):
        found = _FORMATS_BY_DTYPE.get(np.dtype(what))
    if found is None:
        raise DeclarationError(
            f"unknown float format {what!r}; give one of {', '.join(_FORMATS)}, "
            "or Format(exponent_bits, mantissa_bits)"
        )
    return found


def spacing(values: np.ndarray, target: Format) -> np.ndarray:
    """The gap between the format's numbers around each float64 value."""
    _, exponent = np.frexp(np.maximum(np.abs(values), target.smallest_normal))
    return np.ldexp(1.0, exponent - 1 - target.mantissa_bits)


def nearest(values: np.ndarray, target: Format) -> np.ndarray:
    """Float64 values rounded to the format's precision, ties to even. Its largest number is not applied."""
    step = spacing(values, target)
    return np.rint(values / step) * step


def round_to(array: Any, dtype_name: str) -> np.ndarray:
    """A new array of the dtype, each element the nearest to the given one.

    Floats overflow to infinity (NaN in float8_e4m3fn). Floats beyond an integer dtype saturate, and NaN is 0.
    """
    dtype = numpy_dtype(dtype_name)
    source = np.asarray(array)
    with np.errstate(all="ignore"):
        if source.dtype == dtype or dtype.kind == "b":
            return source.astype(dtype)
        if dtype.kind in "iu":
            return _round_to_integers(source, dtype) if is_float(source.dtype) else source.astype(dtype)
        if source.dtype.kind not in "biu":
            source = source.astype(np.float64, copy=False)
        if dtype_name in ("float64", "float32", "float16"):
            return source.astype(dtype)
        # ml_dtypes converts through float32, and rounding twice can land on the wrong neighbour.
        return np.asarray(nearest(source.astype(np.float64, copy=False), _FORMATS[dtype_name])).astype(dtype)


def _round_to_integers(source: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    limits = np.iinfo(dtype)
    whole = np.rint(np.nan_to_num(source.astype(np.float64)))
    # The largest 64-bit integers are not float64 numbers, so the top is set after the conversion.
    above = whole >= float(limits.max)
    result = np.where(above, 0, np.maximum(whole, float(limits.min))).astype(dtype)
    result[above] = limits.max
    return result
