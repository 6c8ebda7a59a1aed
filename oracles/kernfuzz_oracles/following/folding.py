"""Arithmetic on constants. It gives a constant, which remembers what float32 registers would have lost.

Most constants are good to a few roundings. A difference that cancels is not, nor is a high power of a
rounded base.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..formats import FLOAT32, Format, nearest
from ..graph.ball import Ball, finite_part, radius_of
from ..graph.node import PRIMITIVES, Node, ancestors, current
from ..graph.rules import roundoff
from ..primitives.leaves import constant, lost_by, table_steps

# A kernel is taken to decide as the truth does on constants: it has the same masks, buckets and neighbours.
# Coordinates are often whole, and one uncertain index would leave the gradient of all its array unjudged.
_DECISIONS = ("floor", "ceil", "trunc", "rint", "sign", "floor_divide", "heaviside")
_REMAINDERS = ("remainder", "fmod")

# A window's cosines have angles of up to 4π, each with a few roundings. A cubic weight has terms of up to 6.
WEIGHT_ROUNDINGS = 12


def _rounding(value: Any, target: Format) -> Any:
    """Among inexact numbers, one is exact by accident: 3 / 6 is, and 3 · (1 / 6) is not.

    In float64, a number that needs more bits than float32 has is taken to be a rounded one.
    """
    size = finite_part(abs(value))
    return size * (0.0 if (nearest(size, FLOAT32) == size).all() else roundoff(target))


def _own(node: Node) -> Ball:
    if node.value.dtype.kind != "f":
        return Ball(node.value)
    lost = lost_by(node)
    lost = _rounding(node.value, current().rules.wide) if lost is None else lost
    return Ball(node.value, lost if lost.any() else None)


def lost_in(node: Node) -> Any:
    """Of a constant, or of moves and selections of constants."""
    graph = current()
    for each in ancestors([node], short_of=graph.folded):
        operands = [graph.folded[arg] for arg in each.args]
        graph.folded[each] = (
            PRIMITIVES[each.op].bound(graph.rules, each, *operands) if operands else _own(each)
        )
    return radius_of(graph.folded[node])


def _passed_on(function: Callable[..., Any], value: Any, values: list[Any], which: int, error: Any) -> Any:
    """What an error in one operand does to the value. An end beyond the function's domain says nothing."""
    before, (own, *after) = values[:which], values[which:]
    ends = (function(*before, end, *after) for end in (own + error, own - error))
    return np.maximum(*(finite_part(abs(end - value)) for end in ends))


def folded(name: str, function: Callable[..., Any], value: Any, operands: Sequence[Node]) -> Node:
    """The float `value` that an elementwise function has for these constants."""
    if name in _DECISIONS:
        return constant(value)
    values, lost = [node.value for node in operands], np.zeros(value.shape)
    for which, node in enumerate(operands):
        if (error := lost_in(node)).any():
            lost += error if name in _REMAINDERS else _passed_on(function, value, values, which, error)
    if not lost.any():
        return constant(value)
    return constant(value, lost=lost + finite_part(abs(value)) * current().rules.fine)


def as_leaf(node: Node) -> Node:
    """Moves of constants as one constant."""
    return constant(node.value, lost=lost_in(node)) if node.args else node


def narrowed(node: Node, target: Format) -> Node:
    """A constant that the truth holds in fewer bits than the case's registers have."""
    size = finite_part(abs(node.value))
    if target == FLOAT32:  # there the registers themselves are narrower, with all the steps in them
        rounding = _rounding(size, target) * table_steps(size)
    else:
        rounding = np.where(nearest(size, target) == size, 0.0, size * target.unit_roundoff)
    return constant(node.value, lost=lost_in(node) + rounding) if rounding.any() else node


def stepped(values: np.ndarray, registers: Format) -> Node:
    """Evenly spaced numbers, which a kernel makes as start + i · step. The step is a rounded quotient."""
    if values.size < 2 or not _rounding(values, registers).any():
        return constant(values)
    lost = finite_part(3 * abs(values - values[0]) + abs(values)) * roundoff(registers)
    return constant(values, lost=lost + _rounding(values[0], registers))


def weights(values: np.ndarray, registers: Format) -> Node:
    """Of a window or a resize. Their terms cancel, so a small weight has the error of a weight of 1."""
    return constant(values, lost=WEIGHT_ROUNDINGS * roundoff(registers))
