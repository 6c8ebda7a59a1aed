"""Products in another order. x / s · w is as often x · (w / s), and w / s may leave the range."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..formats import is_float
from .ball import Ball, radius_of, spread_to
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


def regroup(result: Ball, x: Ball, y: Ball, rules: Rules, *, divides: bool = False) -> None:
    """Let a fresh product or quotient be formed from all the factors so far, in any order."""
    left, right = _factors(x, rules), extremes_of(1 / abs(y.value)) if divides else _factors(y, rules)
    highest, lowest = (
        spread_to(one * other, result.value.shape) for one, other in zip(left, right, strict=True)
    )
    if not result.exact:
        # Two factors underflow alike in either order.
        pair = x.factors is None and y.factors is None
        result.radius = in_any_order(result, highest, 1.0 if pair else lowest, rules)
    result.factors = (highest, lowest)
