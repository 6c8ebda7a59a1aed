"""Adding, multiplying and dividing."""

from __future__ import annotations

from typing import Any

import numpy as np

from . import nesting, shifting
from .ball import (
    Ball,
    Kind,
    Terms,
    finite_peak,
    is_whole,
    is_wild,
    magnitude,
    number,
    peak,
    radius_of,
    record,
    spread_to,
    unjudge,
    weight_error,
    widen,
)
from .regrouping import regroup
from .rounding import finish, lowered
from .rules import HEADROOM, REACH, Rules, current, whole_limit

# A few additions in a row (a bias, a residual, a small stencil) are steps, each of which a kernel may round
# to compute. Any more are a sum, and are held to accumulate.
SHORT_CHAIN = 16

# Integers sum exactly, but a kernel may scale them first, or keep a running mean. When something other than
# an integer is made of their sum, it carries the error of any sum, up to the larger of this many roundings
# of Σ|x| and this share of a unit. So one dropped term still shows in a long mean.
WHOLE_SUM_ROUNDINGS, WHOLE_SUM_SHARE = 16, 0.25

# A GPU's fast division and square root are good to about this many more roundings in its registers.
APPROXIMATE_ROUNDINGS = 2

# tanh, erf and their kin are often computed from one another, which leaves an absolute error of this many
# register roundings. Their gradients come from the rounded output, as in 1 − y².
FLOOR_ROUNDINGS = 2
GRADIENT_FLOOR_ROUNDINGS = 4

_FROM_EXP = (Kind.EXP, Kind.ONE_PLUS_EXP, Kind.SUM_OF_EXP)


def sum_error(count: Any, mass: Any, size: Any, whole: bool, rules: Rules) -> Any:
    """What adding `count` terms in any order may lose. `mass` is Σ|x| and `size` is |Σx|."""
    error = (mass + size) * (count * (rules.sum_unit / 4))
    if whole:
        fits = mass <= whole_limit(rules.accumulate)
        most = np.maximum(mass * (WHOLE_SUM_ROUNDINGS * rules.fine), WHOLE_SUM_SHARE)
        error = np.where(fits, np.minimum(error, most), error)
    return error + count * rules.sum_tiny


def sums_exactly(mass: Any, size: Any, rules: Rules) -> bool:
    """Whether sums of integers are exact, and stay so when rounded to compute."""
    return bool(peak(mass) <= whole_limit(rules.accumulate) and peak(size) <= rules.whole)


def negative(x: Ball) -> Ball:
    result = Ball(-x.value, x.radius, x.exact, pair=x.pair, chain=x.chain, factors=x.factors, whole=x.whole)
    result.expanded = x.expanded
    return record(result, (x, negative))


def add(x: Ball, y: Ball) -> Ball:
    result = _add(x, y, np.add)
    if x.least >= 0 and y.least >= 0:
        result.least = lowered(x.least + y.least, current().rules)
    if x.kind is Kind.OTHER and y.kind is Kind.OTHER:
        return record(result, (x, _same), (y, _same))
    for tagged, other in ((x, y), (y, x)):
        if tagged.kind is Kind.EXP and other.constant and other.value.ndim == 0 and other.value == 1:
            result.kind, result.source = Kind.ONE_PLUS_EXP, tagged.source
            break
        if tagged.kind in _FROM_EXP:
            result.kind = Kind.SUM_OF_EXP
        if tagged.kind is Kind.LOG_SUM_EXP and tagged.value.size == result.value.size:
            return record(result, (tagged, lambda grad: from_saved_log(grad, result)), (other, _same))
    return record(result, (x, _same), (y, _same))


def subtract(x: Ball, y: Ball) -> Ball:
    result = _add(x, y, np.subtract)
    if y.kind is Kind.MAXIMUM:
        shifting.mark(result, x, y)
    if x.kind in _FROM_EXP or y.kind in _FROM_EXP:
        result.kind = Kind.SUM_OF_EXP
    return record(result, (x, _same), (y, negative))


def _same(grad: Ball) -> Ball:
    return grad


def from_saved_log(grad: Ball, saved: Ball) -> Ball:
    """A backward pass gets its weights as exp(x − lse), so the error of lse scales the gradient."""
    size = abs(grad.value) + REACH * radius_of(grad)
    rules = current().rules
    radius = radius_of(saved) + abs(saved.value) * (rules.saved_unit - rules.unit)
    return widen(grad, size * np.expm1(REACH * radius) / REACH)


def _add(x: Ball, y: Ball, function: np.ufunc) -> Ball:
    rules = current().rules
    value = function(x.value, y.value)
    if x.chain is not None or (x.pair is not None and y.chain is None):
        result = _extend_chain(value, x, y, function, (x, y), rules)
    elif y.chain is not None or y.pair is not None:
        result = _extend_chain(value, y, x, function, (x, y), rules)
    else:
        result = _add_pair(value, x, y, function, rules)
    if result.mended:
        least = (
            x.value + REACH * radius_of(x) <= -rules.limit / 2,
            y.value + REACH * radius_of(y) <= -rules.limit / 2,
        )
        low = [
            flags if ball.sunk is None else flags | ball.sunk
            for flags, ball in zip(least, (x, y), strict=True)
        ]
        modest = [abs(ball.value) + REACH * radius_of(ball) <= rules.limit / HEADROOM for ball in (x, y)]
        sunk = (low[0] & modest[1]) | (low[1] & (modest[0] | low[0]) & (function is np.add))
        result.sunk = sunk if (sunk & np.isinf(result.radius)).any() else None
    return result


def _add_pair(value: Any, x: Ball, y: Ball, function: np.ufunc, rules: Rules) -> Ball:
    mass = magnitude(x) + magnitude(y)
    radius = abs(value)
    if rules.unit != rules.fine:
        radius *= rules.unit / rules.fine
    # Kernels rescale before they subtract, as in exp2(x·c − max·c), and so round each operand.
    radius += mass
    radius *= rules.fine
    for operand in (x, y):
        if operand.radius is not None:
            radius += operand.radius
    if x.terms or y.terms:
        radius += _started_from(x, y, value.size, rules) + _started_from(y, x, value.size, rules)
    result = finish(value, radius, function, (x, y), rules)
    result.pair = mass
    result.exact = result.whole = is_whole(x) and is_whole(y) and bool(peak(mass) <= rules.whole)
    return result


def _started_from(total: Ball, other: Ball, size: int, rules: Rules) -> Any:
    """A kernel may start a sum from what is added to it, such as a bias, and round that with every term."""
    if not total.terms or total.value.size < size:
        return 0.0
    return magnitude(other) * (total.terms * rules.sum_unit / 2)


def chain_of(ball: Ball) -> tuple[Any, Any, Any] | None:
    if ball.pair is None:
        return ball.chain
    return np.full(ball.value.shape, 2.0), ball.pair, ball.radius


def _extend_chain(
    value: Any, total: Ball, term: Ball, function: np.ufunc, operands: tuple[Ball, Ball], rules: Rules
) -> Ball:
    """One more term of a sum that is spelled as a loop. It gets the budget of a sum in any order."""
    before = abs(total.value)
    if total.chain is None:
        count, mass, inherited = np.float64(2), total.pair, total.radius
    else:
        count, mass, inherited = total.chain
        inherited = inherited + before * ((count <= SHORT_CHAIN) * rules.unit)
        if not count.all():
            # These elements of an array were last written by something other than an addition.
            alone = count == 0
            mass, inherited = np.where(alone, before, mass), np.where(alone, radius_of(total), inherited)
            count = np.maximum(count, 1)
    count, mass = count + 1, mass + magnitude(term)
    if term.radius is not None:
        inherited = inherited + term.radius
    if term.terms:
        inherited = inherited + _started_from(term, total, value.size, rules)
    size = abs(value)
    whole = is_whole(total) and is_whole(term)
    radius = sum_error(count, mass, size, whole, rules) + inherited + size * rules.unit + mass * rules.fine
    result = finish(value, radius, function, operands, rules)
    if not peak(mass) <= rules.sum_limit or peak(result.radius) == np.inf:
        result.radius = np.where((mass > rules.sum_limit) & np.isfinite(value), np.inf, result.radius)
        inherited = np.where(np.isinf(result.radius), np.inf, inherited)
    result.chain = (spread_to(count, value.shape), mass, spread_to(inherited, value.shape))
    result.exact = result.whole = whole and sums_exactly(mass, size, rules)
    return result


def multiply(x: Ball, y: Ball) -> Ball:
    rules = current().rules
    value = x.value * y.value
    result = _masked(value, x, y) or _masked(value, y, x)
    if result is None:
        positive = x is y or (x.least >= 0 and y.least >= 0)
        size = value if positive else abs(value)
        radius = size * rules.unit
        if x.radius is not None or y.radius is not None:
            radius += _inherited(x, y)
        result = finish(value, radius, np.multiply, (x, y), rules)
        result.exact = result.whole = is_whole(x) and is_whole(y) and bool(peak(size) <= rules.whole)
        if positive:
            result.least = lowered(max(x.least, 0.0) * max(y.least, 0.0), rules)
        if x is y and not peak(value) <= rules.limit / HEADROOM:
            result = unjudge(result, (value > rules.limit / HEADROOM) & np.isfinite(x.value))
        for total, scale in ((x, y), (y, x)):
            if total.expanded is not None and scale.expanded is None:
                result = nesting.scaled(result, total.expanded, scale.value, rules)
            if total.terms and scale.value.ndim == 0:
                result.terms = total.terms
        if rules.regrouped:
            regroup(result, x, y, rules)
    for weight, weighted in ((x, y), (y, x)):
        if weight.constant and (error := weight_error(weight)):
            # Beside a whole coordinate, the kernel gives that much weight to a neighbour that is not here.
            result = widen(result, error * finite_peak(weighted.value))
    return record(result, (x, lambda grad: multiply(grad, y)), (y, lambda grad: multiply(grad, x)))


def _inherited(x: Ball, y: Ball) -> Any:
    """What the radii of two factors add to that of their product."""
    if x.radius is None:
        return y.radius * magnitude(x)
    if y.radius is None:
        return x.radius * magnitude(y)
    if x is y:
        return (magnitude(x) + x.radius * (REACH / 2)) * x.radius * 2
    return x.radius * (magnitude(y) + REACH * y.radius) + y.radius * magnitude(x)


def _masked(value: Any, x: Ball, mask: Ball) -> Ball | None:
    """Multiplying finite numbers by zeros and ones rounds nothing."""
    if mask.kind is not Kind.MASK or mask.radius is not None or is_wild(x).any():
        return None
    radius = None if x.radius is None else x.radius * mask.value
    kind = x.kind if x.kind in (Kind.MASK, Kind.SOFTMAX, Kind.EXP) else Kind.OTHER
    terms = x.expanded and Terms(x.expanded.mass * mask.value, x.expanded.length)
    result = Ball(value, radius, x.exact, least=min(x.least, 0.0), kind=kind, expanded=terms)
    if x.factors is not None:
        highest, lowest = (np.where(mask.value, extreme, 1.0) for extreme in x.factors)
        result.factors = (highest, lowest)
    return result


def square(x: Ball) -> Ball:
    return multiply(x, x)


def divide(x: Ball, y: Ball) -> Ball:
    rules = current().rules
    value = x.value / y.value
    size = magnitude(y)
    # A kernel may multiply by 1 / y, which can underflow.
    relative = size * rules.tiny + (rules.unit + APPROXIMATE_ROUNDINGS * rules.fine)
    lowest = highest = size
    if y.radius is not None:
        reach = REACH * y.radius
        lowest, highest = np.maximum(size - reach, max(y.least, 0.0)), size + reach
        relative += y.radius / lowest
    if not peak(highest) <= rules.compute.largest:
        # The divisor may have become infinite, and the quotient zero.
        relative = np.where(highest > rules.compute.largest, np.maximum(relative, 1.0), relative)
    positive = x.least >= 0 and y.least >= 0
    radius = (value if positive else abs(value)) * relative
    if x.radius is not None:
        radius += x.radius * (1 / lowest) if x.radius.size > lowest.size else x.radius / lowest
    logistic = y.kind is Kind.ONE_PLUS_EXP and (x.kind not in _FROM_EXP or _is_its_exp(x, y))
    if logistic:
        radius += (1.0 if x.kind is Kind.EXP else magnitude(x)) * (FLOOR_ROUNDINGS * rules.fine)
    if y.radius is None or np.count_nonzero(lowest) == lowest.size:
        result = finish(value, radius, np.divide, (x, y), rules)
    else:
        poles = (lowest == 0) & (y.radius > 0)
        result = unjudge(finish(value, np.where(poles, 0.0, radius), np.divide, (x, y), rules), poles)
    if logistic and result.mended and x.kind is not Kind.EXP and y.source is not None and y.node is None:
        result.radius = _saturated(result, x, y.source, rules)
    if positive:
        result.least = 0.0
    if x.expanded is not None:
        result = nesting.scaled(result, x.expanded, 1 / y.value, rules)
    if x.terms and y.value.ndim == 0:
        result.terms = x.terms
    elif x.kind is Kind.EXP and not logistic:
        result.kind = Kind.SOFTMAX
    if rules.regrouped:
        regroup(result, x, y, rules, divides=True)
    if x.node is None and y.node is None:
        return result
    current().reads_output |= y.node is not None
    if logistic and y.source is not None and y.node is not None:
        return _record_logistic(result, x, y)
    return record(
        result,
        (x, lambda grad: _pull_dividend(grad, x, y, result)),
        (y, lambda grad: _pull_divisor(grad, x, y, result)),
    )


def _saturated(quotient: Ball, x: Ball, exponent: Ball, rules: Rules) -> Any:
    """The radius of x / (1 + exp(t)). For a large t it is next to zero, whether or not exp overflows.

    That does not hold on a tape, where autograd multiplies the infinity by zero.
    """
    large = exponent.value - REACH * radius_of(exponent) > -np.log(rules.fine)
    floor = (abs(x.value) + REACH * radius_of(x)) * (FLOOR_ROUNDINGS * rules.fine) + rules.tiny
    return np.where(large & (floor < np.inf), np.minimum(quotient.radius, floor), quotient.radius)


def _is_its_exp(x: Ball, y: Ball) -> bool:
    return x.kind is Kind.EXP and np.array_equal(x.value + 1, y.value, equal_nan=True)


def _pull_dividend(grad: Ball, x: Ball, y: Ball, quotient: Ball) -> Ball:
    pulled = divide(grad, y)
    if x.kind is not Kind.EXP:
        return pulled
    # Softmax's backward pass multiplies by its saved output, which may have underflowed.
    return widen(pulled, abs(pulled.value) * np.fmin(current().rules.saved_tiny / abs(quotient.value), 1.0))


def _pull_divisor(grad: Ball, x: Ball, y: Ball, quotient: Ball) -> Ball:
    rules = current().rules
    pulled = negative(divide(multiply(grad, quotient), y))
    # Backward passes form grad · x, x / y², 1 / y², and 1 / y³ when y is a root, and may sum before they
    # divide. Any of these may leave the range before the gradient does.
    size, scaled = abs(y.value), abs(grad.value) * (abs(x.value) + REACH * radius_of(x))
    power, back = (size**3, 2 * size) if y.kind is Kind.ROOT else (size**2, 1.0)
    vanishes = np.where(size**2 > rules.compute.largest, size**-2.0, 0.0)
    lost = scaled * np.maximum(back * rules.tiny, vanishes) + abs(grad.value) * rules.saved_tiny
    summed = scaled * (grad.value.size / max(y.value.size, 1))
    overflows = (np.maximum(summed, np.maximum(1 / power, abs(quotient.value) / size)) > rules.limit) | (
        scaled > current().gradient_limit
    )
    return unjudge(widen(pulled, lost), overflows)


def _record_logistic(result: Ball, x: Ball, y: Ball) -> Ball:
    """x / (1 + exp(t)) is a sigmoid however it is spelled, and has a sigmoid's gradient."""
    exponent = y.source

    def slope(grad: Ball) -> Ball:
        falling = divide(number(1), y)
        rising = subtract(number(1), falling)
        return with_gradient_floor(multiply(grad, multiply(falling, rising)), grad)

    if x.kind is Kind.EXP:
        return record(result, (exponent, slope))
    return record(
        result,
        (x, lambda grad: divide(grad, y)),
        (exponent, lambda grad: negative(slope(in_range(multiply(grad, x))))),
    )


def in_range(grad: Ball) -> Ball:
    """A gradient near the end of the range may have overflowed on its way."""
    size, largest = abs(grad.value), current().gradient_limit / HEADROOM
    return grad if peak(size) <= largest else unjudge(grad, size > largest)


def with_gradient_floor(pulled: Ball, grad: Ball) -> Ball:
    rules = current().rules
    size = abs(grad.value)
    # Rounding a saturated output moves it no further than to its limit, so the slope also bounds that error.
    rounded = np.minimum(size * rules.saved_unit, abs(pulled.value))
    return widen(pulled, (rounded + size * rules.fine) * GRADIENT_FLOOR_ROUNDINGS)


def reciprocal(x: Ball) -> Ball:
    return divide(number(1), x)
