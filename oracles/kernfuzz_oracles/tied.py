"""Elements of an input that tie for a maximum. Any split of its gradient is right that adds up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from .budget import Budget, Results
from .graph import patterns
from .graph.node import Node
from .primitives.moves import positions_in
from .readings.bound import varied
from .readings.weighted_means import from_summed_output


@attrs.frozen(eq=False)
class Tied:
    """The sum of the gradient over each group is held to the sum of its radii at even shares."""

    # Row-major positions in the gradient, and the group of each, counted from 0.
    members: np.ndarray
    groups: np.ndarray
    radius: Any


def tied_in(results: Results, forward: Sequence[Node], source: Node, gradient: Node) -> Tied | None:
    """The ties of maxima that are taken of the input itself, or of a move of it such as pooling windows."""
    members, contests, count = [], [], 0
    for node in results.nodes:
        if node.op == "share" and patterns.unmoved(node.args[0]) is source:
            (x,), (maximum,), tied = node.args, node.params, (node.value > 0) & (node.value < 1)
            positions = positions_in(source.value.shape) if x is source else x.params[0].positions
            members.append(positions[tied])
            contests.append(np.broadcast_to(positions_in(maximum.value.shape), tied.shape)[tied] + count)
            count += maximum.value.size
    if not any(part.size for part in members):
        return None
    elements, contest = np.concatenate(members), np.concatenate(contests)
    # Windows that overlap share elements, and so are one group. Each takes the least position in it as a
    # label.
    label, least = np.arange(source.value.size), np.full(count, source.value.size)
    while True:
        np.minimum.at(least, contest, label[elements])
        if (label[elements] == least[contest]).all():
            break
        np.minimum.at(label, elements, least[contest])
        label = label[label]
    elements = np.unique(elements)
    # Tied scores let each element pass without the allowance for a summed output, which their total needs.
    rules = varied(results.rules, even_shares=True)
    even = Results(results.targets, rules, from_summed_output(forward, rules))
    return Tied(elements, np.unique(label[elements], return_inverse=True)[1], Budget(even, gradient).bound)
