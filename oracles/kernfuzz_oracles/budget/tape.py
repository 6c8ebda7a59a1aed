"""Reverse mode over the tape, in the same arithmetic as the truth, so that gradients have radii too."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..formats import is_float
from . import moves, sums
from .arithmetic import SHORT_CHAIN, in_range, sum_error, sums_exactly
from .ball import (
    Ball,
    Node,
    Terms,
    finite_peak,
    from_input,
    is_exact,
    is_whole,
    is_wild,
    spread_to,
    unjudge,
    widen,
)
from .moves import Scattered
from .rules import REACH, current


class _Gradient:
    """The contributions to one array's gradient. They are one sum, in any order."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.only: Ball | Scattered | None = None
        # Rows: the total, the inherited radius, Σ|x| and the count of terms.
        self.table: np.ndarray | None = None
        self.contributions = 0
        self.whole = True

    def add(self, part: Ball | Scattered) -> None:
        if self.table is None and self.only is None:
            self.only = part
        else:
            self._enter(self._open(), part)

    def _open(self) -> np.ndarray:
        if self.table is None:
            self.table = np.zeros((4, math.prod(self.shape)))
            if self.only is not None:
                self._enter(self.table, self.only)
                self.only = None
        return self.table

    def _enter(self, table: np.ndarray, part: Ball | Scattered) -> None:
        grad = part.grad if isinstance(part, Scattered) else part
        where: Any = part.positions.reshape(-1) if isinstance(part, Scattered) else slice(None)
        self.whole = self.whole and is_whole(grad)
        self.contributions += 1
        value = np.ravel(grad.value)
        if 1 < self.contributions <= SHORT_CHAIN:
            # Autograd adds its few branches in the tensor's own dtype, in an order of its own.
            table[1, where] += table[2, where] * (current().rules.unit * (table[3, where] > 1))
        radius = None if grad.radius is None else np.ravel(grad.radius)
        for row, terms in zip(table, (value, radius, abs(value), 1.0), strict=True):
            if terms is not None and isinstance(where, slice):
                row += terms
            elif terms is not None:
                np.add.at(row, where, terms)

    def _summed(self, columns: np.ndarray) -> Ball:
        rules = current().rules
        value, inherited, mass, count = columns
        size = abs(value)
        rounding = sum_error(count, mass, size, self.whole, rules) + size * rules.unit + rules.tiny
        radius = inherited + np.where(count > 1, rounding, 0.0)
        radius = np.where(mass + REACH * radius <= rules.sum_limit, radius, np.inf)
        return Ball(value, radius, exact=self.whole and sums_exactly(mass, size, rules))

    def total(self) -> Ball:
        if isinstance(self.only, Ball):
            return self.only
        if self.only is not None:
            placed = self._placed(self.only)
            if placed is not None:
                return placed
        return moves.reshape(self._summed(self._open()), self.shape)

    def _placed(self, part: Scattered) -> Ball | None:
        """The gradient of a move that reads no element twice is a move too."""
        size = math.prod(self.shape)
        seen = np.zeros(size, bool)
        seen[part.positions] = True
        if np.count_nonzero(seen) < part.positions.size:
            return None

        def place(array: Any, elsewhere: float = 0.0) -> np.ndarray:
            placed = np.full(size, elsewhere)
            placed[part.positions] = array
            return placed.reshape(self.shape)

        grad = part.grad
        placed = Ball(place(grad.value), None if grad.radius is None else place(grad.radius), is_exact(grad))
        placed.expanded = grad.expanded and Terms(place(grad.expanded.mass), grad.expanded.length)
        if grad.factors is not None:
            placed.factors = (place(grad.factors[0], 1.0), place(grad.factors[1], 1.0))
        return placed

    def take(self, positions: np.ndarray) -> Ball:
        """Remove the gradient of some elements, at a cost that does not depend on the array's size."""
        table, flat = self._open(), positions.reshape(-1)
        taken = self._summed(table[:, flat])
        table[:, flat] = 0
        return moves.reshape(taken, positions.shape)


def _fit(grad: Ball, shape: tuple[int, ...]) -> Ball:
    """Undo broadcasting."""
    have = grad.value.shape
    if have == shape:
        return grad
    full = np.broadcast_shapes(have, shape)
    if full != have:
        grad = moves.move(grad, lambda array: spread_to(array, full))
    padded = (1,) * (len(full) - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(full) if size != padded[axis])
    return moves.reshape(sums.total(grad, axes, True), shape)


def _seed(grad: np.ndarray, output: Ball) -> Ball:
    run = current()
    seed = from_input(grad if is_float(grad.dtype) else grad.astype(np.float64), run.rules)
    if run.reads_output and run.rules.saved_unit > run.rules.unit:
        # The output was rounded to its dtype when it was saved, and may be a factor twice over.
        underflow = np.where(output.value != 0, np.fmin(run.rules.saved_tiny / abs(output.value), 1.0), 0.0)
        seed = widen(seed, abs(seed.value) * (2 * run.rules.saved_unit + underflow))
    # A saved output is of no use where it has overflowed.
    useless = ~(abs(output.value) <= run.rules.saved_largest) | is_wild(output)
    return unjudge(seed, useless | is_wild(seed))


def gradients(tape: list[Node], given: list[tuple[Ball, np.ndarray]], leaves: list[Node]) -> list[Ball]:
    """The gradients of the leaves, given each output with its own."""
    seeds = [(output.node, _seed(grad, output)) for output, grad in given if output.node is not None]
    largest = max((finite_peak(seed.value) for _, seed in seeds), default=0.0)
    results = []
    for grad in _pull_back(tape, seeds, leaves):
        if current().reads_output and not is_exact(grad):
            # A kernel may form the derivative first, and lose it to underflow before the gradient scales it.
            grad = widen(grad, (grad.radius > 0) * ((largest + 1) * current().rules.saved_tiny))
        # Whether a gradient is NaN or infinite depends on how the backward pass is written.
        grad = unjudge(grad, is_wild(grad))
        results.append(grad if is_exact(grad) else in_range(grad))
    return results


def _pull_back(tape: list[Node], seeds: list[tuple[Node, Ball]], leaves: list[Node]) -> list[Ball]:
    pending: dict[Node, _Gradient] = {}

    def give(node: Node, part: Ball | Scattered) -> None:
        if node not in pending:
            pending[node] = _Gradient(node.shape)
        pending[node].add(_fit(part, node.shape) if isinstance(part, Ball) else part)

    for node, seed in seeds:
        give(node, seed)
    for node in reversed(tape):
        gradient = pending.pop(node, None)
        if gradient is None:
            continue
        if node.overwrote is None:
            grad = in_range(gradient.total())
        else:
            before, positions = node.overwrote
            grad = gradient.take(positions)
            if before in pending:
                give(before, gradient.total())
            elif before is not None:
                pending[before] = gradient
        for operand, pull in node.pulls:
            give(operand, pull(grad))
    return [pending[leaf].total() if leaf in pending else Ball(np.zeros(leaf.shape)) for leaf in leaves]
