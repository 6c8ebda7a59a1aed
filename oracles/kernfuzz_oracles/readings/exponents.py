"""A softmax over tokens that fade with distance, which a kernel keeps as sums beside a running exponent."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..graph import patterns
from ..graph.ball import Ball, finite_part, widen
from ..graph.node import Node
from ..graph.rules import REACH, Rules
from .bound import Extra
from .gates import largest_term

_JOINING = ("add", "subtract", "negative", "where", "assemble")


def _terms(scores: Node) -> set[Node]:
    seen, waiting = set[Node](), [scores]
    while waiting:
        if (node := patterns.core(waiting.pop())) not in seen:
            seen.add(node)
            waiting += node.args[node.op == "where" :] if node.op in _JOINING else ()
    return {node for node in seen if node.op not in _JOINING}


def _is_decay(term: Node) -> bool:
    """A sum of log gates, or a rate times a table of distances."""
    tables = [patterns.unmoved(arg) for arg in term.args if term.op == "multiply"]
    return term.op == "cumsum" or any(table.constant and table.value.size > 1 for table in tables)


def _fades(scores: Node) -> bool:
    """Scores that hold a product of queries and keys have no such recurrence."""
    terms = _terms(scores)
    products = (term for term in terms if patterns.terms_of(term) and term.value.size == scores.value.size)
    return any(map(_is_decay, terms)) and not any(products)


def stepped(forward: Sequence[Node]) -> Extra | None:
    """The kernel takes each token's decay from that exponent, and rounds it, mostly the same way each time.

    Over a token's life, that exponent is about as large as the largest score now, or as the token's terms.
    """
    sizes: dict[Node, Any] = {}
    for node in filter(patterns.subtracts_maximum, forward):
        scores, largest = node.args
        if _fades(scores):
            tokens = scores.value.size / max(patterns.core(largest).value.size, 1)
            total = patterns.core(scores)
            own = largest_term(total) if total.value.shape == scores.value.shape else abs(scores.value)
            sizes[node] = tokens * finite_part(abs(largest.value) + own)

    def extra(rules: Rules, node: Node, ball: Ball, *operands: Ball) -> Ball:
        return widen(ball, sizes[node] * (rules.fine / REACH)) if node in sizes else ball

    return extra if sizes else None
