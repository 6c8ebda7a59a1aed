"""What every elementwise step shares: its own rounding, and the care that NaN, infinity and overflow need."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .ball import Ball, distance, peak, radius_of, spread_to
from .rules import REACH, Rules

# These make an exact zero of exact zeros, in any format. A sign or a comparison after them is then certain.
_KEEP_ZERO = (np.add, np.subtract, np.multiply, np.divide)


def finish(
    value: Any, radius: Any, function: Callable[..., Any], operands: Sequence[Ball], rules: Rules
) -> Ball:
    """The ball of a step. `radius` is a fresh array that includes a rounding of the value."""
    if function in _KEEP_ZERO and np.count_nonzero(value) < value.size:
        radius += ((value != 0) | (radius > 0)) * rules.tiny
    else:
        radius += rules.tiny
    if not peak(radius) <= rules.calm:
        radius = _mend(value, radius, function, operands, rules)
    return Ball(value, radius)


def corner_spread(function: Callable[..., Any], centre: Any, operands: Sequence[Ball]) -> Any:
    """The radius passed on by a function that is monotonic in each operand within its reach."""
    ends = [
        (ball.value,)
        if ball.radius is None
        else (np.maximum(ball.value - REACH * ball.radius, ball.least), ball.value + REACH * ball.radius)
        for ball in operands
    ]
    if all(ball.radius is None for ball in operands):
        return np.zeros(centre.shape)
    gaps = [distance(function(*corner), centre) for corner in itertools.product(*ends)]
    spread = functools.reduce(np.maximum, gaps)
    for ball in operands:
        if ball.radius is not None and peak(ball.radius) == np.inf:
            spread = np.where(np.isinf(ball.radius), np.inf, spread)
    return spread / REACH


def _mend(
    value: Any, radius: Any, function: Callable[..., Any], operands: Sequence[Ball], rules: Rules
) -> Any:
    """Redo the elements whose formula met NaN, an infinity or the limit."""
    odd = np.asarray(~(abs(value) + REACH * radius <= rules.limit))
    if not odd.any():
        return radius

    def pick(array: Any) -> np.ndarray:
        return np.asarray(spread_to(array, odd.shape))[odd]

    centre = pick(value)
    picked = [
        Ball(pick(ball.value), None if ball.radius is None else pick(radius_of(ball)), least=ball.least)
        for ball in operands
    ]
    finite = np.isfinite(centre)
    from_finite = np.logical_and.reduce([np.isfinite(ball.value) for ball in picked])
    radius, outgrown = np.array(radius), from_finite & ~np.isnan(pick(radius))
    if (finite & outgrown).all():
        radius[odd] = np.inf
        return radius
    mended = corner_spread(function, centre, picked)
    mended += np.where(finite, abs(centre) * rules.unit + rules.tiny, 0.0)
    # Every pole (x / 0, log 0, arctanh 1) has an operand of 0 or ±1. Any other new infinity is an overflow.
    at_pole = np.logical_or.reduce([(ball.value == 0) | (abs(ball.value) == 1) for ball in picked])
    overflowed = np.where(
        finite,
        (abs(centre) + REACH * mended > rules.limit) | outgrown,
        from_finite & np.isinf(centre) & ~at_pole,
    )
    radius[odd] = np.where(overflowed, np.inf, mended)
    return radius


def lowered(bound: float, rules: Rules) -> float:
    """A non-negative lower bound, after the rounding of a step."""
    return max(min(bound, rules.limit) * (1 - 4 * REACH * rules.unit) - rules.tiny, 0.0)
