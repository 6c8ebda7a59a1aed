"""Between what a truth handles (tracked arrays, plain arrays, numbers, lists) and balls."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..budget import branches, moves
from ..budget.ball import Ball, Kind, as_float, constant, is_exact, radius_of
from ..budget.rules import JUMP, REACH, current
from ..formats import format_of, is_float
from .cell import Cell
from .refusal import doubt, unfollowable


def cells_in(thing: Any) -> Iterator[Cell]:
    if isinstance(thing, Cell):
        yield thing
    elif isinstance(thing, list | tuple):
        for item in thing:
            yield from cells_in(item)


def has_cell(thing: Any) -> bool:
    return isinstance(thing, Cell) or (isinstance(thing, list | tuple) and any(map(has_cell, thing)))


def lift(thing: Any) -> Ball:
    """The ball of anything that numpy takes for an array. Integers and booleans keep their dtype."""
    if isinstance(thing, Cell):
        return thing.read()
    if isinstance(thing, float):
        return constant(thing, current().rules)
    if isinstance(thing, list | tuple) and has_cell(thing):
        return moves.combine(promoted(thing), np.stack)
    array = np.asarray(thing)
    if array.dtype.kind in "biu":
        return Ball(array, constant=True)
    if array.dtype.kind == "O" and array.size and isinstance(array.flat[0], int | float | Cell):
        return lift(float(thing) if isinstance(thing, int) else array.tolist())
    if not is_float(array.dtype):
        raise unfollowable(f"arithmetic on {array.dtype} values")
    return constant(array, current().rules)


def lift_float(thing: Any) -> Ball:
    if type(thing) is int:
        return constant(thing, current().rules)
    return as_float(lift(thing))


def promoted(things: Any) -> list[Ball]:
    """Balls for the sources of one array: all float if any is."""
    balls = [lift(thing) for thing in things]
    if any(ball.value.dtype.kind == "f" for ball in balls):
        return [as_float(ball) for ball in balls]
    # The truth may write to its integer arrays later, and a ball must not change.
    return [Ball(ball.value.copy(), constant=True) if ball.constant else ball for ball in balls]


def nominal(thing: Any) -> Any:
    """The truth's own values, whatever a kernel may hold."""
    if isinstance(thing, Cell):
        return thing.elements().value
    if isinstance(thing, list | tuple) and has_cell(thing):
        return type(thing)(map(nominal, thing))
    if isinstance(thing, slice):
        return slice(settle(thing.start), settle(thing.stop), settle(thing.step))
    return thing


def settle(thing: Any) -> Any:
    """The values, for a use that no radius survives. If they are uncertain, the case is not judged."""
    for cell in cells_in(thing):
        ball = cell.read()
        if not is_exact(ball) and not ball.constant and ball.radius.any():
            doubt()
    return nominal(thing)


def converted(ball: Ball, dtype: Any) -> Ball:
    """astype. A float type never lowers the truth's own precision, but a kernel may round to it."""
    dtype = np.dtype(dtype)
    if is_float(dtype):
        ball, rules = as_float(ball), current().rules
        if dtype.itemsize >= 8 or format_of(dtype).mantissa_bits >= rules.compute.mantissa_bits:
            return ball
        return ball if ball.constant and dtype.itemsize == 4 else branches.may_round(ball, format_of(dtype))
    if dtype.kind not in "biu":
        raise unfollowable(f"a conversion to {dtype}")
    if ball.constant:
        return Ball(ball.value.astype(dtype), constant=True)
    if dtype.kind == "b":
        return branches.truthiness(ball)
    if ball.value.dtype.kind == "f":
        ball = ball if ball.kind is Kind.ROUNDED else branches.staircase(np.trunc, ball)
        # What a float beyond the integer type becomes is up to the hardware.
        limits, reach = np.iinfo(dtype), np.floor(REACH * radius_of(ball))
        beyond = ~((ball.value >= limits.min) & (ball.value < limits.max + 1.0) & (reach < np.inf))
        radius = np.where(beyond, np.inf, np.where(reach > 0, np.maximum(radius_of(ball), JUMP), 0.0))
        return Ball(ball.value.astype(dtype), radius)
    return Ball(ball.value.astype(dtype), ball.radius, alternatives=ball.alternatives)
