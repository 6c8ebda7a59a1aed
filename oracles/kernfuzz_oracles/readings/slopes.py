"""Ties that are no kinks: in min(r · a, clip(r) · a) both arms are one function over a whole range."""

from __future__ import annotations

import numpy as np

from ..graph.node import PRIMITIVES, Node
from ..primitives import arithmetic, leaves

# The arms are followed back through this many elementwise steps, to the arrays that both are made of.
MOST_STEPS = 24

# Arms that are one function in two spellings agree to this share in float64.
SAME = 1e-9


def slopes_of(choice: Node) -> tuple[Node, ...]:
    """In pairs, the derivatives of a choice's two arms by each array that they share.

    There are none unless the arms tie somewhere, and depend on nothing else that has a gradient.
    """
    first, second = arms = choice.args[-2:]
    if not (first.active and second.active):
        return ()
    if not np.any(abs(first.value - second.value) <= SAME * abs(first.value)):
        return ()
    one = leaves.constant(np.ones(choice.value.shape))
    waiting: dict[Node, dict[int, Node]] = {}
    for side, arm in enumerate(arms):
        waiting.setdefault(arm, {})[side] = one
    pairs: list[Node] = []
    for _ in range(MOST_STEPS):
        node = max(waiting, key=lambda each: each.index)
        slopes, row = waiting.pop(node), PRIMITIVES[node.op]
        if len(slopes) == len(arms):
            pairs += slopes.values()
        elif not (row.elementwise and row.pull):
            break
        else:
            ((side, slope),) = slopes.items()
            for which, arg in enumerate(node.args):
                if arg.active and isinstance(pulled := row.pull(node, slope, which), Node):
                    so_far = waiting.setdefault(arg, {})
                    so_far[side] = arithmetic.add(so_far[side], pulled) if side in so_far else pulled
        if not waiting:
            return tuple(pairs)
    return ()
