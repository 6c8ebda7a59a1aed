"""Products in another order. x / s · w is as often x · (w / s), and w / s may leave the range."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..formats import is_float
from .ball import Ball, peak, radius_of, spread_to
from .rules import Rules

# Five factors within this many powers of two of 1 stay inside float32's range in any order.
ORDINARY_EXPONENT = 24


def is_ordinary(things: Iterable[Any]) -> bool:
    """Whether no float among these is large or small enough for the order of a product to matter."""
    return not any(
        (abs(np.frexp(thing.astype(np.float64))[1]) > ORDINARY_EXPONENT).any()
        for thing in things
        if isinstance(thing, np.ndarray) and is_float(thing.dtype)
    )


def extremes_of(size: Any) -> tuple[Any, Any]:
    """How far each factor can raise a partial product, and how far lower it."""
    size = np.where(np.isfinite(size) & (size > 0), size, 1.0)
    return np.maximum(size, 1.0), np.minimum(size, 1.0)


def in_any_order(product: Ball, highest: Any, lowest: Any, rules: Rules) -> Any:
    """The product's radius, if its large factors may meet first and overflow, or its small ones underflow."""
    lost = np.where(np.isinf(product.value), np.inf, highest * rules.tiny)
    radius = radius_of(product) + np.where(lowest < rules.compute.smallest_normal, lost, 0.0)
    return np.where(highest > rules.limit, np.inf, radius)


def _factors(ball: Ball, rules: Rules) -> tuple[Any, Any]:
    if ball.factors is not None:
        return ball.factors
    # A kernel may multiply out (x − mean) · c, so the terms count. The radius still has their size.
    highest, _ = extremes_of(np.maximum(abs(ball.value), radius_of(ball) / rules.unit))
    return highest, extremes_of(abs(ball.value))[1]


def _allow(result: Ball, highest: Any, lowest: Any, rules: Rules) -> None:
    """Integers cannot underflow, but the other factors of an exact zero may overflow."""
    if not (result.exact and peak(highest) <= rules.limit):
        result.radius, result.exact, result.whole = in_any_order(result, highest, lowest, rules), False, None


def regroup(result: Ball, x: Ball, y: Ball, rules: Rules, *, divides: bool = False) -> None:
    """Let a fresh product or quotient be formed from all the factors so far, in any order."""
    left, right = _factors(x, rules), extremes_of(1 / abs(y.value)) if divides else _factors(y, rules)
    highest, lowest = (
        spread_to(one * other, result.value.shape) for one, other in zip(left, right, strict=True)
    )
    # Two factors underflow alike in either order.
    pair = x.factors is None and y.factors is None
    _allow(result, highest, 1.0 if pair else lowest, rules)
    result.factors = (highest, lowest)


def regroup_product(result: Ball, x: Ball, y: Ball, rules: Rules) -> None:
    """The same for a matrix product, each of whose terms has the factors of a row and of a column."""
    (high_x, low_x), (high_y, low_y) = _factors(x, rules), _factors(y, rules)
    highest = high_x @ high_y
    least = low_x.min(-1, keepdims=True, initial=1.0) * low_y.min(-2, keepdims=True, initial=1.0)
    result.factors = (np.maximum(highest, 1.0), spread_to(least, highest.shape))
    if x.factors is not None or y.factors is not None:
        _allow(result, *result.factors, rules)


def regroup_sum(result: Ball, x: Ball, axes: tuple[int, ...], keepdims: bool, rules: Rules) -> None:
    """A sum of products may be taken before the last of its factors, or after the next."""
    highest, lowest = _factors(x, rules)
    result.factors = (
        np.maximum(highest.sum(axes, keepdims=keepdims), 1.0),
        lowest.min(axes, keepdims=keepdims, initial=1.0),
    )
    _allow(result, result.factors[0], 1.0, rules)
