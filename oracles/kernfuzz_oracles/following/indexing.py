"""Reading and writing through an index that is itself uncertain: a mask near its threshold, a tied argmax."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..graph.ball import radius_of, widen
from ..graph.node import Node
from ..graph.rules import JUMP, REACH
from ..primitives import branches, moves
from ..primitives.leaves import adjust, fixed, unjudged, with_lost_gradient
from ..readings.bound import ball_of
from .cell import Cell
from .operands import cells_in, nominal, settle, unsure

# An index that may be off by more rows than this is taken to be anywhere.
MAX_STRAY = 16


def is_mask(index: Any) -> bool:
    return any(cell.dtype.kind == "b" for cell in cells_in(index))


def is_ragged(index: Any) -> bool:
    """Whether a kernel may select another number of elements."""
    return any(cell.dtype.kind == "b" and unsure(cell).any() for cell in cells_in(index))


def _parts(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _only_mask(index: Any) -> bool:
    cells = list(cells_in(index))
    return len(cells) == 1 and is_mask(index) and any(cells[0] is part for part in _parts(index))


def _with(index: Any, part: Cell, replacement: Any) -> tuple[Any, ...]:
    return tuple(replacement if other is part else nominal(other) for other in _parts(index))


def _unsure_results(shape: tuple[int, ...], index: Any) -> np.ndarray:
    """Which elements of array[index] come through an uncertain integer: those that move when it does."""
    positions = moves.positions_in(shape)
    moved = np.zeros(np.shape(positions[nominal(index)]), bool)
    for part in _parts(index):
        if isinstance(part, Cell):
            other = np.where(unsure(part), np.where(nominal(part) == 0, -1, 0), nominal(part))
            moved |= positions[_with(index, part, other)] != positions[nominal(index)]
        else:
            settle(part)
    return moved


def _under_unsure_mask(shape: tuple[int, ...], index: Any, *, kinks: bool) -> np.ndarray:
    under = np.zeros(shape, bool)
    for part in cells_in(index):
        if (flags := unsure(part, kinks=kinks)).any():
            under[_with(index, part, flags) if _only_mask(index) else ...] = True
    return under


def gathered(source: Node, step: Any, elsewhere: Any) -> Node:
    """A gather, given which of its elements a kernel may have taken from elsewhere."""
    return unjudged(moves.move(with_lost_gradient(source, np.any(elsewhere)), step), elsewhere)


def read_through(array: Cell, index: Any) -> Node:
    source, plain = array.read(), nominal(index)
    if not is_mask(index):
        return gathered(source, lambda values: values[plain], _unsure_results(array.shape, index))
    source = with_lost_gradient(source, _under_unsure_mask(array.shape, index, kinks=True))
    return moves.move(source, lambda values: values[plain])


def strays(index: Any, updates: Node, shape: tuple[int, ...]) -> np.ndarray | None:
    """The radius that a scattered sum gains from rows that may be a few off, as at the edge of a bin.

    None if the index is certain, or uncertain in any other way.
    """
    if not isinstance(index, Cell) or index.dtype.kind not in "iu":
        return None
    rows, reach = np.asarray(nominal(index), np.int64), np.floor(REACH * radius_of(ball_of(index.read())))
    if (rows < 0).any() or (reach > MAX_STRAY).any() or shape[0] == 0:
        return None
    straying, radius = (reach > 0) & (shape[0] > 1), np.zeros(shape)
    sizes = (JUMP * abs(updates.value) + radius_of(ball_of(updates)))[straying]
    rows, reach = rows[straying], reach[straying]
    furthest = int(reach.max(initial=0))
    for shift in range(-furthest, furthest + 1):
        near = rows + shift
        inside = (near >= 0) & (near < shape[0]) & (reach >= abs(shift))
        np.add.at(radius, near[inside], sizes[inside])
    return radius


def lose(array: Cell, where: Any) -> None:
    """Stop judging some elements, and whatever gradient passes through them."""
    array.replace(with_lost_gradient(unjudged(array.read(), where), where))


def write_through(array: Cell, index: Any, node: Node, *, ragged: bool) -> None:
    """`ragged` when the values were themselves selected by an uncertain mask, and so keep their places."""
    if _only_mask(index) and not node.value.ndim:
        array.replace(branches.where(_laid_out(index, array.shape), node, array.read()))
    elif _only_mask(index) and (ragged or not is_ragged(index)):
        array.write(nominal(index), node)
        written = unjudged(array.read(), _under_unsure_mask(array.shape, index, kinks=False))
        array.replace(with_lost_gradient(written, _under_unsure_mask(array.shape, index, kinks=True)))
    else:
        array.write(nominal(index), node)
        lose(array, any(unsure(cell).any() for cell in cells_in(index)))


def _laid_out(index: Any, shape: tuple[int, ...]) -> Node:
    """For each element of the array, whether the index selects it, as certain as the mask in it is."""
    (mask,) = cells_in(index)
    if mask is index and mask.shape == shape:
        return mask.read()
    chosen = np.zeros(shape, bool)
    chosen[nominal(index)] = True
    either = [_under_unsure_mask(shape, index, kinks=kinks) for kinks in (False, True)]
    return adjust(fixed(chosen, None), lambda rules, flags: widen(flags, JUMP * either[rules.kinks]))
