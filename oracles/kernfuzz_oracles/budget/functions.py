"""Smooth elementwise functions: exp, log, roots, powers, trigonometry, tanh, erf and their kin."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from . import branches, shifting
from .arithmetic import (
    APPROXIMATE_ROUNDINGS,
    FLOOR_ROUNDINGS,
    GRADIENT_FLOOR_ROUNDINGS,
    add,
    divide,
    from_saved_log,
    multiply,
    negative,
    reciprocal,
    square,
    subtract,
    with_gradient_floor,
)
from .ball import (
    CONSTANT_STEPS,
    Ball,
    Kind,
    is_wild,
    magnitude,
    near,
    number,
    peak,
    radius_of,
    record,
    unjudge,
    widen,
    without_sunk,
)
from .rounding import corner_spread, finish, lowered
from .rules import JUMP, REACH, current

# Vector libraries and GPUs promise their transcendentals to 2 to 4 ulps, each of up to two unit roundoffs.
TRANSCENDENTAL_ROUNDINGS = 6

# Below this radius, expm1(2r) / 2 is within 1% of r.
GENTLE_RADIUS = 0.009

# Below this exponent, exp is exactly zero in float64.
VANISHING = -746.0

# Up to this exponent a power is multiplied out, so that integers stay exact.
SMALL_POWER = 4

Function = Callable[..., Any]


def _step(function: Function, operands: tuple[Ball, ...], value: Any, spread: Any, *, floor: bool) -> Ball:
    rules = current().rules
    radius = abs(value) * (rules.unit + TRANSCENDENTAL_ROUNDINGS * rules.fine)
    if spread is not None:
        radius += spread
    if floor:
        radius += FLOOR_ROUNDINGS * rules.fine
    return finish(value, radius, function, operands, rules)


def monotonic(function: Function, x: Ball, *, floor: bool = False) -> Ball:
    value = function(x.value)
    spread = None if x.radius is None else corner_spread(function, value, (x,))
    return _step(function, (x,), value, spread, floor=floor)


def _smooth(result: Ball, x: Ball, pull: Callable[[Ball], Ball]) -> Ball:
    """Record a step whose derivative at NaN or infinity depends on how it is written."""
    current().reads_output = True
    return record(result, (x, lambda grad: unjudge(pull(grad), is_wild(x))))


def _sparse_exp(exponent: Any, vanishes: Any) -> Any:
    """An exponential that underflows takes twice as long, and a saturated row has little else."""
    return np.exp(exponent, out=np.zeros(exponent.shape), where=~vanishes)[()]


def exp(x: Ball) -> Ball:
    x, rules = without_sunk(x), current().rules
    # GPUs compute exp2(x · log2 e), and so round the argument once more.
    radius = abs(x.value) * rules.fine
    if x.radius is not None:
        radius += shifting.exponent_radius(x, rules)
    if (widest := peak(radius)) <= GENTLE_RADIUS:
        radius *= 1.01
        value = (
            np.exp(x.value)
            if widest <= -VANISHING * rules.fine
            else _sparse_exp(x.value, x.value < VANISHING)
        )
    else:
        vanishes = x.value + REACH * radius < VANISHING
        value = _sparse_exp(x.value, vanishes)
        radius = np.expm1(REACH * radius, out=np.zeros(radius.shape), where=~vanishes) / REACH
    radius += rules.unit + TRANSCENDENTAL_ROUNDINGS * rules.fine
    radius *= value
    result = finish(value, radius, np.exp, (x,), rules)
    result.least, result.kind, result.source = 0.0, Kind.EXP, x
    if x.node is None:
        return result
    run = current()
    run.reads_output = True

    def pull(grad: Ball) -> Ball:
        pulled = multiply(grad, result)
        if run.reads_log and rules.saved_unit > rules.unit:
            # log_softmax's backward pass gets this exponent back from its rounded output.
            pulled = widen(pulled, abs(pulled.value * np.where(value > 0, x.value, 0.0)) * rules.saved_unit)
        return pulled

    return record(result, (x, pull))


def exp2(x: Ball) -> Ball:
    result = monotonic(np.exp2, x)
    result.least, result.kind = 0.0, Kind.EXP
    return record(result, (x, lambda grad: multiply(multiply(grad, result), number(math.log(2)))))


def expm1(x: Ball) -> Ball:
    result = monotonic(np.expm1, x, floor=True)
    return _smooth(result, x, lambda grad: with_gradient_floor(multiply(grad, exp(x)), grad))


def logarithm(function: np.ufunc, base: float, x: Ball) -> Ball:
    result = monotonic(function, x, floor=True)
    of_exponentials = x.kind in (Kind.SUM_OF_EXP, Kind.ONE_PLUS_EXP)
    if of_exponentials:
        result.kind, current().reads_log = Kind.LOG_SUM_EXP, True

    def pull(grad: Ball) -> Ball:
        pulled = divide(from_saved_log(grad, result) if of_exponentials else grad, x)
        return unjudge(pulled if base == math.e else divide(pulled, number(math.log(base))), is_wild(result))

    return record(result, (x, pull))


def log(x: Ball) -> Ball:
    return logarithm(np.log, math.e, x)


def log1p(x: Ball) -> Ball:
    result = monotonic(np.log1p, x, floor=True)
    return _smooth(result, x, lambda grad: unjudge(divide(grad, add(number(1), x)), is_wild(result)))


def sqrt(x: Ball) -> Ball:
    rules = current().rules
    value = np.sqrt(x.value)
    radius = value * (rules.unit + APPROXIMATE_ROUNDINGS * rules.fine)
    if x.radius is not None:
        radius += corner_spread(np.sqrt, value, (x,))
    result = finish(value, radius, np.sqrt, (x,), rules)
    result.least, result.kind = lowered(math.sqrt(max(x.least, 0.0)), rules), Kind.ROOT
    return _smooth(result, x, lambda grad: divide(multiply(grad, number(0.5)), result))


def hypot(x: Ball, y: Ball) -> Ball:
    value = np.hypot(x.value, y.value)
    result = _step(np.hypot, (x, y), value, radius_of(x) + radius_of(y), floor=False)
    result.least = 0.0
    return record(
        result,
        (x, lambda grad: multiply(grad, divide(x, result))),
        (y, lambda grad: multiply(grad, divide(y, result))),
    )


def sigmoidal(function: Function, slope: Function, x: Ball) -> Ball:
    """A bounded function whose slope is steepest at 0 and falls away on both sides."""
    value = function(x.value)
    spread = None
    if x.radius is not None:
        spread = abs(slope(np.maximum(abs(x.value) - REACH * x.radius, 0.0))) * x.radius
    result = _step(function, (x,), value, spread, floor=True)

    def pull(grad: Ball) -> Ball:
        steepness = slope(x.value)
        # No slope in this family changes faster than its own greatest value, 2 / √π.
        change = np.minimum(corner_spread(slope, steepness, (x,)) + radius_of(x) ** 2 * 4, 2 * radius_of(x))
        derivative = _step(slope, (x,), steepness, change, floor=False)
        return with_gradient_floor(multiply(grad, derivative), grad)

    return _smooth(result, x, pull)


def expit(x: Ball) -> Ball:
    result = sigmoidal(lambda t: 1 / (1 + np.exp(-t)), lambda t: 0.25 / np.cosh(t / 2) ** 2, x)
    result.least = 0.0
    return result


def _angle(x: Ball) -> Ball:
    """Kernels keep angles in their registers, where a position times a frequency has a few roundings."""
    if not x.constant:
        return x
    size = np.where(np.isfinite(x.value), abs(x.value), 0.0)
    return Ball(x.value, size * (CONSTANT_STEPS * current().rules.fine))


def _wave(function: np.ufunc, x: Ball) -> Ball:
    result = _step(function, (x,), function(x.value), _angle(x).radius, floor=True)
    if x.constant:
        result.kind = Kind.WAVE
    return result


def sin(x: Ball) -> Ball:
    return _smooth(_wave(np.sin, x), x, lambda grad: multiply(grad, cos(x)))


def cos(x: Ball) -> Ball:
    return _smooth(_wave(np.cos, x), x, lambda grad: negative(multiply(grad, sin(x))))


def tan(x: Ball) -> Ball:
    x = _angle(x)
    result = monotonic(np.tan, x, floor=True)
    if x.radius is not None:
        result = unjudge(result, abs(np.cos(x.value)) <= REACH * x.radius)
    return _smooth(result, x, lambda grad: multiply(grad, add(number(1), square(result))))


def _like_exp(function: np.ufunc, x: Ball) -> Ball:
    """sinh and cosh are made of exp, which overflows a little sooner than they do."""
    growth = exp(Ball(magnitude(x), x.radius))
    result = monotonic(function, x, floor=True)
    return widen(result, growth.radius - current().rules.unit * np.where(is_wild(growth), 0, growth.value))


def sinh(x: Ball) -> Ball:
    return _smooth(_like_exp(np.sinh, x), x, lambda grad: multiply(grad, cosh(x)))


def cosh(x: Ball) -> Ball:
    return _smooth(_like_exp(np.cosh, x), x, lambda grad: multiply(grad, sinh(x)))


def inverse(function: Function, divisor: Callable[[Ball], Ball], x: Ball) -> Ball:
    """A monotonic function whose derivative is 1 / divisor(x)."""
    result = monotonic(function, x, floor=True)
    return _smooth(result, x, lambda grad: unjudge(divide(grad, divisor(x)), is_wild(result)))


def arctan2(y: Ball, x: Ball) -> Ball:
    value = np.arctan2(y.value, x.value)
    result = _step(np.arctan2, (y, x), value, corner_spread(np.arctan2, value, (y, x)), floor=True)
    if y.radius is not None or x.radius is not None:
        on_cut = near(y, abs(y.value)) & near(x, x.value)
        result = widen(result, on_cut * (2 * math.pi * JUMP))
    return record(
        result,
        (y, lambda grad: divide(multiply(grad, x), add(square(x), square(y)))),
        (x, lambda grad: negative(divide(multiply(grad, y), add(square(x), square(y))))),
    )


def logaddexp(x: Ball, y: Ball) -> Ball:
    value = np.logaddexp(x.value, y.value)
    spread = corner_spread(np.logaddexp, value, (x, y))
    # It is computed as max + log1p(exp(−|x − y|)), whose second term is rounded at its own size.
    correction = np.nan_to_num(value - np.maximum(x.value, y.value))
    spread = spread + correction * (2 * current().rules.unit)
    result = _step(np.logaddexp, (x, y), value, spread, floor=True)
    current().reads_output = True

    def pull(grad: Ball, operand: Ball) -> Ball:
        return with_gradient_floor(multiply(grad, exp(subtract(operand, result))), grad)

    return record(result, (x, lambda grad: pull(grad, x)), (y, lambda grad: pull(grad, y)))


def pulled_through_logs(x: Ball, count: int) -> Ball:
    """A scan of logaddexp is pulled back by another, over the logs of `count` gradients."""
    rules = current().rules

    def pull(grad: Ball) -> Ball:
        size = abs(grad.value)
        logs = abs(np.log(np.where(size > 0, size, 1.0)))
        return widen(grad, size * logs * (GRADIENT_FLOOR_ROUNDINGS * rules.unit + count * rules.sum_unit / 4))

    return record(attrs.evolve(x, node=None), (x, pull))


def power(x: Ball, y: Ball) -> Ball:
    if y.value.ndim == 0 and y.radius is None and y.node is None:
        exponent = float(y.value)
        if exponent == 0.5:
            return sqrt(x)
        if exponent in (-0.5, -1, -2):
            return reciprocal(power(x, number(-exponent)))
        if exponent == 1:
            return attrs.evolve(x)
        if exponent.is_integer() and 2 <= exponent <= SMALL_POWER:
            return multiply(square(x), x) if exponent == 3 else power(square(x), number(exponent / 2))
    value = np.power(x.value, y.value)
    spread = corner_spread(np.power, value, (x, y))
    if x.radius is not None:
        at_zero = abs(np.power(0.0, y.value) - value) / REACH
        spread = np.where(near(x, abs(x.value)) & (x.least <= 0), np.maximum(spread, at_zero), spread)
    # It is computed as exp(y · log x), with the exponent rounded in the registers.
    size = np.where(np.isfinite(value) & (value != 0), abs(value), 1.0)
    spread = spread + size * abs(np.log(size)) * (APPROXIMATE_ROUNDINGS * current().rules.fine)
    result = _step(np.power, (x, y), value, spread, floor=False)
    if x.least >= 0:
        result.least = 0.0
    return record(
        result,
        (x, lambda grad: multiply(grad, multiply(y, power(x, _less_one(y))))),
        (y, lambda grad: multiply(grad, multiply(result, log(x)))),
    )


def _less_one(exponent: Ball) -> Ball:
    """An integer exponent stays exact, or a negative base would have no power."""
    lower = subtract(exponent, number(1))
    if exponent.radius is not None:
        return lower
    return Ball(lower.value, np.where(np.rint(lower.value) == lower.value, 0.0, lower.radius))


def modulo(function: np.ufunc, quotient_of: np.ufunc, x: Ball, y: Ball) -> Ball:
    """fmod and remainder, which are exact in IEEE arithmetic however large the quotient is."""
    rules = current().rules
    value = function(x.value, y.value)
    quotient = quotient_of(x.value / y.value)
    spread = radius_of(x) + np.where(radius_of(y) > 0, abs(quotient) * radius_of(y), 0.0)
    wraps = (np.minimum(abs(value), abs(y.value) - abs(value)) <= REACH * spread) & (spread > 0)
    radius = abs(value) * rules.unit + spread + np.where(wraps, JUMP * abs(y.value), 0.0)
    result = finish(value, radius, function, (x, y), rules)
    if y.radius is not None:
        result = unjudge(result, near(y, abs(y.value)) & (y.radius > 0))

    def pull_divisor(grad: Ball) -> Ball:
        steps = branches.staircase(quotient_of, divide(x, y))
        return negative(multiply(grad, steps))

    return record(result, (x, lambda grad: grad), (y, pull_divisor))
