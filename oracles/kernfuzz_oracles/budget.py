"""An element's budget: the lesser of the forward bound and an estimate from noisy reruns.

Each is worked out when it is first needed, for all the outputs of a case, or all its gradients, at once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from .graph import patterns
from .graph.ball import Ball, finite_part, is_exact, peak
from .graph.node import Node, ancestors
from .graph.rules import HEADROOM, REACH, Rules
from .primitives.arithmetic import APPROXIMATE_ROUNDINGS
from .primitives.functions import TRANSCENDENTAL_ROUNDINGS
from .readings.bound import Extra, bounds
from .readings.reruns import SPREADS, Runs, reruns, spread_of

# A few reruns screen a result, and one that fails them is held to the wider of those and of many.
SCREENING, CONFIRMING = 2, 16

# Another algorithm shifts error between the elements of a row, so no element is held to less than its row's
# spread. Trailing axes make a row once they have this many elements.
ROW_ELEMENTS = 8

# No estimate is below this share of the median of them all.
ORDINARY_SHARE = 0.75

# Nor is any below this many roundings of its row's size: in the registers, and in the coarsest
# step. Equal values get equal noise, so a loop that subtracts what it then adds can lose all of it.
FLOOR_FINE, FLOOR_UNITS = 256, 2

# Below this, the square of a float64 error underflows, and a spread would read as zero.
SMALLEST_ROW = 1e-130

# How many of a result's last steps are looked at for the error that it surely has.
LAST_STEPS = 4


def _over_rows(squares: Any) -> Any:
    axes, count = 0, 1
    while axes < squares.ndim and count < ROW_ELEMENTS:
        axes += 1
        count *= squares.shape[-axes]
    return squares.sum(tuple(range(-axes, 0)), keepdims=True) / max(count, 1)


def _surely_off(node: Node, rules: Rules, depth: int = LAST_STEPS) -> float:
    """A share of its value that every element's radius reaches. Its cost does not grow with the array."""
    value, op = node.value, node.op
    if not (depth and node.args):
        return 0.0

    def of(*args: Node) -> list[float]:
        return [_surely_off(arg, rules, depth - 1) for arg in args]

    if op in ("move", "assemble", "negative", "absolute", "adjust", "shield"):
        sources = node.args if op == "assemble" else node.args[:1]
        return min(_surely_off(arg, rules, depth - (op == "assemble")) for arg in sources)
    if op in ("where", "extreme", "multiply") and (source := patterns.passed_on(node)) is not None:
        return of(source)[0]
    if op in ("exp", "function"):
        return rules.unit + TRANSCENDENTAL_ROUNDINGS * rules.fine
    if op in ("divide", "logistic"):
        return rules.unit + APPROXIMATE_ROUNDINGS * rules.fine + sum(of(*node.args[:2]))
    if all(value.item(index).is_integer() for index in range(0, value.size, value.size // 7 + 1)):
        return 0.0  # what follows is exact for integers
    if op == "multiply":
        return rules.unit + sum(of(*node.args))
    if op in ("sum", "matmul") and (terms := patterns.terms_of(node)) > 1:
        return rules.unit + terms * rules.sum_unit / 2
    return rules.unit if op in ("add", "subtract", "sqrt") else 0.0


@attrs.define(eq=False, slots=False)
class Results:
    """The outputs of a case, or its gradients, with the readings that they share."""

    targets: dict[str, Node]
    rules: Rules
    extra: Extra | None = None
    # An index among its steps is certain by the estimate alone, so its bound is none in the strict sense.
    decided_by_estimate: bool = False
    _reruns: dict[int, dict[Node, Runs | None]] = attrs.field(factory=dict, init=False)

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return ancestors(self.targets.values())

    @functools.cached_property
    def kept(self) -> set[Node]:
        return set(self.targets.values())

    @functools.cached_property
    def coarsest_unit(self) -> float:
        """The most that one step may round by: a matrix product may round both of its operands."""
        rules = self.rules
        if rules.matmul is None or not any(node.op == "matmul" for node in self.nodes):
            return rules.unit
        return max(rules.unit, 2 * rules.matmul.unit_roundoff)

    @functools.cached_property
    def balls(self) -> dict[Node, Ball]:
        return bounds(self.nodes, self.kept, self.rules, self.extra)

    @functools.cached_property
    def radii(self) -> dict[Node, Any]:
        """By the forward bound. None where a result is exact."""
        return {
            node: None if is_exact(ball) else np.asarray(ball.radius) for node, ball in self.balls.items()
        }

    def widened(self, extra: Extra | None) -> Results | None:
        return extra and Results(self.targets, self.rules, extra)

    def rerun(self, count: int) -> dict[Node, Runs | None]:
        if count not in self._reruns:
            self._reruns[count] = reruns(self.nodes, self.kept, self.rules, count, self.extra)
        return self._reruns[count]

    @functools.cached_property
    def wary_reruns(self) -> dict[Node, Runs | None]:
        return reruns(self.nodes, self.kept, self.rules, CONFIRMING, self.extra, wary=True)


@attrs.define(eq=False, slots=False)
class Budget:
    """The radii of one result. Each is None where the result is exact, and none is above the one before."""

    results: Results
    node: Node

    @property
    def bound(self) -> Any:
        return self.results.radii[self.node]

    @functools.cached_property
    def confirmed(self) -> Any:
        if self.least is self.bound:
            return self.bound
        # An allowance is tried without a screening of its own, so the first of the many stand in for that.
        few = self.screened if self.results.extra is None else self._with(CONFIRMING, SCREENING)
        return np.maximum(few, self._with(CONFIRMING))

    @functools.cached_property
    def screened(self) -> Any:
        return self.bound if self.least is self.bound else self._with(SCREENING)

    @functools.cached_property
    def least(self) -> Any:
        """What is left if the reruns agree with the truth. It is the bound itself where none is needed."""
        if self.bound is None or self.node.value.dtype.kind != "f":
            return self.bound
        floor = self.floor
        return self.bound if (self.bound <= floor).all() else np.minimum(self.bound, floor)

    @property
    def floor(self) -> Any:
        """No estimate is below it."""
        return self._row_size * self._least_share

    @property
    def sure_share(self) -> float:
        """A share of the value that every radius above reaches, known without any of them."""
        return min(_surely_off(self.node, self.results.rules), self._least_share / 2)

    def may_exceed(self, largest: float) -> Any:
        """Where an honest kernel may get NaN, or come near this size, as far as reruns can tell."""
        runs = self.results.wary_reruns[self.node]
        return ~(abs(np.asarray([self.node.value] if runs is None else runs)).max(0) < largest / HEADROOM)

    @property
    def _least_share(self) -> float:
        return (FLOOR_FINE * self.results.rules.fine + FLOOR_UNITS * self.results.coarsest_unit) / REACH

    @functools.cached_property
    def _row_size(self) -> Any:
        """The root mean square of each element's row, or the element if that is larger."""
        size = abs(finite_part(self.node.value))
        unit = peak(size) or 1.0
        return np.maximum(np.sqrt(_over_rows(np.square(size / unit))) * unit, size)

    def _with(self, count: int, first: int | None = None) -> Any:
        runs, value = self.results.rerun(count)[self.node], self.node.value
        with np.errstate(all="ignore"):
            squares = np.zeros(value.shape) if runs is None else spread_of(value, runs[:first])
            estimate = SPREADS * np.sqrt(np.maximum(squares, _over_rows(squares)))
            # Errors as large as the results no longer add up linearly, so there the reruns say nothing.
            linear = (estimate < self._row_size) & np.isfinite(value) & (self._row_size > SMALLEST_ROW)
            # A parallel form adds up terms that a recurrence has forgotten, so a row that is small by chance
            # has the error of an ordinary one.
            ordinary = np.median(estimate[linear]) * ORDINARY_SHARE if linear.any() else 0.0
            radius = np.maximum(np.maximum(estimate, ordinary) / REACH, self.least)
            return np.asarray(np.where(linear, np.minimum(self.bound, radius), self.bound))


@attrs.frozen(eq=False)
class Stretched:
    """A budget whose estimate is raised, though never past its bound."""

    budget: Budget
    stretch: Callable[[Any], Any]

    @property
    def screened(self) -> Any:
        return np.minimum(self.budget.bound, self.stretch(self.budget.screened))

    @property
    def confirmed(self) -> Any:
        return np.minimum(self.budget.bound, self.stretch(self.budget.confirmed))

    def may_exceed(self, largest: float) -> Any:
        return self.budget.may_exceed(largest)
