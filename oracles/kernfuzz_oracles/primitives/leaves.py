"""Where radii come from other than arithmetic: inputs, constants, and what is declared of a step."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..formats import format_of, nearest
from ..graph.ball import Ball, finite_part, radius_of, unjudge, widen
from ..graph.node import Node, apply, current, given
from ..graph.rules import REACH, Rules, flushes

# A constant such as 10000 ** (-i / d) takes a kernel several steps in its registers before it is rounded.
CONSTANT_STEPS = 8

# A kernel may make a table of such powers as exp2(log(10000) · (-i / d) · log₂ e). Each rounding of that
# exponent is a relative error in the power, times the size of its logarithm.
EXPONENT_ROUNDINGS = 4

_FLOAT64 = np.dtype(np.float64)


def from_input(array: np.ndarray) -> Node:
    return given("input", array.astype(np.float64, order="C"), params=(format_of(array.dtype),))


def bound_input(rules: Rules, node: Node) -> Ball:
    (stored,), ball = node.params, Ball(node.value)
    size = abs(ball.value)
    if stored.mantissa_bits > rules.compute.mantissa_bits or stored.smallest < rules.compute.smallest:
        # A kernel may bring a wider input to its own format first, but need not in order to move it.
        moved = (nearest(ball.value, rules.compute) != ball.value) & np.isfinite(size)
        if moved.any():
            error = np.maximum(size * rules.compute.unit_roundoff, rules.compute.smallest)
            ball.radius, ball.exact = np.where(moved, error, 0.0), not rules.compute_declared
    if flushes(stored) and size.size and not size.flat[size.argmin()] >= stored.smallest_normal:
        subnormal = (size < stored.smallest_normal) & (size > 0)
        if subnormal.any():
            ball.radius, ball.exact = np.where(subnormal, size, radius_of(ball)), False
    return ball


def _constant(
    key: tuple[Any, ...], make: Callable[[], Any], kind: str, spilled: float, lost: Any = None
) -> Node:
    known = current().known
    node = None if known is None else known.get(key)
    if node is None:
        node = given("constant", make(), params=(kind, spilled, lost))
        node.constant = True
        current().bytes += 0 if lost is None else lost.nbytes
        if known is not None:
            known[key] = node
    return node


def number(value: float) -> Node:
    # The key must tell -0.0 from 0.0.
    return _constant((value, math.copysign(1, value)), lambda: np.float64(value), "f", 0.0)


def constant(data: Any, *, as_float: bool = True, lost: Any = None) -> Node:
    """Numbers that the truth made itself. A kernel makes them too, and rounds them. They are copied.

    `lost` is what float32 registers lose in the truth's steps to them, where those are known.
    """
    lost = np.array(np.broadcast_to(lost, np.shape(data))) if lost is not None and np.any(lost) else None
    array = np.asarray(data)
    kind = array.dtype.kind if array.dtype.kind in "biu" else "f"
    if as_float and kind != "b" and not array.ndim and lost is None:
        return number(float(array))
    spilled = current().spilled if kind == "f" and current().spilled and array.any() else 0.0
    dtype, errors = np.float64 if as_float else array.dtype, None if lost is None else hash(lost.tobytes())
    key = (array.dtype, array.shape, array.tobytes(), as_float, spilled, errors)
    return _constant(key, lambda: array.astype(dtype, "C"), kind, spilled, lost)


def lost_by(node: Node) -> Any:
    return node.params[2] if node.op == "constant" else None


def one_over(count: float) -> Node:
    """The factor of a mean. The count stays in a register, so may exceed the range of compute."""
    return _constant(("one over", count), lambda: 1 / np.float64(count), "register", 0.0)


def rough_constant(value: Any) -> Node:
    """A constant whose every step may have been taken in `compute`."""
    return _constant(("rough", value.shape, value.tobytes()), lambda: value, "rough", 0.0)


def is_rough(node: Node) -> bool:
    return node.op == "constant" and node.params[0] == "rough"


def table_steps(powers: Any) -> Any:
    """The float32 roundings in each element of a constant that may be a table of powers."""
    if not powers.ndim:
        return CONSTANT_STEPS
    size = abs(finite_part(powers))
    return CONSTANT_STEPS + EXPONENT_ROUNDINGS * abs(np.log(np.where(size > 0, size, 1.0)))


def constant_error(value: Any, rules: Rules, *, table: bool) -> Any:
    error = abs(value) * (rules.unit + (table_steps(value) if table else CONSTANT_STEPS) * rules.fine)
    return np.where(np.isfinite(value) & (value != 0), np.maximum(error, rules.tiny), 0.0)


def _made(value: Any, rules: Rules, spilled: float = 0.0, lost: Any = None, *, table: bool = False) -> Ball:
    ball = Ball(value)
    if value.any() and not ((nearest(value, rules.compute) == value) | ~np.isfinite(value)).all():
        ball.radius = constant_error(value, rules, table=table)
    if lost is not None:
        # Where the truth has rounded it to `compute`, a kernel does not do so a second time.
        shared = np.minimum(np.minimum(radius_of(ball), lost), finite_part(abs(value)) * rules.unit)
        ball.radius = radius_of(ball) + lost - shared
    if spilled:
        ball.radius = radius_of(ball) + spilled
    elif value.size and (value >= 0).all():
        ball.least = max(float(np.min(value - REACH * radius_of(ball))), 0.0)
    return ball


@functools.lru_cache(maxsize=1024)
def _made_number(value: float, sign: float, rules: Rules) -> Ball:
    return _made(np.float64(value), rules)


def bound_constant(rules: Rules, node: Node) -> Ball:
    value = node.value
    if value.dtype != _FLOAT64:
        return Ball(value)
    if node.params[0] == "register":
        return Ball(value, value * (2 * rules.fine) if value < np.inf else None, least=0.0)
    if is_rough(node):
        return Ball(value, abs(finite_part(value)) * (CONSTANT_STEPS * rules.unit))
    kind, spilled, lost = node.params
    if not value.ndim and lost is None:
        return _made_number(float(value), math.copysign(1, value), rules)
    return _made(value, rules, spilled, lost, table=kind == "f")


def as_float(node: Node) -> Node:
    if node.value.dtype == _FLOAT64:
        return node
    return constant(node.value) if node.constant else apply("float", node)


def bound_float(rules: Rules, node: Node, x: Ball) -> Ball:
    ball = _made(node.value, rules)
    if x.radius is None:
        return ball
    least = 0.0 if x.value.dtype.kind in "bu" else -math.inf
    return Ball(node.value, radius_of(ball) + x.radius, least=least)


def fixed(value: Any, radius: Any, *args: Node, refusal: Exception | None = None) -> Node:
    """A result whose radius is worked out while the truth runs. `refusal` is raised for its gradient."""
    return given("fixed", value, args, (radius if radius is not None and radius.any() else None, refusal))


def bound_fixed(rules: Rules, node: Node, *args: Ball) -> Ball:
    return Ball(node.value, node.params[0])


def pull_fixed(node: Node, grad: Node, which: int) -> None:
    if node.params[1] is not None:
        raise node.params[1]


def _unchanged(rules: Rules, x: Ball) -> Ball:
    return x


def adjust(
    x: Node,
    bound: Callable[..., Ball] = _unchanged,
    *others: Node,
    pull: Callable[[Node], Node | None] | None = None,
) -> Node:
    """The same values, with the ball `bound(rules, x, *others)` and, if given, the gradient `pull(grad)`."""
    return apply("adjust", x, *others, params=(bound, pull))


def pull_adjust(node: Node, grad: Node, which: int) -> Node | None:
    pull = node.params[1]
    return None if which else pull(grad) if pull else grad


def _no_gradient(grad: Node) -> None:
    return None


def stop(x: Node) -> Node:
    """The same values, through which no gradient passes."""
    node = adjust(x, pull=_no_gradient)
    node.active = False
    return node


def is_stop(node: Node) -> bool:
    return node.op == "adjust" and node.params[1] is _no_gradient


def widened(x: Node, extra: Any) -> Node:
    return adjust(x, lambda rules, ball: widen(ball, extra))


def unjudged(x: Node, where: Any) -> Node:
    return adjust(x, lambda rules, ball: unjudge(ball, where)) if np.any(where) else x


def with_lost_gradient(x: Node, where: Any) -> Node:
    """The same values, whose gradient is not judged at these elements."""
    return adjust(x, pull=lambda grad: unjudged(grad, where)) if x.active and np.any(where) else x
