"""The mutable side of a truth's arrays: views, and writes in place.

A view is its root and the moves that lead to it, so it sees every later write. A root copies its ball's
arrays before the first write, and gives them up again when it is read whole.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from ..budget import moves
from ..budget.arithmetic import chain_of
from ..budget.ball import Ball, Kind, Node, is_exact, radius_of, spread_to, widen
from ..budget.rules import JUMP, current
from .refusal import doubt

Move = Callable[[Any], Any]


def _along(steps: tuple[Move, ...], array: Any) -> Any:
    for step in steps:
        array = step(array)
    return array


class Cell:
    __slots__ = ("_ball", "_owned", "_root", "_steps", "_version", "dtype", "ragged", "shape")

    def __init__(self, ball: Ball) -> None:
        self._ball = ball
        self._root: Cell | None = None
        self._steps: tuple[Move, ...] = ()
        self._owned = False
        self._version = 0
        self.shape: tuple[int, ...] = ball.value.shape
        self.dtype: np.dtype[Any] = ball.value.dtype
        # Selected by an uncertain mask, so a kernel may have other elements here, and another number of them.
        self.ragged = False

    def elements(self) -> Ball:
        """The ball, for a step that treats each element by itself."""
        root = self._root
        if root is None:
            self._owned = False
        elif self._version != root._version:
            self._ball = moves.move(root._ball, lambda array: _along(self._steps, array), copy=root._owned)
            self._version = root._version
        return self._ball

    def read(self) -> Ball:
        if self.ragged:
            doubt()
        return self.elements()

    def derive(self, step: Move) -> Self:
        """The result of a move: a view exactly where numpy's would be one."""
        if self.ragged:
            doubt()
        root = self if self._root is None else self._root
        before = _along(self._steps, root._ball.value)
        after = step(before)
        steps = (*self._steps, step)
        if not isinstance(after, np.ndarray) or not np.may_share_memory(after, before):
            ball = moves.move(root._ball, lambda array: _along(steps, array), copy=root._owned, value=after)
            return type(self)(ball)
        view = type(self)(Ball(after))
        view._root, view._steps, view._version = root, steps, -1
        return view

    def keep_alternatives(self, source: Cell) -> Self:
        """For a result with the same elements in the same order."""
        if source._root is None or source._version == source._root._version:
            alternatives = source._ball.alternatives
            if alternatives is not None:
                self.elements().alternatives = alternatives
        return self

    def is_view(self) -> bool:
        return self._root is not None

    def replace(self, ball: Ball) -> None:
        """Write every element."""
        if self._root is not None or ball.value.shape != self.shape:
            self.write(Ellipsis, ball)
        else:
            self._ball, self._owned = ball, False
            self._version += 1

    def write(self, index: Any, ball: Ball) -> None:
        root = self if self._root is None else self._root
        run = current()
        positions = np.asarray(_along(self._steps, run.positions(root.shape))[index])
        ball = _fitted(ball, positions.shape)
        target = root._writable()
        if ball.radius is not None and target.radius is None:
            target.radius, target.exact = np.zeros(root.shape), True
        chain = chain_of(ball)
        if chain is not None and target.chain is None:
            target.chain = (np.zeros(root.shape), np.zeros(root.shape), np.zeros(root.shape))
        target.value.reshape(-1)[positions] = ball.value
        if target.radius is not None:
            target.radius.reshape(-1)[positions] = 0.0 if ball.radius is None else ball.radius
        if target.chain is not None:
            for channel, new in zip(target.chain, chain or (0.0, 0.0, 0.0), strict=True):
                channel.reshape(-1)[positions] = new
        target.exact = is_exact(target) and is_exact(ball)
        target.constant = target.constant and ball.constant
        target.least = min(target.least, ball.least)
        if run.tape is not None and (target.node is not None or ball.node is not None):
            target.node = _write_node(target, positions, ball)
            run.tape.append(target.node)
        root._version += 1

    def _writable(self) -> Ball:
        if not self._owned:
            old = self._ball

            def copied(array: Any) -> np.ndarray:
                return np.array(array, order="C")

            self._ball = Ball(copied(old.value), None, old.exact, old.least, old.constant, node=old.node)
            if old.radius is not None:
                self._ball.radius = copied(old.radius)
            chain = chain_of(old)
            if chain is not None:
                self._ball.chain = (copied(chain[0]), copied(chain[1]), copied(chain[2]))
            self._owned = True
        return self._ball


def _fitted(ball: Ball, shape: tuple[int, ...]) -> Ball:
    """The ball broadcast as an assignment does it, which also drops leading axes of length 1."""
    if ball.value.shape == shape:
        return ball
    extra = max(ball.value.ndim - len(shape), 0)
    if math.prod(ball.value.shape[:extra]) != 1:
        raise ValueError(f"could not broadcast input array from shape {ball.value.shape} into shape {shape}")
    fitted = moves.move(ball, lambda array: spread_to(array.reshape(array.shape[extra:]), shape))
    fitted.kind = Kind.OTHER
    return fitted


def _write_node(target: Ball, positions: np.ndarray, ball: Ball) -> Node:
    def pull(grad: Ball) -> Ball:
        _, inverse, counts = np.unique(positions, return_inverse=True, return_counts=True)
        contested = counts[inverse].reshape(positions.shape) > 1
        if not contested.any():
            return grad
        # Of several writes to one place, frameworks give the gradient to the winner or to all.
        return widen(grad, np.where(contested, JUMP * abs(grad.value) + radius_of(grad), 0.0))

    pulls = [] if ball.node is None else [(ball.node, pull)]
    return Node(target.value.shape, list(pulls), overwrote=(target.node, positions))
