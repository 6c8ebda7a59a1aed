"""erf in numpy alone, to float64 accuracy: a Taylor series around the nearest point of a table."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

# With points this close, the first term left out is below 1e-17.
POINTS_PER_UNIT = 256
DEGREE = 6
# Beyond this, erf is 1 in float64.
SATURATION = 6


@functools.cache
def _coefficients() -> list[np.ndarray]:
    points = np.arange(SATURATION * POINTS_PER_UNIT + 1) / POINTS_PER_UNIT
    slope = 2 / math.sqrt(math.pi) * np.exp(-points * points)
    rows = [np.array([math.erf(point) for point in points])]
    # The (n + 1)th derivative is (−1)ⁿ · Hₙ · slope, with H the Hermite polynomials.
    earlier, hermite = np.zeros_like(points), np.ones_like(points)
    for order in range(DEGREE):
        rows.append((-1) ** order * hermite * slope / math.factorial(order + 1))
        earlier, hermite = hermite, 2 * points * hermite - 2 * order * earlier
    return rows


def erf(values: Any) -> Any:
    size = np.minimum(np.abs(values), SATURATION)
    index = np.rint(np.fmax(size, 0) * POINTS_PER_UNIT).astype(np.intp)
    offset = size - index / POINTS_PER_UNIT
    *lower, highest = _coefficients()
    total = highest.take(index)
    for row in reversed(lower):
        total *= offset
        total += row.take(index)
    return np.copysign(total, values)
