"""Overflows that are no fault of a kernel, though no step of its truth has them."""

import functools
import math
from collections.abc import Iterable, Mapping

import attrs
import numpy as np

from kernfuzz_oracles import Expected, format_of, is_float

# A kernel's own steps, such as the difference in a lerp or a rescaled state, may be this much larger.
HEADROOM = 16


def beyond_float16(out: Expected) -> bool:
    """Whether an element is finite in truth, and infinite once it is stored in float16."""
    size = abs(out.value) if is_float(out.value.dtype) else np.zeros(0)
    return bool(((size > format_of("float16").largest) & np.isfinite(size)).any())


def unjudged(expected: Expected) -> Expected:
    everywhere = np.ones(expected.value.shape, bool)
    return Expected(expected.value, np.where(everywhere, np.inf, 0.0), everywhere)


def _is_extreme(arrays: Iterable[np.ndarray], dtype: str) -> bool:
    """Whether a sum of products of the arrays' elements could leave the range of the kernel's registers."""
    floats = [abs(array.astype(np.float64)) for array in arrays if is_float(array.dtype)]
    product = math.prod(float(np.max(size, initial=1, where=np.isfinite(size))) for size in floats)
    longest = max((length for size in floats for length in size.shape), default=1)
    return (
        product * max(longest, HEADROOM) > format_of("float64" if dtype == "float64" else "float32").largest
    )


def _may_overflow(expected: Expected, drawn: list[np.ndarray], dtype: str) -> np.ndarray:
    if _is_extreme(drawn, dtype):
        return np.ones(expected.value.shape, bool)
    return expected.may_overflow() if expected.may_overflow else np.zeros(expected.value.shape, bool)


def at_the_range_end(
    results: Mapping[str, Expected], drawn: list[np.ndarray], dtype: str
) -> dict[str, Expected]:
    """Each way to arrange a formula overflows somewhere else. What is finite must still be right.

    A result with no radius is only moved, or exact, so nothing on its way can overflow.
    """
    return {
        name: out
        if out.radius is None
        else attrs.evolve(out, may_overflow=functools.partial(_may_overflow, out, drawn, dtype))
        for name, out in results.items()
    }
