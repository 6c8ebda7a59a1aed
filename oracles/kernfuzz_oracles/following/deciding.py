"""Ranking computed values, as a router does. Behind many steps the bound would make all of them tie."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..budget import Budget, Results
from ..graph.ball import Ball, firm_radius
from ..graph.node import Node, current
from ..readings.bound import ball_of

# The allowances that could widen an estimate are not tried here, and a wrong choice is no small error.
MARGIN = 2

# Each estimate runs all the steps so far again. With a limit, a loop that ranks at every step stays linear.
MOST_ESTIMATES = 16


def _uncertain(indices: Node) -> int:
    """How much is left open: the candidates of an argmax, or the ranks of a sort."""
    radius = indices.params[0] if indices.alternatives is None else indices.alternatives.candidates
    return 0 if radius is None else int(np.count_nonzero(radius))


def decided(scores: Node, rank: Callable[[Ball], Node]) -> Node:
    """The indices that `rank` gives, with the scores as far off as their budget would allow."""
    graph, ball = current(), ball_of(scores)
    by_bound = rank(ball)
    if not _uncertain(by_bound) or firm_radius(ball) is None or graph.estimates == MOST_ESTIMATES:
        return by_bound
    budget = Budget(Results({"scores": scores}, graph.rules), scores)

    def within(radius: np.ndarray) -> Node:
        return rank(Ball(ball.value, np.minimum(ball.radius, MARGIN * radius)))

    if _uncertain(within(budget.floor)) == _uncertain(by_bound):
        return by_bound
    graph.estimates += 1
    return within(budget.confirmed)
