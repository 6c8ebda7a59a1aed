"""A step of a reference that brings its own backward pass, which need not be the derivative of its forward.

A straight-through quantiser is one: its steps have a gradient of zero, and its kernel has not.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..graph.node import Node
from ..primitives.leaves import adjust
from .operands import lift
from .tracked import Tracked, track


def _joined(arrays: Sequence[Any]) -> Node:
    return lift(np.concatenate([track(array).reshape(-1) for array in arrays]))


def _parted(node: Node, like: Sequence[Any]) -> list[Any]:
    parts = np.split(Tracked(node), np.cumsum([each.size for each in like[:-1]], dtype=int))
    return [part.reshape(each.shape) for part, each in zip(parts, like, strict=True)]


def with_backward(
    results: Sequence[Any], operands: Sequence[Any], backward: Callable[[list[Any]], list[Any]]
) -> list[Any]:
    """The results, which have no gradient yet. `backward` takes theirs, and gives those of the operands."""
    # Both pass through one step together, whose gradient moves from the one to the other.
    passing = [*results, *operands]

    def pull(grad: Node) -> Node:
        pulled = backward(_parted(grad, passing)[: len(results)])
        return _joined([np.zeros(each.shape) for each in results] + pulled)

    return _parted(adjust(_joined(passing), pull=pull), passing)[: len(results)]
