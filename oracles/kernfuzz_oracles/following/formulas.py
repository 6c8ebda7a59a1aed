"""numpy's functions that choose, round, or are short formulas of other steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..errors import Discard
from ..graph.ball import radius_of
from ..graph.node import current
from ..graph.rules import JUMP, REACH
from ..primitives import branches
from ..primitives.leaves import fixed
from ..readings.bound import ball_of
from .indexing import lose
from .operands import converted, lift, lift_float, nominal, promoted, settle
from .tracked import FUNCTIONS, follows, store, track, wrap


@follows(np.where)
def where(condition: Any, *branches_given: Any) -> Any:
    if not branches_given:
        return np.nonzero(condition)
    result = branches.where(lift(wrap(branches.truthiness(lift(condition)))), *promoted(branches_given))
    if result.value.dtype.kind != "f":
        result = converted(result, np.result_type(*map(nominal, branches_given)))
    return wrap(result)


@follows(np.clip)
def _clip(
    a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    result = track(a).copy() if low is None else np.maximum(a, low)
    return store(result if high is None else np.minimum(result, high), out)


@follows(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    result = default
    for condition, choice in zip(reversed(condlist), reversed(choicelist), strict=True):
        result = where(condition, choice, result)
    return result


@follows(np.choose)
def _choose(a: Any, choices: Any) -> Any:
    return _select([a == index for index in range(len(choices))], list(choices))


@follows(np.round, np.around)
def _round(a: Any, decimals: int = 0, out: Any = None) -> Any:
    if a.dtype.kind != "f" and decimals >= 0:
        return store(a.copy(), out)
    return store(np.rint(a * 10.0**decimals) / 10.0**decimals if decimals else np.rint(a), out)


@follows(np.nan_to_num)
def _nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    largest = current().rules.compute.largest
    result = where(np.isnan(x), nan, x)
    result = where(np.isposinf(x), largest if posinf is None else posinf, result)
    result = where(np.isneginf(x), -largest if neginf is None else neginf, result)
    return result if copy else store(result, x)


@follows(np.isclose)
def _isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Any:
    return ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)) | (a == b)


@follows(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    rows = np.moveaxis(a, axis, 0)

    def edge(given: Any) -> Any:
        return np.moveaxis(given, axis, 0) if np.ndim(given) else np.broadcast_to(given, (1, *rows.shape[1:]))

    rows = np.concatenate([edge(part) for part in (prepend, a, append) if part is not None])
    for _ in range(n):
        rows = rows[1:] != rows[:-1] if rows.dtype.kind == "b" else rows[1:] - rows[:-1]
    return np.moveaxis(rows, 0, axis)


@follows(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    result = np.zeros_like(track(x), dtype=np.float64)
    for coefficient in p:
        result = result * x + coefficient
    return result


@follows(np.apply_along_axis)
def _apply_along_axis(
    func1d: Callable[..., Any], axis: int, arr: Any, *arguments: Any, **options: Any
) -> Any:
    axis %= arr.ndim
    rows = np.moveaxis(arr, axis, -1)
    results = np.stack([func1d(rows[index], *arguments, **options) for index in np.ndindex(rows.shape[:-1])])
    shaped = results.reshape(rows.shape[:-1] + results.shape[1:])
    added = results.ndim - 1
    return np.moveaxis(shaped, range(-added, 0), range(axis, axis + added))


@follows(np.cov)
def _cov(m: Any, *, rowvar: bool = True, bias: bool = False, ddof: int | None = None) -> Any:
    rows = np.atleast_2d(m if rowvar else m.T)
    centred = rows - rows.mean(1, keepdims=True)
    return np.squeeze(centred @ centred.T / (rows.shape[1] - ((not bias) if ddof is None else ddof)))


@follows(np.searchsorted)
def _searchsorted(a: Any, v: Any, side: Any = "left") -> Any:
    bounds, needles = ball_of(lift_float(a)), ball_of(lift_float(v))
    if (bounds.value[1:] < bounds.value[:-1]).any():  # the answer then depends on the order of the search
        raise Discard(
            'implied, as the truth searches bounds that are not sorted: see kf.Input(values="ascending")'
        )
    first, last = (
        np.searchsorted(
            np.sort(bounds.value - reach * radius_of(bounds)),
            needles.value + reach * radius_of(needles),
            side,
        )
        for reach in (-REACH, REACH)
    )
    found = np.searchsorted(bounds.value, needles.value, side)
    return wrap(fixed(found, JUMP * np.maximum(abs(found - first), abs(last - found))))


@follows(np.digitize)
def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    side, edges = "left" if right else "right", nominal(track(bins))
    if edges.size and edges[0] > edges[-1]:
        return edges.size - _searchsorted(track(bins)[::-1], x, side)
    return _searchsorted(bins, x, side)


@follows(np.interp)
def _interp(x: Any, xp: Any, fp: Any) -> Any:
    knots, heights = track(xp), track(fp)
    # As a sum of ramps it is continuous, so it does not matter on which side of a knot a kernel finds itself.
    ramps = np.clip((track(x)[..., None] - knots[:-1]) / np.diff(knots), 0, 1)
    return heights[0] + np.sum(ramps * np.diff(heights), -1)


@follows(np.sinc)
def _sinc(x: Any) -> Any:
    angle = np.pi * where(x == 0, 1e-20, x)
    return np.sin(angle) / angle


def _exponent(sizes: Any) -> Any:
    """It never falls, even where a radius reaches below zero."""
    limits = np.finfo(np.float64)
    return np.frexp(np.clip(sizes, limits.smallest_subnormal, limits.max))[1].astype(np.float64)


@follows(np.frexp)
def _frexp(x: Any) -> Any:
    size = where(np.isfinite(x) & (x != 0), abs(x), 0.5)
    exponent = wrap(branches.staircase(_exponent, lift_float(size))).astype(np.int32)
    # A division, as in torch's backward pass, where the power of the largest floats overflows.
    mantissa = track(x / np.ldexp(1.0, exponent))
    lose(mantissa, np.asarray(nominal(exponent) == np.finfo(np.float64).maxexp))  # so does the truth's
    return mantissa, exponent


FUNCTIONS.update(
    {
        np.nonzero: lambda a: np.nonzero(settle(a != 0)),
        np.flatnonzero: lambda a: np.flatnonzero(settle(a != 0)),
        np.argwhere: lambda a: np.argwhere(settle(a != 0)),
        np.fix: np.trunc,
        np.isposinf: lambda x: np.isinf(x) & (x > 0),
        np.isneginf: lambda x: np.isinf(x) & (x < 0),
        np.divmod: lambda x, y: (x // y, x % y),
        np.modf: lambda x: (x - np.trunc(x), np.trunc(x)),
    }
)
