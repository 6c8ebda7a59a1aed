"""A ball: an array of values, each with a radius that bounds an honest kernel's error."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import numpy as np

from ..formats import Format, format_of, is_float, nearest
from .rules import REACH, Rules, current, flushes

# A constant such as 10000 ** (-i / d) takes a kernel several steps in its registers before it is rounded.
CONSTANT_STEPS = 8

# A coordinate such as (i + 0.5) · scale − 0.5 is rounded this often, the scale included.
COORDINATE_STEPS = 3

_FLOAT64, _ZERO = np.dtype(np.float64), np.float64(0)


class Kind(enum.Enum):
    """Where a ball came from, for the formulas that kernels are known to compute another way."""

    OTHER = enum.auto()
    MASK = enum.auto()  # zeros and ones
    EXP = enum.auto()
    ONE_PLUS_EXP = enum.auto()
    SUM_OF_EXP = enum.auto()
    LOG_SUM_EXP = enum.auto()
    SOFTMAX = enum.auto()
    MAXIMUM = enum.auto()
    SHIFTED = enum.auto()  # less its maximum
    ROOT = enum.auto()
    ROUNDED = enum.auto()  # integers in the kernel too, though perhaps not the same ones
    WAVE = enum.auto()  # the sine or cosine of a constant


@attrs.define(eq=False)
class Node:
    """A step on the tape: for each operand, how the result's gradient becomes that operand's."""

    shape: tuple[int, ...]
    pulls: list[tuple[Node, Callable[[Ball], Any]]]
    # For a write in place: the array before it, and the flat positions that the write replaced.
    overwrote: tuple[Node | None, np.ndarray] | None = None


class Terms(NamedTuple):
    """The terms of a matrix product, and of what has been made of it by scaling and summing."""

    mass: Any  # for each element, the sum of their sizes
    length: int  # of the shortest of the products


@attrs.define(eq=False)
class Ball:
    """Never changed once a step has returned it, so balls share their arrays freely.

    An infinite radius means that the element is not judged. A NaN or infinite value with a finite radius
    must be matched. Integers and booleans are balls only while some element is uncertain.
    """

    value: Any
    # The value's shape, never NaN; None for all zero.
    radius: Any = None
    # The steps as written make no error. The radius is then only for kernels that rearrange later steps.
    exact: bool = False
    # A lower bound on every element, in the kernel too: a sum of squares is never negative.
    least: float = -math.inf
    # Depends on no float input.
    constant: bool = False
    kind: Kind = Kind.OTHER
    # For EXP and ONE_PLUS_EXP the exponent; for MAXIMUM a Race, and for SHIFTED a Shift.
    source: Any = None
    node: Node | None = None
    # For the result of one addition, |x| + |y|; of several, each element's (count, Σ|x|, inherited radius).
    pair: Any = None
    chain: tuple[Any, Any, Any] | None = None
    # When products are regrouped: the largest and the smallest partial product of this one's factors.
    factors: tuple[Any, Any] | None = None
    # For a sum or a matrix product, how many terms each element has.
    terms: int = 0
    expanded: Terms | None = None
    # Where an addition overflowed downwards for certain, as it does with the least float for a mask. Those
    # elements are not judged, but max may pass over them and their exp is 0.
    sunk: Any = None
    # The step met NaN, an infinity or the end of the range.
    mended: bool = False
    # The other right answers, when this ball is an output.
    alternatives: Any = None
    whole: bool | None = None


def peak(array: Any) -> float:
    """The largest element, or NaN if there is one, or 0 if there is none."""
    if not array.ndim:
        return array
    # argmax stops at a NaN too, and on a small array takes a fraction of the time of max.
    largest = array.flat[array.argmax()] if array.size else _ZERO
    return _ZERO if largest < 0 else largest


def is_exact(ball: Ball) -> bool:
    return ball.radius is None or ball.exact


def is_whole(ball: Ball) -> bool:
    """Whether the kernel holds exactly these values, and they are integers."""
    if ball.whole is None:
        value = ball.value
        ball.whole = bool(
            (ball.exact or ball.radius is None)
            and (value.size == 0 or float(value.item(0)).is_integer())
            and (np.rint(value) == value).all()
            and (ball.radius is None or peak(abs(value)) <= current().rules.whole)
        )
    return ball.whole


def firm_radius(ball: Ball) -> Any:
    """The radius to use where the value is looked at as it is: none for exact integers."""
    return None if ball.exact and is_whole(ball) else ball.radius


def radius_of(ball: Ball) -> Any:
    return np.zeros(ball.value.shape) if ball.radius is None else ball.radius


def magnitude(ball: Ball) -> Any:
    return ball.value if ball.least >= 0 else abs(ball.value)


def spread_to(array: Any, shape: tuple[int, ...]) -> Any:
    return array if array.shape == shape else np.broadcast_to(array, shape)


def distance(first: Any, second: Any) -> Any:
    """|first − second|, where like infinities and NaNs are 0 apart and unlike ones infinitely far."""
    gap = abs(first - second)
    if peak(gap) < np.inf:
        return gap
    same = (first == second) | (np.isnan(first) & np.isnan(second))
    return np.where(same, 0.0, np.where(np.isnan(gap), np.inf, gap))


def widen(ball: Ball, extra: Any) -> Ball:
    """The same step with more radius. Where the extra is NaN, the element is not judged."""
    radius = spread_to(np.asarray(extra if ball.radius is None else ball.radius + extra), ball.value.shape)
    if not peak(radius) < np.inf:
        radius = np.where(np.isnan(radius), np.inf, radius)
    return Ball(
        ball.value,
        radius,
        least=ball.least,
        kind=ball.kind,
        source=ball.source,
        node=ball.node,
        factors=ball.factors,
        expanded=ball.expanded,
    )


def unjudge(ball: Ball, where: Any) -> Ball:
    return widen(ball, np.where(where, np.inf, 0.0)) if np.any(where) else ball


def without_sunk(ball: Ball) -> Ball:
    """The ball with an exact −inf for what has sunk."""
    if ball.sunk is None:
        return ball
    value, radius = np.where(ball.sunk, -np.inf, ball.value), np.where(ball.sunk, 0.0, ball.radius)
    return Ball(value, radius, node=ball.node)


def is_wild(ball: Ball) -> Any:
    """Where the kernel may hold NaN or an infinity."""
    return ~np.isfinite(ball.value if ball.radius is None else ball.value + ball.radius)


def near(ball: Ball, gap: Any) -> Any:
    """Where the gap is within the ball's reach, or NaN."""
    radius = firm_radius(ball)
    return ~(gap > (0.0 if radius is None else REACH * radius))


def record(result: Ball, *pulls: tuple[Ball, Callable[[Ball], Any]]) -> Ball:
    """Put a fresh result on the tape, if there is one and an operand is on it."""
    tape = current().tape
    if tape is not None:
        live = [(operand.node, pull) for operand, pull in pulls if operand.node is not None]
        if live:
            result.node = Node(result.value.shape, live)
            tape.append(result.node)
    return result


def rounding_error(values: Any, target: Format) -> Any:
    """How far rounding to the format may move each value: 0 for those that it holds."""
    moved = (nearest(values, target) != values) & np.isfinite(values)
    return np.where(moved, np.maximum(abs(values) * target.unit_roundoff, target.smallest), 0.0)


def from_input(array: np.ndarray, rules: Rules) -> Ball:
    ball = Ball(array.astype(np.float64))
    stored = format_of(array.dtype)
    if stored.mantissa_bits > rules.compute.mantissa_bits or stored.smallest < rules.compute.smallest:
        # A kernel may bring a wider input to its own format first, but need not in order to move it.
        error = rounding_error(ball.value, rules.compute)
        if error.any():
            ball.radius, ball.exact = error, not rules.compute_declared
    if flushes(stored):
        size = abs(ball.value)
        if size.size and not size.flat[size.argmin()] >= stored.smallest_normal:
            subnormal = (size < stored.smallest_normal) & (size > 0)
            if subnormal.any():
                ball.radius, ball.exact = np.where(subnormal, size, radius_of(ball)), False
    return ball


def constant_error(value: Any, rules: Rules) -> Any:
    error = abs(value) * (rules.unit + CONSTANT_STEPS * rules.fine)
    return np.where(np.isfinite(value) & (value != 0), np.maximum(error, rules.tiny), 0.0)


def constant(data: Any, rules: Rules) -> Ball:
    """Numbers that the truth made itself. A kernel makes them too, and rounds them."""
    if isinstance(data, int | float):
        # The cache would take -0.0 for 0.0.
        return _constant_number(data, math.copysign(1, data), rules)
    data = np.asarray(data)
    value = data.astype(np.float64)
    if data.dtype.kind == "b":
        return Ball(value, least=0.0, constant=True, kind=Kind.MASK, whole=True)
    ball = Ball(value, constant=True)
    if data.dtype.kind in "iu" and peak(abs(value)) <= rules.whole:
        ball.whole = True
    elif value.any():
        held = (nearest(value, rules.compute) == value) | ~np.isfinite(value)
        if not held.all():
            ball.radius = constant_error(value, rules)
    if data.ndim and data.dtype.kind not in "iu" and current().spilled:
        ball.radius = radius_of(ball) + current().spilled
        return ball
    lowest = float(np.minimum.reduce(value - REACH * radius_of(ball), None, initial=np.inf))
    if value.size and (value >= 0).all():
        ball.least = max(lowest, 0.0)
    return ball


@functools.lru_cache(maxsize=1024)
def _constant_number(number: float, sign: float, rules: Rules) -> Ball:
    ball = constant(np.array(number, np.float64), rules)
    ball.value = ball.value[()]
    ball.radius = None if ball.radius is None else ball.radius[()]
    return ball


def number(value: float) -> Ball:
    return constant(value, current().rules)


def weight_error(ball: Ball) -> float:
    """An interpolation weight is a coordinate less its floor, so it has the error of the whole coordinate."""
    run = current()
    if not (run.coordinate and ball.constant) or ball.kind is Kind.MASK or not peak(abs(ball.value)) <= 1:
        return 0.0
    return run.coordinate * COORDINATE_STEPS * run.rules.fine


def finite_peak(array: Any) -> float:
    return peak(np.where(np.isfinite(array), abs(array), 0.0))


def as_float(ball: Ball) -> Ball:
    if ball.value.dtype == _FLOAT64:
        return ball
    assert not is_float(ball.value.dtype)
    converted = constant(ball.value, current().rules)
    if ball.radius is None:
        return converted
    least = 0.0 if ball.value.dtype.kind in "bu" else -math.inf
    return Ball(converted.value, radius_of(converted) + ball.radius, least=least)
