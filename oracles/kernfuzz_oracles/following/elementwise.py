"""Which step of the budget each ufunc is. Ufuncs are known by name, so scipy's need no import."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import attrs
import numpy as np

from ..budget import branches, error_function, functions
from ..budget.arithmetic import add, divide, multiply, negative, reciprocal, square, subtract
from ..budget.ball import Ball, as_float, constant, number, radius_of, spread_to
from ..budget.rules import current
from .refusal import unfollowable

Step = Callable[..., Ball]

ROOT_PI = math.sqrt(math.pi)


def _times(factor: float) -> Step:
    return lambda x: multiply(x, number(factor))


def _erf(x: Ball) -> Ball:
    return functions.sigmoidal(error_function.erf, lambda t: 2 / ROOT_PI * np.exp(-t * t), x)


def _erfc(x: Ball) -> Ball:
    return functions.sigmoidal(
        lambda t: 1 - error_function.erf(t), lambda t: -2 / ROOT_PI * np.exp(-t * t), x
    )


def _ndtr(x: Ball) -> Ball:
    return multiply(add(number(1), _erf(multiply(x, number(math.sqrt(0.5))))), number(0.5))


def _zero_or(x: Ball, other: Ball, result: Ball) -> Ball:
    """xlogy's convention: 0 where x is 0, unless the other operand is NaN."""
    vanishes = branches.logical(
        np.logical_and,
        branches.compare(np.equal, x, number(0)),
        branches.logical(np.logical_not, branches.classify(np.isnan, other)),
    )
    return branches.where(vanishes, number(0), result)


def _heaviside(x: Ball, at_zero: Ball) -> Ball:
    side = branches.staircase(lambda values: np.heaviside(values, 0.0), x)
    return branches.where(branches.compare(np.equal, x, number(0)), at_zero, side)


def _floor_divide(x: Ball, y: Ball) -> Ball:
    steps = branches.staircase(np.floor, divide(x, y))
    value = x.value // y.value
    return Ball(value, radius_of(steps) + branches.distance(value, steps.value))


def _one_minus_square(x: Ball) -> Ball:
    return subtract(number(1), square(x))


def _inverse(function: np.ufunc, divisor: Step) -> Step:
    return partial(functions.inverse, function, divisor)


STEPS: dict[str, Step] = {
    "add": add,
    "subtract": subtract,
    "multiply": multiply,
    "divide": divide,
    "negative": negative,
    "positive": attrs.evolve,
    "conjugate": attrs.evolve,
    "square": square,
    "reciprocal": reciprocal,
    "absolute": branches.absolute,
    "fabs": branches.absolute,
    "copysign": branches.copysign,
    "signbit": branches.signbit,
    "heaviside": _heaviside,
    "floor_divide": _floor_divide,
    "fmod": partial(functions.modulo, np.fmod, np.trunc),
    "remainder": partial(functions.modulo, np.remainder, np.floor),
    "power": functions.power,
    "float_power": functions.power,
    "ldexp": lambda x, exponent: multiply(x, branches.staircase(np.exp2, exponent)),
    "sqrt": functions.sqrt,
    "cbrt": _inverse(np.cbrt, lambda x: multiply(number(3), square(functions.monotonic(np.cbrt, x)))),
    "hypot": functions.hypot,
    "exp": functions.exp,
    "exp2": functions.exp2,
    "exp10": lambda x: functions.power(number(10), x),
    "expm1": functions.expm1,
    "log": functions.log,
    "log2": partial(functions.logarithm, np.log2, 2),
    "log10": partial(functions.logarithm, np.log10, 10),
    "log1p": functions.log1p,
    "logaddexp": functions.logaddexp,
    "logaddexp2": lambda x, y: divide(
        functions.logaddexp(*map(_times(math.log(2)), (x, y))), number(math.log(2))
    ),
    "sin": functions.sin,
    "cos": functions.cos,
    "tan": functions.tan,
    "sinh": functions.sinh,
    "cosh": functions.cosh,
    "tanh": partial(functions.sigmoidal, np.tanh, lambda t: 1 / np.cosh(t) ** 2),
    "arcsin": _inverse(np.arcsin, lambda x: functions.sqrt(_one_minus_square(x))),
    "arccos": _inverse(np.arccos, lambda x: negative(functions.sqrt(_one_minus_square(x)))),
    "arctan": _inverse(np.arctan, lambda x: add(number(1), square(x))),
    "arcsinh": _inverse(np.arcsinh, lambda x: functions.sqrt(add(number(1), square(x)))),
    "arccosh": _inverse(np.arccosh, lambda x: functions.sqrt(negative(_one_minus_square(x)))),
    "arctanh": _inverse(np.arctanh, _one_minus_square),
    "arctan2": functions.arctan2,
    "deg2rad": _times(math.pi / 180),
    "radians": _times(math.pi / 180),
    "rad2deg": _times(180 / math.pi),
    "degrees": _times(180 / math.pi),
    "erf": _erf,
    "erfc": _erfc,
    "ndtr": _ndtr,
    "expit": functions.expit,
    "logit": lambda x: functions.log(divide(x, subtract(number(1), x))),
    "log_expit": lambda x: negative(functions.logaddexp(number(0), negative(x))),
    "xlogy": lambda x, y: _zero_or(x, y, multiply(x, functions.log(y))),
    "xlog1py": lambda x, y: _zero_or(x, y, multiply(x, functions.log1p(y))),
    "rel_entr": lambda x, y: _zero_or(x, y, multiply(x, subtract(functions.log(x), functions.log(y)))),
}
for _step, _ufuncs in (
    (branches.extreme, (np.maximum, np.minimum, np.fmax, np.fmin)),
    (branches.staircase, (np.floor, np.ceil, np.trunc, np.rint, np.sign)),
    (branches.compare, (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)),
    (branches.classify, (np.isnan, np.isinf, np.isfinite)),
    (branches.logical, (np.logical_and, np.logical_or, np.logical_xor, np.logical_not)),
):
    STEPS.update({ufunc.__name__: partial(_step, ufunc) for ufunc in _ufuncs})

# Arithmetic on constants gives a constant, except that these turn a relative error into an absolute one.
OF_ANGLES = ("sin", "cos", "tan")

# On uncertain integers, these are out by no more than their operands together.
_CONTRACTIONS = ("add", "subtract", "negative", "positive", "absolute", "maximum", "minimum")


def apply(name: str, function: Callable[..., Any], operands: Sequence[Ball]) -> Ball:
    """One elementwise step with a float result or a float operand."""
    if operands[0].constant and all(ball.constant for ball in operands) and name not in OF_ANGLES:
        value = function(*(ball.value for ball in operands))
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "b":
            return Ball(value)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "f":
            return constant(value, current().rules)
    # np.frompyfunc(math.erf, 1, 1) is a ufunc named "erf (vectorized)".
    step = STEPS.get(name) or STEPS.get(name.removesuffix(" (vectorized)"))
    if step is None:
        raise unfollowable(f"the function {name}")
    return step(*map(as_float, operands))


def apply_discrete(function: np.ufunc, value: Any, operands: Sequence[Ball]) -> Ball:
    """A step from integers or booleans, some of them uncertain, to `value`, which is of their kind too."""
    if all(ball.value.dtype.kind == "b" for ball in operands):
        if value.dtype.kind == "b":
            return branches.logical(function, *operands)
    elif value.dtype.kind == "b" and function.__name__ in STEPS:
        return STEPS[function.__name__](*map(as_float, operands))
    radius = spread_to(sum(map(radius_of, operands), np.float64(0)), value.shape)
    if function is np.multiply:
        x, y = (abs(ball.value.astype(np.float64)) + 2 * radius_of(ball) for ball in operands)
        radius = np.nan_to_num(x * radius_of(operands[1]) + y * radius_of(operands[0]), nan=0, posinf=np.inf)
    elif function.__name__ not in _CONTRACTIONS:
        radius = np.where(radius > 0, np.inf, 0.0)
    return Ball(value, radius)
