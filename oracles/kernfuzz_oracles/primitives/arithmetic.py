"""Adding, multiplying and dividing."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ..graph import patterns
from ..graph.ball import Ball, is_whole, is_wild, magnitude, peak, radius_of, spread_to, unjudge, widen
from ..graph.node import Node, apply, current
from ..graph.rounding import finish, lowered
from ..graph.rules import HEADROOM, REACH, Rules, whole_limit
from .leaves import adjust, number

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

# In exp(α + β − total): those of the three scores, and of their sum.
PATH_ROUNDINGS = 4

_PAIR = np.float64(2)


def negative(x: Node) -> Node:
    return apply("negative", x)


def add(x: Node, y: Node) -> Node:
    return apply("add", x, y)


def subtract(x: Node, y: Node) -> Node:
    return apply("subtract", x, y)


def multiply(x: Node, y: Node) -> Node:
    return apply("multiply", x, y)


def square(x: Node) -> Node:
    return multiply(x, x)


def divide(x: Node, y: Node) -> Node:
    """x / (1 + exp(t)) and exp(t) / (1 + exp(t)) are sigmoids, which kernels have as one step."""
    exp = patterns.exp_beside_one(y)
    if exp is not None and (x is exp or not (patterns.is_exp(x) or patterns.is_sum_of_exp(x))):
        return apply("logistic", x, y, exp.args[0], params=(x is exp, False))
    return apply("divide", x, y)


def reciprocal(x: Node) -> Node:
    return divide(number(1), x)


def sum_error(count: Any, mass: Any, size: Any, whole: bool, rules: Rules) -> Any:
    """What adding `count` terms in any order may lose. `mass` is Σ|x| and `size` is |Σx|."""
    # The worst case has every rounding at its largest. Even roundings that all fall one way average a
    # quarter of that.
    share = np.minimum(count / 16 + 1, count / 4) if rules.typical else count / 4
    error = (mass + size) * (share * rules.sum_unit)
    if whole:
        fits = mass <= whole_limit(rules.accumulate)
        most = np.maximum(mass * (WHOLE_SUM_ROUNDINGS * rules.fine), WHOLE_SUM_SHARE)
        error = np.where(fits, np.minimum(error, most), error)
    return error + count * rules.sum_tiny


def sums_exactly(mass: Any, size: Any, rules: Rules) -> bool:
    """Whether sums of integers are exact, and stay so when rounded to compute."""
    return bool(peak(mass) <= whole_limit(rules.accumulate) and peak(size) <= rules.whole)


def bound_negative(rules: Rules, node: Node, x: Ball) -> Ball:
    return Ball(node.value, x.radius, x.exact, whole=x.whole, chain=x.chain)


def bound_add(rules: Rules, node: Node, x: Ball, y: Ball) -> Ball:
    """Of a subtraction too."""
    value, function = node.value, np.add if node.op == "add" else np.subtract
    # A kernel may start a sum from what is added to it, such as a bias, and round that with every term.
    starts = [
        magnitude(other) * (terms * rules.sum_unit / 2) if terms and total.value.size == value.size else None
        for total, other, terms in zip((x, y), (y, x), map(patterns.terms_of, node.args), strict=True)
    ]
    lengths = [0 if ball.chain is None else peak(ball.chain[0]) for ball in (x, y)]
    if not any(lengths):
        result = _add_pair(value, x, y, function, starts, rules)
    elif lengths[0] >= lengths[1]:
        result = _extend_chain(value, x, y, function, (x, y), starts[1], rules)
    else:
        result = _extend_chain(value, y, x, function, (x, y), starts[0], rules)
    if function is np.add and x.least >= 0 and y.least >= 0:
        result.least = lowered(x.least + y.least, rules)
    if peak(result.radius) == np.inf:
        # The least float is a common mask. With a score added it may become −inf, which hides as well.
        reach = radius_of(x) + radius_of(y)
        masked = (np.minimum(x.value, function(0, y.value)) <= -rules.limit / 2) & (value <= -rules.limit / 4)
        masked &= np.isfinite(x.value) & np.isfinite(y.value) & (HEADROOM * reach < -value)
        result.radius = np.where(masked, reach + np.fmin(-value, 1e300) * rules.unit, result.radius)
    return result


def _add_pair(value: Any, x: Ball, y: Ball, function: np.ufunc, starts: list[Any], rules: Rules) -> Ball:
    mass = magnitude(x) + magnitude(y)
    radius = abs(value)
    if rules.unit != rules.fine:
        radius *= rules.unit / rules.fine
    # Kernels rescale before they subtract, as in exp2(x·c − max·c), and so round each operand.
    radius += mass
    radius *= rules.fine
    for extra in (x.radius, y.radius, *starts):
        if extra is not None:
            radius += extra
    result = finish(value, radius, function, (x, y), rules)
    result.chain = (_PAIR, mass, result.radius)
    result.exact = result.whole = is_whole(x) and is_whole(y) and bool(peak(mass) <= rules.whole)
    return result


def _extend_chain(
    value: Any, total: Ball, term: Ball, function: np.ufunc, operands: Any, start: Any, rules: Rules
) -> Ball:
    """One more term of a sum that is spelled as a loop. It gets the budget of a sum in any order."""
    assert total.chain is not None
    before, (count, mass, inherited) = abs(total.value), total.chain
    inherited = inherited + before * (((count > 2) & (count <= SHORT_CHAIN)) * rules.unit)
    if not count.all():
        # These elements of an array were last written by something other than an addition.
        alone = count == 0
        mass, inherited = np.where(alone, before, mass), np.where(alone, radius_of(total), inherited)
        count = np.maximum(count, 1)
    count, mass = count + 1, mass + magnitude(term)
    for extra in (term.radius, start):
        if extra is not None:
            inherited = inherited + extra
    size = abs(value)
    whole = is_whole(total) and is_whole(term)
    radius = sum_error(count, mass, size, whole, rules) + inherited + size * rules.unit + mass * rules.fine
    result = finish(value, radius, function, operands, rules)
    if not peak(mass) <= rules.sum_limit or peak(result.radius) == np.inf:
        result.radius = np.where((mass > rules.sum_limit) & np.isfinite(value), np.inf, result.radius)
        inherited = np.where(np.isinf(result.radius), np.inf, inherited)
    count = spread_to(count, value.shape) if count.ndim else count
    result.chain = (count, mass, spread_to(inherited, value.shape))
    result.exact = result.whole = whole and sums_exactly(mass, size, rules)
    return result


def pull_add(node: Node, grad: Node, which: int) -> Node:
    term = node.args[which]
    if term.value.size == node.value.size and patterns.is_log_sum_exp(term):
        return through_log(grad, node)
    return _along_path(node, grad)


def pull_subtract(node: Node, grad: Node, which: int) -> Node:
    grad = _along_path(node, grad)
    if which and (patterns.is_mean_of(*node.args[::-1]) or patterns.is_running_maximum(node.args[1])):
        grad = correction(grad)
    if (exp := patterns.exp_beside_one(node, "subtract")) is not None:
        grad = adjust(grad, functools.partial(_from_expm1, patterns.core(grad)), exp)
    return negative(grad) if which else grad


def _from_expm1(source: Node, rules: Rules, grad: Ball, exp: Ball) -> Ball:
    """A kernel has 1 − exp(t) as `expm1`, whose slope torch and jax take as its rounded result plus 1.

    It may do so for only one use of the result, and the gradients of the uses may cancel.
    """
    size = abs(grad.value)
    if source.op == "total" and source.value.shape == size.shape:
        size = source.params[0].add_up(*(abs(part.value) for part in source.args))
    error = abs(1 - exp.value) * (rules.unit + GRADIENT_FLOOR_ROUNDINGS * rules.fine)
    return widen(grad, size * np.fmin(error / exp.value, 1.0))


def _along_path(node: Node, grad: Node) -> Node:
    return adjust(grad, _from_path_score, node) if patterns.extends_path(node) else grad


def _from_path_score(rules: Rules, grad: Ball, score: Ball) -> Ball:
    """A kernel for CTC or a transducer weighs each step of a path by exp(α + β − total). That has the
    roundings of the total, even where the truth's weight is exactly 1."""
    share = np.expm1(REACH * PATH_ROUNDINGS * rules.fine * abs(score.value)) / REACH
    return widen(grad, np.where((grad.value == 0) | np.isinf(score.value), 0.0, abs(grad.value) * share))


def correction(grad: Node) -> Node:
    """A gradient on its way into a row's mean, maximum or sum of exponentials.

    In the truth that path takes back whatever error the rest of the row's gradient has in common. A kernel
    leaves it out where it is zero, or takes it from its saved output, so the reruns give it its own errors.
    """
    return apply("correction", grad)


def through_log(grad: Node, log: Node) -> Node:
    """A backward pass gets its weights as exp(x − lse), so the error of lse scales the gradient."""
    return adjust(grad, functools.partial(_from_log, current().reads_log), log)


def _from_log(is_saved: bool, rules: Rules, grad: Ball, log: Ball) -> Ball:
    size, unit = abs(grad.value) + REACH * radius_of(grad), rules.saved_unit if is_saved else rules.unit
    rounding = abs(log.value) * unit
    radius = np.maximum(radius_of(log) + rounding * (1 - rules.unit / unit), rounding)
    return widen(grad, size * np.expm1(REACH * radius) / REACH)


def bound_multiply(rules: Rules, node: Node, x: Ball, y: Ball) -> Ball:
    value, squares = node.value, node.args[0] is node.args[1]
    for source, mask, other in zip(node.args, (x, y), (y, x), strict=True):
        # Multiplying finite numbers by zeros and ones rounds nothing.
        selects = patterns.is_mask(source) or source.op == "share"
        if mask.radius is None and selects and is_whole(mask) and not is_wild(other).any():
            radius = None if other.radius is None else other.radius * mask.value
            return Ball(value, radius, other.exact, min(other.least, 0.0), other.whole or None)
    positive = squares or (x.least >= 0 and y.least >= 0)
    size = value if positive else abs(value)
    radius = size * rules.unit
    if squares and x.radius is not None:
        radius += (magnitude(x) + x.radius * (REACH / 2)) * x.radius * 2
    elif x.radius is not None:
        radius += x.radius * (magnitude(y) if y.radius is None else magnitude(y) + REACH * y.radius)
    if not squares and y.radius is not None:
        radius += y.radius * magnitude(x)
    result = finish(value, radius, np.multiply, (x, y), rules)
    result.exact = result.whole = is_whole(x) and is_whole(y) and bool(peak(size) <= rules.whole)
    if positive:
        result.least = lowered(max(x.least, 0.0) * max(y.least, 0.0), rules)
    if squares and not peak(value) <= rules.limit / HEADROOM:
        result = unjudge(result, (value > rules.limit / HEADROOM) & np.isfinite(x.value))
    return result


def pull_multiply(node: Node, grad: Node, which: int) -> Node:
    return multiply(grad, node.args[1 - which])


def bound_divide(rules: Rules, node: Node, x: Ball, y: Ball) -> Ball:
    value, size = node.value, magnitude(y)
    # A kernel may multiply by 1 / y, which can underflow.
    relative = np.minimum(size * rules.tiny, 1.0) + (rules.unit + APPROXIMATE_ROUNDINGS * rules.fine)
    lowest = size
    if y.radius is not None:
        lowest = np.maximum(size - REACH * y.radius, max(y.least, 0.0))
        relative += y.radius / lowest
    positive = x.least >= 0 and y.least >= 0
    radius = (value if positive else abs(value)) * relative
    if x.radius is not None:
        radius += x.radius * (1 / lowest) if x.radius.size > lowest.size else x.radius / lowest
    if y.radius is None or np.count_nonzero(lowest) == lowest.size:
        result = finish(value, radius, np.divide, (x, y), rules)
    else:
        poles = (lowest == 0) & (y.radius > 0)
        result = unjudge(finish(value, np.where(poles, 0.0, radius), np.divide, (x, y), rules), poles)
    if positive:
        result.least = 0.0
    return result


def pull_divide(node: Node, grad: Node, which: int) -> Node:
    x, y = node.args
    if which == 0:
        return adjust(divide(grad, y), _from_saved_softmax, node) if patterns.is_exp(x) else divide(grad, y)

    def rearranged(rules: Rules, pulled: Ball, upstream: Ball, dividend: Ball) -> Ball:
        # Backward passes form grad · x, x / y², 1 / y², and 1 / y³ when y is a root, and may sum before they
        # divide. Any of these may leave the range before the gradient does.
        size = abs(y.value)
        scaled = abs(upstream.value) * (abs(x.value) + REACH * radius_of(dividend))
        power, back = (size**3, 2 * size) if patterns.unmoved(y).op == "sqrt" else (size**2, 1.0)
        vanishes = np.where(size**2 > rules.compute.largest, size**-2.0, 0.0)
        lost = scaled * np.maximum(back * rules.tiny, vanishes) + abs(upstream.value) * rules.saved_tiny
        summed = scaled * (upstream.value.size / max(y.value.size, 1))
        overflows = np.maximum(summed, np.maximum(1 / power, abs(node.value) / size)) > rules.limit
        return unjudge(widen(pulled, lost), overflows | (scaled > rules.gradient_limit))

    own = correction(grad) if patterns.is_exp(x) or patterns.is_sum_of_exp(y) else grad
    # The sign goes to the dividend, so that the divisor keeps what is known of its least value.
    return adjust(apply("divide", negative(multiply(own, node)), y), rearranged, grad, x)


def _from_saved_softmax(rules: Rules, pulled: Ball, output: Ball) -> Ball:
    """Softmax's backward pass multiplies by its saved output, which may have underflowed."""
    return widen(pulled, abs(pulled.value) * np.fmin(rules.saved_tiny / abs(output.value), 1.0))


def bound_logistic(rules: Rules, node: Node, x: Ball, y: Ball, exponent: Ball) -> Ball:
    rising = node.params[0]
    floor = (1.0 if rising else magnitude(x) + REACH * radius_of(x)) * (FLOOR_ROUNDINGS * rules.fine)
    quotient = bound_divide(rules, node, x, y)
    result = widen(quotient, np.where(np.isfinite(node.value), floor, 0.0))
    # For a large t it is next to zero, whether or not exp overflows.
    if not rising and peak(quotient.radius) == np.inf:
        large = (exponent.value - REACH * radius_of(exponent) > -np.log(rules.fine)) & (floor < np.inf)
        result.radius = np.where(large, np.minimum(result.radius, floor + rules.tiny), result.radius)
    return result


def pull_logistic(node: Node, grad: Node, which: int) -> Node | None:
    (x, y, _), rising = node.args, node.params[0]
    if which < 2:
        return None if which or rising else divide(grad, y)
    if not rising:
        grad = negative(multiply(grad, x))
        grad.is_gradient = True
    falling = reciprocal(y)
    return with_gradient_floor(multiply(grad, multiply(falling, subtract(number(1), falling))), grad)


def _gradient_floor(rules: Rules, pulled: Ball, grad: Ball) -> Ball:
    size = abs(grad.value)
    # Rounding a saturated output moves it no further than to its limit, so the slope also bounds that error.
    rounded = np.minimum(size * rules.saved_unit, abs(pulled.value))
    return widen(pulled, (rounded + size * rules.fine) * GRADIENT_FLOOR_ROUNDINGS)


def with_gradient_floor(pulled: Node, grad: Node) -> Node:
    return adjust(pulled, _gradient_floor, grad)
