"""Recognising an interpolation, whose weights a kernel works out from a rounded coordinate."""

from __future__ import annotations

import collections

import numpy as np

from ..graph import patterns
from ..graph.ball import Ball, finite_peak, peak, widen
from ..graph.node import Node
from ..graph.rules import Rules
from .bound import Extra

# A coordinate such as (i + 0.5) · scale − 0.5 is rounded this often, the scale included.
COORDINATE_STEPS = 3

# An interpolation in three dimensions is at most this many steps from the data that it reads.
BLEND_DEPTH = 6

# At an edge, a cubic filter's clamped taps add up to as much as 1.11 along each of two axes.
MOST_WEIGHT = 1.25

# With its backward pass, it weights a value at most this often in a row. More is a recurrence and its decay.
MOST_BLENDS = 6


def _sampled(node: Node, readers: collections.Counter[Node], depth: int = BLEND_DEPTH) -> Node | None:
    """The array of which this is a blend of neighbours: one that is gathered from, or read more than once."""
    if node.op == "move" and (readers[node.args[0]] > 1 or not node.params[0].strided):
        return node.args[0]
    if depth and node.op in ("move", "add", "subtract", "multiply", "where", "sum", "assemble"):
        found = (_sampled(arg, readers, depth - 1) for arg in node.args[:3] if not arg.constant)
        return next(filter(None, found), None)
    return None


def _is_one_factor(weights: list[Node]) -> bool:
    """One number for every row that a loop reads, as the scale of attention's queries is, or a first state.

    A resize has such weights only at a whole scale, where its coordinates are exact.
    """
    values = [each.value for each in weights if each.value.size]
    return all((value == values[0].flat[0]).all() for value in values)


def interpolating(nodes: list[Node]) -> Extra | None:
    """An interpolation weight is a coordinate less its floor, so it has the error of the whole coordinate."""
    readers = collections.Counter(node.args[0] for node in nodes if node.op == "move")
    scattered = {patterns.unmoved(node.args[1]): node for node in nodes if node.op == "scatter"}
    weights: dict[Node, list[Node]] = collections.defaultdict(list)  # by the array that they blend
    blends: dict[Node, int] = {}
    recurrent = set()
    for node in nodes:
        gathers = node.op == "scatter" or (node.op == "move" and not node.params[0].strided)
        blends[node] = 0 if gathers else max((blends[arg] for arg in node.args), default=0)
        for weight, data in (node.args, node.args[::-1]) if node.op in ("multiply", "matmul") else ():
            if not weight.constant or patterns.is_mask(weight) or not peak(abs(weight.value)) <= MOST_WEIGHT:
                continue
            if patterns.unmoved(data).op == "sum" and not weight.value.ndim:
                continue  # a mean's factor, of which a loop over segments has one for each length
            if node.op == "matmul":
                averages = any(np.allclose(weight.value.sum(axis), 1) for axis in (-1, -2))
                source = weight if averages else None
            else:
                source = _sampled(data, readers) or scattered.get(node)
            if source is not None:
                weights[source].append(patterns.unmoved(weight))
                blends[node] += 1
                if blends[node] > MOST_BLENDS:
                    recurrent.add(source)
    coordinates = {
        weight: max(source.value.shape, default=1)
        for source, own in weights.items()
        if source not in recurrent and not _is_one_factor(own)
        for weight in own
    }

    def extra(rules: Rules, node: Node, ball: Ball, *operands: Ball) -> Ball:
        for which, weight in enumerate(node.args if node.op in ("multiply", "matmul") else ()):
            if coordinate := coordinates.get(patterns.unmoved(weight)):
                # Beside a whole coordinate, the kernel gives that much weight to a further neighbour.
                neighbours = finite_peak(operands[1 - which].value) * (2 if node.op == "multiply" else 4)
                ball = widen(ball, coordinate * COORDINATE_STEPS * rules.fine * neighbours / 2)
        return ball

    return extra if coordinates else None
