"""What a truth may say besides numpy. Each also works on plain arrays, outside an evaluation."""

from __future__ import annotations

import functools
import math
import typing
from collections.abc import Callable
from typing import Any

import numpy as np

from .errors import DeclarationError, Discard
from .following import elementwise
from .following.operands import has_cell, lift, lift_float, nominal, unsure
from .following.refusal import unfollowable
from .following.tracked import Tracked
from .formats import format_of, is_float
from .graph.ball import Ball, distance, peak, radius_of
from .graph.node import CURRENT, Node, current, recording
from .graph.rules import REACH, Rules
from .primitives import branches, error_function
from .primitives.leaves import adjust, fixed, unjudged
from .readings.bound import ball_of

# How often an opaque function is called again with its inputs moved to the ends of their reach: all one way,
# all the other, and at random. A linear function of n inputs may move up to √n times further than a random
# probe shows, so what the probes show is multiplied by that.
RANDOM_PROBES = 4

F = typing.TypeVar("F", bound=Callable[..., Any])


def _of_any_arrays(function: F) -> F:
    """The arrays of a jax reference know how to call a function on the tracked ones that they hold."""

    @functools.wraps(function, updated=())
    def unwrapping(*arguments: Any, **options: Any) -> Any:
        for argument in (*arguments, *options.values()):
            if hasattr(type(argument), "__through_numpy__"):
                return argument.__through_numpy__(function, arguments, options)
        return function(*arguments, **options)

    return typing.cast(F, unwrapping)


@_of_any_arrays
def assume(condition: Any) -> None:
    """Discard the case unless the condition holds everywhere. Losing over 95% of cases is an error."""
    if not np.all(nominal(condition)):
        raise Discard


@_of_any_arrays
def unspecified(value: Any, where: Any = True) -> Any:
    """The value, with the elements under `where` left to the kernel: they are neither judged nor failed."""
    if CURRENT.graph is None:
        return value
    node, flags = lift(value), branches.truthiness(lift(where))
    free = np.broadcast_to(flags.value | unsure(flags), node.value.shape)
    if not free.any():
        return value
    CURRENT.graph.has_unspecified = True

    def bound(rules: Rules, ball: Ball) -> Ball:
        return Ball(ball.value, np.where(free, np.inf, 0.0 if ball.exact else radius_of(ball)))

    return Tracked(adjust(node, bound, pull=lambda grad: unjudged(grad, free & (grad.value != 0))))


@_of_any_arrays
def cast(x: Any, dtype: Any) -> Any:
    """Round to a float dtype or Format as part of the op's meaning. The result is still float64.

    Where the kernel's own error could tip the rounding, either neighbour is accepted.
    """
    target = format_of(dtype)
    if has_cell(x):
        return Tracked(branches.cast(lift_float(x), target))
    with np.errstate(all="ignore"):
        return branches.cast_values(target, np.asarray(x, np.float64))


@_of_any_arrays
def erf(x: Any) -> Any:
    """The error function, which numpy lacks."""
    if has_cell(x):
        return Tracked(elementwise.STEPS["erf"](lift_float(x)))
    return error_function.erf(np.asarray(x, np.float64))


def opaque(fn: Callable[..., Any], *, rtol: float, atol: float = 0.0) -> Callable[..., Any]:
    """`fn`, run on plain float64 arrays, whose result a kernel gets right to within atol + rtol · |result|.

    The error that its arguments already carry is passed on by calling it again with them moved.
    """
    if not callable(fn):
        raise DeclarationError(f"opaque takes a function, not {fn!r}")
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if (
            isinstance(tolerance, bool)
            or not isinstance(tolerance, int | float)
            or not 0 <= tolerance < math.inf
        ):
            raise DeclarationError(f"opaque: {name} must be a finite number, 0 or more, not {tolerance!r}")

    @_of_any_arrays
    @functools.wraps(fn, updated=())
    def declared(*arguments: Any, **options: Any) -> Any:
        if CURRENT.graph is None or not has_cell([arguments, [*options.values()]]):
            return fn(*arguments, **options)
        return _call_opaque(fn, arguments, options, rtol, atol)

    return declared


def _call_opaque(
    fn: Callable[..., Any], arguments: Any, options: dict[str, Any], rtol: float, atol: float
) -> Any:
    nodes: list[Node] = []

    def call(direction: Callable[[Ball], Any]) -> Any:
        def plain(thing: Any) -> Any:
            if not isinstance(thing, Tracked):
                return type(thing)(map(plain, thing)) if has_cell(thing) else thing
            nodes.append(thing.read())
            ball = ball_of(nodes[-1])
            if ball.radius is None or ball.value.dtype.kind != "f":
                return np.array(ball.value)
            reach = REACH * np.where(np.isinf(ball.radius), 0.0, ball.radius)
            return np.asarray(np.maximum(ball.value + direction(ball) * reach, ball.least))

        given, named = [plain(thing) for thing in arguments], {key: plain(options[key]) for key in options}
        with recording(None):
            return fn(*given, **named)

    returned = call(lambda ball: 0.0)
    operands, several = list(nodes), isinstance(returned, tuple | list)
    values = [np.asarray(value) for value in (returned if several else [returned])]
    for value in values:
        if not is_float(value.dtype) and value.dtype.kind not in "biu":
            raise unfollowable(
                f"an opaque function that returns {value.dtype}", "Return real arrays from it."
            )
    spreads = [np.zeros(value.shape) for value in values]
    inexact = [ball for ball in map(ball_of, operands) if ball.radius is not None]
    if inexact:
        generator = np.random.default_rng(0)
        probes: list[tuple[float, Callable[[Ball], Any]]] = [
            (1.0, lambda ball: 1.0),
            (1.0, lambda ball: -1.0),
        ]
        gain = math.sqrt(max(max(ball.value.shape, default=1) for ball in inexact))
        probes += [(gain, lambda ball: generator.choice([-1.0, 1.0], ball.value.shape))] * RANDOM_PROBES
        for factor, direction in probes:
            spreads = _probed(lambda direction=direction: call(direction), several, values, spreads, factor)  # type: ignore[misc]
    lost = any(peak(ball.radius) == np.inf or ball.value.dtype.kind != "f" for ball in inexact)
    refusal = unfollowable(
        f"the gradient of the opaque function {getattr(fn, '__name__', fn)}", "Declare the op's vjp."
    )
    tracked = [
        Tracked(
            fixed(*_declared(value, spread + (np.inf if lost else 0), rtol, atol), *operands, refusal=refusal)
        )
        for value, spread in zip(values, spreads, strict=True)
    ]
    return tuple(tracked) if several else tracked[0]


def _probed(
    call: Callable[[], Any], several: bool, values: list[Any], spreads: list[Any], factor: float
) -> list[Any]:
    try:
        returned = call()
        moved = [np.asarray(value, np.float64) for value in (returned if several else [returned])]
        return [
            np.maximum(spread, distance(other, value.astype(np.float64)) * (factor / REACH))
            for other, value, spread in zip(moved, values, spreads, strict=True)
        ]
    except Exception:
        # Within the kernel's error the function fails, as a factorisation of a singular matrix does.
        return [spread + np.inf for spread in spreads]


def _declared(value: np.ndarray, spread: Any, rtol: float, atol: float) -> tuple[np.ndarray, np.ndarray]:
    if not is_float(value.dtype):
        return value.copy(), np.where(spread > 0, np.inf, 0.0)
    rules, value = current().rules, value.astype(np.float64)
    size = np.where(np.isfinite(value), abs(value), 0.0)
    radius = spread + (atol + rtol * size) / REACH + size * rules.unit + rules.tiny
    return value, np.where(size > rules.limit, np.inf, radius)
