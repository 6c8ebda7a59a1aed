"""What it changes that a kernel takes an option near 1, such as Adam's β, as a float32.

The truth works out 1 − β or βⁿ in Python, where no step is recorded, so it is run again with β moved.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .budget import Budget
from .expected import Expected, also_answering, budget_of
from .graph.ball import Ball, distance, finite_part, widen
from .graph.node import Node
from .graph.rules import REACH, Rules

# Further from 1, the difference has no more than the error that any constant is allowed.
NEAR = 0.25
# Two roundings: that of the option, and that of a power of it.
STEP = 2.0**-23

Results = dict[str, Expected]
Pairs = list[tuple[Any, Any]]


def moved_options(thing: Any) -> Iterator[tuple[Any, Any]]:
    """It with one number a step lower, and a step higher, for each number that is near 1."""
    if isinstance(thing, float) and 0 < abs(thing - 1) < NEAR:
        yield thing - STEP, thing + STEP
    elif isinstance(thing, dict):
        for key, item in thing.items():
            yield from ((thing | {key: low}, thing | {key: high}) for low, high in moved_options(item))
    elif type(thing) in (tuple, list):
        for index, item in enumerate(thing):
            for pair in moved_options(item):
                low, high = (type(thing)([*thing[:index], each, *thing[index + 1 :]]) for each in pair)
                yield low, high


def _factors_moved(own: Sequence[Node], other: Sequence[Node]) -> dict[Node, Any]:
    """The products and quotients with a constant that the option moved, each with that constant's change."""
    if [node.op for node in own] != [node.op for node in other]:
        return {}
    return {
        node: finite_part(abs(moved.value / arg.value - 1))
        for node, theirs in zip(own, other, strict=True)
        if node.op in ("multiply", "divide")
        for arg, moved in zip(node.args, theirs.args, strict=True)
        if arg.constant and arg.value.size == 1 and arg.value != moved.value
    }


def with_rounded_options(
    results: Results, pairs: Pairs, again: Callable[[Mapping[str, Any]], Results]
) -> Results:
    """`again` gives the results of other inputs, such as those in the pairs."""
    budgets = {name: budget for name, each in results.items() if (budget := budget_of(each))}

    def changes(moved: Mapping[str, Any]) -> dict[Any, Any]:
        """Of each result by its name, and of each step that has a moved factor, as a share."""
        other, found = again(moved), {}
        for name, budget in itertools.islice(budgets.items(), 1):
            if theirs := budget_of(other[name]):
                found = _factors_moved(budget.results.nodes, theirs.results.nodes)
        return found | {
            name: distance(np.float64(each.value), other[name].value.reshape(each.value.shape))
            for name, each in results.items()
        }

    @functools.cache
    def in_all() -> dict[Any, Any]:
        total: dict[Any, Any] = dict.fromkeys(results, 0.0)
        for pair in pairs:
            # The truth need not take other values than those declared, nor give the same shapes for them.
            with contextlib.suppress(Exception), np.errstate(all="ignore"):
                low, high = map(changes, pair)
                # A jump, as that of int(0.9 * n), is on one side only, and is no rounding error.
                total |= {
                    key: total.get(key, 0.0) + np.minimum(low[key], high[key]) for key in low.keys() & high
                }
        return total

    def each_apart(rules: Rules, node: Node, ball: Ball, *operands: Ball) -> Ball:
        """A kernel may round β in 1 − β, and get 1 − βⁿ exact from the host. The two then do not cancel."""
        return (
            widen(ball, finite_part(abs(ball.value)) * in_all()[node] / REACH) if node in in_all() else ball
        )

    @functools.cache
    def widened() -> Any:
        moved = len(in_all()) > len(results)
        return next(iter(budgets.values())).results.widened(each_apart) if moved else None

    def radius(name: str, so_far: Any) -> Any:
        apart = Budget(widened(), budgets[name].node).confirmed if widened() else None
        return np.maximum(so_far + in_all()[name], 0.0 if apart is None else apart)

    return {
        name: also_answering(each, "option", lambda name=name: functools.partial(radius, name))  # type: ignore[misc]
        for name, each in results.items()
    }
