"""Sums in any order: along axes, running, scattered, and in matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from . import moves, nesting, regrouping
from .arithmetic import multiply, sum_error, sums_exactly
from .ball import (
    Ball,
    Kind,
    Terms,
    is_whole,
    magnitude,
    peak,
    radius_of,
    record,
    spread_to,
    unjudge,
    weight_error,
    widen,
)
from .branches import may_round
from .rules import REACH, Rules, current

# Without a fused multiply-add each term of a product is rounded before it is added. That may lose a · Σ|x|,
# as two more additions may, and shows when the sum is short.
PRODUCT_EXTRA_TERMS = 2


def _finite_part(array: Any) -> Any:
    return np.where(np.isfinite(array), array, 0.0)


def _summed(x: Ball, add_up: Callable[[Any], Any], count: Any, *, serial: bool = False) -> Ball:
    """`add_up` is linear with weights of 0 and 1, and gives each result `count` terms.

    Atomic additions are `serial`, so terms that were scaled first err as in any sum, integers or not.
    """
    rules = current().rules
    value = add_up(x.value)
    mass, size = (value, value) if x.least >= 0 else (add_up(abs(x.value)), abs(value))
    ordinary = peak(mass) <= rules.sum_limit / 2
    if not ordinary:
        mass, size = add_up(_finite_part(abs(x.value))), _finite_part(size)
    whole = ordinary and is_whole(x)
    radius = sum_error(count, mass, size, whole and not serial, rules) + (size * rules.unit + rules.tiny)
    if not isinstance(count, int):
        radius = np.where(count > 1, radius, 0.0)
    if x.radius is not None:
        radius += add_up(x.radius)
    if not ordinary:
        radius = np.where((mass + REACH * radius > rules.sum_limit) & (count > 1), np.inf, radius)
    exact = whole and sums_exactly(mass, size, rules)
    result = Ball(value, radius, exact, least=0.0 if x.least >= 0 else -math.inf, whole=exact)
    if x.kind in (Kind.EXP, Kind.SUM_OF_EXP):
        result.kind = Kind.SUM_OF_EXP
    return result


def total(x: Ball, axes: tuple[int, ...], keepdims: bool) -> Ball:
    shape = x.value.shape
    count = math.prod([shape[axis] for axis in axes])

    def add_up(array: Any) -> Any:
        return np.add.reduce(array, axes, None, None, keepdims)  # type: ignore[call-overload]

    if count > 1:
        result = _summed(x, add_up, count)
        if x.expanded is not None:
            result = nesting.summed_again(result, (x,), add_up, count, current().rules)
        result.terms = count
    else:
        radius = None if x.radius is None else add_up(x.radius)
        result = Ball(add_up(x.value), radius, x.exact, least=min(x.least, 0.0))
        result.kind = Kind.SUM_OF_EXP if x.kind is Kind.EXP else Kind.OTHER
        result.expanded = x.expanded and Terms(add_up(x.expanded.mass), x.expanded.length)
    if x.factors is not None:
        regrouping.regroup_sum(result, x, axes, keepdims, current().rules)
    if x.node is None:
        return result
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return record(result, (x, lambda grad: moves.move(grad, lambda a: spread_to(a.reshape(kept), shape))))


def mean(x: Ball, axes: tuple[int, ...], keepdims: bool, *, fewer: float = 0) -> Ball:
    """The sum over the count less `fewer`. The count stays in a register, so may exceed compute's range."""
    count = max(math.prod([x.value.shape[axis] for axis in axes]) - fewer, 0)
    share = 1 / np.float64(count)
    radius = share * (2 * current().rules.fine) if count else None
    return multiply(total(x, axes, keepdims), Ball(share, radius, least=0.0))


def running_total(x: Ball, axis: int) -> Ball:
    count = np.arange(1.0, x.value.shape[axis] + 1).reshape((-1,) + (1,) * (x.value.ndim - 1 - axis))
    result = _summed(x, lambda array: np.add.accumulate(array, axis), count)

    def flipped(ball: Ball) -> Ball:
        return moves.move(ball, lambda array: np.flip(array, axis))

    return record(result, (x, lambda grad: flipped(running_total(flipped(grad), axis))))


def scatter_total(base: Ball, positions: np.ndarray, updates: Ball) -> Ball:
    """The base, with each update added at its flat position."""
    shape, size = base.value.shape, base.value.size
    flat = positions.reshape(-1)
    terms = moves.combine(
        [Ball(ball.value, ball.radius, ball.exact, ball.least) for ball in (base, updates)],
        lambda arrays: np.concatenate([np.ravel(arrays[0]), spread_to(arrays[1], positions.shape).ravel()]),
    )

    def add_up(array: np.ndarray) -> np.ndarray:
        return (array[:size] + np.bincount(flat, array[size:], size)).reshape(shape)

    occupied = base.value != 0
    count = np.bincount(flat, minlength=size).reshape(shape) + occupied
    result = _summed(terms, add_up, count, serial=True)
    if occupied.any():
        # The updates may be summed, and rounded, before they meet the base.
        added = _finite_part(abs(result.value - base.value)) * occupied
        result.radius = result.radius + added * current().rules.unit
        result.exact = result.whole = result.exact and bool(peak(added) <= current().rules.whole)
    if updates.kind is Kind.EXP:
        result.kind = Kind.SUM_OF_EXP
    return record(result, (base, lambda grad: grad), (updates, lambda grad: moves.gather(grad, positions)))


def matmul(x: Ball, y: Ball, *, of_vectors: bool = False, of_many: bool = False) -> Ball:
    """A product of stacks of matrices.

    With a vector, kernels multiply and then sum. With more than two operands, they may pair them otherwise.
    Either way each term may be rounded to compute.
    """
    rules = current().rules
    x, y = (widen(ball, error) if (error := weight_error(ball)) else ball for ball in (x, y))
    left, right = (ball if rules.matmul is None else may_round(ball, rules.matmul) for ball in (x, y))
    value = left.value @ right.value
    count = left.value.shape[-1]
    whole = is_whole(left) and is_whole(right)
    size = abs(value)
    mass, radius = _product_radius(left, right, size, whole, rules)
    if not (peak(radius) <= rules.calm and peak(mass) <= rules.sum_limit / 2):
        whole = False
        mass, radius = _wild_product_radius(left, right, size, rules)
    if of_vectors or of_many:
        radius += mass * rules.unit + count * rules.tiny
    exact = whole and sums_exactly(mass, size, rules) and not (of_many and peak(mass) > rules.whole)
    if exact and of_vectors:
        exact = bool(peak(abs(x.value)) * peak(abs(y.value)) <= rules.whole)
    result = Ball(
        value, radius, exact, least=0.0 if x.least >= 0 and y.least >= 0 else -math.inf, whole=exact
    )
    if {x.kind, y.kind} & {Kind.SOFTMAX, Kind.EXP} and peak(mass) * count > rules.sum_limit:
        # Attention divides last, so its sum is up to `count` times this one.
        result = unjudge(result, mass * count > rules.sum_limit)
    if x.expanded is None and y.expanded is None:
        result.expanded = Terms(mass, count)
    else:
        result = nesting.summed_again(result, (x, y), np.matmul, count, rules)
    result.terms = count
    if rules.regrouped:
        regrouping.regroup_product(result, x, y, rules)

    def pull_left(grad: Ball) -> Ball:
        pulled = matmul(grad, moves.transpose_matrices(y), of_vectors=of_vectors, of_many=of_many)
        return _through_weights(pulled, x, grad, -1)

    def pull_right(grad: Ball) -> Ball:
        pulled = matmul(moves.transpose_matrices(x), grad, of_vectors=of_vectors, of_many=of_many)
        return _through_weights(pulled, y, grad, -2)

    return record(result, (x, pull_left), (y, pull_right))


def _through_weights(pulled: Ball, operand: Ball, grad: Ball, axis: int) -> Ball:
    """Attention's backward pass takes Σ p·dp as Σ grad·out, from its rounded or underflowed output."""
    if operand.kind not in (Kind.SOFTMAX, Kind.EXP):
        return pulled
    rules = current().rules
    lost = abs(grad.value).sum(axis, keepdims=True) * rules.saved_tiny
    if rules.unit > rules.fine and pulled.expanded is not None:
        lost = lost + nesting.term_rounding(pulled.expanded, rules)
    return widen(pulled, lost)


def _product_radius(x: Ball, y: Ball, size: Any, whole: bool, rules: Rules) -> tuple[Any, Any]:
    left, right = magnitude(x), magnitude(y)
    mass = left @ right
    radius = sum_error(x.value.shape[-1] + PRODUCT_EXTRA_TERMS, mass, size, whole, rules)
    radius += size * rules.unit
    radius += rules.tiny
    if x.radius is not None:
        radius += x.radius @ (right if y.radius is None else right + REACH * y.radius)
    if y.radius is not None:
        radius += left @ y.radius
    return mass, radius


def _wild_product_radius(x: Ball, y: Ball, size: Any, rules: Rules) -> tuple[Any, Any]:
    """The same with NaN, infinity, overflow or elements that are not judged."""
    left, right = (Ball(_finite_part(ball.value), _finite_part(radius_of(ball))) for ball in (x, y))
    mass, radius = _product_radius(left, right, _finite_part(size), False, rules)
    lost = ~(mass + REACH * radius <= rules.sum_limit)
    lost |= np.isinf(radius_of(x)).any(-1, keepdims=True) | np.isinf(radius_of(y)).any(-2, keepdims=True)

    def signless(ball: Ball) -> np.ndarray:
        return ((abs(ball.value) <= REACH * radius_of(ball)) & (radius_of(ball) > 0)).astype(np.float32)

    # An infinity times something that may be zero, or of the other sign, may be anything.
    if np.isinf(x.value).any():
        lost |= np.isinf(x.value).astype(np.float32) @ signless(y) > 0
    if np.isinf(y.value).any():
        lost |= signless(x) @ np.isinf(y.value).astype(np.float32) > 0
    return _finite_part(mass), np.where(lost, np.inf, radius)
