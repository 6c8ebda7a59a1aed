"""Smooth elementwise functions: exp, log, roots, powers, trigonometry, tanh, erf and their kin."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from ..formats import FLOAT32
from ..graph import patterns
from ..graph.ball import Ball, finite_part, is_wild, magnitude, near, peak, radius_of, unjudge, widen
from ..graph.node import Node, apply, current
from ..graph.rounding import corner_spread, finish, lowered
from ..graph.rules import JUMP, REACH, Rules
from . import branches, error_function
from .arithmetic import (
    APPROXIMATE_ROUNDINGS,
    FLOOR_ROUNDINGS,
    GRADIENT_FLOOR_ROUNDINGS,
    add,
    divide,
    multiply,
    negative,
    reciprocal,
    square,
    subtract,
    through_log,
    with_gradient_floor,
)
from .leaves import adjust, is_rough, lost_by, number, table_steps

# Vector libraries and GPUs promise their transcendentals to 2 to 4 ulps, each of up to two unit roundoffs.
TRANSCENDENTAL_ROUNDINGS = 6

# A GPU's fast sine, which --use_fast_math selects, first counts its angle in turns. On an H100 it is off by
# up to 2.7 roundings of the angle, and by 5.5 roundings of 1 however small the angle is.
TURN_ROUNDINGS, WAVE_FLOOR_ROUNDINGS = 1.5, 3

# Below this radius, expm1(2r) / 2 is within 1% of r.
GENTLE_RADIUS = 0.009

# Below this exponent, exp is exactly zero in float64.
VANISHING = -746.0

# Up to this exponent a power is multiplied out, so that integers stay exact.
SMALL_POWER = 4

Function = Callable[..., Any]


def _step(
    rules: Rules, function: Function, operands: tuple[Ball, ...], value: Any, spread: Any, *, floor: bool
) -> Ball:
    radius = abs(value) * (rules.unit + TRANSCENDENTAL_ROUNDINGS * rules.fine)
    if spread is not None:
        radius += spread
    if floor:
        radius += FLOOR_ROUNDINGS * rules.fine
    return finish(value, radius, function, operands, rules)


def _where_tame(rules: Rules, pulled: Ball, *steps: Ball) -> Ball:
    """A derivative at NaN or infinity depends on how it is written."""
    return unjudge(pulled, np.logical_or.reduce([is_wild(ball) for ball in steps]))


def exp(x: Node) -> Node:
    return apply("exp", x)


def _bound_exp(rules: Rules, value: Any, x: Ball) -> Ball:
    # GPUs compute exp2(x · log2 e), and so round the argument once more.
    radius = abs(x.value) * rules.fine
    if x.radius is not None:
        radius += x.radius
    if peak(radius) <= GENTLE_RADIUS:
        radius *= 1.01
    else:
        vanishes = x.value + REACH * radius < VANISHING
        radius = np.expm1(REACH * radius, out=np.zeros(radius.shape), where=~vanishes) / REACH
    radius += rules.unit + TRANSCENDENTAL_ROUNDINGS * rules.fine
    radius *= value
    result = finish(value, radius, np.exp, (x,), rules)
    result.least = 0.0
    return result


def bound_exp(rules: Rules, node: Node, x: Ball) -> Ball:
    return _bound_exp(rules, node.value, x)


def pull_exp(node: Node, grad: Node, which: int) -> Node:
    def from_saved_exponent(rules: Rules, pulled: Ball) -> Ball:
        # log_softmax's backward pass gets this exponent back from its rounded output.
        exponent = np.where(node.value > 0, node.args[0].value, 0.0)
        return widen(pulled, abs(pulled.value * exponent) * rules.saved_unit)

    graph, pulled = current(), multiply(grad, node)
    rounded = graph.reads_log and graph.rules.saved_unit > graph.rules.unit
    return adjust(pulled, from_saved_exponent) if rounded else pulled


def times_sigmoid(factor: Node, x: Node) -> Node:
    """A library's sigmoid. It is the spelled one, but has a derivative of its own, which never overflows."""
    exponent = negative(x)
    return apply("logistic", factor, add(number(1), exp(exponent)), exponent, params=(False, True))


def sqrt(x: Node) -> Node:
    return apply("sqrt", x)


def bound_sqrt(rules: Rules, node: Node, x: Ball) -> Ball:
    radius = node.value * (rules.unit + APPROXIMATE_ROUNDINGS * rules.fine)
    if x.radius is not None:
        radius += corner_spread(np.sqrt, node.value, (x,))
    result = finish(node.value, radius, np.sqrt, (x,), rules)
    result.least = lowered(math.sqrt(max(x.least, 0.0)), rules)
    return result


def pull_sqrt(node: Node, grad: Node, which: int) -> Node:
    return adjust(divide(multiply(grad, number(0.5)), node), _where_tame, node.args[0])


def _monotonic(rules: Rules, node: Node, *operands: Ball) -> Ball:
    smooth = node.params[0]
    spread = corner_spread(smooth.function, node.value, operands)
    return _step(rules, smooth.function, operands, node.value, spread, floor=smooth.floor)


@attrs.frozen(eq=False)
class Smooth:
    """A function that the primitive "function" applies. Calling it records that."""

    function: Function
    # (grad, result, *arguments) → the gradient, one for each argument.
    pulls: tuple[Callable[..., Node], ...] = ()
    bound: Callable[..., Ball] = _monotonic
    # Whether it has an absolute error too, and whether it is never negative.
    floor: bool = True
    positive: bool = False
    # For one with poles: how far its operand is from the nearest.
    to_pole: Function | None = None

    def __call__(self, *args: Node) -> Node:
        return apply("function", *args, params=(self,))


def bound_function(rules: Rules, node: Node, *operands: Ball) -> Ball:
    result = node.params[0].bound(rules, node, *operands)
    if node.params[0].positive:
        result.least = 0.0
    return result


def pull_function(node: Node, grad: Node, which: int) -> Node:
    pulled = node.params[0].pulls[which](grad, node, *node.args)
    # As that of exp, the slope of exp2 is zero at a mask of −inf, however it is written.
    return pulled if len(node.args) > 1 or patterns.is_exp(node) else adjust(pulled, _where_tame, *node.args)


def _inverse(function: Function, divisor: Callable[[Node], Node]) -> Smooth:
    """A monotonic function whose derivative is 1 / divisor(x)."""

    def pull(grad: Node, result: Node, x: Node) -> Node:
        saved = through_log(grad, result) if patterns.is_log_sum_exp(result) else grad
        return adjust(divide(saved, divisor(x)), _where_tame, result)

    return Smooth(function, (pull,))


def _sigmoidal(function: Function, slope: Function) -> Smooth:
    """A bounded function whose slope is steepest at 0 and falls away on both sides."""

    def bound(rules: Rules, node: Node, x: Ball) -> Ball:
        spread = None
        if x.radius is not None:
            spread = abs(slope(np.maximum(abs(x.value) - REACH * x.radius, 0.0))) * x.radius
        return _step(rules, function, (x,), node.value, spread, floor=True)

    def bound_slope(rules: Rules, node: Node, x: Ball) -> Ball:
        # No slope in this family changes faster than its own greatest value, 2 / √π.
        change = np.minimum(corner_spread(slope, node.value, (x,)) + radius_of(x) ** 2 * 4, 2 * radius_of(x))
        return _step(rules, slope, (x,), node.value, change, floor=False)

    derivative = Smooth(slope, (), bound_slope)

    def pull(grad: Node, result: Node, x: Node) -> Node:
        return with_gradient_floor(multiply(grad, derivative(x)), grad)

    return Smooth(function, (pull,), bound)


def _angle(rules: Rules, node: Node, x: Ball) -> Ball:
    """A kernel makes an angle in its registers, in its own way: it may count in turns, or work out the
    frequencies that the truth holds ready. Those fall from 1, so none is below its angle's share of the
    largest angle."""
    angle = node.args[0]
    size = abs(finite_part(x.value))
    if is_rough(angle) or patterns.core(angle).op == "input":
        return widen(x, size * (TURN_ROUNDINGS * rules.fine)) if rules.wide == FLOAT32 else x
    error = size * table_steps(size / (peak(size) or 1.0)) * rules.fine
    return widen(Ball(x.value, lost_by(angle)) if angle.constant else x, error)


def _wave(rules: Rules, node: Node, x: Ball) -> Ball:
    spread = radius_of(_angle(rules, node, x)) + WAVE_FLOOR_ROUNDINGS * rules.fine
    return _step(rules, node.params[0].function, (x,), node.value, spread, floor=False)


def _tangent(rules: Rules, node: Node, x: Ball) -> Ball:
    x = _angle(rules, node, x)
    return unjudge(_monotonic(rules, node, x), abs(np.cos(x.value)) <= REACH * radius_of(x))


def _like_exp(rules: Rules, node: Node, x: Ball) -> Ball:
    """sinh and cosh are made of exp, which overflows a little sooner than they do."""
    growth = _bound_exp(rules, np.exp(magnitude(x)), Ball(magnitude(x), x.radius))
    extra = growth.radius - rules.unit * np.where(is_wild(growth), 0, growth.value)
    return widen(_monotonic(rules, node, x), extra)


def _hypotenuse(rules: Rules, node: Node, x: Ball, y: Ball) -> Ball:
    return _step(rules, np.hypot, (x, y), node.value, radius_of(x) + radius_of(y), floor=False)


def _direction(rules: Rules, node: Node, y: Ball, x: Ball) -> Ball:
    result = _monotonic(rules, node, y, x)
    if y.radius is None and x.radius is None:
        return result
    return widen(result, (near(y, abs(y.value)) & near(x, x.value)) * (2 * math.pi * JUMP))


def _log_of_sum(rules: Rules, node: Node, x: Ball, y: Ball) -> Ball:
    # It is computed as max + log1p(exp(−|x − y|)), whose second term is rounded at its own size.
    correction = np.nan_to_num(node.value - np.maximum(x.value, y.value))
    return widen(_monotonic(rules, node, x, y), correction * (2 * rules.unit))


def _pull_log_of_sum(grad: Node, result: Node, operand: Node) -> Node:
    return with_gradient_floor(multiply(grad, exp(subtract(operand, result))), grad)


def pulled_through_logs(x: Node, count: int) -> Node:
    """A scan of logaddexp is pulled back by another, over the logs of `count` gradients."""

    def bound(rules: Rules, grad: Ball) -> Ball:
        size = abs(grad.value)
        logs = abs(np.log(np.where(size > 0, size, 1.0)))
        return widen(grad, size * logs * (GRADIENT_FLOOR_ROUNDINGS * rules.unit + count * rules.sum_unit / 4))

    return adjust(x, pull=lambda grad: adjust(grad, bound))


def power(x: Node, y: Node) -> Node:
    if y.value.ndim == 0 and y.constant:
        exponent = float(y.value)
        if exponent == 0.5:
            return sqrt(x)
        if exponent in (-0.5, -1, -2):
            return reciprocal(power(x, number(-exponent)))
        if exponent == 1:
            return x
        if exponent.is_integer() and 2 <= exponent <= SMALL_POWER:
            return multiply(square(x), x) if exponent == 3 else power(square(x), number(exponent / 2))
    return _POWER(x, y)


def _bound_power(rules: Rules, node: Node, x: Ball, y: Ball) -> Ball:
    value = node.value
    spread = corner_spread(np.power, value, (x, y))
    if x.radius is not None:
        at_zero = abs(np.power(0.0, y.value) - value) / REACH
        spread = np.where(near(x, abs(x.value)) & (x.least <= 0), np.maximum(spread, at_zero), spread)
    # It is computed as exp(y · log x), with the exponent rounded in the registers.
    size = np.where(np.isfinite(value) & (value != 0), abs(value), 1.0)
    spread = spread + size * abs(np.log(size)) * (APPROXIMATE_ROUNDINGS * rules.fine)
    result = _step(rules, np.power, (x, y), value, spread, floor=False)
    if x.least >= 0:
        result.least = 0.0
    return result


def _pull_base(grad: Node, result: Node, x: Node, y: Node) -> Node:
    def stays_whole(rules: Rules, lower: Ball, exponent: Ball) -> Ball:
        """An integer exponent stays exact, or a negative base would have no power."""
        if exponent.radius is not None or lower.radius is None:
            return lower
        return Ball(lower.value, np.where(np.rint(lower.value) == lower.value, 0.0, lower.radius))

    if y.constant and not y.value.ndim:
        return multiply(grad, multiply(y, power(x, number(float(y.value) - 1))))
    return multiply(grad, multiply(y, power(x, adjust(subtract(y, number(1)), stays_whole, y))))


def modulo(function: np.ufunc, quotient_of: np.ufunc, x: Node, y: Node) -> Node:
    """fmod and remainder, which are exact in IEEE arithmetic however large the quotient is."""
    return apply("modulo", x, y, params=(function, quotient_of))


def bound_modulo(rules: Rules, node: Node, x: Ball, y: Ball) -> Ball:
    (function, quotient_of), value = node.params, node.value
    quotient = quotient_of(x.value / y.value)
    spread = radius_of(x) + np.where(radius_of(y) > 0, abs(quotient) * radius_of(y), 0.0)
    wraps = (np.minimum(abs(value), abs(y.value) - abs(value)) <= REACH * spread) & (spread > 0)
    radius = abs(value) * rules.unit + spread + np.where(wraps, JUMP * abs(y.value), 0.0)
    result = finish(value, radius, function, (x, y), rules)
    return result if y.radius is None else unjudge(result, near(y, abs(y.value)) & (y.radius > 0))


def pull_modulo(node: Node, grad: Node, which: int) -> Node:
    return negative(multiply(grad, branches.staircase(node.params[1], divide(*node.args)))) if which else grad


def _one_minus_square(x: Node) -> Node:
    return subtract(number(1), square(x))


def _one_plus_square(x: Node) -> Node:
    return add(number(1), square(x))


def _gaussian(t: Any) -> Any:
    return 2 / math.sqrt(math.pi) * np.exp(-t * t)


def _times(derivative: Callable[[Node, Node], Node]) -> tuple[Callable[..., Node]]:
    """The pull of a function whose derivative is made of its result and its argument."""
    return (lambda grad, result, x: multiply(grad, derivative(result, x)),)


_POWER = Smooth(
    np.power,
    (_pull_base, lambda grad, result, x, y: multiply(grad, multiply(result, SMOOTH["log"](x)))),
    _bound_power,
)

# By numpy's names, and scipy's.
SMOOTH: dict[str, Smooth] = {
    "exp2": Smooth(
        np.exp2, _times(lambda y, x: multiply(y, number(math.log(2)))), floor=False, positive=True
    ),
    "expm1": Smooth(np.expm1, (lambda grad, y, x: with_gradient_floor(multiply(grad, exp(x)), grad),)),
    "log": _inverse(np.log, lambda x: x),
    "log2": _inverse(np.log2, lambda x: multiply(x, number(math.log(2)))),
    "log10": _inverse(np.log10, lambda x: multiply(x, number(math.log(10)))),
    "log1p": _inverse(np.log1p, lambda x: add(number(1), x)),
    "cbrt": _inverse(np.cbrt, lambda x: multiply(number(3), square(SMOOTH["cbrt"](x)))),
    "sin": Smooth(np.sin, _times(lambda y, x: SMOOTH["cos"](x)), _wave),
    "cos": Smooth(np.cos, _times(lambda y, x: negative(SMOOTH["sin"](x))), _wave),
    "tan": Smooth(np.tan, _times(lambda y, x: _one_plus_square(y)), _tangent),
    "sinh": Smooth(np.sinh, _times(lambda y, x: SMOOTH["cosh"](x)), _like_exp),
    "cosh": Smooth(np.cosh, _times(lambda y, x: SMOOTH["sinh"](x)), _like_exp),
    "arcsin": _inverse(np.arcsin, lambda x: sqrt(_one_minus_square(x))),
    "arccos": _inverse(np.arccos, lambda x: negative(sqrt(_one_minus_square(x)))),
    "arctan": _inverse(np.arctan, _one_plus_square),
    "arcsinh": _inverse(np.arcsinh, lambda x: sqrt(_one_plus_square(x))),
    "arccosh": _inverse(np.arccosh, lambda x: sqrt(negative(_one_minus_square(x)))),
    "arctanh": _inverse(np.arctanh, _one_minus_square),
    "tanh": _sigmoidal(np.tanh, lambda t: 1 / np.cosh(t) ** 2),
    "erf": _sigmoidal(error_function.erf, _gaussian),
    "erfc": _sigmoidal(lambda t: 1 - error_function.erf(t), lambda t: -_gaussian(t)),
    "hypot": Smooth(
        np.hypot,
        (lambda g, r, x, y: multiply(g, divide(x, r)), lambda g, r, x, y: multiply(g, divide(y, r))),
        _hypotenuse,
        positive=True,
    ),
    "arctan2": Smooth(
        np.arctan2,
        (
            lambda g, r, y, x: divide(multiply(g, x), add(square(x), square(y))),
            lambda g, r, y, x: negative(divide(multiply(g, y), add(square(x), square(y)))),
        ),
        _direction,
    ),
    "logaddexp": Smooth(
        np.logaddexp,
        (lambda g, r, x, y: _pull_log_of_sum(g, r, x), lambda g, r, x, y: _pull_log_of_sum(g, r, y)),
        _log_of_sum,
    ),
}
