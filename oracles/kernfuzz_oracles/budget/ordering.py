"""Steps that rank elements along an axis: max, argmax, sort and argsort."""

from __future__ import annotations

from typing import Any

import attrs
import numpy as np

from . import moves
from .ball import (
    Ball,
    Kind,
    distance,
    firm_radius,
    is_exact,
    radius_of,
    record,
    spread_to,
    unjudge,
    widen,
    without_sunk,
)
from .branches import contender_radius
from .rules import HEADROOM, JUMP, REACH, current
from .shifting import Race


@attrs.frozen(eq=False)
class Ties:
    """For each result of an argmax, in row-major order, which indices are right."""

    candidates: np.ndarray

    def accepts(self, got: np.ndarray) -> np.ndarray:
        index = got.reshape(-1).astype(np.float64)
        valid = (index >= 0) & (index < self.candidates.shape[1]) & (index == np.rint(index))
        chosen = self.candidates[np.arange(index.size), np.where(valid, index, 0).astype(np.intp)]
        return (valid & chosen).reshape(got.shape)


def _candidates(function: np.ufunc, x: Ball, axes: tuple[int, ...]) -> np.ndarray:
    """Which elements a kernel may find to be the greatest, or the least."""
    value = x.value if function in (np.maximum, np.fmax) else -x.value
    radius = firm_radius(x)
    reach = 0.0 if radius is None else REACH * radius
    best = np.max if function in (np.maximum, np.minimum) else np.fmax.reduce
    sure = best(np.where(np.isinf(reach), -np.inf, value - reach), axis=axes, keepdims=True)
    return np.where(np.isnan(sure), np.isnan(value), value + reach >= sure) | np.isinf(reach)


def extreme(function: np.ufunc, x: Ball, axes: tuple[int, ...], keepdims: bool) -> Ball:
    kept = function.reduce(x.value, axes, keepdims=True)
    if x.sunk is not None and function is np.maximum:
        sunk = x.sunk & (kept > -current().rules.limit / HEADROOM)
        x = without_sunk(attrs.evolve(x, sunk=sunk))
    result = Ball(kept if keepdims else kept.squeeze(axes)[()], None, x.exact, x.least, whole=x.whole or None)
    if x.radius is not None:
        chances = contender_radius(x, kept)
        radius = chances.max(axes, keepdims=True, initial=0.0)
        result.radius = radius if keepdims else radius.squeeze(axes)[()]
        # A backward pass computes its scores anew, so on a tape their errors do not cancel.
        if function is np.maximum and x.node is None:
            result.kind, result.source = Kind.MAXIMUM, Race(x, axes, radius, chances)

    def pull(grad: Ball) -> Ball:
        grad = moves.reshape(grad, kept.shape)
        candidates = _candidates(function, x, axes)
        count = candidates.sum(axes, keepdims=True)
        # Frameworks split the gradient among ties, or give it all to one of them.
        radius = np.where(candidates, radius_of(grad) + (count > 1) * JUMP * abs(grad.value), 0.0)
        pulled = Ball(np.where(candidates, grad.value / count, 0.0), radius)
        pulled.exact = is_exact(grad) and bool((count == 1).all())
        return unjudge(pulled, np.isnan(kept) | ~np.isfinite(grad.value + radius_of(grad)))

    return record(result, (x, pull))


def extreme_index(function: np.ufunc, x: Ball, axis: int) -> Ball:
    index = (np.argmax if function is np.maximum else np.argmin)(x.value, axis)
    candidates = _candidates(function, x, (axis,))
    if x.radius is not None:  # what is not judged may be NaN, and then a kernel's choice is any
        candidates |= np.isinf(x.radius).any(axis, keepdims=True)
    tied = candidates.sum(axis) > 1
    if not tied.any():
        return Ball(index)
    ties = Ties(np.moveaxis(candidates, axis, -1).reshape(-1, x.value.shape[axis]))
    return Ball(index, np.where(tied, np.inf, 0.0), alternatives=ties)


def _unsure_ranks(x: Ball, order: np.ndarray, axis: int, *, stable: bool) -> np.ndarray:
    """The ranks at which a kernel may put another element. A stable sort has one order for exact ties."""
    radius = firm_radius(x)
    if radius is None and stable:
        return np.zeros(order.shape, bool)

    def ranked(array: Any) -> np.ndarray:
        return np.moveaxis(np.take_along_axis(array, order, axis), axis, -1)

    value = ranked(x.value)
    value = np.where(np.isnan(value), np.inf, value)
    reach = np.zeros(value.shape) if radius is None else REACH * ranked(radius)
    highest_before = np.maximum.accumulate(value + reach, -1)[..., :-1]
    lowest_after = np.minimum.accumulate((value - reach)[..., ::-1], -1)[..., -2::-1]
    blurred = ~(highest_before < lowest_after)
    unsure = np.zeros(value.shape, bool)
    unsure[..., 1:] |= blurred
    unsure[..., :-1] |= blurred
    return np.moveaxis(unsure, -1, axis)


def sort_order(x: Ball, axis: int, *, stable: bool) -> Ball:
    order = np.argsort(x.value, axis, kind="stable")
    unsure = _unsure_ranks(x, order, axis, stable=stable)
    return Ball(order, np.where(unsure, np.inf, 0.0) if unsure.any() else None)


def sort(x: Ball, axis: int) -> Ball:
    result = Ball(np.sort(x.value, axis), None, x.exact, x.least)
    if x.radius is not None:
        ends = [np.sort(x.value + sign * REACH * x.radius, axis) for sign in (-1, 1)]
        radius = np.maximum(*(distance(end, result.value) for end in ends)) / REACH
        result.radius = np.where(np.isinf(x.radius).any(axis, keepdims=True), np.inf, radius)

    def pull(grad: Ball) -> Ball:
        order = np.argsort(x.value, axis, kind="stable")
        unsure = _unsure_ranks(x, order, axis, stable=False)
        if unsure.any():
            # A tied element may get the gradient of any tied rank.
            size = np.where(unsure, JUMP * abs(grad.value) + radius_of(grad), 0.0)
            grad = widen(grad, np.where(unsure, size + size.max(axis, keepdims=True), 0.0))
        rank = np.argsort(order, axis)
        return moves.move(grad, lambda array: np.take_along_axis(spread_to(array, rank.shape), rank, axis))

    return record(result, (x, pull))
