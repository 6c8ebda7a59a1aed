"""exp(x − max(x)). Where one element is the largest for certain, a kernel subtracts it from itself.

The element's error then cancels, and any other shift cancels when a softmax is normalised. The difference
itself keeps its whole radius: a fused cross-entropy computes the label's logit apart from the others.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .ball import Ball, Kind
from .rules import Rules

# A second pass may compute its scores anew, in another order. Two orders of a sum differ by far less than
# the worst case, so this share of the element's radius stays.
RECOMPUTED_SHARE = 1 / 8


class Race(NamedTuple):
    """What a maximum was taken of."""

    runners: Ball
    axes: tuple[int, ...]
    radius: Any  # the maximum's, with the reduced axes kept
    chances: Any  # for each element, its radius less half its distance from the maximum


class Shift(NamedTuple):
    x: Ball
    maximum: Ball
    radius: Any  # of the difference, to tell whether it has been widened since


def mark(difference: Ball, x: Ball, maximum: Ball) -> None:
    race = maximum.source
    if race is not None and race.runners is x and maximum.value.shape == race.radius.shape:
        difference.kind, difference.source = Kind.SHIFTED, Shift(x, maximum, difference.radius)


def exponent_radius(difference: Ball, rules: Rules) -> Any:
    shift = difference.source
    if difference.kind is not Kind.SHIFTED or shift is None or shift.radius is not difference.radius:
        return difference.radius
    x, maximum, race = shift.x, shift.maximum, shift.maximum.source
    rivals = race.chances >= -race.radius
    alone = rivals & (rivals.sum(race.axes, keepdims=True) == 1)
    alone &= (x.value == maximum.value) & (maximum.radius <= x.radius)
    # One rounding of x stays too, for a kernel that subtracts a rounded logsumexp.
    own = abs(x.value) * (rules.unit + 2 * rules.fine) + x.radius * RECOMPUTED_SHARE + rules.tiny
    return np.where(alone, np.fmin(difference.radius, own), difference.radius)
