"""The logarithm of the gamma function and its first two derivatives, which have poles at 0, −1, −2, …"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..formats import FLOAT32
from ..graph.ball import Ball, radius_of, unjudge, widen
from ..graph.node import Node
from ..graph.rounding import corner_spread, finish
from ..graph.rules import HEADROOM, REACH, Rules
from .arithmetic import multiply
from .functions import TRANSCENDENTAL_ROUNDINGS, Function, Smooth

# Stirling's series is taken this far above the argument, where the first term left out is below 1e-17.
SHIFT = 16
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)

# A kernel shifts its argument by about this much, for Stirling's series or Lanczos's. It then subtracts terms
# of the size of the function there, so its error does not vanish at the function's zeros.
KERNEL_SHIFT, TERM_ROUNDINGS = 8, 2

# Below zero it reflects, by the sine of π·x. That product and π itself are rounded.
REFLECTION_ROUNDINGS = 2


def _to_pole(x: Any) -> Any:
    return abs(x - np.minimum(np.rint(x), 0))


def _log_gamma(x: Any) -> Any:
    # math.lgamma raises at a pole, and where its result would pass 1e308.
    infinite = (_to_pole(x) == 0) | (abs(x) > 1e305)
    return np.where(infinite, np.inf, np.vectorize(math.lgamma, otypes=[float])(np.where(infinite, 1.0, x)))


def _digamma(x: Any) -> Any:
    mirrored = np.where(x < 0, 1 - x, x)
    far = mirrored + SHIFT
    series = sum(b / (2 * k) * far ** (-2 * k) for k, b in enumerate(_BERNOULLI, 1))
    value = np.log(far) - 0.5 / far - series - sum(1 / (mirrored + step) for step in reversed(range(SHIFT)))
    return np.where(x < 0, value - math.pi / np.tan(math.pi * (x - np.rint(x))), value)


def _trigamma(x: Any) -> Any:
    mirrored = np.where(x < 0, 1 - x, x)
    far = mirrored + SHIFT
    series = sum(b * far ** (-2 * k - 1) for k, b in enumerate(_BERNOULLI, 1))
    value = 1 / far + 0.5 / far**2 + series + sum((mirrored + step) ** -2 for step in reversed(range(SHIFT)))
    return np.where(x < 0, (math.pi / np.sin(math.pi * (x - np.rint(x)))) ** 2 - value, value)


def _bound(terms: Function, slope: Function | None = None) -> Callable[..., Ball]:
    """`terms` gives the size of what a kernel adds up, from its shifted argument.

    Between two poles each function is monotonic or convex, so the ends of an interval bound it, or its slope.
    """

    def bound(rules: Rules, node: Node, x: Ball) -> Ball:
        function, value = node.params[0].function, node.value
        if (x.value < 0).any():
            x = widen(x, np.maximum(-x.value, 0) * (REFLECTION_ROUNDINGS * rules.fine))
        reach = REACH * radius_of(x)
        if slope is None or x.radius is None:
            spread = corner_spread(function, value, (x,))
        else:
            steepest = np.maximum(abs(slope(x.value - reach)), abs(slope(x.value + reach)))
            spread = np.where(reach > 0, steepest * x.radius, 0.0)
        # In float64, torch cuts the series of the second derivative where float32 would: at 5e-10.
        fine = max(rules.fine, FLOAT32.unit_roundoff / 64) if function is _trigamma else rules.fine
        radius = abs(value) * (rules.unit + TRANSCENDENTAL_ROUNDINGS * fine) + spread
        mass = terms(abs(x.value) + KERNEL_SHIFT)
        radius += mass * (TERM_ROUNDINGS * rules.fine)
        # Libraries agree on the infinity at a pole only for log Γ itself.
        at_pole = _to_pole(x.value) <= reach
        lost = at_pole if slope is None else at_pole & (reach > 0)
        return unjudge(finish(value, radius, function, (x,), rules), lost | (mass > rules.limit / HEADROOM))

    return bound


def _smooth(function: Function, bound: Callable[..., Ball], derivative: Smooth | None = None) -> Smooth:
    pulls = () if derivative is None else (lambda grad, y, x: multiply(grad, derivative(x)),)
    return Smooth(function, pulls, bound, to_pole=_to_pole)


DIGAMMA = _smooth(_digamma, _bound(lambda t: 4 * np.log(t)), _smooth(_trigamma, _bound(np.reciprocal)))
LOG_GAMMA = _smooth(_log_gamma, _bound(lambda t: t * np.log(t), _digamma), DIGAMMA)
