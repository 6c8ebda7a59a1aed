"""Sums in any order: along axes, running, scattered, of gradients, and in matrix products."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..graph import patterns
from ..graph.ball import Ball, finite_part, is_exact, is_whole, magnitude, peak, radius_of, unjudge, widen
from ..graph.node import Node, apply, current
from ..graph.rules import REACH, Rules
from . import moves
from .arithmetic import SHORT_CHAIN, divide, multiply, sum_error, sums_exactly
from .branches import may_round
from .leaves import adjust, one_over
from .moves import Places, Scattered, Shape

# Without a fused multiply-add each term of a product is rounded before it is added. That may lose a · Σ|x|,
# as two more additions may, and shows when the sum is short.
PRODUCT_EXTRA_TERMS = 2

# When a kernel rounds each term of a product of length n, unrelated errors come to at most about this many
# times Σ|x| / √n. Terms of a few distinct values can all err one way, so the reach always covers Σ|x|.
UNRELATED_ROUNDINGS = 4

# From this length, the reruns look at how large a product's partial sums get, over this many blocks and
# lanes.
LONG_PRODUCT, GROUPS = 256, 16

# What `_typical_product_error` comes to for terms of one sign: roundings of the result, for each term.
ONE_SIGN_SHARE = 3 / 32

# However far a kernel's scores are off, one term of its softmax is exp(0), give or take a rounding of the
# scaled maximum. So its divisor is never zero, and NaN is no honest result of dividing by it.
TOP_TERM = 0.5


def _summed(
    rules: Rules, value: Any, x: Ball, add_up: Callable[[Any], Any], count: Any, *, serial: bool = False
) -> Ball:
    """`add_up` is linear with weights of 0 and 1, and gives each result `count` terms.

    Atomic additions are `serial`, so terms that were scaled first err as in any sum, integers or not.
    """
    mass, size = (value, value) if x.least >= 0 else (add_up(abs(x.value)), abs(value))
    ordinary = peak(mass) <= rules.sum_limit / 2
    if not ordinary:
        mass, size = add_up(finite_part(abs(x.value))), finite_part(size)
    whole = ordinary and is_whole(x)
    radius = sum_error(count, mass, size, whole and not serial, rules) + (size * rules.unit + rules.tiny)
    if rules.typical and not whole:
        # After a term that dwarfs the rest, of about Σx² / Σ|x|, every addition is rounded at its size, and
        # not at half the sum's on average. Equal terms then all round one way.
        radius += finite_part(add_up(np.square(x.value)) / mass) * (count * rules.sum_unit / 8)
    if not isinstance(count, int):
        radius = np.where(count > 1, radius, 0.0)
    if x.radius is not None:
        radius += add_up(x.radius)
    if not ordinary:
        radius = np.where((mass + REACH * radius > rules.sum_limit) & (count > 1), np.inf, radius)
    exact = whole and sums_exactly(mass, size, rules)
    return Ball(value, radius, exact, least=0.0 if x.least >= 0 else -math.inf, whole=exact)


def total(x: Node, axes: Shape, keepdims: bool) -> Node:
    """Whether the axes are kept is a move, so that both spellings are one sum."""
    result = apply("sum", x, params=(tuple(sorted(axes)),))
    return result if keepdims else moves.move(result, lambda array: array.squeeze(axes))


def add_along(axes: Shape, array: Any) -> Any:
    return np.add.reduce(array, axes, None, None, True)  # type: ignore[call-overload]


def _as_one_product(rules: Rules, node: Node, ball: Ball, count: int) -> Ball:
    """A kernel may take a sum of matrix products as one, and add each small term to all that came before."""
    (products,), (axes,) = node.args, node.params
    if (source := patterns.core(products)).op != "matmul" or (terms := patterns.terms_of(source)) < 2:
        return ball
    size = np.maximum(abs(node.value), np.sqrt(add_along(axes, np.square(products.value))))
    return widen(ball, finite_part(size) * (count * terms * ONE_SIGN_SHARE * rules.sum_unit))


def bound_sum(rules: Rules, node: Node, x: Ball) -> Ball:
    (axes,) = node.params
    count = math.prod([x.value.shape[axis] for axis in axes])
    if count > 1:
        result = _summed(rules, node.value, x, lambda array: add_along(axes, array), count)
        if not rules.typical and patterns.sums_from_the_top(node):
            result.least = TOP_TERM
        return _as_one_product(rules, node, result, count) if rules.typical else result
    radius = None if x.radius is None else add_along(axes, x.radius)
    return Ball(node.value, radius, x.exact, min(x.least, 0.0), x.whole or None)


def pull_sum(node: Node, grad: Node, which: int) -> Node:
    return moves.broadcast(grad, node.args[0].value.shape)


def mean(x: Node, axes: Shape, keepdims: bool, *, fewer: float = 0) -> Node:
    """The sum over the count less `fewer`."""
    count = max(math.prod([x.value.shape[axis] for axis in axes]) - fewer, 0)
    result = multiply(total(x, axes, True), one_over(count))
    return result if keepdims else moves.move(result, lambda array: array.squeeze(axes))


def running_total(x: Node, axis: int) -> Node:
    return apply("cumsum", x, params=(axis,))


def bound_cumsum(rules: Rules, node: Node, x: Ball) -> Ball:
    (axis,) = node.params
    count = np.arange(1.0, x.value.shape[axis] + 1).reshape((-1,) + (1,) * (x.value.ndim - 1 - axis))
    return _summed(rules, node.value, x, lambda array: np.add.accumulate(array, axis), count)


def pull_cumsum(node: Node, grad: Node, which: int) -> Node:
    def flipped(x: Node) -> Node:
        return moves.move(x, lambda array: np.flip(array, node.params[0]))

    return flipped(running_total(flipped(grad), node.params[0]))


def scatter_total(base: Node, positions: np.ndarray, updates: Node) -> Node:
    """The base, with each update added at its row-major position."""
    return apply("scatter", base, moves.broadcast(updates, positions.shape), params=(Places(positions),))


def add_at(places: Places, base: Any, updates: Any) -> Any:
    return base + np.bincount(places.positions.ravel(), np.ravel(updates), base.size).reshape(base.shape)


def _joined(balls: Sequence[Ball]) -> Ball:
    exact = all(map(is_exact, balls))
    joined = Ball(np.concatenate([np.ravel(ball.value) for ball in balls]), None, exact)
    joined.least, joined.whole = min(ball.least for ball in balls), all(map(is_whole, balls))
    if any(ball.radius is not None for ball in balls):
        joined.radius = np.concatenate([np.ravel(radius_of(ball)) for ball in balls])
    return joined


def bound_scatter(rules: Rules, node: Node, base: Ball, updates: Ball) -> Ball:
    (places,), size, occupied = node.params, base.value.size, base.value != 0

    def add_up(array: np.ndarray) -> np.ndarray:
        return add_at(places, array[:size].reshape(base.value.shape), array[size:])

    count = add_at(places, occupied, np.ones(updates.value.size))
    result = _summed(rules, node.value, _joined([base, updates]), add_up, count, serial=True)
    if occupied.any():
        # The updates may be summed, and rounded, before they meet the base.
        added = finite_part(abs(result.value - base.value)) * occupied
        result.radius = result.radius + added * rules.unit
        result.exact = result.whole = result.exact and bool(peak(added) <= rules.whole)
    return result


def pull_scatter(node: Node, grad: Node, which: int) -> Node:
    return moves.gather(grad, node.params[0].positions) if which else grad


class Contributions:
    """Where each part of one array's gradient goes: to some row-major positions, or for None, to all."""

    def __init__(self, shape: Shape, positions: list[np.ndarray | None]) -> None:
        self.shape, self.positions = shape, positions

    def add_up(self, *parts: Any) -> Any:
        if all(where is None for where in self.positions):
            return functools.reduce(np.add, parts)
        result = np.zeros(self.shape)
        for part, where in zip(parts, self.positions, strict=True):
            if where is None:
                result += part
            else:
                np.add.at(result.reshape(-1), where.ravel(), np.ravel(part))
        return result


def gradient_total(shape: Shape, parts: Sequence[Node | Scattered]) -> Node:
    """The contributions to one array's gradient. They are one sum, in any order."""
    if len(parts) == 1 and isinstance(parts[0], Node):
        return parts[0]
    where = [part.positions if isinstance(part, Scattered) else None for part in parts]
    nodes = [part.grad if isinstance(part, Scattered) else part for part in parts]
    return apply("total", *nodes, params=(Contributions(shape, where),))


def bound_total(rules: Rules, node: Node, *parts: Ball) -> Ball:
    add_up, size = node.params[0].add_up, abs(node.value)
    mass, count = add_up(*map(magnitude, parts)), add_up(*(np.ones(part.value.shape) for part in parts))
    whole = all(map(is_whole, parts))
    # Autograd adds its branches in the tensor's own dtype, in an order of its own.
    branches = np.maximum(np.minimum(count, min(len(parts), SHORT_CHAIN)) - 2, 0)
    carried = mass * np.minimum(branches, 1 if rules.typical else SHORT_CHAIN)
    rounding = sum_error(count, mass, size, whole, rules) + (size + carried) * rules.unit + rules.tiny
    radius = add_up(*map(radius_of, parts)) + np.where(count > 1, rounding, 0.0)
    radius = np.where(mass + REACH * radius <= rules.sum_limit, radius, np.inf)
    exact = whole and sums_exactly(mass, size, rules)
    return Ball(node.value, radius, exact or (peak(count) <= 1 and all(map(is_exact, parts))), whole=exact)


def matmul(x: Node, y: Node, *, of_vectors: bool = False, of_many: bool = False) -> Node:
    """A product of stacks of matrices.

    With a vector, kernels multiply and then sum. With more than two operands, they may pair them otherwise.
    Either way each term may be rounded to compute.
    """
    return apply("matmul", x, y, params=(of_vectors, of_many))


def may_go_to_matrix_unit(x: Node, y: Node) -> bool:
    """Whether it matters that a truth spells a matrix product of these two as an elementwise one.

    A table, a mask or a square is seldom an operand of one.
    """
    distinct = patterns.unmoved(x) is not patterns.unmoved(y)
    return bool(current().rules.operand_unit) and distinct and not (x.constant or y.constant)


def _inverted(node: Node) -> Node | None:
    """What a reciprocal is of, moved as the reciprocal is."""
    source = patterns.unmoved(node)
    one = source.args[0] if source.op == "divide" else None
    if one is None or not one.constant or one.value.ndim or one.value != 1:
        return None
    return source.args[1] if source is node else moves.gather(source.args[1], node.params[0].positions)


def product(x: Node, y: Node) -> Node:
    """Elementwise. A column times a row is a matrix product of one term, which chunked kernels join.

    A softmax is a quotient, also where it is spelled with the reciprocal of its sum.
    """
    for weights, scale in ((x, y), (y, x)):
        if patterns.is_exp(weights) and (divisor := _inverted(scale)) and patterns.is_sum_of_exp(divisor):
            return divide(weights, divisor)
    for column, row in ((x, y), (y, x)) if may_go_to_matrix_unit(x, y) else ():
        tall, wide = column.value.shape, row.value.shape
        if len(tall) > 1 and tall[-1] == 1 and wide and wide[-2:-1] in ((), (1,)):
            return matmul(column, moves.reshape(row, (*wide[:-2], 1, wide[-1])))
    return multiply(x, y)


def term_rounding(rules: Rules, length: int) -> float:
    """What rounding each term of a product to compute may lose, as a share of their Σ|x|."""
    unrelated = UNRELATED_ROUNDINGS / math.sqrt(max(length, 1))
    return rules.unit * min(unrelated / 2 if rules.typical else max(unrelated, 1 / REACH), 1.0)


def bound_matmul(rules: Rules, node: Node, x: Ball, y: Ball) -> Ball:
    (of_vectors, of_many), count, size = node.params, x.value.shape[-1], abs(node.value)
    left, right = (ball if rules.matmul is None else may_round(rules.matmul, rules, ball) for ball in (x, y))
    whole = is_whole(left) and is_whole(right)
    mass, radius = _product_radius(left, right, size, whole, rules)
    if not (peak(radius) <= rules.calm and peak(mass) <= rules.sum_limit / 2):
        whole = False
        mass, radius = _wild_product_radius(left, right, size, rules)
    if (of_vectors or of_many) and not rules.typical:  # the reruns disturb the operands instead
        radius += mass * rules.unit + count * rules.tiny
    exact = whole and sums_exactly(mass, size, rules) and not (of_many and peak(mass) > rules.whole)
    if exact and of_vectors:
        exact = bool(peak(abs(x.value)) * peak(abs(y.value)) <= rules.whole)
    result = Ball(node.value, radius, exact, 0.0 if x.least >= 0 and y.least >= 0 else -math.inf, exact)
    if peak(mass) * count > rules.sum_limit and any(map(patterns.is_softmax, node.args)):
        # Attention divides last, so its sum is up to `count` times this one.
        result = unjudge(result, mass * count > rules.sum_limit)
    return result


def pull_matmul(node: Node, grad: Node, which: int) -> Node:
    other = moves.transpose_matrices(node.args[1 - which])
    left, right = (other, grad) if which else (grad, other)
    pulled = apply("matmul", left, right, params=node.params)
    if not patterns.is_softmax(node.args[which]):
        return pulled

    def through_output(rules: Rules, ball: Ball) -> Ball:
        # Attention's backward pass takes Σ p·dp as Σ grad·out, from its rounded or underflowed output.
        lost = abs(grad.value).sum(-1 - which, keepdims=True) * rules.saved_tiny
        if rules.unit > rules.fine:
            lost = lost + abs(left.value) @ abs(right.value) * term_rounding(rules, left.value.shape[-1])
        return widen(ball, lost)

    return adjust(pulled, through_output)


def _typical_product_error(x: Any, y: Any, mass: Any, size: Any, rules: Rules) -> Any:
    """Each addition errs by a share of the sum so far, and of random terms that stays near √Σx², not Σ|x|.

    The errors are taken to fall one way, as tensor cores truncate. A kernel adds by blocks or by lanes, so
    whatever those sums have beyond chance is counted in full. A term that dwarfs the rest, whose size is then
    about Σx² / Σ|x|, may swallow every later one, and so counts twice.
    """
    count = x.shape[-1]
    block, chance = -(-count // GROUPS), np.sqrt((x * x) @ (y * y))
    blocks = [slice(start, start + block) for start in range(0, count, block)]
    lanes = [slice(start, None, GROUPS) for start in range(GROUPS)]
    partial = functools.reduce(
        np.maximum,
        (sum(abs(x[..., part].copy() @ y[..., part, :]) for part in parts) for parts in (blocks, lanes)),
    )
    ordered = np.maximum(partial - 1.5 * math.sqrt(GROUPS) * chance, 0.0)
    ordered += 2 * chance * finite_part(chance / mass)
    return (count * (2 * ordered + chance + size) + 2 * math.sqrt(count) * mass) * (rules.sum_unit / 32)


def _product_radius(x: Ball, y: Ball, size: Any, whole: bool, rules: Rules) -> tuple[Any, Any]:
    left, right, count = magnitude(x), magnitude(y), x.value.shape[-1]
    mass = left @ right
    radius = sum_error(count + PRODUCT_EXTRA_TERMS, mass, size, whole, rules)
    if rules.typical and count >= LONG_PRODUCT:
        typical = _typical_product_error(x.value, y.value, mass, size, rules)
        radius = np.fmin(radius, typical + count * rules.sum_tiny)  # each term may still be flushed
    radius += size * rules.unit
    radius += rules.tiny
    if x.radius is not None:
        radius += x.radius @ (right if y.radius is None else right + REACH * y.radius)
    if y.radius is not None:
        radius += left @ y.radius
    return mass, radius


def _wild_product_radius(x: Ball, y: Ball, size: Any, rules: Rules) -> tuple[Any, Any]:
    """The same with NaN, infinity, overflow or elements that are not judged."""
    left, right = (Ball(finite_part(ball.value), finite_part(radius_of(ball))) for ball in (x, y))
    mass, radius = _product_radius(left, right, finite_part(size), False, rules)
    lost = ~(mass + REACH * radius <= rules.sum_limit)
    lost |= np.isinf(radius_of(x)).any(-1, keepdims=True) | np.isinf(radius_of(y)).any(-2, keepdims=True)

    def signless(ball: Ball) -> np.ndarray:
        return ((abs(ball.value) <= REACH * radius_of(ball)) & (radius_of(ball) > 0)).astype(np.float32)

    # An infinity times something that may be zero, or of the other sign, may be anything.
    if np.isinf(x.value).any():
        lost |= np.isinf(x.value).astype(np.float32) @ signless(y) > 0
    if np.isinf(y.value).any():
        lost |= signless(x) @ np.isinf(y.value).astype(np.float32) > 0
    return finite_part(mass), np.where(lost, np.inf, radius)
