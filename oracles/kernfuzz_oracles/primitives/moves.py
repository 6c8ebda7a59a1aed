"""Moves of data. Whatever a move does to the values, it does to the radii, and in reverse to a gradient."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from ..graph.ball import Ball, is_exact, is_whole, radius_of, widen
from ..graph.node import Node, apply
from ..graph.rules import JUMP, Rules
from .leaves import adjust

Shape = tuple[int, ...]


# Arrays of 0, 1, 2 and so on, each at least twice as long as the one before, and shared by all graphs. A view
# of one is a move that needs no copy.
_COUNTS = [np.arange(2**16)]


def positions_in(shape: Shape) -> np.ndarray:
    """Each element's place in row-major order. It costs nothing, so that a loop over rows stays linear."""
    size = math.prod(shape)
    if _COUNTS[-1].size < size:
        _COUNTS.append(np.arange(max(size, 2 * _COUNTS[-1].size)))
    return _COUNTS[-1][:size].reshape(shape)


class Places:
    """For each element of a move's result, its position in the source. Equal if those are."""

    __slots__ = ("first", "in_order", "key", "positions", "strided")

    def __init__(self, positions: np.ndarray) -> None:
        self.positions, self.first = positions, positions.item(0) if positions.size else 0
        self.strided = any(np.may_share_memory(positions, counts) for counts in reversed(_COUNTS))
        # Whether the positions are consecutive.
        self.in_order = positions.flags.c_contiguous
        if not self.strided:
            flat = positions.reshape(-1)
            self.in_order = bool(
                flat.size and flat[-1] - self.first == flat.size - 1 and (flat[1:] - flat[:-1] == 1).all()
            )
        spacing = None if self.in_order else positions.strides if self.strided else positions.tobytes()
        self.key = (positions.shape, self.first, spacing)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Places) and self.key == other.key

    def covers(self, source: Node) -> bool:
        """Whether the move only reshapes."""
        return self.in_order and self.positions.size == source.value.size

    def pick(self, array: Any) -> Any:
        positions = self.positions
        if not array.flags.c_contiguous and 8 * positions.size < array.size:
            return array.flat[positions]
        flat = np.ravel(array)
        if self.in_order:
            return flat[self.first : self.first + positions.size].reshape(positions.shape)[()]
        if not self.strided:
            return flat[positions]
        strides = [stride // positions.itemsize * flat.itemsize for stride in positions.strides]
        return np.ndarray(positions.shape, flat.dtype, flat, self.first * flat.itemsize, strides)


def _taken(source: Node, positions: Any) -> Node:
    return _taken_from(source, Places(np.asarray(positions)))


def _taken_from(source: Node, places: Places) -> Node:
    whole = places.covers(source)
    if whole and places.positions.shape == source.value.shape:
        return source
    node = apply("move", source, params=(places,))
    node.constant, node.alternatives = source.constant, source.alternatives if whole else None
    return node


def move(x: Node, step: Callable[[Any], Any]) -> Node:
    """Select or rearrange elements, as `step` does to an array. A move of a move is one move."""
    if x.op == "move":
        return _taken(x.args[0], step(x.params[0].positions))
    return _taken(x, step(positions_in(x.value.shape)))


def gather(x: Node, positions: Any) -> Node:
    """The elements at these row-major positions, which the caller must not write to afterwards."""
    if x.op == "move":
        return _taken(x.args[0], Places(np.asarray(positions)).pick(x.params[0].positions))
    return _taken(x, positions)


def reshape(x: Node, shape: Sequence[int]) -> Node:
    return x if x.value.shape == shape else move(x, lambda array: array.reshape(shape))


@functools.lru_cache(maxsize=256)
def _spread(have: Shape, shape: Shape) -> Places:
    """The gradient of each sum asks for one, and a loop for the same at each step."""
    return Places(np.broadcast_to(positions_in(have), shape))


def broadcast(x: Node, shape: Shape) -> Node:
    if x.value.shape == shape:
        return x
    if x.op == "move":
        return move(x, lambda array: np.broadcast_to(array, shape))
    return _taken_from(x, _spread(x.value.shape, shape))


def transpose_matrices(x: Node) -> Node:
    return move(x, lambda array: array.swapaxes(-1, -2))


def bound_move(rules: Rules, node: Node, x: Ball) -> Ball:
    pick = node.params[0].pick
    result = Ball(node.value, None if x.radius is None else pick(x.radius), x.exact, x.least, x.whole or None)
    if x.chain is not None:
        count, mass, inherited = x.chain
        result.chain = (pick(count) if count.ndim else count, pick(mass), pick(inherited))
    return result


class Scattered(NamedTuple):
    """A gradient for some row-major positions of an array, which may repeat."""

    positions: np.ndarray
    grad: Node


def pull_move(node: Node, grad: Node, which: int) -> Node | Scattered:
    (places,), (source,) = node.params, node.args
    if places.covers(source):
        return reshape(grad, source.value.shape)
    if places.positions.size == source.value.size:
        back = np.full(source.value.size, -1)
        back[places.positions] = positions_in(node.value.shape)
        if back.min(initial=0) >= 0:  # it reads each element once, so its gradient is a move too
            return gather(grad, back.reshape(source.value.shape))
    return Scattered(places.positions, grad)


def overwriting(x: Node, positions: np.ndarray) -> Node:
    """Values about to be written to these positions. Of several for one place, the last wins.

    Frameworks give the gradient of that place to the winner, or to all of them.
    """
    _, slots, counts = np.unique(positions, return_inverse=True, return_counts=True)
    slots = slots.reshape(positions.shape)
    contested, winners = counts[slots] > 1, np.zeros(len(counts), np.intp)
    if not contested.any():
        return x
    winners[slots] = positions_in(positions.shape)

    def either(rules: Rules, grad: Ball) -> Ball:
        return widen(grad, np.where(contested, JUMP * abs(grad.value) + radius_of(grad), 0.0))

    return adjust(x, pull=lambda grad: adjust(gather(grad, winners[slots]), either))


@attrs.frozen(slots=False)
class Layout:
    """How several arrays are put together, with zeros wherever the function puts its own."""

    function: Callable[[list[Any]], Any] = attrs.field(eq=False)
    shapes: tuple[Shape, ...]
    key: Hashable

    @functools.cached_property
    def origins(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each source, where its elements went, and which of them they are."""
        starts = np.cumsum([1] + [math.prod(shape) for shape in self.shapes])
        numbered = [positions_in(shape) + start for shape, start in zip(self.shapes, starts, strict=False)]
        origins = np.ravel(self.function(numbered))
        # Sorted once, so that stacking n rows costs n log n and not n².
        order = np.argsort(origins, kind="stable")
        parts = np.split(order, np.searchsorted(origins[order], starts))[1:-1]
        return [(places, origins[places] - start) for places, start in zip(parts, starts, strict=False)]


def assemble(sources: Sequence[Node], function: Callable[[list[Any]], Any], key: Hashable = None) -> Node:
    """The function is called again later, and must do the same then. Equal keys promise equal functions."""
    layout = Layout(function, tuple(source.value.shape for source in sources), key or function)
    node = apply("assemble", *sources, params=(layout,))
    node.constant = all(source.constant for source in sources)
    return node


def bound_assemble(rules: Rules, node: Node, *sources: Ball) -> Ball:
    function = node.params[0].function
    result = Ball(node.value, None, all(map(is_exact, sources)), min(0.0, *(ball.least for ball in sources)))
    if any(ball.radius is not None for ball in sources):
        result.radius = function([radius_of(ball) for ball in sources])
        result.whole = result.exact and all(map(is_whole, sources))
    if any(ball.chain is not None for ball in sources):
        count, mass, inherited = (
            function(
                [np.broadcast_to((ball.chain or (0.0,) * 3)[part], ball.value.shape) for ball in sources]
            )
            for part in range(3)
        )
        result.chain = (count, mass, inherited)
    return result


def pull_assemble(node: Node, grad: Node, which: int) -> Node | Scattered:
    (places, positions), shape = node.params[0].origins[which], node.args[which].value.shape
    if np.array_equal(positions, positions_in(shape).reshape(-1)):
        return gather(grad, places.reshape(shape))
    return Scattered(positions, gather(grad, places))
