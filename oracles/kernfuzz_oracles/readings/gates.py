"""The gradient of a recurrence's gates, as a chunked kernel takes it.

The kernel decays by exp(Gᵢ − Gⱼ), where G is the running sum of the log gates. So each product of the chunk
is added to one G's gradient and taken from another's, and cancels only to a rounding of its own size.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from ..graph import patterns
from ..graph.ball import Ball, finite_part, finite_peak, spread_axes, widen
from ..graph.node import Node
from ..graph.rules import Rules
from ..primitives import leaves
from ..primitives.moves import positions_in
from .bound import Extra

Shape = tuple[int, ...]

# Each of the two sides is a sum of products of four factors, one of them an exponential.
PRODUCT_ROUNDINGS = 8


def _logarithm(node: Node) -> Node | None:
    """The argument of an exponential or a sigmoid, from which a kernel takes the gate's logarithm."""
    if node.op == "exp" or (node.op == "logistic" and (node.params[0] or node.args[0].constant)):
        return node.args[-1] if node.active and node.args[-1].value.shape == node.value.shape else None
    return None


def _moved_from(node: Node, positions: Any) -> Any:
    return node.params[0].pick(positions) if node.op == "move" else positions


@attrs.frozen(eq=False)
class _Gate:
    """An array of log gates. As the rule of an "adjust" step, it allows the roundings of the registers."""

    shape: Shape
    # By a decay's shape: the root sum of squares, over all steps, of the products under each of its elements.
    masses: dict[Shape, Any]
    decays: list[Any] = attrs.Factory(list)  # each as its elements' positions in the array

    def mass(self) -> Any:
        mass = np.full(math.prod(self.shape), np.nan)
        for positions in self.decays:
            mass[positions] = np.fmax(mass[positions], self.masses.get(np.shape(positions), 0.0))
        # The last token's gate may decay a state that nothing reads. A kernel sums for it all the same.
        return np.where(np.isnan(mass), finite_peak(mass), mass).reshape(self.shape)

    def __call__(self, rules: Rules, ball: Ball) -> Ball:
        return widen(ball, self.mass() * (PRODUCT_ROUNDINGS * rules.fine))


class Gates:
    """It sees every gradient on the way back, and widens those of the log gates."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._decays: dict[Node, list[Shape]] = {}  # by state
        self._gates: dict[Node, _Gate] = {}
        self._masses: dict[Shape, Any] = {}
        for state in nodes:
            # Each step is known by itself, as a short sequence has only one.
            terms = state.args if state.op in ("add", "subtract") else ()
            for decay in (arg for term in terms if term.op == "multiply" for arg in term.args):
                if (logarithm := _logarithm(patterns.unmoved(decay))) is not None:
                    array = patterns.unmoved(logarithm)
                    gate = self._gates.setdefault(array, _Gate(array.value.shape, self._masses))
                    gate.decays.append(_moved_from(decay, _moved_from(logarithm, positions_in(gate.shape))))
                    self._decays.setdefault(state, []).append(decay.value.shape)

    def seen(self, node: Node, grad: Node) -> Node:
        """The node's whole gradient, as the rest of the way back should have it."""
        for shape in self._decays.get(node, ()):
            products = finite_part(abs(node.value * grad.value))
            mass = products.sum(spread_axes(shape, products.shape)).reshape(shape)
            self._masses[shape] = np.hypot(self._masses.get(shape, 0.0), mass)
        return leaves.adjust(grad, self._gates[node]) if node in self._gates else grad


def _gate_of(node: Node) -> _Gate | None:
    return node.params[0] if node.op == "adjust" and isinstance(node.params[0], _Gate) else None


def rounded_apart(nodes: Sequence[Node], rules: Rules) -> Extra | None:
    """Σ q·dq − k·dk has each product twice, and a narrow format rounds the two in different places."""
    unit = max(rules.unit, rules.operand_unit)

    def extra(rules: Rules, node: Node, ball: Ball, *operands: Ball) -> Ball:
        gate = _gate_of(node)
        return ball if gate is None else widen(ball, gate.mass() * unit)

    return extra if unit > rules.fine and any(map(_gate_of, nodes)) else None
