"""Steps that choose: comparisons, where, maximum, and functions that jump."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..formats import Format, nearest
from .arithmetic import multiply, negative
from .ball import (
    Ball,
    Kind,
    Terms,
    distance,
    firm_radius,
    is_exact,
    is_whole,
    near,
    peak,
    radius_of,
    record,
    spread_to,
    unjudge,
    widen,
)
from .rounding import corner_spread
from .rules import JUMP, REACH, current, flushes


def decision(value: Any, uncertain: Any) -> Ball:
    """Booleans, of which a kernel may see the uncertain ones either way."""
    return Ball(value, spread_to(uncertain * JUMP, value.shape) if uncertain.any() else None)


def weight(chosen: Any, uncertain: Any) -> Ball:
    """The share of a gradient that a branch gets: 1 or 0, and at a kink anything between."""
    if not uncertain.any():
        return Ball(chosen.astype(np.float64), least=0.0, kind=Kind.MASK)
    value = np.where(uncertain, 0.5, chosen)
    return Ball(value, spread_to(uncertain * (JUMP / 2), value.shape), least=0.0)


def _joint_reach(x: Ball, y: Ball) -> Any:
    radii = [radius for radius in (firm_radius(x), firm_radius(y)) if radius is not None]
    return REACH * sum(radii) if radii else None


def compare(function: np.ufunc, x: Ball, y: Ball) -> Ball:
    value = function(x.value, y.value)
    reach = _joint_reach(x, y)
    uncertain = np.False_
    if reach is not None:
        uncertain = np.isinf(reach)
        if x is not y:
            uncertain = uncertain | ((abs(x.value - y.value) <= reach) & (reach > 0))
    if (x.node is not None or y.node is not None) and function not in (np.equal, np.not_equal):
        # On the boundary itself either branch's derivative is a subgradient.
        uncertain = uncertain | ((x.value == y.value) & np.isfinite(x.value))
    return decision(value, uncertain)


def classify(function: np.ufunc, x: Ball) -> Ball:
    """isnan, isinf and isfinite."""
    value = function(x.value)
    if x.radius is None:
        return Ball(value)
    uncertain = np.isinf(x.radius)
    if function is not np.isnan:
        beyond = abs(x.value) + REACH * x.radius > current().rules.compute.largest
        uncertain = uncertain | (beyond & np.isfinite(x.value))
    return decision(value, uncertain)


def truthiness(x: Ball) -> Ball:
    if x.value.dtype.kind == "b":
        return x
    radius = firm_radius(x)
    if radius is None:
        return Ball(x.value != 0)
    return decision(x.value != 0, np.isinf(radius) | ((abs(x.value) <= REACH * radius) & (radius > 0)))


def logical(function: Callable[..., Any], *operands: Ball) -> Ball:
    """A function of booleans is uncertain where flipping the uncertain ones can change it."""
    flags = [truthiness(ball) for ball in operands]
    value = function(*(flag.value for flag in flags))
    ends = [(flag.value & (radius_of(flag) == 0), flag.value | (radius_of(flag) > 0)) for flag in flags]
    uncertain = np.zeros(value.shape, bool)
    for first in ends[0]:
        for rest in [(end,) for end in ends[1]] if len(ends) > 1 else [()]:
            uncertain = uncertain | (function(first, *rest) != value)
    return decision(value, uncertain)


def where(condition: Ball, x: Ball, y: Ball) -> Ball:
    chosen = condition.value
    value = np.where(chosen, x.value, y.value)
    result = Ball(value, exact=is_exact(x) and is_exact(y), least=min(x.least, y.least))
    first, second = (0.0 if ball.radius is None else ball.radius for ball in (x, y))
    if x.radius is not None or y.radius is not None:
        result.radius = spread_to(np.where(chosen, first, second), value.shape)
    uncertain = np.False_
    if condition.radius is not None:
        uncertain = condition.radius > 0
        gap = distance(np.asarray(x.value, np.float64), np.asarray(y.value, np.float64))
        either = np.where(uncertain, JUMP * gap + np.where(chosen, second, first), 0.0)
        result.radius, result.exact = np.maximum(radius_of(result), either), False
    for branch, other in ((x, y), (y, x)):
        if not other.constant:
            continue
        taken = chosen if branch is x else ~chosen
        if branch.kind in (Kind.EXP, Kind.SOFTMAX, Kind.SUM_OF_EXP):
            result.kind = branch.kind
        if branch.kind is Kind.MAXIMUM:  # the guard against a row that is all masked
            result.kind, result.source = branch.kind, branch.source
        if branch.expanded is not None:
            mass = np.where(taken, branch.expanded.mass, 0.0)
            result.expanded = Terms(spread_to(mass, value.shape), branch.expanded.length)
        if branch.factors is not None:
            highest, lowest = (np.where(taken, f, 1.0) for f in branch.factors)
            result.factors = (spread_to(highest, value.shape), spread_to(lowest, value.shape))
        if current().rules.regrouped and branch.radius is not None:
            # A mask of −inf is as often added, which gives NaN where the masked score has overflowed.
            result = unjudge(result, np.isinf(branch.radius) & (other.value == -np.inf))
    return record(
        result,
        (x, lambda grad: multiply(grad, weight(chosen, uncertain))),
        (y, lambda grad: multiply(grad, weight(~chosen, uncertain))),
    )


def contender_radius(ball: Ball, winner: Any) -> Any:
    """How far each candidate for a maximum or minimum may push it. Negative when it is out of reach."""
    radius = ball.radius - abs(winner - ball.value) / REACH
    if not peak(radius) < np.inf:
        lead = distance(winner, ball.value)
        radius = np.where(np.isinf(ball.radius), np.inf, ball.radius - lead / REACH)
    return radius


def extreme(function: np.ufunc, x: Ball, y: Ball) -> Ball:
    """maximum, minimum, fmax and fmin, none of which rounds."""
    value = function(x.value, y.value)
    result = Ball(value, exact=is_exact(x) and is_exact(y))
    result.least = max(x.least, y.least) if function is np.maximum else min(x.least, y.least)
    if any(one.kind is Kind.ROUNDED and is_whole(other) for one, other in ((x, y), (y, x))):
        result.kind = Kind.ROUNDED
    for ball in (x, y):
        if ball.radius is not None:
            so_far = 0.0 if result.radius is None else result.radius
            result.radius = np.maximum(contender_radius(ball, value), so_far)

    def pull(grad: Ball, operand: Ball) -> Ball:
        reach = _joint_reach(x, y)
        tied = ~(abs(x.value - y.value) > (0.0 if reach is None else reach))
        pulled = multiply(grad, weight(operand.value == value, tied))
        return unjudge(pulled, np.isnan(x.value) | np.isnan(y.value))

    return record(result, (x, lambda grad: pull(grad, x)), (y, lambda grad: pull(grad, y)))


def absolute(x: Ball) -> Ball:
    result = Ball(abs(x.value), x.radius, x.exact, least=max(x.least, 0.0), whole=x.whole)

    def pull(grad: Ball) -> Ball:
        kink = near(x, result.value)
        signed = Ball(np.where(kink, 0.0, np.sign(x.value)) * grad.value, grad.radius, grad.exact)
        if kink.any():
            signed = widen(signed, np.where(kink, JUMP * abs(grad.value), 0.0))
        return unjudge(signed, np.isnan(x.value))

    return record(result, (x, pull))


def copysign(x: Ball, y: Ball) -> Ball:
    size = absolute(x)
    return where(signbit(y), negative(size), size)


def signbit(x: Ball) -> Ball:
    if x.radius is None:
        return Ball(np.signbit(x.value))
    return decision(np.signbit(x.value), ~(abs(x.value) > REACH * x.radius))


def staircase(function: Callable[[Any], Any], x: Ball) -> Ball:
    """floor, rint, sign and the like: exact, unless a jump is within reach. Their gradient is zero."""
    value = function(x.value)
    result = Ball(value, least=0.0 if x.least >= 0 else -np.inf)
    if function in (np.floor, np.ceil, np.rint, np.trunc):
        result.kind = Kind.ROUNDED
    if firm_radius(x) is not None:
        radius = corner_spread(function, value, (x,)) * (REACH * JUMP)
        result.radius = radius if radius.any() else None
    # Autograd passes the zero on, and it becomes NaN where an earlier derivative is infinite.
    return record(result, (x, lambda grad: Ball(np.zeros(value.shape))))


def round_exactly(values: Any, target: Format) -> Any:
    """Values rounded to a format, overflowing as it does: to infinity, or to NaN if it has none."""
    rounded = nearest(values, target)
    beyond = np.copysign(np.inf, rounded) if target.has_infinity else np.nan
    return np.where(abs(rounded) > target.largest, beyond, rounded)


def cast_values(values: Any, target: Format) -> Any:
    """The same, except that a format with no infinity saturates."""
    if target.has_infinity:
        return round_exactly(values, target)
    return np.clip(nearest(values, target), -target.largest, target.largest)


def cast(x: Ball, target: Format) -> Ball:
    """A rounding that the op means. The gradient passes straight through, as it does in the frameworks."""
    result = staircase(lambda values: cast_values(values, target), x)
    if not target.has_infinity:
        # Some casts saturate and some give NaN.
        result = unjudge(result, abs(nearest(x.value, target)) > target.largest)
    if flushes(target):
        subnormal = np.where(abs(result.value) < target.smallest_normal, abs(result.value), 0.0)
        result = widen(result, subnormal) if subnormal.any() else result
    return record(result, (x, lambda grad: may_round(grad, target)))


def may_round(x: Ball, target: Format) -> Ball:
    """A rounding that a kernel may make, or leave out."""
    if is_exact(x) and (round_exactly(x.value, target) == x.value).all():
        return x
    size = np.where(np.isfinite(x.value), abs(x.value), 0.0)
    floor = target.smallest_normal if flushes(target) else target.smallest
    rounded = widen(x, size * target.unit_roundoff + floor)
    rounded.least = min(x.least, 0.0)
    return unjudge(rounded, size + REACH * rounded.radius > target.largest)
