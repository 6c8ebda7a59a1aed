"""Conversions and readings of bits that several ops share."""

from typing import Any

import ml_dtypes
import numpy as np

from kernfuzz.simulator.regions import BITS

TO_WHOLE = {"rn": np.rint, "rz": np.trunc, "ru": np.ceil, "rd": np.floor}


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


def leading_zeros(x: np.ndarray) -> np.ndarray:
    smeared = unsigned(x)
    for shift in (1, 2, 4, 8, 16, 32):
        smeared = smeared | smeared >> shift
    return np.bitwise_count(~smeared)


def reversed_bits(x: np.ndarray) -> np.ndarray:
    bits = np.unpackbits(x.byteswap()[..., None].view(np.uint8), -1)
    return np.packbits(bits, -1, bitorder="little").view(x.dtype)[..., 0]


def signed_high_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return high_product(unsigned(a), unsigned(b)).view(a.dtype) - b * (a < 0) - a * (b < 0)


def permuted_bytes(low: np.ndarray, high: np.ndarray, which: np.ndarray) -> np.ndarray:
    """Each of four nibbles picks a byte of two words, or by its top bit that byte's sign. In uint64."""
    both, result = high << 32 | low & 0xFFFFFFFF, np.zeros(1, np.uint64)
    for place in range(4):
        nibble = which >> 4 * place
        byte = both >> 8 * (nibble & 7) & 255
        result = result | np.where(nibble & 8, (byte >> 7) * 255, byte) << 8 * place
    return result


def sticky_sum(a: np.ndarray, b: np.ndarray, narrower: Any = float) -> np.ndarray:
    """A term too small to show still moves the sum, so that directed rounding to a narrower type sees it."""
    total = a + b
    if total.dtype == narrower:
        return np.asarray(total)
    lost = (a - (total - (total - a))) + (b - (total - a))
    hidden = (np.abs(lost) > 0) & (total.astype(narrower) == total)
    return np.where(hidden, np.nextafter(total, np.copysign(np.inf, lost)), total)


def as_tf32(array: np.ndarray) -> np.ndarray:
    """Tensor cores ignore the 13 low bits of a float32."""
    return (array.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
