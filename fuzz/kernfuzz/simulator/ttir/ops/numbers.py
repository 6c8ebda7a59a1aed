"""Conversions and readings of bits that several ops share."""

import ml_dtypes
import numpy as np

from kernfuzz.simulator.regions import BITS


def unsigned(array: np.ndarray) -> np.ndarray:
    return array.view(BITS[array.itemsize])


def signed(array: np.ndarray) -> np.ndarray:
    """A true bit is -1."""
    return -array.view(np.int8) if array.dtype.kind == "b" else array


def wrapped(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The low bits of integers."""
    return (array & 1).astype(bool) if dtype.kind == "b" else array.astype(dtype, copy=False)


def widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.itemsize < 4 else array


def nearest(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """To a float format. NVIDIA's conversions to fp8 stop at the largest finite value."""
    if dtype.itemsize == 1:
        largest = float(ml_dtypes.finfo(dtype).max)
        array = np.clip(widened(array), -largest, largest)
    return array.astype(dtype, copy=False)


def directed(array: np.ndarray, dtype: np.dtype, mode: str) -> np.ndarray:
    """Rounded as PTX's suffix says: rn to nearest, rz towards zero, ru up and rd down."""
    result = nearest(array, dtype)
    if mode == "rn":
        return result
    exact, got = array.astype(np.longdouble if array.itemsize > 4 else float), result.astype(float)
    shrink = np.abs(got) > np.abs(exact)
    grow = np.abs(got) < np.abs(exact)
    away = {"rz": False, "ru": exact > 0, "rd": exact < 0}[mode]
    # Floats of one sign are in the order of their bits.
    bits = unsigned(result)
    return (bits + (grow & away) - (shrink & ~np.array(away))).astype(bits.dtype).view(dtype)


def saturated(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """From floats to integers, towards zero. As on NVIDIA's GPUs, it stops at the ends, and NaN is 0."""
    limits, wide = np.iinfo(dtype), np.trunc(array.astype(float))
    above = wide >= float(limits.max)
    inside = np.where(above | np.isnan(wide), 0, np.maximum(wide, limits.min)).astype(dtype)
    return np.where(above, dtype.type(limits.max), inside)


def high_product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The upper half of the product of two unsigned integers."""
    if left.itemsize < 8:
        return (np.multiply(left, right, dtype=np.uint64) >> 8 * left.itemsize).astype(left.dtype)
    (a, b), (c, d) = ((each >> 32, each & 0xFFFFFFFF) for each in (left, right))
    middle = a * d + (b * d >> 32)
    return a * c + (middle >> 32) + ((middle & 0xFFFFFFFF) + b * c >> 32)


def as_tf32(array: np.ndarray) -> np.ndarray:
    """Tensor cores ignore the 13 low bits of a float32."""
    return (array.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
