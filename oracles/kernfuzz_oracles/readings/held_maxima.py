"""Maxima that a truth holds fixed to steady an `exp`, as jax's softmax does.

A kernel need not hold them. The way back through one adds nothing to a gradient's value, but brings the
errors of a whole row to its largest element. So that way is taken, and only its errors are kept.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..graph import patterns
from ..graph.node import Node, ancestors
from ..primitives.arithmetic import subtract
from ..primitives.leaves import fixed, is_stop

_SELECTING = ("move", "adjust", "where", "max", "extreme")


def held_maxima(nodes: Sequence[Node]) -> set[Node]:
    """The steps from the stop of the gradient to each use of such a maximum."""
    subtracted = [
        node.args[1]
        for node in nodes
        if node.op == "subtract" and not node.args[1].active and patterns.subtracts_maximum(node)
    ]
    if not subtracted:
        return set()
    held = set(filter(is_stop, ancestors(subtracted, {node for node in nodes if node.active})))
    for node in nodes:
        if node.op in _SELECTING and not node.active and not held.isdisjoint(node.args):
            held.add(node)
    return held


def errors_of(grad: Node) -> Node | None:
    """Zeros that are as far off as the gradient is."""
    return subtract(grad, fixed(grad.value, None)) if np.isfinite(grad.value).all() else None
