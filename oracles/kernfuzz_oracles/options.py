"""What it changes that a kernel takes an option near 1, such as Adam's β, as a float32.

The truth works out 1 − β or βⁿ in Python, where no step is recorded, so it is run again with β moved.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from .expected import Expected, also_answering
from .graph.ball import distance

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


def with_rounded_options(
    results: Results, pairs: Pairs, again: Callable[[Mapping[str, Any]], Results]
) -> Results:
    """`again` gives the results of other inputs, such as those in the pairs."""

    def shift(moved: Mapping[str, Any]) -> dict[str, Any]:
        other = again(moved)
        return {
            name: distance(np.float64(each.value), other[name].value.reshape(each.value.shape))
            for name, each in results.items()
        }

    @functools.cache
    def radii() -> dict[str, Any]:
        total: dict[str, Any] = dict.fromkeys(results, 0.0)
        for pair in pairs:
            # The truth need not take other values than those declared, nor give the same shapes for them.
            with contextlib.suppress(Exception), np.errstate(all="ignore"):
                low, high = map(shift, pair)
                # A jump, as that of int(0.9 * n), is on one side only, and is no rounding error.
                total = {name: total[name] + np.minimum(low[name], high[name]) for name in total}
        return total

    def radius(name: str) -> Any:
        return radii()[name]

    return {
        name: also_answering(each, "option", functools.partial(radius, name))
        for name, each in results.items()
    }
