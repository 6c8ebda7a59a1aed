"""Which results a change to some values reaches: the graph's values again, with no error in any step."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ..graph.ball import spread_to
from ..graph.node import PRIMITIVES, Node, read


def rewritten(
    nodes: Sequence[Node], targets: Collection[Node], change: Callable[[Node, Any, list[Any]], Any]
) -> dict[Node, Any]:
    """`change(node, value, arguments)` gives each step's value. Only floats are computed again."""

    def step(node: Node, *arrays: Any) -> Any:
        value, compute = node.value, PRIMITIVES[node.op].value
        changed = any(array is not arg.value for array, arg in zip(arrays, node.args, strict=True))
        if changed and value.dtype.kind == "f":
            value = np.full(value.shape, np.nan) if compute is None else compute(*node.params, *arrays)
        return change(node, value, [*arrays])

    return read(nodes, targets, step)


def _swayed(node: Node, blind: Mapping[Node, Any]) -> Any:
    """Where a logical step could come out otherwise, if its operands may be anything where they are blind."""
    ways = (
        [np.where(blind[arg], way, arg.value) for way in (False, True)] if arg in blind else [arg.value]
        for arg in node.args
    )
    return np.any([node.params[0](*operands) != node.value for operands in itertools.product(*ways)], 0)


def reached(
    nodes: Sequence[Node], targets: Collection[Node], tainted: Mapping[Node, Any], *, chunked: bool = False
) -> dict[Node, Any]:
    """For each target, the elements that a NaN at the tainted ones would spoil.

    If a kernel is `chunked`, it takes several steps of a loop at once, with masked products between them.
    A NaN in one step then spoils the same element of the others, earlier ones too.
    """

    blind: dict[Node, Any] = {}  # where a comparison has met such a NaN, and so may choose any branch

    def change(node: Node, value: Any, arrays: list[Any]) -> Any:
        if node.op == "compare":
            pairs = zip(arrays, node.args, strict=True)
            if new := [
                np.isnan(array) & ~np.isnan(arg.value) for array, arg in pairs if array is not arg.value
            ]:
                blind[node] = functools.reduce(np.logical_or, new)
        if node.op == "logical" and not blind.keys().isdisjoint(node.args):
            blind[node] = _swayed(node, blind)
        if node.op == "move" and node.args[0] in blind:
            blind[node] = node.params[0].pick(spread_to(blind[node.args[0]], node.args[0].value.shape))
        if node.value.dtype.kind != "f":
            return value
        if node.op == "where" and node.args[0] in blind:
            value = np.where(blind[node.args[0]], np.nan, value)
        if chunked and node.op in ("assemble", "total") and value is not node.value:
            spoilt: dict[tuple[int, ...], Any] = {}
            for array in arrays:
                spoilt[array.shape] = np.isnan(array) | spoilt.get(array.shape, False)
            steps = [np.where(spoilt[array.shape], np.nan, array) for array in arrays]
            value = PRIMITIVES[node.op].value(*node.params, *steps)  # type: ignore[misc]
        return np.where(tainted[node], np.nan, value) if node in tainted else value

    values = rewritten(nodes, targets, change)
    return {node: np.isnan(values[node]) & ~np.isnan(node.value) for node in targets}
