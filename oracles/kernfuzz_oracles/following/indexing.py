"""Reading and writing through an index that is itself uncertain: a mask near its threshold, a tied argmax."""

from __future__ import annotations

from typing import Any

import attrs
import numpy as np

from ..budget import branches, moves
from ..budget.ball import Ball, radius_of, record, unjudge
from ..budget.rules import JUMP, REACH, current
from .cell import Cell
from .operands import cells_in, nominal, settle

# An index that may be off by more rows than this is taken to be anywhere.
MAX_STRAY = 16


def is_mask(index: Any) -> bool:
    return any(cell.dtype.kind == "b" for cell in cells_in(index))


def _parts(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _only_mask(index: Any) -> bool:
    cells = list(cells_in(index))
    return len(cells) == 1 and is_mask(index) and any(cells[0] is part for part in _parts(index))


def _with(index: Any, part: Cell, replacement: Any) -> tuple[Any, ...]:
    return tuple(replacement if other is part else nominal(other) for other in _parts(index))


def _unsure_results(shape: tuple[int, ...], index: Any) -> np.ndarray:
    """Which elements of array[index] come through an uncertain integer: those that move when it does."""
    positions = current().positions(shape)
    unsure = np.zeros(np.shape(positions[nominal(index)]), bool)
    for part in _parts(index):
        if isinstance(part, Cell):
            ball = part.read()
            other = np.where(radius_of(ball) > 0, np.where(ball.value == 0, -1, 0), ball.value)
            unsure |= positions[_with(index, part, other)] != positions[nominal(index)]
        else:
            settle(part)
    return unsure


def gathered(source: Ball, result: Ball, unsure: Any) -> Ball:
    """The result of a gather, given which of its elements a kernel may have taken from elsewhere."""
    if not np.any(unsure):
        return result
    anywhere = Ball(np.zeros(source.value.shape), np.full(source.value.shape, np.inf))
    result = unjudge(result, unsure)
    if source.node is None:
        return result
    return record(Ball(result.value, result.radius), (source, lambda grad: anywhere))


def read_through(array: Cell, index: Any) -> Ball:
    source, plain = array.read(), nominal(index)
    result = moves.move(source, lambda values: values[plain])
    if not is_mask(index):
        return gathered(source, result, _unsure_results(array.shape, index))
    if source.node is None:
        return result
    unsure = np.zeros(array.shape)
    for part in cells_in(index):
        unsure[_with(index, part, radius_of(part.read()) > 0) if _only_mask(index) else ...] = np.inf
    lost = Ball(np.zeros(array.shape), unsure)
    return record(attrs.evolve(result, node=None), (result, lambda grad: grad), (source, lambda grad: lost))


def strays(index: Any, updates: Ball, shape: tuple[int, ...]) -> np.ndarray | None:
    """The radius that a scattered sum gains from rows that may be a few off, as at the edge of a bin.

    None if the index is certain, or uncertain in any other way.
    """
    if not isinstance(index, Cell) or index.dtype.kind not in "iu" or current().tape is not None:
        return None
    ball = index.read()
    rows, reach = np.asarray(ball.value, np.int64), np.floor(REACH * radius_of(ball))
    if (rows < 0).any() or (reach > MAX_STRAY).any() or shape[0] == 0:
        return None
    unsure, radius = (reach > 0) & (shape[0] > 1), np.zeros(shape)
    sizes = (JUMP * abs(updates.value) + radius_of(updates))[unsure]
    rows, reach = rows[unsure], reach[unsure]
    furthest = int(reach.max(initial=0))
    for shift in range(-furthest, furthest + 1):
        near = rows + shift
        inside = (near >= 0) & (near < shape[0]) & (reach >= abs(shift))
        np.add.at(radius, near[inside], sizes[inside])
    return radius


def lose(array: Cell, where: Any) -> None:
    """Stop judging some elements, and whatever gradient passes through them."""
    ball = unjudge(array.read(), where)
    lost = Ball(ball.value, ball.radius)
    array.replace(record(lost, (ball, lambda grad: unjudge(grad, where))))


def write_through(array: Cell, index: Any, ball: Ball, *, ragged: bool) -> None:
    """`ragged` when the values were themselves selected by an uncertain mask, and so keep their places."""
    if not _only_mask(index) or (ball.value.ndim and not ragged):
        array.write(nominal(index), with_lost_gradient(ball, np.True_))
        lose(array, np.True_)
        return
    (mask,) = cells_in(index)
    flags = mask.read()
    chosen, unsure = np.zeros(array.shape, bool), np.zeros(array.shape, bool)
    chosen[nominal(index)] = True
    unsure[_with(index, mask, radius_of(flags) > 0)] = True
    if ball.value.ndim == 0:
        array.replace(branches.where(branches.decision(chosen, unsure), ball, array.read()))
        return
    array.write(nominal(index), ball)
    lose(array, unsure)


def with_lost_gradient(ball: Ball, where: Any) -> Ball:
    """For values that a kernel may write elsewhere."""
    if ball.node is None or not np.any(where):
        return ball
    lost = where if ball.value.ndim and np.shape(where)[:-1] == ball.value.shape[:-1] else np.True_
    return record(Ball(ball.value, ball.radius), (ball, lambda grad: unjudge(grad, lost)))
