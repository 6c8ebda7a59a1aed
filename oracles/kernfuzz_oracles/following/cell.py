"""The mutable side of a truth's arrays: views, and writes in place.

The graph has neither. A view is its root and its positions there, so it sees every later write. A root that
is written to remembers which node each of its elements comes from, and reading it puts those together.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from ..graph.node import Node
from ..primitives import moves
from .refusal import doubt

# Elements read from more nodes than this are then taken from that read, or a loop that reads all the rows
# written so far would record as many steps again for each.
MANY_SOURCES = 16


class _Patches:
    def __init__(self, base: Node) -> None:
        self.sources = [base]
        # For each element: its source, and its row-major position in that.
        self.owners, self.places = np.zeros(base.value.size, np.intp), np.arange(base.value.size)

    def write(self, positions: np.ndarray, node: Node) -> None:
        self.owners[positions], self.places[positions] = (
            len(self.sources),
            moves.positions_in(positions.shape),
        )
        self.sources.append(node)

    def read(self, positions: np.ndarray) -> Node:
        owners, places = np.ravel(self.owners[positions]), self.places[positions]
        if not owners.size or (owners == owners[0]).all():
            return moves.gather(self.sources[owners[0] if owners.size else 0], places)
        order = np.argsort(owners, kind="stable")
        back = np.empty_like(order)
        back[order] = moves.positions_in(order.shape)
        parts = [
            moves.gather(self.sources[owners[part[0]]], places.reshape(-1)[part])
            for part in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)
        ]
        back = back.reshape(positions.shape)
        node = moves.assemble(parts, lambda arrays: np.concatenate(arrays)[back], moves.Places(back))
        if len(parts) > MANY_SOURCES:
            self.write(positions, node)
        return node


class Cell:
    __slots__ = ("_node", "_patches", "_positions", "_root", "_version", "dtype", "ragged", "shape")

    def __init__(self, node: Node) -> None:
        self._node = node
        self._patches: _Patches | None = None
        self._root: Cell | None = None
        self._positions: np.ndarray | None = None
        self._version = 0
        self.shape: tuple[int, ...] = node.value.shape
        self.dtype: np.dtype[Any] = node.value.dtype
        # Selected by an uncertain mask, so a kernel may have other elements here, and another number of them.
        self.ragged = False

    def elements(self) -> Node:
        """The node, for a step that treats each element by itself."""
        root = self._root
        if root is None and self._patches is not None:
            self._node, self._patches = self._patches.read(self._places()), None
        elif root is not None and self._version != root._version:
            self._node, self._version = root._select(self._places()), root._version
        return self._node

    def read(self) -> Node:
        if self.ragged:
            doubt()
        return self.elements()

    def _places(self) -> np.ndarray:
        return moves.positions_in(self.shape) if self._positions is None else self._positions

    def _select(self, positions: np.ndarray) -> Node:
        return moves.gather(self._node, positions) if self._patches is None else self._patches.read(positions)

    def derive(self, step: Callable[[Any], Any]) -> Self:
        """The result of a move: a view exactly where numpy's would be one."""
        if self.ragged:
            doubt()
        root, before = self if self._root is None else self._root, self._places()
        after = step(before)
        if not isinstance(after, np.ndarray) or not np.may_share_memory(after, before):
            return type(self)(root._select(np.asarray(after)))
        view = type(self)(root._node)
        view._root, view._positions, view._version, view.shape = root, after, -1, after.shape
        return view

    def is_view(self) -> bool:
        return self._root is not None

    def replace(self, node: Node) -> None:
        """Write every element."""
        if self._root is not None:
            self.write(Ellipsis, node)
        else:
            self._node, self._patches = _fitted(node, self.shape), None
            self._version += 1

    def write(self, index: Any, node: Node) -> None:
        root, places = self if self._root is None else self._root, self._places()
        positions = np.asarray(places[index])
        node = _fitted(node, positions.shape)
        if node.active and positions.size > 1 and not np.may_share_memory(positions, places):
            node = moves.overwriting(node, positions)
        root._patches = root._patches or _Patches(root._node)
        root._patches.write(positions, node)
        root._version += 1


def _fitted(node: Node, shape: tuple[int, ...]) -> Node:
    """The node broadcast as an assignment does it, which also drops leading axes of length 1."""
    have = node.value.shape
    extra = max(len(have) - len(shape), 0)
    if math.prod(have[:extra]) != 1:
        raise ValueError(f"could not broadcast input array from shape {have} into shape {shape}")
    return moves.broadcast(moves.reshape(node, have[extra:]), shape)
