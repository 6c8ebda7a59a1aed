"""A recurrence's gates, and their gradient, as a chunked kernel takes them.

The kernel decays by exp(Gᵢ − Gⱼ), where G is the running sum of the log gates. So a decay has the roundings
of G. And each product of the chunk is added to one G's gradient and taken from another's, and cancels only
to a rounding of its own size.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from ..graph import patterns
from ..graph.ball import Ball, finite_part, finite_peak, radius_of, spread_axes, widen
from ..graph.node import Node
from ..graph.rules import Rules
from ..primitives import leaves
from ..primitives.moves import Shape, positions_in
from .bound import Extra
from .decays import decays_in, gated_updates, steered_in, summed_in_segments
from .recurrences import CHUNK

# Each of the two sides is a sum of products of four factors, one of them an exponential.
PRODUCT_ROUNDINGS = 8

# G is rounded as it is summed, and as it is scaled for exp2. Gates of −8 give it this size in a chunk. What
# a kernel loses after a gate far beyond that, which resets the state, is its own to avoid.
SUM_ROUNDINGS, LARGEST_SUM = 2, 512.0


def _logarithm(gate: Node) -> Node | None:
    """The argument of an exponential or a sigmoid, from which a kernel takes the gate's logarithm."""
    if gate.op == "subtract":
        return _logarithm(patterns.unmoved(gate.args[1]))
    if gate.op == "exp" or (gate.op == "logistic" and (gate.params[0] or gate.args[0].constant)):
        return gate.args[-1] if gate.args[-1].value.shape == gate.value.shape else None
    return None


def largest_term(node: Node) -> Any:
    """The size of the largest term of a sum, or of the sum if that is larger."""
    terms = node.args if node.op in ("add", "subtract", "total") else ()
    sizes = (abs(term.value) for term in terms if term.value.shape == node.value.shape)
    return functools.reduce(np.maximum, sizes, abs(node.value))


def _together(products: Any, shape: Shape) -> Any:
    """For each decay, the size at which the roundings of its products add up.

    Products of one sign may be alike, and then round alike. Otherwise their errors add as a root.
    """
    axes = spread_axes(shape, products.shape)
    unrelated = np.sqrt(np.square(products).sum(axes))
    return np.clip(unrelated, abs(products.sum(axes)), abs(products).sum(axes)).reshape(shape)


@attrs.define(eq=False, slots=False)
class _Gate:
    """An array of log gates. As the rule of an "adjust" step, it allows the roundings of the registers."""

    shape: Shape
    # By a decay's shape: the root sum of squares, over all steps, of the products under each of its elements.
    masses: dict[Shape, Any]
    decays: list[Any] = attrs.Factory(list)  # each as its elements' positions in the array
    in_segments: bool = False
    # For gates whose logarithm is no step of the truth, the array is the gates themselves: their values.
    values: Any = None

    @functools.cached_property
    def mass(self) -> Any:
        """It is read only once the whole gradient is recorded."""
        mass = np.full(math.prod(self.shape), np.nan)
        for positions in self.decays:
            mass[positions] = np.fmax(mass[positions], self.masses.get(np.shape(positions), 0.0))
        # The last token's gate may decay a state that nothing reads. A kernel sums for it all the same.
        mass = np.where(np.isnan(mass), finite_peak(mass), mass).reshape(self.shape)
        return mass if self.values is None else finite_part(mass / abs(self.values))

    def __call__(self, rules: Rules, ball: Ball) -> Ball:
        # Behind a softmax the terms may be zero in truth. What a kernel then sums is its own error in them.
        errors = finite_peak(radius_of(ball)) if self.in_segments else 0.0
        return widen(ball, (self.mass + errors) * (PRODUCT_ROUNDINGS * rules.fine))


class Gates:
    """It sees every gradient on the way back, and widens those of the log gates."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._decays: dict[Node, set[Shape]] = {}  # by state
        self._segments: dict[Node, Shape] = {}  # by table of sums: the shape of its log gates
        self._gates: dict[Node, _Gate] = {}
        self._masses: dict[Shape, Any] = {}
        self._updates = gated_updates(nodes)
        for node in nodes:
            if node in self._updates:
                self._note_update(node)
            elif node.op == "cumsum" and (array := summed_in_segments(node)) is not None:
                gate = self._gate(array)
                gate.decays.append(positions_in(gate.shape))
                gate.in_segments, self._segments[node] = True, gate.shape

    @functools.cached_property
    def _steered(self) -> set[Shape]:
        return steered_in(self._updates)

    def _gate(self, array: Node) -> _Gate:
        return self._gates.setdefault(array, _Gate(array.value.shape, self._masses))

    def _note_update(self, state: Node) -> None:
        """Each step is known by itself, as a short sequence has only one. It may take several additions."""
        earlier = (self._decays.get(arg, ()) for arg in state.args if arg.value.shape == state.value.shape)
        shapes = set[Shape]().union(*earlier)
        for source, places, _ in self._updates[state]:
            if not source.active or places.shape in self._steered:
                continue
            if (logarithm := _logarithm(source)) is not None:
                moved = logarithm.params[0].positions.flat[places] if logarithm.op == "move" else places
                self._gate(patterns.unmoved(logarithm)).decays.append(moved)
            elif source.op in ("function", "sqrt"):
                self._gate(source).decays.append(places)
                self._gate(source).values = source.value
            else:
                continue
            shapes.add(places.shape)
        if shapes:
            self._decays[state] = shapes

    def _add(self, shape: Shape, mass: Any) -> None:
        self._masses[shape] = np.hypot(self._masses.get(shape, 0.0), mass)

    def seen(self, node: Node, grad: Node) -> Node:
        """The node's whole gradient, as the rest of the way back should have it."""
        for shape in self._decays.get(node, ()):
            # A kernel has the state times each part of its gradient, and each new term times the gradient.
            products = finite_part(
                np.maximum(abs(node.value) * largest_term(grad), largest_term(node) * abs(grad.value))
            )
            self._add(
                shape, _together(np.where((node.value < 0) != (grad.value < 0), -products, products), shape)
            )
        if node in self._segments:
            rows = finite_part(abs(grad.value)).sum(-1)
            self._add(self._segments[node], finite_peak(np.linalg.norm(rows, axis=-1)))
        return leaves.adjust(grad, self._gates[node]) if node in self._gates else grad


def _gate_of(node: Node) -> _Gate | None:
    return node.params[0] if node.op == "adjust" and isinstance(node.params[0], _Gate) else None


def rounded_apart(nodes: Sequence[Node], rules: Rules) -> Extra | None:
    """Σ q·dq − k·dk has each product twice, and a narrow format rounds the two in different places."""
    unit = max(rules.unit, rules.operand_unit)

    def extra(rules: Rules, node: Node, ball: Ball, *operands: Ball) -> Ball:
        gate = _gate_of(node)
        return ball if gate is None else widen(ball, gate.mass * unit)

    return extra if unit > rules.fine and any(map(_gate_of, nodes)) else None


def summed_first(forward: Sequence[Node], rules: Rules) -> Extra | None:
    """In a format narrower than the registers, a decay's own rounding is larger."""
    sums: dict[Node, Any] = {}  # by array of gates: the size of G at each, flat
    for decays in decays_in(forward) if rules.unit <= rules.fine else ():
        chunk: collections.deque[Any] = collections.deque(maxlen=CHUNK)
        for gates, places, _ in decays:
            chunk.append(abs(np.log(gates.value.flat[places])))
            if gates not in sums:
                sums[gates] = np.zeros(gates.value.size)
            sums[gates][places] = np.fmin(sum(chunk), LARGEST_SUM)
    largest = max(map(finite_peak, sums.values()), default=0.0)

    def extra(rules: Rules, node: Node, ball: Ball, *operands: Ball) -> Ball:
        if gate := _gate_of(node):  # the two sides of its gradient take their decays apart
            return widen(ball, gate.mass * (largest * SUM_ROUNDINGS * rules.fine))
        if node not in sums:
            return ball
        share = sums[node].reshape(node.value.shape) * (SUM_ROUNDINGS * rules.fine)
        return widen(ball, abs(finite_part(ball.value)) * share)

    return extra if sums else None
