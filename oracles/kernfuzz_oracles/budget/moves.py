"""Moves of data. Whatever a function does to the values, it does to the radii and to the positions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from .ball import Ball, Kind, Terms, is_exact, radius_of, record
from .rules import current


@attrs.frozen(eq=False)
class Scattered:
    """A gradient for some flat positions of an array, which may repeat."""

    positions: np.ndarray
    grad: Ball


def _moved(x: Ball, moved: Callable[[Any], Any], value: Any = None) -> Ball:
    result = Ball(moved(x.value) if value is None else value, None, x.exact, x.least, x.constant)
    if x.radius is not None:
        result.radius = moved(x.radius)
    if x.chain is not None:
        count, mass, inherited = x.chain
        result.chain = (moved(count), moved(mass), moved(inherited))
    if x.factors is not None:
        result.factors = (moved(x.factors[0]), moved(x.factors[1]))
    if x.sunk is not None:
        result.sunk = moved(x.sunk)
    if x.expanded is not None:
        result.expanded = Terms(moved(x.expanded.mass), x.expanded.length)
    if x.kind is Kind.MAXIMUM:
        result.source = x.source
    result.kind, result.terms, result.whole = x.kind, x.terms, x.whole or None
    return result


def move(x: Ball, function: Callable[[Any], Any], *, copy: bool = False, value: Any = None) -> Ball:
    """Select or rearrange elements of one ball. `copy` when its arrays are about to be written."""
    result = _moved(x, (lambda array: function(array).copy()) if copy else function, value)
    if x.node is not None and current().tape is not None:
        positions = np.asarray(function(current().positions(x.value.shape)))
        record(result, (x, lambda grad: Scattered(positions, grad)))
    return result


def reshape(x: Ball, shape: Sequence[int]) -> Ball:
    """A move that keeps the row-major order, and so needs no positions."""
    result = _moved(x, lambda array: array.reshape(shape))
    return record(result, (x, lambda grad: reshape(grad, x.value.shape)))


def transpose_matrices(x: Ball) -> Ball:
    return move(x, lambda array: array.swapaxes(-1, -2))


def gather(x: Ball, positions: np.ndarray) -> Ball:
    return move(x, lambda array: array.reshape(-1)[positions])


def combine(sources: Sequence[Ball], function: Callable[[list[Any]], Any]) -> Ball:
    """Assemble elements of several balls, with zeros wherever the function puts its own."""
    result = Ball(function([ball.value for ball in sources]))
    result.exact = all(is_exact(ball) for ball in sources)
    result.constant = all(ball.constant for ball in sources)
    result.least = min(0.0, *(ball.least for ball in sources))
    if any(ball.radius is not None for ball in sources):
        result.radius = function([radius_of(ball) for ball in sources])
    if len(sources) == 1 and (terms := sources[0].expanded) is not None:  # such as a causal triangle
        result.expanded = Terms(function([terms.mass]), terms.length)
    if len(sources) == 1 and (factors := sources[0].factors) is not None:
        highest, lowest = (function([extreme]) for extreme in factors)
        result.factors = (np.maximum(highest, 1.0), np.where(highest > 0, lowest, 1.0))
    if all(ball.node is None for ball in sources):
        return result
    starts = np.cumsum([1] + [ball.value.size for ball in sources])
    numbered = [
        current().positions(ball.value.shape) + start for ball, start in zip(sources, starts, strict=False)
    ]
    origins = np.asarray(function(numbered)).reshape(-1)
    # Sorted once, so that stacking n rows costs n log n and not n².
    order = np.argsort(origins, kind="stable")
    bounds = np.searchsorted(origins[order], starts)

    def pull(index: int) -> Callable[[Ball], Scattered]:
        places = order[bounds[index] : bounds[index + 1]]
        return lambda grad: Scattered(origins[places] - starts[index], gather(grad, places))

    return record(result, *((ball, pull(index)) for index, ball in enumerate(sources)))
