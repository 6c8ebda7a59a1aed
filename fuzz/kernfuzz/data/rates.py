"""Failure rates, and how many runs it takes to trust a pass."""

import math

CONFIDENCE = 0.99
_Z_95 = 1.96


def interval(failures: int, runs: int) -> tuple[float, float]:
    """Wilson's 95% interval, which holds near 0 and 1 too."""
    if runs == 0:
        return 0.0, 1.0
    square = _Z_95**2
    centre = (failures + square / 2) / (runs + square)
    half = _Z_95 * math.sqrt(failures * (runs - failures) / runs + square / 4) / (runs + square)
    return max(centre - half, 0.0), min(centre + half, 1.0)


def runs_to_see(rate: float, confidence: float = CONFIDENCE) -> int:
    """How many runs show a failure of this rate at least once."""
    return 1 if rate >= 1 else math.ceil(math.log1p(-confidence) / math.log1p(-max(rate, 1e-9)))


def chance_to_see(rate: float, runs: int) -> float:
    return 1 - (1 - rate) ** runs
