"""Recognising the gates by which a recurrence decays its state."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..graph import patterns
from ..graph.node import Node
from ..primitives.moves import Shape, positions_in
from .recurrences import carried, summed_into

UPDATES = ("add", "subtract")

# A term is taken apart into its factors through this many steps: products, masks and moves.
FACTOR_DEPTH = 6

# From an array that lines up with a step's operand, to one that lines up with its result.
_Lining = Callable[[Any], Any]


class Decay(NamedTuple):
    gate: Node
    # For the elements of the update, their positions in the gate. An axis that shares one has the length 1.
    places: Any
    # It multiplies the result of an earlier update.
    recurs: bool


class _Factor(NamedTuple):
    node: Node
    linings: tuple[_Lining, ...]  # the innermost first
    products: int  # between it and the term
    size: int  # of the part of it that the term reads


def _is_gate(node: Node) -> bool:
    """An exponential to any base, a sigmoid, 1 less a sigmoid, or a power of one of those."""
    if node.op == "subtract" and node.args[0].constant:
        return patterns.unmoved(node.args[1]).op == "logistic"
    function = node.params[0].function if node.op == "function" else None
    if function is np.power or node.op == "sqrt":
        return not all(arg.constant for arg in node.args[1:]) or _is_gate(patterns.unmoved(node.args[0]))
    return node.op in ("exp", "logistic") or function is np.exp2


def _moved(move: Node, places: Any) -> Any:
    moved = np.asarray(move.params[0].pick(np.broadcast_to(places, move.args[0].value.shape)))
    for axis in range(moved.ndim if moved.size else 0):
        first = moved.take([0], axis)
        moved = first if (moved == first).all() else moved
    return moved


def _assembled(node: Node, places: Any) -> Any:
    return node.params[0].function([np.broadcast_to(places, node.args[0].value.shape)]).astype(np.intp)


def _on_diagonal(matrix: Node, axis: int, places: Any) -> Any:
    return np.expand_dims(np.diagonal(np.broadcast_to(places, matrix.value.shape), 0, -2, -1), axis)


def _is_diagonal(matrix: Node) -> bool:
    value = matrix.value
    if value.ndim < 2 or value.shape[-1] != value.shape[-2] or not _is_gate(patterns.core(matrix)):
        return False
    return bool(np.count_nonzero(value) == np.count_nonzero(np.diagonal(value, 0, -2, -1)))


def _operands(node: Node) -> list[tuple[Node, tuple[_Lining, ...]]]:
    """Of an elementwise product however it is spelled, or of a step that passes one on."""
    if node.op == "multiply" or (node.op == "matmul" and patterns.terms_of(node) == 1):
        return [(arg, ()) for arg in node.args]
    if node.op == "divide" and (node.args[1].constant or patterns.unmoved(node.args[1]).op == "exp"):
        return [(arg, ()) for arg in node.args]
    if node.op == "matmul":
        for axis, (matrix, other) in ((-1, node.args), (-2, node.args[::-1])):
            if _is_diagonal(matrix):
                return [(matrix, (functools.partial(_on_diagonal, matrix, axis),)), (other, ())]
    if node.op == "move":
        return [(node.args[0], (functools.partial(_moved, node),))] if _operands(node.args[0]) else []
    if node.op == "assemble" and len(node.args) == 1:  # as a diagonal matrix is made
        return [(node.args[0], (functools.partial(_assembled, node),))] if _is_diagonal(node) else []
    source = patterns.passed_on(node) if node.op in ("adjust", "where") else None
    return [] if source is None else [(source, ())]


def _factors(factor: _Factor, depth: int = FACTOR_DEPTH) -> Iterator[_Factor]:
    operands = _operands(factor.node) if depth else []
    if not operands:
        yield factor
    for node, linings in operands:
        products, size = factor.products + len(operands) - 1, min(factor.size, node.value.size)
        yield from _factors(_Factor(node, linings + factor.linings, products, size), depth - 1)


def _decays_of(term: Node) -> Iterator[Decay]:
    """A gate counts as the term's last factor, or anywhere among the factors of a single state.

    So the gates of state · a · b count, and not that of k ⊗ (β · v), or of SwiGLU's x · σ(x) · u.
    """
    factors = list(_factors(_Factor(term, (), 0, term.value.size)))
    gates = [each for each in factors if _is_gate(patterns.unmoved(each.node))]
    whole = [each.node for each in factors if each.size == term.value.size and each not in gates]
    states = [node for node in whole if not node.constant]
    alone = bool(whole) and len(states) < 2
    recurs = alone and any(patterns.core(node).op in UPDATES for node in states)
    for node, linings, products, _ in gates:
        if products == 1 or (products and alone):
            places = node.params[0].positions if node.op == "move" else positions_in(node.value.shape)
            for lining in linings:
                places = lining(places)
            yield Decay(patterns.unmoved(node), places, recurs)


def decays_of(update: Node) -> list[Decay]:
    return [decay for term in update.args for decay in _decays_of(term)] if update.op in UPDATES else []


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
        if decays := decays_of(node):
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
    for term in dict.fromkeys(term for node in forward if node.op in UPDATES for term in node.args):
        for decay in _decays_of(term):
            steps[decay.places.shape].append(decay)
    recurrent = [shape for shape, decays in steps.items() if any(decay.recurs for decay in decays)]
    steered = steered_in(forward) if recurrent else ()
    return [steps[shape] for shape in recurrent if shape not in steered]
