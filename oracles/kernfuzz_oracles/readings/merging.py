"""The gradient of a softmax whose blocks are merged by their log-sum-exps, as ring attention's are."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..graph import patterns
from ..graph.ball import Ball, finite_part, widen
from ..graph.node import Node
from ..graph.rules import Rules
from .bound import Extra
from .gates import largest_term

# A block's share is rounded as a sigmoid, and again as 1 less that.
SHARE_ROUNDINGS = 2


def merged_blocks(nodes: Sequence[Node]) -> Extra | None:
    """A small weight is then 1 less a large one. It is off by a rounding of 1, or is lost if it is less."""
    weights = {node for node in nodes if node.op == "exp" and patterns.subtracts_maximum(node.args[0])}

    def extra(rules: Rules, node: Node, ball: Ball, *operands: Ball) -> Ball:
        if node.op != "multiply" or node.args[1] not in weights or not node.args[0].is_gradient:
            return ball
        grad, weight = node.args
        lost = np.minimum(weight.value, SHARE_ROUNDINGS * rules.fine)
        return widen(ball, finite_part(lost * largest_term(grad)))

    return extra if weights else None
