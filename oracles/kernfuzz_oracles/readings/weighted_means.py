"""The gradient of a softmax-weighted mean, as a kernel takes it from its saved output.

The truth sums p · (grad · v), in which each grad · v may have cancelled. A kernel takes grad · out, and so
has the roundings of the forward pass's long sum in each term, before any of them cancel.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..graph import patterns
from ..graph.ball import Ball, finite_part, widen
from ..graph.node import Node
from ..graph.rules import Rules
from .bound import Extra


def _weighted_terms(node: Node) -> int:
    """The most terms that an element of such a mean has, or 0 for any other step."""
    if node.op not in ("matmul", "sum", "scatter"):
        return 0
    terms = node if node.op == "matmul" else patterns.core(node.args[-1])
    if terms.op not in ("matmul", "multiply") or not any(map(patterns.is_softmax, terms.args)):
        return 0
    if node.op == "scatter":
        return int(np.bincount(node.params[0].positions.ravel()).max(initial=0))
    return patterns.terms_of(node)


def from_summed_output(forward: Sequence[Node], rules: Rules) -> Extra | None:
    """Only the bound grows. It is the budget where the terms are equal, and their roundings fall one way."""
    share = max(map(_weighted_terms, forward), default=0) * rules.sum_unit / 4 if rules.kinks else 0

    def extra(rules: Rules, node: Node, ball: Ball, *operands: Ball) -> Ball:
        upstream = node.op == "input" and node.is_gradient and not rules.typical
        return widen(ball, abs(finite_part(node.value)) * share) if upstream else ball

    return extra if share > rules.unit else None
