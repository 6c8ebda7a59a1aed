"""Which primitives each ufunc is made of. Ufuncs are known by name, so scipy's need no import."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..graph.ball import distance, radius_of, spread_to, widen
from ..graph.node import Node
from ..primitives import branches, functions, sums
from ..primitives.arithmetic import add, divide, multiply, negative, reciprocal, square, subtract
from ..primitives.functions import SMOOTH
from ..primitives.gamma import DIGAMMA, LOG_GAMMA
from ..primitives.leaves import as_float, constant, fixed, number
from ..readings.bound import ball_of
from .angles import as_held
from .folding import folded
from .refusal import unfollowable

Step = Callable[..., Node]

_log, _logaddexp = SMOOTH["log"], SMOOTH["logaddexp"]


def _times(factor: float) -> Step:
    return lambda x: multiply(x, number(factor))


def _ndtr(x: Node) -> Node:
    return multiply(add(number(1), SMOOTH["erf"](multiply(x, number(math.sqrt(0.5))))), number(0.5))


def _times_log(x: Node, other: Node, log: Node) -> Node:
    """As xlogy: 0 where x is 0, unless the other operand is NaN. A finite log is still the slope there."""
    vanishes = branches.logical(
        np.logical_and,
        branches.compare(np.equal, x, number(0)),
        branches.logical(np.logical_not, branches.classify(np.isnan, other)),
    )
    if x.active and (sloped := (x.value == 0) & np.isfinite(log.value)).any():
        vanishes = branches.logical(np.logical_and, vanishes, constant(~sloped, as_float=False))
    return branches.where(vanishes, number(0), multiply(x, log))


def _ldexp(x: Node, exponent: Node) -> Node:
    """torch takes any float for the exponent, and gives it a gradient."""
    whole = not exponent.active and (np.rint(exponent.value) == exponent.value).all()
    return multiply(x, branches.staircase(np.exp2, exponent) if whole else SMOOTH["exp2"](exponent))


def _step_at_zero(values: Any) -> Any:
    return np.heaviside(values, 0.0)


def _heaviside(x: Node, at_zero: Node) -> Node:
    return branches.where(
        branches.compare(np.equal, x, number(0)), at_zero, branches.staircase(_step_at_zero, x)
    )


def _floor_divide(x: Node, y: Node) -> Node:
    steps, value = ball_of(branches.staircase(np.floor, divide(x, y))), x.value // y.value
    return fixed(value, widen(steps, distance(value, steps.value)).radius)


STEPS: dict[str, Step] = {
    **SMOOTH,
    "add": add,
    "subtract": subtract,
    "multiply": sums.product,
    "divide": divide,
    "negative": negative,
    "positive": lambda x: x,
    "conjugate": lambda x: x,
    "square": square,
    "reciprocal": reciprocal,
    "absolute": branches.absolute,
    "fabs": branches.absolute,
    "copysign": branches.copysign,
    "heaviside": _heaviside,
    "floor_divide": _floor_divide,
    "fmod": partial(functions.modulo, np.fmod, np.trunc),
    "remainder": partial(functions.modulo, np.remainder, np.floor),
    "power": functions.power,
    "float_power": functions.power,
    "ldexp": _ldexp,
    "sqrt": functions.sqrt,
    "exp": functions.exp,
    "exp10": lambda x: functions.power(number(10), x),
    "logaddexp2": lambda x, y: divide(_logaddexp(*map(_times(math.log(2)), (x, y))), number(math.log(2))),
    "deg2rad": _times(math.pi / 180),
    "radians": _times(math.pi / 180),
    "rad2deg": _times(180 / math.pi),
    "degrees": _times(180 / math.pi),
    "ndtr": _ndtr,
    "gammaln": LOG_GAMMA,
    "lgamma": LOG_GAMMA,
    "psi": DIGAMMA,
    "betaln": lambda x, y: subtract(add(LOG_GAMMA(x), LOG_GAMMA(y)), LOG_GAMMA(add(x, y))),
    "logit": lambda x: _log(divide(x, subtract(number(1), x))),
    "expit": lambda x: functions.times_sigmoid(number(1), x),
    "silu": lambda x: functions.times_sigmoid(x, x),
    "log_expit": lambda x: negative(_logaddexp(number(0), negative(x))),
    "xlogy": lambda x, y: _times_log(x, y, _log(y)),
    "xlog1py": lambda x, y: _times_log(x, y, SMOOTH["log1p"](y)),
    "rel_entr": lambda x, y: _times_log(x, y, subtract(_log(x), _log(y))),
}
for _step, _ufuncs in (
    (branches.extreme, (np.maximum, np.minimum, np.fmax, np.fmin)),
    (branches.staircase, (np.floor, np.ceil, np.trunc, np.rint, np.sign)),
    (branches.compare, (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)),
    (branches.classify, (np.isnan, np.isinf, np.isfinite, np.signbit)),
    (branches.logical, (np.logical_and, np.logical_or, np.logical_xor, np.logical_not)),
):
    STEPS.update({ufunc.__name__: partial(_step, ufunc) for ufunc in _ufuncs})

# Arithmetic on constants gives a constant, except that these turn a relative error into an absolute one.
OF_ANGLES = ("sin", "cos", "tan")

# On uncertain integers, these are out by no more than their operands together.
_CONTRACTIONS = ("add", "subtract", "negative", "positive", "absolute", "maximum", "minimum")


def apply(name: str, function: Callable[..., Any], operands: Sequence[Node]) -> Node:
    """One elementwise step with a float result or a float operand."""
    if operands[0].constant and all(node.constant for node in operands) and name not in OF_ANGLES:
        value = function(*(node.value for node in operands))
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "bf":
            is_flag = value.dtype.kind == "b"
            return constant(value, as_float=False) if is_flag else folded(name, function, value, operands)
    # np.frompyfunc(math.erf, 1, 1) is a ufunc named "erf (vectorized)".
    step = STEPS.get(name) or STEPS.get(name.removesuffix(" (vectorized)"))
    if step is None:
        raise unfollowable(f"the function {name}")
    floats = map(as_float, operands)
    return step(*map(as_held, floats) if name in OF_ANGLES else floats)


def apply_discrete(function: np.ufunc, value: Any, operands: Sequence[Node]) -> Node:
    """A step from integers or booleans, some of them uncertain, to `value`, which is of their kind too."""
    if all(node.value.dtype.kind == "b" for node in operands):
        if value.dtype.kind == "b":
            return branches.logical(function, *operands)
    elif value.dtype.kind == "b" and function.__name__ in STEPS:
        return STEPS[function.__name__](*map(as_float, operands))
    balls = [ball_of(node) for node in operands]
    radius = spread_to(sum(map(radius_of, balls), np.float64(0)), value.shape)
    if function is np.multiply:
        x, y = (abs(ball.value.astype(np.float64)) + 2 * radius_of(ball) for ball in balls)
        parts = (x * radius_of(balls[1]), y * radius_of(balls[0]))
        radius = sum(np.nan_to_num(part, nan=0, posinf=np.inf) for part in parts)
    elif function.__name__ not in _CONTRACTIONS:
        radius = np.where(radius > 0, np.inf, 0.0)
    return fixed(value, radius)
