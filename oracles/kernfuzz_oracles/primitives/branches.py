"""Steps that choose: comparisons, where, maximum, and functions that jump."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..formats import Format, nearest
from ..graph import patterns
from ..graph.ball import (
    Ball,
    distance,
    firm_radius,
    is_exact,
    is_whole,
    is_wild,
    near,
    peak,
    radius_of,
    spread_to,
    unjudge,
    widen,
)
from ..graph.node import Node, apply, current
from ..graph.rounding import corner_spread
from ..graph.rules import JUMP, REACH, Rules, flushes, underflow
from ..graph.sameness import flat, own_threshold, same_element
from .arithmetic import multiply, negative
from .leaves import adjust, constant, number

# One for each of the two sums that such a gradient goes into, and one for the sum of those.
CANCELLED_ROUNDINGS = 3

# An element's radius comes through a sort or a maximum to within this share.
SAME_RADIUS = 1e-4

_ORDERINGS = (np.less, np.less_equal, np.greater, np.greater_equal)


def _decision(value: Any, uncertain: Any) -> Ball:
    """Booleans, of which a kernel may see the uncertain ones either way."""
    return Ball(value, spread_to(uncertain * JUMP, value.shape) if uncertain.any() else None)


def _joint_reach(x: Ball, y: Ball) -> Any:
    radii = [radius for radius in (firm_radius(x), firm_radius(y)) if radius is not None]
    return REACH * sum(radii) if radii else None


def _on_boundary(node: Node) -> Any:
    """Where either branch's derivative is a subgradient."""
    x, y = node.args
    if not (x.active or y.active) or node.params[0] not in _ORDERINGS:
        return np.False_
    equal = (x.value == y.value) & np.isfinite(x.value)
    return equal & ~(flat(x) & flat(y)) & ~own_threshold(x, y, equal) if equal.any() else equal


def compare(function: np.ufunc, x: Node, y: Node) -> Node:
    node = apply("compare", x, y, params=(function,))
    current().has_kinks |= bool(_on_boundary(node).any())
    return node


def bound_compare(rules: Rules, node: Node, x: Ball, y: Ball) -> Ball:
    reach, uncertain = _joint_reach(x, y), _on_boundary(node) if rules.kinks else np.False_
    if reach is not None:
        uncertain = uncertain | np.isinf(reach)
        close = abs(x.value - y.value) <= reach
        if close.any():
            # With other radii, one of the two has been rounded since.
            alike = abs(radius_of(x) - radius_of(y)) <= SAME_RADIUS * radius_of(x)
            itself = own_threshold(node.args[0], node.args[1], close) & alike
            uncertain = uncertain | (close & (reach > 0) & ~itself)
    return _decision(node.value, uncertain)


def classify(function: np.ufunc, x: Node) -> Node:
    """isnan, isinf, isfinite and signbit."""
    return apply("classify", x, params=(function,))


def bound_classify(rules: Rules, node: Node, x: Ball) -> Ball:
    if x.radius is None:
        return Ball(node.value)
    if node.params[0] is np.signbit:
        return _decision(node.value, ~(abs(x.value) > REACH * x.radius))
    uncertain = np.isinf(x.radius)
    if node.params[0] is not np.isnan:
        beyond = abs(x.value) + REACH * x.radius > rules.compute.largest
        uncertain = uncertain | (beyond & np.isfinite(x.value))
    return _decision(node.value, uncertain)


def truthiness(x: Node) -> Node:
    return x if x.value.dtype.kind == "b" else compare(np.not_equal, x, number(0))


def logical(function: Callable[..., Any], *operands: Node) -> Node:
    """A function of booleans: elementwise, or else one such as `any` that never falls as they rise."""
    return apply("logical", *map(truthiness, operands), params=(function,))


def bound_logical(rules: Rules, node: Node, *flags: Ball) -> Ball:
    """It is uncertain where flipping the uncertain ones can change it."""
    ends = [(flag.value & (radius_of(flag) == 0), flag.value | (radius_of(flag) > 0)) for flag in flags]
    changes = (node.params[0](*corner) != node.value for corner in itertools.product(*ends))
    return _decision(node.value, functools.reduce(np.logical_or, changes))


def where(condition: Node, x: Node, y: Node) -> Node:
    node = apply("where", condition, x, y)
    node.constant = condition.constant and x.constant and y.constant
    return node


def _chosen_from(value: Any, x: Ball, y: Ball) -> Ball:
    exact = is_exact(x) and is_exact(y)
    return Ball(value, None, exact, min(x.least, y.least), (exact and is_whole(x) and is_whole(y)) or None)


def bound_where(rules: Rules, node: Node, condition: Ball, x: Ball, y: Ball) -> Ball:
    chosen, result = condition.value, _chosen_from(node.value, x, y)
    first, second = (0.0 if ball.radius is None else ball.radius for ball in (x, y))
    if x.radius is not None or y.radius is not None:
        result.radius = spread_to(np.where(chosen, first, second), node.value.shape)
    if condition.radius is not None:
        gap = distance(np.asarray(x.value, np.float64), np.asarray(y.value, np.float64))
        either = np.where(condition.radius > 0, JUMP * gap + np.where(chosen, second, first), 0.0)
        result.radius, result.exact, result.whole = np.maximum(radius_of(result), either), False, False
    return result


def _kinks_of(condition: Node) -> Any:
    return _on_boundary(condition) if condition.op == "compare" else np.False_


def weigh(step: Node, which: int, *arrays: Any) -> Any:
    """The share of the gradient of `where` or `maximum` that goes to one argument: a half at a kink."""
    if step.op == "where":
        taken, kinks = step.args[0].value == (which == 1), _kinks_of(step.args[0])
    else:
        taken, kinks = step.args[which].value == step.value, step.args[0].value == step.args[1].value
    share = np.where(kinks, 0.5, taken) if kinks.any() else taken.astype(np.float64)
    return spread_to(share, np.broadcast_shapes(*(array.shape for array in arrays)))


def _kink_size(slopes: Sequence[Ball]) -> Any:
    """From 0 to 1, by how much the two arms' derivatives may differ, over their size."""
    size: Any = 0.0
    for first, second in zip(slopes[::2], slopes[1::2], strict=True):
        gap = abs(first.value - second.value) + REACH * (radius_of(first) + radius_of(second))
        share = np.fmin(gap / (abs(first.value) + abs(second.value)), 1.0)
        size = np.maximum(size, np.where(gap == 0, 0.0, share))
    return size


def _jump(harmless: Any, rules: Rules) -> Any:
    """Where a step's gradient is added and taken away again, any slope leaves only its roundings."""
    return np.where(harmless, CANCELLED_ROUNDINGS * rules.unit, JUMP)


def bound_weight(rules: Rules, node: Node, *args: Ball) -> Ball:
    """Where a kernel may take the other branch, its share is anything from 0 to 1.

    The two shares add up to one, so that matters only as far as the branches' slopes differ.
    """
    if by_condition := node.params[0].op == "where":
        uncertain, slopes = radius_of(args[0]) > 0, args[1:]
    else:
        (x, y), slopes = args[:2], args[2:]
        reach = _joint_reach(x, y)
        uncertain = ~(abs(x.value - y.value) > (0.0 if reach is None else reach))
    result = Ball(node.value, least=0.0)
    if uncertain.any():
        first, second = node.params[0].args[-2:]
        harmless = not by_condition and same_element(first, second) | (flat(first) & flat(second))
        result.radius = uncertain * (_jump(harmless, rules) * np.maximum(node.value, 1 - node.value))
        result.radius = result.radius * _kink_size(slopes) if slopes else result.radius
    return result if by_condition else unjudge(result, np.isnan(x.value) | np.isnan(y.value))


def pull_choice(node: Node, grad: Node, which: int, slopes: Sequence[Node] = ()) -> Node:
    deciding = node.args[:1] if node.op == "where" else node.args
    return multiply(grad, apply("weight", *deciding, *slopes, params=(node, which)))


def shield(pulled: Node, chosen: Node) -> Node:
    """A gradient from inside a branch of `where`, to which `pull_choice` gave `chosen`.

    Where the branch is not taken it is zero, even if the branch's own derivative is NaN or infinite.
    """
    return apply("shield", pulled, chosen, chosen.args[1])


def shielded(pulled: Any, chosen: Any, weight: Any) -> Any:
    return np.where((weight == 0) & (chosen == 0), 0.0, pulled)


def bound_shield(rules: Rules, node: Node, pulled: Ball, chosen: Ball, weight: Ball) -> Ball:
    untaken = (weight.value == 0) & (chosen.value == 0)
    result = Ball(node.value, None, pulled.exact, whole=pulled.whole or None)
    if pulled.radius is not None:
        result.radius = np.where(untaken & (radius_of(chosen) == 0), 0.0, pulled.radius)
    return unjudge(result, untaken & (radius_of(chosen) > 0) & is_wild(pulled))


def contender_radius(ball: Ball, winner: Any) -> Any:
    """How far each candidate for a maximum or minimum may push it. Negative when it is out of reach."""
    radius = ball.radius - abs(winner - ball.value) / REACH
    if not peak(radius) < np.inf:
        lead = distance(winner, ball.value)
        radius = np.where(np.isinf(ball.radius), np.inf, ball.radius - lead / REACH)
    return radius


def extreme(function: np.ufunc, x: Node, y: Node) -> Node:
    """maximum, minimum, fmax and fmin, none of which rounds."""
    return apply("extreme", x, y, params=(function,))


def bound_extreme(rules: Rules, node: Node, x: Ball, y: Ball) -> Ball:
    result = _chosen_from(node.value, x, y)
    if node.params[0] is np.maximum:
        result.least = max(x.least, y.least)
    for ball in (x, y):
        if ball.radius is not None:
            so_far = 0.0 if result.radius is None else result.radius
            result.radius = np.maximum(contender_radius(ball, node.value), so_far)
    return result


def absolute(x: Node) -> Node:
    return apply("absolute", x)


def bound_absolute(rules: Rules, node: Node, x: Ball) -> Ball:
    return Ball(node.value, x.radius, x.exact, max(x.least, 0.0), x.whole)


def pull_absolute(node: Node, grad: Node, which: int) -> Node:
    return multiply(grad, apply("slope", node.args[0]))


def bound_slope(rules: Rules, node: Node, x: Ball) -> Ball:
    """The derivative of |x|, which near 0 is anything from −1 to 1."""
    kink = near(x, abs(x.value))
    if not kink.any():
        return Ball(node.value)
    jump = _jump(flat(node.args[0]), rules)
    return widen(Ball(node.value), kink * (jump + jump * abs(node.value)))


def copysign(x: Node, y: Node) -> Node:
    return where(classify(np.signbit, y), negative(absolute(x)), absolute(x))


def staircase(function: Callable[[Any], Any], x: Node) -> Node:
    """floor, rint, sign and the like: exact, unless a jump is within reach."""
    return apply("staircase", x, params=(function,))


def bound_staircase(rules: Rules, node: Node, x: Ball) -> Ball:
    result = Ball(node.value, least=0.0 if x.least >= 0 else -np.inf)
    if firm_radius(x) is not None:
        radius = corner_spread(node.params[0], node.value, (x,)) * (REACH * JUMP)
        result.radius = radius if radius.any() else None
    return result


def pull_staircase(node: Node, grad: Node, which: int) -> Node:
    # Autograd passes the zero on, and it becomes NaN where an earlier derivative is infinite.
    return constant(np.zeros(node.value.shape))


def round_exactly(values: Any, target: Format) -> Any:
    """Values rounded to a format, overflowing as it does: to infinity, or to NaN if it has none."""
    rounded = nearest(values, target)
    beyond = np.copysign(np.inf, rounded) if target.has_infinity else np.nan
    return np.where(abs(rounded) > target.largest, beyond, rounded)


def cast_values(target: Format, values: Any) -> Any:
    """The same, except that a format with no infinity saturates."""
    if target.has_infinity:
        return round_exactly(values, target)
    return np.clip(nearest(values, target), -target.largest, target.largest)


def cast(x: Node, target: Format) -> Node:
    """A rounding that the op means."""
    return apply("cast", x, params=(target,))


def bound_cast(rules: Rules, node: Node, x: Ball) -> Ball:
    (target,), result = node.params, Ball(node.value, least=0.0 if x.least >= 0 else -np.inf)
    if firm_radius(x) is not None:
        radius = corner_spread(functools.partial(cast_values, target), node.value, (x,)) * (REACH * JUMP)
        result.radius = radius if radius.any() else None
    if not target.has_infinity:
        # Some casts saturate and some give NaN.
        result = unjudge(result, abs(nearest(x.value, target)) > target.largest)
    if flushes(target):
        subnormal = np.where(abs(result.value) < target.smallest_normal, abs(result.value), 0.0)
        result = widen(result, subnormal) if subnormal.any() else result
    return result


def pull_cast(node: Node, grad: Node, which: int) -> Node:
    """The gradient passes straight through, as it does in the frameworks."""
    return maybe_rounded(grad, node.params[0])


def may_round(target: Format, rules: Rules, x: Ball) -> Ball:
    """A rounding that a kernel may make, or leave out."""
    if is_exact(x) and not rules.typical and (round_exactly(x.value, target) == x.value).all():
        return x
    size = np.where(np.isfinite(x.value), abs(x.value), 0.0)
    rounded = widen(x, size * target.unit_roundoff + underflow(target))
    rounded.least = min(x.least, 0.0)
    return unjudge(rounded, size + REACH * rounded.radius > target.largest)


@functools.cache
def _rounding_to(target: Format) -> Callable[..., Ball]:
    return functools.partial(may_round, target)


def maybe_rounded(x: Node, target: Format) -> Node:
    return adjust(x, _rounding_to(target))


@functools.cache
def _gradient_in(target: Format) -> Callable[[Node], Node]:
    def pull(grad: Node) -> Node:
        fits = (round_exactly(grad.value, target) == grad.value).all()
        return grad if fits else maybe_rounded(grad, target)

    return pull


def maybe_held_in(x: Node, target: Format) -> Node:
    """Autodiff keeps an array's gradient in that array's dtype, so a kernel may round both to it."""
    return adjust(x, _rounding_to(target), pull=_gradient_in(target))


def is_held(x: Node) -> bool:
    """Whether it comes straight from a rounding that a kernel may make."""
    x = patterns.unmoved(x)
    return x.op == "adjust" and getattr(x.params[0], "func", None) is may_round
