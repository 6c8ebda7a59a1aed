"""Recognising the gates by which a recurrence decays its state."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from ..graph import patterns
from ..graph.node import Node
from ..primitives.moves import Shape
from .recurrences import carried, summed_into

UPDATES = ("add", "subtract")


def log_gate(node: Node) -> Node | None:
    """The argument of an exponential or a sigmoid, from which a kernel takes the gate's logarithm."""
    if node.op == "exp" or (node.op == "logistic" and (node.params[0] or node.args[0].constant)):
        return node.args[-1] if node.active and node.args[-1].value.shape == node.value.shape else None
    return None


def _is_gate(node: Node) -> bool:
    """An exponential, a sigmoid, or 1 less a sigmoid, which is one too."""
    if node.op == "subtract" and node.args[0].constant:
        return patterns.unmoved(node.args[1]).op == "logistic"
    return node.op in ("exp", "logistic")


def _products_in(update: Node) -> list[Node]:
    terms = map(patterns.core, update.args) if update.op in UPDATES else ()
    return [term for term in terms if term.op == "multiply"]


def _gated(product: Node) -> list[tuple[Node, Node]]:
    """Each factor that is a gate, with the other."""
    return [(x, y) for x, y in (product.args, product.args[::-1]) if _is_gate(patterns.unmoved(x))]


def _projects(gate: Node, state: Node) -> bool:
    """Whether the gate is made from a matrix product of the state."""
    return any(state in layer for layer in summed_into(gate, ("matmul",), lambda at: at.index > state.index))


def steered_in(nodes: Sequence[Node]) -> set[Shape]:
    """The shapes of the gates that their own state steers, as in an LSTM. Those have no chunked form.

    A layer may add the state of the layer below, and take its gates from that. So a gate must come from every
    state in its update, and at most steps: the first has no state of its own.
    """
    votes, states = collections.Counter[Shape](), set[Node]()
    for node in nodes:
        if gates := [gate for product in _products_in(node) for gate, _ in _gated(product)]:
            earlier = sorted(carried(node) & states, key=lambda state: -state.index)
            for gate in gates if earlier else ():
                votes[gate.value.shape] += 1 if all(_projects(gate, state) for state in earlier) else -1
            states.add(node)
    return set(+votes)


def summed_in_segments(node: Node) -> Node | None:
    """The array, if this `cumsum` is the table of its sums from token j to token i, with no subtraction."""
    shape = node.value.shape
    if not node.active or len(shape) < 2 or shape[-1] != shape[-2]:
        return None
    array = patterns.core(node.args[0])
    if array.op == "multiply" and (array.args[0].constant or array.args[1].constant):  # a mask of floats
        array = patterns.core(array.args[array.args[0].constant])
    return array if array.value.size < node.value.size else None


def decays_in(forward: Sequence[Node]) -> list[list[Node]]:
    """For each recurrence, the gates that multiply its state, step by step. They are known by their shape."""
    steps: dict[Shape, list[Node]] = collections.defaultdict(list)
    recurrent: dict[Shape, None] = {}
    for product in dict.fromkeys(product for node in forward for product in _products_in(node)):
        for decay, earlier in _gated(product):
            steps[decay.value.shape].append(decay)
            if patterns.core(earlier).op in UPDATES:
                recurrent[decay.value.shape] = None
    steered = steered_in(forward) if recurrent else ()
    return [steps[shape] for shape in recurrent if shape not in steered]
