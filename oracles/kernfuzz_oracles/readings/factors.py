"""The factors of a term, through whatever products, masks and moves it is spelled with."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..graph import patterns
from ..graph.node import Node
from ..primitives.moves import positions_in

# A term is taken apart through this many steps.
DEPTH = 6

# From an array that lines up with a step's operand, to one that lines up with its result.
_Lining = Callable[[Any], Any]


class Factor(NamedTuple):
    node: Node
    size: int  # of the part of it that the term reads
    products: int = 0  # between it and the term
    linings: tuple[_Lining, ...] = ()  # the innermost first

    @property
    def is_gate(self) -> bool:
        return is_gate(patterns.unmoved(self.node))

    @property
    def is_data(self) -> bool:
        return not (self.node.constant or self.is_gate)

    @property
    def places(self) -> Any:
        """Where the term's elements are in the unmoved node. An axis that shares one place has length 1."""
        node = self.node
        places = node.params[0].positions if node.op == "move" else positions_in(node.value.shape)
        for lining in self.linings:
            places = np.asarray(lining(places))
            for axis in range(places.ndim if places.size else 0):
                first = places.take([0], axis)
                places = first if (places == first).all() else places
        return places

    def within(self, outer: Factor, *linings: _Lining, products: int = 0) -> Factor:
        size, products = min(self.size, outer.size), self.products + products + outer.products
        return Factor(self.node, size, products, self.linings + linings + outer.linings)


def is_gate(node: Node) -> bool:
    """An exponential to any base, a sigmoid, 1 less a sigmoid, or a power of one of those."""
    if node.op == "subtract" and node.args[0].constant:
        return patterns.unmoved(node.args[1]).op == "logistic"
    function = node.params[0].function if node.op == "function" else None
    if function is np.power or node.op == "sqrt":
        return not all(arg.constant for arg in node.args[1:]) or is_gate(patterns.unmoved(node.args[0]))
    return node.op in ("exp", "logistic") or function is np.exp2


def _moved(node: Node, places: Any) -> Any:
    places, how = np.broadcast_to(places, node.args[0].value.shape), node.params[0]
    return how.pick(places) if node.op == "move" else how.function([places]).astype(np.intp)


def _on_diagonal(matrix: Node, axis: int, places: Any) -> Any:
    return np.expand_dims(np.diagonal(np.broadcast_to(places, matrix.value.shape), 0, -2, -1), axis)


def _is_square(node: Node) -> bool:
    return bool(node.value.ndim > 1 and node.value.shape[-1] == node.value.shape[-2])


def _is_diagonal(node: Node) -> bool:
    kept = np.count_nonzero(np.diagonal(node.value, 0, -2, -1)) if _is_square(node) else 0
    return bool(kept and kept == np.count_nonzero(node.value))


def _of_transition(matrix: Node, depth: int) -> list[Factor]:
    """The factors of a matrix that keeps a state, such as diag(a), a · (I − k·kᵀ) or diag(a) − k·kᵀ."""
    factors = factors_of(matrix, depth) if _is_square(matrix) else []
    data = [each for each in factors if each.is_data]
    if not data:
        return factors if _is_diagonal(matrix) else []
    if len(data) == 1 and data[0].node.op in ("add", "subtract"):
        for term in filter(_is_diagonal, data[0].node.args):
            inner = factors_of(term, depth)
            if not any(each.is_data for each in inner):
                return factors + [each.within(data[0]) for each in inner]
    return []


def _operands(node: Node) -> tuple[Node, ...]:
    """Of an elementwise product however it is spelled, or of a step that passes one on."""
    if node.op == "multiply" or (node.op == "matmul" and patterns.terms_of(node) == 1):
        return node.args
    if node.op == "divide" and (node.args[1].constant or patterns.unmoved(node.args[1]).op == "exp"):
        return node.args
    if node.op == "extreme":  # a floor under a gate
        return tuple(x for x, y in (node.args, node.args[::-1]) if y.constant and is_gate(patterns.core(x)))
    source = patterns.passed_on(node) if node.op != "total" else None
    return () if source is None or (node.op == "assemble" and not _is_diagonal(node)) else (source,)


def _inner(node: Node, whole: Factor, depth: int) -> Iterator[Factor]:
    for axis, (matrix, state) in ((-1, node.args), (-2, node.args[::-1])) if node.op == "matmul" else ():
        if state.value.shape == node.value.shape and (factors := _of_transition(matrix, depth)):
            lining = functools.partial(_on_diagonal, matrix, axis)
            yield from (each.within(whole._replace(size=0), lining, products=1) for each in factors)
            yield from (each.within(whole, products=1) for each in factors_of(state, depth))
            return
    operands = _operands(node)
    linings = [functools.partial(_moved, node)] if node.op in ("move", "assemble") else []
    for operand in operands:
        factors = factors_of(operand, depth)
        if node.op != "move" or factors[0].node is not operand:  # a move of a factor is itself the factor
            yield from (each.within(whole, *linings, products=len(operands) - 1) for each in factors)


def factors_of(term: Node, depth: int = DEPTH) -> list[Factor]:
    whole = Factor(term, term.value.size)
    return (list(_inner(term, whole, depth - 1)) if depth else []) or [whole]
