"""A ball: an array of values, each with a radius that bounds an honest kernel's error."""

from __future__ import annotations

import functools
import math
from typing import Any

import attrs
import numpy as np

from .rules import REACH

_ZERO = np.float64(0)


@attrs.define(eq=False)
class Ball:
    """Never changed once a rule has returned it, so balls share their arrays freely.

    An infinite radius means that the element is not judged. A NaN or infinite value with a finite radius
    must be matched. An integer or a boolean with a radius is uncertain.
    """

    value: Any
    # The value's shape, never NaN; None for all zero.
    radius: Any = None
    # The steps as written make no error. The radius is then only for kernels that rearrange later steps.
    exact: bool = False
    # A lower bound on every element, in the kernel too: a sum of squares is never negative.
    least: float = -math.inf
    # The kernel holds exactly these values, and they are integers. None until `is_whole` is asked.
    whole: bool | None = None
    # For the result of additions, each element's count of terms, their Σ|x|, and the radius that they
    # brought.
    chain: tuple[Any, Any, Any] | None = None


def peak(array: Any) -> float:
    """The largest element, or NaN if there is one, or 0 if there is none."""
    if not array.ndim:
        return array
    # argmax stops at a NaN too, and on a small array takes a fraction of the time of max.
    largest = array.flat[array.argmax()] if array.size else _ZERO
    return _ZERO if largest < 0 else largest


def finite_part(array: Any) -> Any:
    return np.where(np.isfinite(array), array, 0.0)


def finite_peak(array: Any) -> float:
    return peak(abs(finite_part(array)))


def is_exact(ball: Ball) -> bool:
    return ball.radius is None or ball.exact


def is_whole(ball: Ball) -> bool:
    if ball.whole is None:
        value = ball.value
        ball.whole = bool(
            ball.radius is None
            and (value.size == 0 or float(value.item(0)).is_integer())
            and (np.rint(value) == value).all()
        )
    return ball.whole


def firm_radius(ball: Ball) -> Any:
    """The radius to use where the value is looked at as it is: none for exact integers."""
    return None if ball.exact and ball.whole else ball.radius


def radius_of(ball: Ball) -> Any:
    return np.zeros(ball.value.shape) if ball.radius is None else ball.radius


def magnitude(ball: Ball) -> Any:
    return ball.value if ball.least >= 0 else abs(ball.value)


def spread_to(array: Any, shape: tuple[int, ...]) -> Any:
    return array if array.shape == shape else np.broadcast_to(array, shape)


@functools.lru_cache(maxsize=256)
def spread_axes(shape: tuple[int, ...], full: tuple[int, ...]) -> tuple[int, ...]:
    """The axes along which an array of this shape is repeated when it is broadcast to the full one."""
    padded = (1,) * (len(full) - len(shape)) + shape
    return tuple(axis for axis, size in enumerate(full) if size != padded[axis])


def distance(first: Any, second: Any) -> Any:
    """|first − second|, where like infinities and NaNs are 0 apart and unlike ones infinitely far."""
    gap = abs(first - second)
    if peak(gap) < np.inf:
        return gap
    same = (first == second) | (np.isnan(first) & np.isnan(second))
    return np.where(same, 0.0, np.where(np.isnan(gap), np.inf, gap))


def widen(ball: Ball, extra: Any) -> Ball:
    """The same values with more radius. Where the extra is NaN, the element is not judged."""
    radius = spread_to(np.asarray(extra if ball.radius is None else ball.radius + extra), ball.value.shape)
    if not peak(radius) < np.inf:
        radius = np.where(np.isnan(radius), np.inf, radius)
    return Ball(ball.value, radius, least=ball.least)


def unjudge(ball: Ball, where: Any) -> Ball:
    return widen(ball, np.where(where, np.inf, 0.0)) if np.any(where) else ball


def is_wild(ball: Ball) -> Any:
    """Where the kernel may hold NaN or an infinity."""
    return ~np.isfinite(ball.value if ball.radius is None else ball.value + ball.radius)


def near(ball: Ball, gap: Any) -> Any:
    """Where the gap is within the ball's reach, or NaN."""
    radius = firm_radius(ball)
    return ~(gap > (0.0 if radius is None else REACH * radius))
