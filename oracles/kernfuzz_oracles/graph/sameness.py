"""Ties in which an element meets itself, as on the diagonal of x[:, None] − x, or in x >= x.max().

Rounding cannot part the two, and no derivative changes there.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from .ball import spread_axes
from .node import PRIMITIVES, Node

# What is made of a rounded number, or of such a difference, is recognised through this many steps.
FLAT_DEPTH = 6

_MOVING, _SELECTING = ("move", "negative"), ("max", "sort")
# It keeps the values, but may round them or stop their gradient.
_DECLARING = (*_MOVING, "adjust")


def _chain(node: Node, ops: tuple[str, ...]) -> list[Node]:
    """The node, back to the first that is none of these steps."""
    chain = [node]
    while chain[-1].op in ops:
        chain.append(chain[-1].args[0])
    return chain


def _meets_itself(first: list[Node], second: list[Node], tags: Any) -> Any:
    def carried(chain: list[Node]) -> Any:
        values = tags
        for node in reversed(chain[:-1]):
            values = PRIMITIVES[node.op].value(*node.params, values)  # type: ignore[misc]
        return values

    return carried(first) == carried(second)


def same_element(x: Node, y: Node) -> Any:
    """Where both are only moved from one element of one array."""
    first, second = _chain(x, _MOVING), _chain(y, _MOVING)
    if (source := first[-1]) is not second[-1]:
        return np.False_
    return _meets_itself(first, second, np.arange(1.0, source.value.size + 1).reshape(source.value.shape))


def own_threshold(x: Node, y: Node, close: Any) -> Any:
    """Where one is an element of the other, such as a row's third largest, and no rival is `close` to it."""
    for whole, chosen in ((x, y), (y, x)):
        first, second = _chain(whole, _DECLARING), _chain(chosen, (*_DECLARING, *_SELECTING))
        source = first[-1]
        if (
            source is second[-1]
            and whole.value.size == source.value.size == np.size(close) > chosen.value.size
        ):
            ranks = source.value.argsort(None).argsort().reshape(source.value.shape) + 1.0
            axes = spread_axes(chosen.value.shape, close.shape)
            return _meets_itself(first, second, ranks) & (close.sum(axes, keepdims=True) == 1)
    return same_element(x, y)


def flat(node: Node, depth: int = FLAT_DEPTH) -> Any:
    """Where its derivative is zero on both sides, as that of floor(x) + 1 or of x − x is."""
    if not node.active or node.op == "staircase":
        return np.True_
    if not depth or node.op not in ("move", "add", "subtract", "multiply", "negative", "extreme", "adjust"):
        return np.False_
    parts = flat(node.args[0], depth - 1)
    if node.op == "move":
        return node.params[0].pick(np.broadcast_to(parts, node.args[0].value.shape)) if parts.ndim else parts
    if len(node.args) > 1 and node.op != "adjust" and parts.any():
        parts = parts & flat(node.args[1], depth - 1)
    return parts | same_element(*node.args) if node.op == "subtract" else parts
