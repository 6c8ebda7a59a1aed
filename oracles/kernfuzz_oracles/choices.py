"""The room that kinks, ties and rounding boundaries need, where a kernel may go either way."""

from __future__ import annotations

import functools
from typing import Any

import attrs
import numpy as np

from .budget import Budget, Results, Stretched
from .graph.ball import Ball, finite_peak, widen
from .graph.node import PRIMITIVES, Node
from .graph.rules import Rules, rules_for
from .readings.bound import varied
from .readings.reruns import GAIN

# A bound of more roundings than this, of a result's largest element, has piled up.
PILED_ROUNDINGS = 2**12


def _is_choice(node: Node) -> bool:
    return PRIMITIVES[node.op].jumps and node.op != "correction" and node.value.dtype.kind == "f"


def _choosing_alike(rules: Rules, node: Node, ball: Ball, *operands: Ball) -> Ball:
    """The reruns give a choice the gain of a rounding. The bound has the worst case already."""
    if rules.typical and ball.radius is not None and _is_choice(node):
        return widen(ball, ball.radius * (GAIN - 1))
    return ball


def _without_choices(rules: Rules, node: Node, ball: Ball, *operands: Ball) -> Ball:
    return Ball(ball.value, least=ball.least) if _is_choice(node) else ball


@attrs.define(eq=False, slots=False)
class Choices:
    results: Results

    @functools.cached_property
    def _exactly(self) -> Results:
        """In float64 next to nothing is rounding, so what radius is left belongs to kinks and ties."""
        return Results(self.results.targets, varied(rules_for("float64", None), kinks=True))

    @functools.cached_property
    def _chosen_alike(self) -> Results | None:
        return self.results.widened(_choosing_alike if any(map(_is_choice, self.results.nodes)) else None)

    @functools.cached_property
    def _exactly_as_chosen(self) -> Results:
        return attrs.evolve(self._exactly, extra=_without_choices)

    def alone(self, node: Node) -> Any:
        return Budget(self._exactly, node).confirmed

    def made_alike(self, node: Node) -> Budget | Stretched | None:
        """Equal shares get equal noise, which cancels between upstream gradients of opposite signs. So ties
        also get their worst case, except where that piles up: behind matrix products, or in a long loop."""
        if self._chosen_alike is None:
            return None
        budget = Budget(self._chosen_alike, node)
        if budget.bound is None or any(each.op == "matmul" for each in self.results.nodes):
            return budget
        if (ties := self._exactly.radii[node]) is None:
            return budget
        roundings = self._exactly_as_chosen.radii[node]
        most = PILED_ROUNDINGS * self._exactly.rules.unit * finite_peak(node.value)
        if roundings is not None and np.median(roundings) > most:
            return budget
        return Stretched(budget, lambda radius: radius + ties)
