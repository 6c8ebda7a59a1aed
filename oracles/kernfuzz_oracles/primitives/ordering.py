"""Steps that rank elements along an axis: max, argmax, sort and argsort."""

from __future__ import annotations

from typing import Any

import attrs
import numpy as np

from ..graph.ball import Ball, distance, firm_radius, radius_of, unjudge, widen
from ..graph.node import Node, apply
from ..graph.rules import JUMP, REACH, Rules
from . import moves
from .arithmetic import correction, multiply
from .branches import contender_radius
from .leaves import fixed
from .moves import Shape


@attrs.frozen(eq=False)
class Ties:
    """For each result of an argmax, in row-major order, which indices are right."""

    candidates: np.ndarray

    def accepts(self, got: np.ndarray) -> np.ndarray:
        index = got.reshape(-1).astype(np.float64)
        valid = (index >= 0) & (index < self.candidates.shape[1]) & (index == np.rint(index))
        chosen = self.candidates[np.arange(index.size), np.where(valid, index, 0).astype(np.intp)]
        return (valid & chosen).reshape(got.shape)


def _candidates(function: np.ufunc, x: Ball, axes: Shape) -> np.ndarray:
    """Which elements a kernel may find to be the greatest, or the least."""
    value = x.value if function in (np.maximum, np.fmax) else -x.value
    radius = firm_radius(x)
    reach = 0.0 if radius is None else REACH * radius
    best = np.max if function in (np.maximum, np.minimum) else np.fmax.reduce
    sure = best(np.where(np.isinf(reach), -np.inf, value - reach), axis=axes, keepdims=True)
    return np.where(np.isnan(sure), np.isnan(value), value + reach >= sure) | np.isinf(reach)


def extreme(function: np.ufunc, x: Node, axes: Shape, keepdims: bool) -> Node:
    result = apply("max", x, params=(function, tuple(sorted(axes))))
    return result if keepdims else moves.move(result, lambda array: array.squeeze(axes))


def bound_max(rules: Rules, node: Node, x: Ball) -> Ball:
    result = Ball(node.value, None, x.exact, x.least, x.whole or None)
    if x.radius is not None:
        result.radius = contender_radius(x, node.value).max(node.params[1], keepdims=True, initial=0.0)
    return result


def pull_max(node: Node, grad: Node, which: int) -> Node:
    return multiply(correction(grad), apply("share", node.args[0], params=(node,)))


def share_out(maximum: Node, x: Any) -> Any:
    """Each element's share of the gradient of a maximum. The truth splits it evenly among ties."""
    tied = maximum.args[0].value == maximum.value
    shares = tied.astype(np.float64)
    if np.count_nonzero(tied) != maximum.value.size:
        shares /= np.maximum(shares.sum(maximum.params[1], keepdims=True), 1)
    return shares


def bound_share(rules: Rules, node: Node, x: Ball) -> Ball:
    """Frameworks split the gradient among ties, or give it all to one of them."""
    (maximum,), share = node.params, node.value
    function, axes = maximum.params
    candidates = _candidates(function, x, axes)
    contested = candidates & (candidates.sum(axes, keepdims=True) > 1)
    if rules.even_shares and x.radius is None:
        contested = np.False_
    radius = contested * (JUMP * np.maximum(share, 1 - share)) if contested.any() else None
    return unjudge(Ball(share, radius, least=0.0), np.isnan(maximum.value))


def extreme_index(function: np.ufunc, x: Ball, axis: int) -> Node:
    index = (np.argmax if function is np.maximum else np.argmin)(x.value, axis)
    candidates = _candidates(function, x, (axis,))
    if x.radius is not None:  # what is not judged may be NaN, and then a kernel's choice is any
        candidates |= np.isinf(x.radius).any(axis, keepdims=True)
    tied = candidates.sum(axis) > 1
    node = fixed(index, np.where(tied, np.inf, 0.0))
    if tied.any():
        node.alternatives = Ties(np.moveaxis(candidates, axis, -1).reshape(-1, x.value.shape[axis]))
    return node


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


def sort_order(x: Ball, axis: int, *, stable: bool) -> Node:
    order = np.argsort(x.value, axis, kind="stable")
    return fixed(order, np.where(_unsure_ranks(x, order, axis, stable=stable), np.inf, 0.0))


def sort(x: Node, axis: int) -> Node:
    return apply("sort", x, params=(axis,))


def bound_sort(rules: Rules, node: Node, x: Ball) -> Ball:
    (axis,), result = node.params, Ball(node.value, None, x.exact, x.least, x.whole or None)
    if x.radius is not None:
        ends = [np.sort(x.value + sign * REACH * x.radius, axis) for sign in (-1, 1)]
        radius = np.maximum(*(distance(end, result.value) for end in ends)) / REACH
        result.radius = np.where(np.isinf(x.radius).any(axis, keepdims=True), np.inf, radius)
    return result


def pull_sort(node: Node, grad: Node, which: int) -> Node:
    (axis,), (x,) = node.params, node.args
    ranked = apply("ranked", grad, x, params=(axis,))
    rank = np.argsort(np.argsort(x.value, axis, kind="stable"), axis)
    return moves.move(ranked, lambda array: np.take_along_axis(array, rank, axis))


def bound_ranked(rules: Rules, node: Node, grad: Ball, x: Ball) -> Ball:
    """The gradient of a sorted array. A tied element may get that of any tied rank."""
    (axis,) = node.params
    unsure = _unsure_ranks(x, np.argsort(x.value, axis, kind="stable"), axis, stable=False)
    if not unsure.any():
        return grad
    size = np.where(unsure, JUMP * abs(grad.value) + radius_of(grad), 0.0)
    return widen(grad, np.where(unsure, size + size.max(axis, keepdims=True), 0.0))
