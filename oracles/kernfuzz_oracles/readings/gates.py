"""The gradient of a recurrence's log gates, as a chunked kernel takes it.

The kernel decays by exp(Gᵢ − Gⱼ), where G is the running sum of the log gates. So each product of the chunk
is added to one G's gradient and taken from another's, and cancels only to a rounding of its own size.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..graph import patterns
from ..graph.ball import Ball, finite_part, spread_axes, widen
from ..graph.node import Node
from ..graph.rules import Rules
from ..primitives import leaves
from .recurrences import CHUNK


def _is_gate(node: Node) -> bool:
    """An exponential or a sigmoid. A kernel takes the logarithm of either from its argument."""
    return node.active and (
        node.op == "exp" or (node.op == "logistic" and (node.params[0] or node.args[0].constant))
    )


class Gates:
    """It is told every gradient on the way back, and widens those of the log gates."""

    def __init__(self, nodes: Sequence[Node], rules: Rules) -> None:
        self._decays: dict[Node, list[Node]] = {}  # by state
        self._uses: dict[Node, list[Node]] = {}  # by gate: the decays that are it, or a part of it
        # By a decay's shape: the most, in any step, that the products under each of its elements come to.
        self._masses: dict[tuple[int, ...], Any] = {}
        # In float32 this loss is far beyond what the dtype promises, and is a finding.
        for state in nodes if rules.saved_unit > rules.fine else ():
            # Each step is known by itself, as a short sequence has only one.
            terms = state.args if state.op in ("add", "subtract") else ()
            for decay in (arg for term in terms if term.op == "multiply" for arg in term.args):
                if _is_gate(source := patterns.unmoved(decay)):
                    self._decays.setdefault(state, []).append(decay)
                    self._uses.setdefault(source, []).append(decay)

    def note(self, node: Node, grad: Node) -> None:
        for decay in self._decays.get(node, ()):
            products, shape = finite_part(abs(node.value * grad.value)), decay.value.shape
            mass = products.sum(spread_axes(shape, products.shape)).reshape(shape)
            self._masses[mass.shape] = np.maximum(self._masses.get(mass.shape, 0.0), mass)

    def widened(self, node: Node, pulled: Node) -> Node:
        """`pulled` is what the node passes back to its argument."""
        return leaves.adjust(pulled, functools.partial(self._bound, node)) if node in self._uses else pulled

    def _bound(self, gate: Node, rules: Rules, ball: Ball) -> Ball:
        mass = np.zeros(gate.value.shape)
        for decay in self._uses[gate]:
            own = self._masses.get(decay.value.shape, 0.0)
            if decay is gate:
                mass = np.maximum(mass, own)
            else:
                mass.reshape(-1)[decay.params[0].positions] = own
        return widen(ball, mass * (CHUNK * rules.fine))
