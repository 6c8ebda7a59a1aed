"""Value patterns for tensors. A released pattern never changes its output: add a new name instead."""

import functools
import math
from collections.abc import Callable

import numpy as np

from kernfuzz.patterns.stream import Stream
from kernfuzz_oracles import DeclarationError, format_of, is_float, numpy_dtype, round_to

# A pattern makes [rows, columns] of float64 near 1. `bits` is the dtype's mantissa width.
Pattern = Callable[[Stream, int, int, int], np.ndarray]
# No pattern comes near this, so at an ordinary scale none needs clipping to float32's range.
PATTERN_PEAK = 2.0**80


def _normal(stream: Stream, rows: int, columns: int, bits: int = 0) -> np.ndarray:
    return stream.normal(rows * columns).reshape(rows, columns)


def _uniform(stream: Stream, rows: int, columns: int, bits: int) -> np.ndarray:
    return stream.uniform(rows * columns).reshape(rows, columns) * 2 - 1


def _integers(stream: Stream, rows: int, columns: int, bits: int) -> np.ndarray:
    return stream.integers(rows * columns, 16).reshape(rows, columns) - 8.0


def _counts(stream: Stream, rows: int, columns: int, bits: int) -> np.ndarray:
    """Small positive integers: sums are exact, never cancel, and miss any term that is dropped."""
    return stream.integers(rows * columns, 3).reshape(rows, columns) + 1.0


def _offset(stream: Stream, rows: int, columns: int, bits: int) -> np.ndarray:
    offset = 2.0 ** (2 + stream.below(max(min(bits, 23) - 4, 2))) * (1 + stream.below(8) / 8)
    return _normal(stream, rows, columns) + (offset if stream.below(2) else -offset)


def _cancelling(stream: Stream, rows: int, columns: int, bits: int) -> np.ndarray:
    values = _normal(stream, rows, columns)
    half = columns // 2
    if stream.below(2):
        values[:, 1 : 2 * half : 2] = -values[:, 0 : 2 * half : 2]
    else:
        values[:, half : 2 * half] = -values[:, :half]
    return values


def _swing(stream: Stream, rows: int, columns: int, bits: int) -> np.ndarray:
    """Up, then as far down: every partial sum is large, and the whole is small."""
    values = np.abs(_normal(stream, rows, columns))
    lines = values.T if rows > 1 and (columns == 1 or stream.below(3) == 0) else values
    turn = max(lines.shape[1] // 2, 1)
    if lines.shape[1] > turn:
        # Sums in order, as numpy's pairwise ones may round differently on another machine.
        rise, fall = (part.cumsum(axis=1)[:, -1:] for part in (lines[:, :turn], lines[:, turn:]))
        lines[:, turn:] *= -rise / np.maximum(fall, 2**-20)
    return values


def _absorbed(stream: Stream, rows: int, columns: int, bits: int) -> np.ndarray:
    """A first term, and then positive ones so small that a running sum in 16 bits drops a whole tile of them.

    Random roundings of that sum mostly cancel, and these all fall one way. How small is just small enough
    depends on the tile, so each line along the longer side has a size of its own.
    """
    lines, length = sorted((rows, columns))
    digits = min(max(bits, 7), 10) + 1  # those of bfloat16 or float16
    largest = max(length.bit_length() - 4, 0)  # the log of a tile that is an eighth of the line
    steps = digits + largest - (stream.below(6) + np.arange(lines)[:, None]) % min(largest + 1, 6)
    values = 1 - stream.uniform(lines * length).reshape(lines, length) / 4
    kind = stream.below(6)
    if kind == 0:  # for a sum of exponentials
        values[:, :1] += steps * 0.693
    else:
        if kind == 1:  # for a sum of squares
            values, steps = values * np.where(steps % 2, 0.707, 1), steps // 2
        values = np.ldexp(values, (digits - 8 - steps).astype(np.int32))
        values[:, 0] = 2.0 ** (digits - 8)
    values = values[:, ::-1] if stream.below(5) == 0 else values  # a backward pass may start at the end
    return np.ascontiguousarray(values if rows <= columns else values.T)


def _ties(stream: Stream, rows: int, columns: int, bits: int) -> np.ndarray:
    levels = stream.normal(2 + stream.below(3))
    return levels[stream.integers(rows * columns, len(levels))].reshape(rows, columns)


def _outliers(place: int | None) -> Pattern:
    def pattern(stream: Stream, rows: int, columns: int, bits: int) -> np.ndarray:
        values = _normal(stream, rows, columns)
        size = 2.0 ** (4 + stream.below(9)) * (1 if stream.below(4) else -1)
        column = stream.integers(rows, columns) if place is None else place
        values[np.arange(rows), column] = size * (1 + stream.uniform(rows))
        if place is not None and stream.below(3) == 0:  # for kernels that reduce over rows
            values[place] = size * (1 + stream.uniform(columns))
        return values

    return pattern


def _giants(stream: Stream, rows: int, columns: int, bits: int) -> np.ndarray:
    """One row, column or element beyond any finite mask, among ordinary values that keep the budget tight."""
    values = _normal(stream, rows, columns)
    row, column = (stream.below(size) if stream.below(2) else size - 1 for size in (rows, columns))
    values[(np.s_[row, :], np.s_[:, column], np.s_[row, column])[stream.below(3)]] *= 2.0 ** (
        12 + stream.below(32)
    )
    return values


def _ascending(stream: Stream, rows: int, columns: int, bits: int) -> np.ndarray:
    values = _normal(stream, rows, columns) * 2.0 ** stream.below(6)
    return np.sort(values, axis=None if stream.below(2) else -1).reshape(rows, columns)


def _sparse(stream: Stream, rows: int, columns: int, bits: int) -> np.ndarray:
    values = _normal(stream, rows, columns)
    if stream.below(3) == 0:
        return values * (stream.integers(rows, 2) == 0)[:, None]
    return values * (stream.integers(rows * columns, 2 ** (1 + stream.below(5))) == 0).reshape(rows, columns)


def _row_scales(stream: Stream, rows: int, columns: int, bits: int) -> np.ndarray:
    exponents = stream.integers(rows, 21) - 12
    return np.ldexp(_normal(stream, rows, columns), exponents.astype(np.int32)[:, None])


def _mixed_scales(stream: Stream, rows: int, columns: int, bits: int) -> np.ndarray:
    exponents = stream.integers(rows * columns, 25).reshape(rows, columns) - 16
    return np.ldexp(_normal(stream, rows, columns), exponents.astype(np.int32))


# From simplest to least simple, which is the order that shrinking tries, with the weight of each in a draw.
PATTERNS: dict[str, tuple[Pattern, int]] = {
    "zeros": (lambda stream, rows, columns, bits: np.zeros((rows, columns)), 1),
    "ones": (lambda stream, rows, columns, bits: np.ones((rows, columns)), 2),
    "counts": (_counts, 5),
    "integers": (_integers, 8),
    "normal": (_normal, 14),
    "uniform": (_uniform, 4),
    "constant": (lambda stream, rows, columns, bits: np.full((rows, columns), stream.normal(1)[0] * 2), 3),
    "positive": (lambda stream, rows, columns, bits: np.abs(_normal(stream, rows, columns)) + 2**-6, 3),
    "negative": (lambda stream, rows, columns, bits: -np.abs(_normal(stream, rows, columns)) - 2**-6, 4),
    "ties": (_ties, 3),
    "sparse": (_sparse, 3),
    "ascending": (_ascending, 2),
    "descending": (lambda stream, rows, columns, bits: -_ascending(stream, rows, columns, bits), 2),
    "offset": (_offset, 7),
    "cancelling": (_cancelling, 2),
    "swing": (_swing, 3),
    "absorbed": (_absorbed, 1),
    "outlier_first": (_outliers(0), 2),
    "outlier_last": (_outliers(-1), 3),
    "outliers": (_outliers(None), 2),
    "giants": (_giants, 4),
    "row_scales": (_row_scales, 2),
    "mixed_scales": (_mixed_scales, 2),
    "subnormal": (_uniform, 1),
}
SPECIALS: dict[str, tuple[float, ...]] = {
    "none": (),
    "nan": (math.nan,),
    "inf": (math.inf,),
    "-inf": (-math.inf,),
    "mixed": (math.nan, math.inf, -math.inf),
}


@functools.cache
def representable_range(dtype: str, low: float | None, high: float | None) -> tuple[float, float]:
    """The least and greatest finite values of `dtype` from `low` to `high`."""
    if is_float(dtype):
        number_format = format_of(dtype)

        def at_most(bound: float) -> float:
            spacing = max(
                2.0 ** (math.frexp(bound)[1] - 1 - number_format.mantissa_bits), number_format.smallest
            )
            return min(math.floor(bound / spacing) * spacing, number_format.largest)

        least = -number_format.largest if low is None else -at_most(-max(low, -number_format.largest))
        most = number_format.largest if high is None else at_most(min(high, number_format.largest))
    else:
        limits = (0, 1) if dtype == "bool" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
        least = limits[0] if low is None else max(math.ceil(low), limits[0])
        most = limits[1] if high is None else min(math.floor(high), limits[1])
    if least > most:
        raise DeclarationError(f"{dtype} has no value from low={low} to high={high}")
    return least, most


def _fitted(values: np.ndarray, pattern: str, low: float | None, high: float | None) -> np.ndarray:
    """Move a pattern into a declared range, keeping as much of its character as fits."""
    least, most = float(values.min()), float(values.max())
    if low is not None and high is not None:
        if pattern in ("uniform", "subnormal") and 0.5 < max(-least, most) <= 1:
            return low + (values + 1) * (high / 2 - low / 2)
        if (least < low or most > high) and least < most:
            share = (values / 2 - least / 2) / (most / 2 - least / 2)
            moved = low * (1 - share) + high * share
            return np.round(moved) if pattern in ("integers", "counts") and high - low >= 2 else moved
    elif low is not None and least < low:
        return np.where(values < low, max(low, 0) + np.abs(values), values)
    elif high is not None and most > high:
        return np.where(values > high, min(high, 0) - np.abs(values), values)
    return values


def _with_specials(values: np.ndarray, stream: Stream, specials: list[float]) -> None:
    rows, columns = values.shape
    style = stream.below(4)
    if style == 0:  # a whole row, as a full mask gives
        values[stream.below(rows)] = specials[stream.below(len(specials))]
    elif style == 1:  # the start of every row, as a sliding window's mask gives
        values[:, : 1 + stream.below(columns)] = specials[stream.below(len(specials))]
    else:
        for _ in range(1 + stream.below(3)):
            place = (0, values.size - 1, stream.below(values.size))[stream.below(3)]
            values.flat[place] = specials[stream.below(len(specials))]


def make_values(
    shape: tuple[int, ...],
    dtype: str,
    pattern: str,
    seed: int,
    factor: float = 1.0,
    special: str = "none",
    low: float | None = None,
    high: float | None = None,
) -> np.ndarray:
    """A dense array of one pattern times `factor`, within the range and finite but for `special`."""
    if 0 in shape:
        return np.zeros(shape, numpy_dtype(dtype))
    stream, columns = Stream(seed), shape[-1] if shape else 1
    floating = is_float(dtype)
    least, most = representable_range(dtype, low, high)
    bits = format_of(dtype).mantissa_bits if floating else 12
    if not floating and pattern == "uniform" and dtype != "bool":
        words, span = stream.words(math.prod(shape)), int(most) - int(least) + 1
        words = words % np.uint64(span) if span < 2**64 else words
        return (words + np.uint64(int(least) % 2**64)).astype(dtype).reshape(shape)
    with np.errstate(all="ignore"):
        values = PATTERNS[pattern][0](stream, math.prod(shape) // columns, columns, bits)
        if dtype == "bool":
            return np.clip(values > 0, least, most).astype(bool).reshape(shape)
        if pattern == "subnormal" and floating:
            factor = format_of(dtype).smallest_normal
        if factor != 1:
            values *= factor
            if abs(factor) * PATTERN_PEAK > 1.7e308:
                values = values.clip(-1.7e308, 1.7e308)
        if not floating:
            low, high = (0 if low is None and least == 0 else low), high
        if low is not None or high is not None:
            values = _fitted(values, pattern, low, high)
        if not floating:
            # float64 cannot hold the ends of a 64-bit range, so they are clipped again as integers.
            rounded = np.clip(np.round(values), max(least, -(2**62)), min(most, 2**62)).astype(dtype)
            return np.clip(rounded, np.array(least, dtype), np.array(most, dtype)).reshape(shape)
        if low is not None or high is not None or abs(factor) * PATTERN_PEAK > most:
            values.clip(least, most, out=values)
        specials = [
            value
            for value in SPECIALS[special]
            if not (value == math.inf and high is not None) and not (value == -math.inf and low is not None)
        ]
        if specials:
            _with_specials(values, stream, specials)
    return round_to(values.reshape(shape), dtype)
