"""The overwriting scatter, where any one of the updates aimed at a row may win."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from .following.operands import lift, settle
from .following.tracked import Tracked, track
from .graph.ball import Ball, distance, radius_of
from .graph.node import CURRENT, Node
from .graph.rules import JUMP
from .primitives.leaves import adjust, widened
from .readings.bound import ball_of

MIXED = -1
NONE_OF_THEM = -2


@attrs.frozen(eq=False)
class Contest:
    """The rows that several updates aim at. Arrays are [rows or updates, elements of a row]."""

    # The result with the last update winning, and that update's own radius.
    settled: Ball
    # For each update aimed at a contested row: its index among all updates, its row, and its values.
    updates: np.ndarray
    rows: np.ndarray
    candidates: Ball
    elementwise: bool

    def resolve(
        self, got: np.ndarray, ratios: Callable[[np.ndarray, Ball], np.ndarray]
    ) -> tuple[Ball, dict[int, int]]:
        """The legal result nearest to what the kernel gave, and who won each contested row."""
        errors = ratios(got.reshape(self.settled.value.shape)[self.rows], self.candidates)
        value, radius = self.settled.value.copy(), radius_of(self.settled).copy()
        misses = (errors > 1).sum(1)
        # Among updates that fit equally well, the last is named.
        order = np.lexsort((-self.updates, errors.max(1, initial=0), misses, self.rows))
        rows, starts = np.unique(self.rows[order], return_index=True)
        best = order[starts]
        value[rows], radius[rows] = self.candidates.value[best], radius_of(self.candidates)[best]
        winners = self.updates[best]
        if misses[best].any():
            covered = np.logical_or.reduceat(errors[order] <= 1, starts).all(1)
            winners = np.where(misses[best] == 0, winners, np.where(covered, MIXED, NONE_OF_THEM))
            if self.elementwise:
                update, column = np.nonzero(errors <= 1)
                value[self.rows[update], column] = self.candidates.value[update, column]
                radius[self.rows[update], column] = radius_of(self.candidates)[update, column]
        ball = Ball(value.reshape(got.shape), radius.reshape(got.shape) if radius.any() else None)
        return ball, dict(zip(rows.tolist(), winners.tolist(), strict=True))


def any_winner(table: Any, rows: Any, updates: Any, *, elementwise: bool = False) -> Any:
    """A copy of the table after `table[rows] = updates`, where a row aimed at twice may take either update.

    A row must equal one of its updates whole, or with `elementwise`, each element may come from any of them.
    """
    if CURRENT.graph is None:
        plain = np.array(table)
        plain[rows] = updates
        return plain
    result = track(table).copy()
    rows = np.array(settle(rows))
    if rows.size and rows.dtype.kind not in "iu":
        raise TypeError(f"any_winner: rows must be integers, not {rows.dtype}")
    rows = rows.astype(np.intp)
    shape = (rows.size, *result.shape[1:])
    CURRENT.graph.any_order |= elementwise or math.prod(shape[1:]) == 1
    aimed = np.broadcast_to(track(updates), rows.shape + shape[1:]).reshape(shape)
    result[rows.reshape(-1)] = aimed
    rows = rows.reshape(-1) % max(len(result), 1)
    (contested,) = np.nonzero(np.bincount(rows)[rows] > 1)

    def flat(node: Node) -> Ball:
        ball = ball_of(node)
        layout = (len(ball.value), math.prod(shape[1:]))
        radius = None if ball.radius is None or ball.exact else ball.radius.reshape(layout)
        return Ball(ball.value.reshape(layout), radius)

    settled = result.read()
    last, candidates = flat(settled), flat(lift(aimed[contested].astype(result.dtype)))
    # A step of its own, as the alternatives belong to this result alone.
    node = adjust(settled, lambda rules, ball: ball)
    if contested.size:
        # Any further step sees a radius that covers every winner.
        gap = distance(candidates.value.astype(np.float64), last.value[rows[contested]].astype(np.float64))
        extra = np.zeros(last.value.shape)
        differs = candidates.value != last.value[rows[contested]]
        floor = differs * float(result.dtype.kind != "f")
        np.maximum.at(extra, rows[contested], JUMP * np.maximum(gap, floor) + radius_of(candidates))
        node = widened(settled, extra.reshape(result.shape))
    node.alternatives = Contest(last, contested, rows[contested], candidates, elementwise)
    return Tracked(node)
