"""The figures of the budget for one precision."""

from __future__ import annotations

import functools

import attrs

from ..formats import FLOAT32, FLOAT64, Format, format_of, is_float, numpy_dtype
from ..precision import Precision, format_in

# An element fails beyond this many radii. That distance is its reach, and every step keeps an honest kernel
# within it: steep functions and comparisons are therefore evaluated a whole reach away.
REACH = 2.0

# The radius of a jump of 1 (a branch, a rounding boundary). Its reach covers the jump, with a fifth to spare
# for later roundings on the other side, and does not cover a second jump.
JUMP = 0.6

# Rearranged, a step may pass through numbers this much larger: a squared difference in Welford's update
# is up to 4 times the squared deviation, and a backward pass scales late what the truth's gradient scales
# early.
HEADROOM = 16.0

# Five factors within this many powers of two of 1 stay inside float32's range in any order.
ORDINARY_EXPONENT = 24


def roundoff(target: Format) -> float:
    """The unit roundoff, doubled for float64, where the truth rounds as much as the kernel."""
    return target.unit_roundoff * (2 if target == FLOAT64 else 1)


def flushes(target: Format) -> bool:
    """Whether hardware may flush the format's subnormals. Narrow exponents are widened first, so are safe."""
    return target.exponent_bits >= FLOAT32.exponent_bits


def underflow(target: Format) -> float:
    """The smallest magnitude that the format is sure to keep."""
    return target.smallest_normal if flushes(target) else target.smallest


def whole_limit(target: Format) -> float:
    """Every integer up to this one is a number of the format."""
    return min(2.0 ** (target.mantissa_bits + 1), target.largest)


@attrs.frozen(eq=False)
class Rules:
    compute: Format
    accumulate: Format
    matmul: Format | None
    compute_declared: bool
    # The format of registers: float32, unless the kernel computes in something wider.
    wide: Format
    # The unit roundoffs of compute, of accumulate and of wide.
    unit: float
    sum_unit: float
    fine: float
    # What underflow may lose in one step, and in one term of a sum.
    tiny: float
    sum_tiny: float
    # The roundoff and range of an output that a backward pass reads back, in the case's dtype at best.
    saved_unit: float
    saved_tiny: float
    saved_largest: float
    # Beyond these, a step or a sum has overflowed.
    limit: float
    sum_limit: float
    # A radius below this proves that its value is finite and far from the limit.
    calm: float
    whole: float
    # Beyond this, a gradient has overflowed on its way.
    gradient_limit: float
    # For gradients: a comparison exactly on its boundary is a kink, and may go either way.
    kinks: bool = False
    # For the check that tied maxima share one gradient: each share is taken to be the truth's.
    even_shares: bool = False
    # For the reruns: a long sum makes its typical error, and not its worst.
    typical: bool = False
    # For an allowance: a backward pass rounds attention's scores in its own way, and not as the forward did.
    rescores: bool = False
    # For an allowance: a variance that the reruns' noise swamps is exact in the kernel.
    exact_variance: bool = False

    @property
    def operand_unit(self) -> float:
        """The unit roundoff of a matrix product's operands where that is coarser than `unit`, and else 0."""
        unit = 0.0 if self.matmul is None else self.matmul.unit_roundoff
        return unit if unit > self.unit else 0.0


@functools.lru_cache(maxsize=256)
def rules_for(dtype: str, precision: Precision | None) -> Rules:
    declared = precision or Precision()
    case_dtype = numpy_dtype(dtype)
    default = format_of(dtype) if is_float(case_dtype) and case_dtype.itemsize > 1 else FLOAT32
    compute = format_in(dtype, declared.compute) or default
    wide = FLOAT64 if compute.mantissa_bits > FLOAT32.mantissa_bits else FLOAT32
    accumulate = format_in(dtype, declared.accumulate) or wide
    limit = min(wide.largest, compute.largest) if flushes(compute) else wide.largest
    return Rules(
        compute=compute,
        accumulate=accumulate,
        matmul=format_in(dtype, declared.matmul),
        compute_declared=format_in(dtype, declared.compute) is not None,
        wide=wide,
        unit=roundoff(compute),
        sum_unit=roundoff(accumulate),
        fine=roundoff(wide),
        tiny=underflow(compute),
        sum_tiny=max(underflow(accumulate), wide.smallest_normal),
        saved_unit=max(roundoff(compute), roundoff(default)),
        saved_tiny=max(underflow(compute), underflow(default)),
        saved_largest=min(compute.largest, default.largest),
        limit=limit,
        sum_limit=min(limit, accumulate.largest),
        calm=limit * min(roundoff(compute), roundoff(wide)) / 4,
        whole=whole_limit(compute),
        gradient_limit=limit,
    )
