"""Recognising the recurrences whose chunked form errs by more than the truth's loop does."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np

from ..graph import patterns
from ..graph.ball import Ball, finite_part, widen
from ..graph.node import Node, read
from ..graph.rules import Rules
from ..graph.states import ADDING, states_in, terms_in
from .bound import Extra

# A parallel form of a recurrence takes up to this many steps at once.
CHUNK = 64

# A state that has shrunk by less than this factor is within the estimate.
COLLAPSE = 4

# A product that is multiplied out has several roundings of each term, and its bound has one.
PRODUCT_COLLAPSE = 2

# A chunk's correction of a state is a product of this many rounded factors: two decays, and two keys.
CORRECTION_FACTORS = 4

# How many steps may lie between a state and its next update: as it decays, and as it is read and fed back.
CARRY_DEPTH, FEEDBACK_DEPTH = 3, 10

# Feedback is looked for between each pair of an update's terms, so only among this many.
PAIRED_TERMS = 10

_UNCHANGED = ("adjust", "negative", "shield")
_CURVED = ("exp", "function", "logistic", "sqrt")


def carried(node: Node, depth: int = CARRY_DEPTH) -> set[Node]:
    """The node, and the states that it is a decayed or updated copy of."""
    if not (depth and node.op in (*ADDING, *_UNCHANGED, "multiply", "move")):
        return {node}
    sources = (arg for arg in node.args if arg.value.size == node.value.size and not arg.constant)
    return {node}.union(*(carried(source, depth - 1) for source in sources))


def summed_into(start: Node, sums: Container[str], through: Callable[[Node], bool]) -> Iterator[set[Node]]:
    """For each step back from `start`, the nodes there that reach it by way of one of these sums."""
    layer, seen = {(start, False)}, set[tuple[Node, bool]]()
    while layer:
        seen |= layer
        passed = ((node, summed or node.op in sums) for node, summed in layer if through(node))
        layer = {(arg, summed) for node, summed in passed for arg in node.args} - seen
        yield {node for node, summed in layer if summed}


def _feeds_back(update: Node, not_through: Container[str] = ()) -> bool:
    """Whether one term of an update is made from a sum over the state that another term carries."""
    for kept, term in itertools.permutations(terms_in(update)[:PAIRED_TERMS], 2):
        states, layers = (
            carried(kept),
            summed_into(term, ("matmul", "sum"), lambda at: at.op not in not_through),
        )
        if any(states & layer for layer in itertools.islice(layers, FEEDBACK_DEPTH)):
            return not _squares(term, states)
    return False


def _squares(term: Node, states: set[Node]) -> bool:
    """Whether the term has a product of the state with itself, as a Newton–Schulz step has.

    Such an iteration has no chunked form.
    """
    layer = {term}
    for _ in range(FEEDBACK_DEPTH):
        products = (node for node in layer if node.op == "matmul")
        if any(all(carried(arg) & states for arg in node.args) for node in products):
            return True
        layer = {arg for node in layer - states for arg in node.args}
    return False


def _collapsed(ever: Any, now: Any) -> Any:
    """Where a whole row or column has shrunk. One element may by chance, and the estimate covers that."""
    found = np.zeros(np.shape(ever), bool)
    for axis in tuple(range(found.ndim))[-2:]:
        before, after = (np.max(sizes, axis, keepdims=True, initial=0.0) for sizes in (ever, now))
        found |= before > COLLAPSE * after
    return found


def _transition(node: Node, sums: Container[Node], earlier: set[Node]) -> tuple[Node, Node, int] | None:
    """For a product such as (D − k·kᵀ) @ state: the matrix, the state, and the axis that is not mixed."""
    for axis, (matrix, state) in ((-1, node.args), (-2, node.args[::-1])):
        if matrix in sums and state.value.shape == node.value.shape and not carried(matrix) & earlier:
            return matrix, state, axis
    return None


def corrects_itself(nodes: list[Node]) -> bool:
    """Whether a recurrence feeds back as a delta rule does: linearly, so that it has a chunked form."""
    sums, transitions = {node for node in nodes if patterns.unmoved(node).op in ADDING}, set[Node]()
    for node in nodes:
        if node.op in ADDING and _feeds_back(node, _CURVED):
            return True
        if node.op == "matmul" and (transition := _transition(node, sums, transitions)):
            if carried(transition[1]) & transitions:
                return True
            transitions.add(node)
    return False


def _decayed(product: Node, held: dict[Node, Any]) -> Any:
    """What one factor held, times the other. None unless just one factor is a sum of the product's shape."""
    pairs = [(x, y) for x, y in (product.args, product.args[::-1]) if x in held and x in terms_in(product)]
    if len(pairs) != 1:
        return None
    state, decay = pairs[0]
    return finite_part(held[state] * abs(decay.value))


def cancelling(nodes: list[Node], *, steered: bool) -> Extra | None:
    """Where a state has cancelled, a chunked form has roundings of the terms that the state once held.

    That matters in two steps. An update that feeds back would have taken those roundings out. And a gate's
    gradient is the state times the state's gradient, which a parallel form multiplies out term by term. There
    is no such form where the state has `steered` its own gates, as in an LSTM.
    """
    lost: dict[Node, Any] = {}
    states = {} if steered else states_in(nodes)
    transitions: set[Node] = set()

    def note(update: Node, ever: Any, now: Any, is_recurrent: Callable[[], Any]) -> Any:
        collapsed = _collapsed(ever, now)
        if collapsed.any() and is_recurrent():
            lost[update] = ever * collapsed
        return ever

    def largest_term(node: Node, *earlier: Any) -> Any:
        """Of all that were ever added into each element, as it has decayed since. None outside such sums."""
        held = {arg: each for arg, each in zip(node.args, earlier, strict=True) if each is not None}
        if node.op in ADDING and (terms := terms_in(node)):
            added = terms if node.op == "total" else node.args  # one identity matrix serves a whole batch
            now = functools.reduce(np.maximum, (abs(finite_part(term.value)) for term in added))
            ever = functools.reduce(np.maximum, (held[term] for term in terms if term in held), now)
            return note(node, ever, now, lambda: _feeds_back(node))
        if node.op == "matmul" and (transition := _transition(node, held, transitions)):
            matrix, state, axis = transition
            decay = np.expand_dims(np.diagonal(held[matrix], 0, -2, -1), axis)  # its largest terms
            transitions.add(node)
            now = finite_part(decay * abs(state.value))
            ever = np.maximum(now, finite_part(decay * held.get(state, 0.0)))
            return note(
                node, ever, now, lambda: carried(state) & transitions and not _squares(matrix, carried(state))
            )
        if node.op == "multiply":
            if node.is_gradient and len(held) == 2 and states.keys() & held:
                terms = finite_part(np.multiply(*held.values()))
                lost[node] = terms * (terms > PRODUCT_COLLAPSE * abs(node.value))
            return _decayed(node, held)
        if node.op in (*_UNCHANGED, "move") and node.args[0] in held:
            return node.params[0].pick(earlier[0]) if node.op == "move" else earlier[0]
        return None

    def extra(rules: Rules, node: Node, ball: Ball, *operands: Ball) -> Ball:
        unit = CORRECTION_FACTORS * max(rules.unit, rules.operand_unit)
        return widen(ball, lost[node] * unit) if node in lost else ball

    read(nodes, (), largest_term)
    return extra if lost else None
