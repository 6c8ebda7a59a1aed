"""What the allowances ask of a graph: which elements each touches, and by how much."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

import attrs
import numpy as np

from .budget import Budget, Results, Stretched
from .choices import Choices
from .graph import patterns
from .graph.node import Node
from .graph.rules import ORDINARY_EXPONENT
from .overflows import Overflows
from .readings.bound import varied
from .readings.decays import gated_updates, steered_in
from .readings.exponents import stepped
from .readings.gates import rounded_apart, summed_first
from .readings.interpolation import interpolating
from .readings.merging import merged_blocks
from .readings.recurrences import cancelling
from .readings.regrouping import decays_first, has_short_range, regrouping
from .readings.repeats import piling_up
from .readings.rotations import turned_apart
from .readings.scores import from_states
from .readings.tensor_cores import fp8_sums, split_products, subnormal_operands
from .readings.weighted_means import from_summed_output
from .tied import Tied, tied_in


def _regrouped(results: Results, forward: Results) -> Results | None:
    exponents = (np.frexp(node.value)[1] for node in results.nodes if node.op == "input")
    if has_short_range(results.rules) or any((abs(each) > ORDINARY_EXPONENT).any() for each in exponents):
        return results.widened(regrouping(results.nodes, results.kept, results.rules))
    return results.widened(decays_first(results.nodes, results.rules))


def _rescored(results: Results, forward: Results) -> Results | None:
    """Where the registers are no wider than `compute`, the reruns have that error already."""
    rules = results.rules
    if rules.kinks and rules.unit > rules.fine and patterns.top_scores(forward.nodes):
        return Results(results.targets, varied(rules, rescores=True))
    return None


def _cancelled(results: Results, forward: Results) -> Results | None:
    steered = results is not forward and bool(steered_in(gated_updates(forward.nodes)))
    return results.widened(cancelling(results.nodes, steered=steered))


def _exact_variance(results: Results, forward: Results) -> Results | None:
    """Norms are taken in the registers, so this has their noise, and not that of a narrower `compute`."""
    rules = results.rules
    if rules.unit > rules.fine:
        # A saved output that is coarser than `compute` would loosen every gradient, the bias's too.
        rules = varied(rules, compute=rules.wide, unit=rules.fine, saved_unit=rules.fine)
    if any(node.op == "sqrt" for node in forward.nodes):
        return Results(results.targets, varied(rules, exact_variance=True))
    return None


# By question: the same results with larger errors in some steps, or None if the graph has no such step.
_WIDER: dict[str, Callable[[Results, Results], Results | None]] = {
    "regrouped": _regrouped,
    "rescored": _rescored,
    "constant": _exact_variance,
    "interpolated": lambda own, _: own.widened(interpolating(own.nodes)),
    "cancelled": _cancelled,
    "gate": lambda own, _: own.widened(rounded_apart(own.nodes, own.rules)),
    "states": lambda own, _: own.widened(from_states(own.nodes, own.rules)),
    "merged": lambda own, _: own.widened(merged_blocks(own.nodes) if own.rules.kinks else None),
    "mean": lambda own, forward: own.widened(from_summed_output(forward.nodes, own.rules)),
    "summed": lambda own, forward: own.widened(summed_first(forward.nodes, own.rules)),
    "stepped": lambda own, forward: own.widened(stepped(forward.nodes)),
    "turned": lambda own, forward: own.widened(turned_apart(forward.nodes)),
    "subnormal": lambda own, _: own.widened(subnormal_operands(own.nodes, own.rules)),
    "fp8": lambda own, _: own.widened(fp8_sums(own.nodes, own.rules)),
    "split": lambda own, _: own.widened(split_products(own.nodes, own.rules)),
}


@attrs.define(eq=False, slots=False)
class Excuses:
    """For the outputs of a case, or its gradients. Each answer is worked out once, for all of them."""

    results: Results
    # The outputs, whose nodes are the truth's own steps without those of its gradients.
    forward: Results
    # For gradients: the input of each.
    sources: dict[str, Node]
    drawn: Collection[Node]
    dtype_of: Callable[[str], str] | None
    _wider: dict[str, Results | None] = attrs.field(factory=dict, init=False)

    def answer(self, name: str, question: str) -> Any:
        """None where the question does not arise for this result."""
        node = self.results.targets[name]
        if question in _WIDER:
            if question not in self._wider:
                self._wider[question] = _WIDER[question](self.results, self.forward)
            return (wider := self._wider[question]) and Budget(wider, node)
        answers: dict[str, Callable[[], Any]] = {
            "kinks": lambda: self._choices.alone(node),
            "choices": lambda: self._choices.made_alike(node),
            "piecewise": lambda: self.results.radii[node] is not None and self._is_piecewise,
            "tied": lambda: self._tied.get(name),
            "repeated": lambda: self._if_repeated(Budget(self.results, node)),
            "vast scores": lambda: self._overflows.vast_scores.get(node, np.False_),
            "spelled sigmoid": lambda: self._overflows.spelled_sigmoids.get(node, np.False_),
            "extreme": lambda: self._overflows.extreme(node),
            "narrow gradient": lambda: self._overflows.narrow_gradients.get(node, np.False_),
            "narrow operand": lambda: self._overflows.narrow_operands.get(node, np.False_),
            # bfloat16's range ends just short of float32's, where the inputs are extreme.
            "in float16": lambda: self.results.rules.saved_largest < self.results.rules.limit / 2,
            "past float16": lambda: self._overflows.past_float16.get(node, np.False_),
            "stored": lambda: self._overflows.from_stored(name),
            "vanished": lambda: [values[node] for values in self._overflows.vanished],
        }
        return answers[question]() if question in answers else None

    @functools.cached_property
    def _choices(self) -> Choices:
        return Choices(self.results)

    @functools.cached_property
    def _is_piecewise(self) -> bool:
        """Whether the truth chooses between an input and something computed."""
        arms = (node.args[1:] for node in self.forward.nodes if node.op == "where")
        kinds = ({patterns.unmoved(arm).op == "input" for arm in pair if not arm.constant} for pair in arms)
        return any(len(each) == 2 for each in kinds)

    @functools.cached_property
    def _tied(self) -> dict[str, Tied | None]:
        return {
            name: tied_in(self.results, self.forward.nodes, self.sources[name], self.results.targets[name])
            for name in self.sources
        }

    @functools.cached_property
    def _overflows(self) -> Overflows:
        return Overflows(self.results, self.forward, self.drawn, self.dtype_of)

    @functools.cached_property
    def _piled_up(self) -> float:
        return piling_up(self.forward.nodes, backward=self.results.rules.kinks)

    def _if_repeated(self, budget: Budget) -> Stretched | None:
        if budget.bound is None or self._piled_up == 1:
            return None
        return Stretched(budget, lambda radius: radius * self._piled_up)
