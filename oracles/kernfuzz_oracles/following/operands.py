"""Between what a truth handles (tracked arrays, plain arrays, numbers, lists) and nodes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..formats import format_of, is_float, nearest
from ..graph import patterns
from ..graph.ball import is_exact, radius_of
from ..graph.node import CURRENT, Node, ancestors, current
from ..graph.rules import JUMP, REACH
from ..primitives import branches, moves
from ..primitives.leaves import as_float, constant, fixed, number
from ..readings.bound import ball_of
from . import folding
from .cell import Cell
from .refusal import doubt, unfollowable

# Steps whose result is one of their operands, but for its sign; and those that round it to a set of values.
_SELECTING = (
    "input",
    "move",
    "assemble",
    "adjust",
    "absolute",
    "negative",
    "max",
    "extreme",
    "sort",
    "where",
)
_ROUNDING = ("cast", "staircase")


def cells_in(thing: Any) -> Iterator[Cell]:
    if isinstance(thing, Cell):
        yield thing
    elif isinstance(thing, list | tuple):
        for item in thing:
            yield from cells_in(item)


def has_cell(thing: Any) -> bool:
    return isinstance(thing, Cell) or (isinstance(thing, list | tuple) and any(map(has_cell, thing)))


def lift(thing: Any, *, floats: bool = False) -> Node:
    """The node of anything that numpy takes for an array. Without `floats`, integers and booleans stay so."""
    if isinstance(thing, Cell):
        return as_float(thing.read()) if floats else thing.read()
    if isinstance(thing, float) or (floats and type(thing) is int):
        return number(thing)
    if isinstance(thing, list | tuple) and has_cell(thing):
        node = moves.assemble(promoted(thing), np.stack)
        return as_float(node) if floats else node
    array = np.asarray(thing)
    if array.dtype.kind == "O" and array.size and isinstance(array.flat[0], int | float | Cell):
        return lift(float(thing) if isinstance(thing, int) else array.tolist(), floats=floats)
    if array.dtype.kind not in "biu" and not is_float(array.dtype):
        raise unfollowable(f"this step on {array.dtype} values")
    return constant(array, as_float=floats or array.dtype.kind not in "biu")


def lift_float(thing: Any) -> Node:
    return lift(thing, floats=True)


def promoted(things: Any) -> list[Node]:
    """Nodes for the sources of one array: all float if any is."""
    nodes = [lift(thing) for thing in things]
    return [*map(as_float, nodes)] if any(node.value.dtype.kind == "f" for node in nodes) else nodes


def unsure(thing: Any, *, kinks: bool = False) -> np.ndarray:
    """Which integers or booleans a kernel may see otherwise. With `kinks`, its backward pass too."""
    return radius_of(ball_of(thing if isinstance(thing, Node) else lift(thing), kinks=kinks)) > 0


def unsure_bits(node: Node) -> np.ndarray:
    """Which floats may have other bits in a kernel. After arithmetic all may, and that is refused."""
    rounded = {each for each in ancestors([node]) if each.op in _ROUNDING or each.value.dtype.kind != "f"}
    if not all(each.op in _SELECTING or each.constant for each in ancestors([node], short_of=rounded)):
        raise unfollowable(
            "a view of a float's bits after arithmetic",
            "Those of an input, of its largest element or of an fp8 cast are followed. To round, use a cast.",
        )
    return np.asarray(unsure(node) | np.isnan(node.value))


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
        if (node := cell.read()).constant:
            continue
        if not is_exact(ball_of(node)) and unsure(node).any():
            doubt()
        elif not is_exact(ball_of(node, kinks=True)) and unsure(node, kinks=True).any():
            current().gradient_doubt = True
    return nominal(thing)


def note_widening(thing: Any) -> None:
    """A framework's cast to a wider float. On the way back, its autodiff rounds the gradient there."""
    node = thing.elements() if isinstance(thing, Cell) else None
    if node is not None and node.active and (source := patterns.unmoved(node)).op == "input":
        widenings = current().widenings
        widenings[source] = widenings.get(source, 0) + (node.value.size >= source.value.size)


def note_narrow(thing: Any, dtype: np.dtype[Any]) -> None:
    """The truth holds floats in this dtype. If it has 16 bits, an angle made of them is no float32 one."""
    graph = CURRENT.graph
    if dtype.itemsize != 2 or graph is None or graph.plain:
        return
    node = thing.elements() if isinstance(thing, Cell) else thing
    if isinstance(node, Node) and not node.constant:
        graph.narrowed.add(node)
    elif not graph.narrowed_constant:
        value = np.asarray(node.value if isinstance(node, Node) else node)
        kept = nearest(value, format_of(dtype))
        graph.narrowed_constant = bool((np.isfinite(kept) & (kept != value)).any())


def converted(node: Node, dtype: Any) -> Node:
    """astype. A float type never lowers the truth's own precision, but a kernel may round to it."""
    dtype = np.dtype(dtype)
    if is_float(dtype):
        node = as_float(node)
        if dtype.itemsize >= 8 or format_of(dtype).mantissa_bits >= current().rules.compute.mantissa_bits:
            note_narrow(node, dtype)
            return folding.narrowed(node, format_of(dtype)) if node.constant and dtype.itemsize == 2 else node
        if node.constant and dtype.itemsize == 4:
            return folding.narrowed(node, format_of(dtype))
        return branches.maybe_held_in(node, format_of(dtype))
    if dtype.kind not in "biu":
        raise unfollowable(f"a conversion to {dtype}")
    if node.constant:
        return constant(node.value.astype(dtype), as_float=False)
    if dtype.kind == "b":
        return branches.truthiness(node)
    if node.value.dtype.kind == "f":
        ball = ball_of(node if patterns.is_rounded(node) else branches.staircase(np.trunc, node))
        # What a float beyond the integer type becomes is up to the hardware.
        limits, reach = np.iinfo(dtype), np.floor(REACH * radius_of(ball))
        beyond = ~((ball.value >= limits.min) & (ball.value < limits.max + 1.0) & (reach < np.inf))
        radius = np.where(beyond, np.inf, np.where(reach > 0, np.maximum(radius_of(ball), JUMP), 0.0))
        return fixed(ball.value.astype(dtype), radius)
    result = fixed(node.value.astype(dtype), ball_of(node).radius)
    result.alternatives = node.alternatives
    return result
