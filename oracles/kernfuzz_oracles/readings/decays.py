"""Recognising the gates by which a recurrence decays its state."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ..graph import patterns
from ..graph.node import Node
from ..primitives.moves import Shape
from .factors import factors_of
from .recurrences import carried, summed_into

UPDATES = ("add", "subtract")


class Decay(NamedTuple):
    gate: Node
    # For the elements of the update, their positions in the gate. An axis that shares one has the length 1.
    places: Any
    # It multiplies the result of an earlier update.
    recurs: bool


def _decays_of(update: Node) -> list[Decay]:
    """The gates among the factors of a single state, as in state · a · b.

    Those of k ⊗ (β · v) and of SwiGLU's x · σ(x) · u decay nothing. But a first state may be such a product,
    so where no term has a state, each term's last factor counts.
    """
    found, last, has_state = [], [], False
    for term in update.args:
        factors = factors_of(term)
        whole = [each for each in factors if each.size == term.value.size and not each.is_gate]
        states = [patterns.core(each.node) for each in whole if each.is_data]
        gates = [each for each in factors if each.is_gate and each.products]
        if whole and len(states) < 2:
            found += [(gate, any(state.op in UPDATES for state in states)) for gate in gates]
            has_state = True
        last += [(gate, False) for gate in gates if gate.products == 1]
    return [
        Decay(patterns.unmoved(gate.node), gate.places, recurs)
        for gate, recurs in (found if has_state else last)
    ]


def gated_updates(nodes: Iterable[Node]) -> dict[Node, list[Decay]]:
    """Each addition from the first step that could be a gate, in order, with its decays if it has any."""
    later = itertools.dropwhile(lambda node: node.op not in ("exp", "logistic", "function"), nodes)
    return {node: _decays_of(node) for node in later if node.op in UPDATES}


def _projects(gate: Node, state: Node) -> bool:
    """Whether the gate is made from a matrix product of the state."""
    return any(state in layer for layer in summed_into(gate, ("matmul",), lambda at: at.index > state.index))


def steered_in(updates: dict[Node, list[Decay]]) -> set[Shape]:
    """The shapes of the gates that their own state steers, as in an LSTM. Those have no chunked form.

    A layer may add the state of the layer below, and take its gates from that. So a gate must come from every
    state in its update, and at most steps: the first has no state of its own.
    """
    votes, states = collections.Counter[Shape](), set[Node]()
    for node, decays in updates.items():
        if decays:
            earlier = sorted(carried(node) & states, key=lambda state: -state.index)
            for gate, places, _ in decays if earlier else ():
                votes[places.shape] += 1 if all(_projects(gate, state) for state in earlier) else -1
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


def decays_in(forward: Sequence[Node]) -> list[list[Decay]]:
    """For each recurrence, the gates that multiply its state, step by step. They are known by their shape."""
    steps: dict[Shape, list[Decay]] = collections.defaultdict(list)
    updates = gated_updates(forward)
    for decay in itertools.chain.from_iterable(updates.values()):
        steps[decay.places.shape].append(decay)
    recurrent = [shape for shape, decays in steps.items() if any(decay.recurs for decay in decays)]
    steered = steered_in(updates) if recurrent else ()
    return [steps[shape] for shape in recurrent if shape not in steered]
