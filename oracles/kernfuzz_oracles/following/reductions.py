"""numpy's reductions, scans and statistics."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ..graph.ball import Ball, radius_of, widen
from ..graph.node import Node, current
from ..graph.rules import HEADROOM, Rules, underflow
from ..primitives import branches, functions, ordering, sums
from ..primitives.leaves import adjust, fixed
from ..readings import regrouping
from ..readings.bound import ball_of
from .deciding import decided
from .operands import lift, lift_float, nominal, settle
from .products import summed_product
from .refusal import unfollowable
from .tracked import FUNCTIONS, Tracked, follows, store, track, wrap

_EXTREMES = (np.maximum, np.minimum, np.fmax, np.fmin)
_IDENTITIES: dict[np.ufunc, Any] = {
    np.add: 0,
    np.multiply: 1,
    np.logical_and: True,
    np.logical_or: False,
    np.logaddexp: -np.inf,
}


def _axes(axis: Any, ndim: int) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(ndim))
    if ndim == 0 and axis in (0, -1):
        return ()
    return (normalize_axis_index(axis, ndim),) if type(axis) is int else normalize_axis_tuple(axis, ndim)


def _last(array: Tracked, axes: tuple[int, ...]) -> Tracked:
    """The array with these axes merged into its last."""
    others = [axis for axis in range(array.ndim) if axis not in axes]
    count = math.prod(array.shape[axis] for axis in axes)
    return array.transpose(*others, *axes).reshape(*(array.shape[axis] for axis in others), count)


def _kept(result: Any, shape: tuple[int, ...], axes: tuple[int, ...], keepdims: bool) -> Any:
    return (
        result.reshape([1 if axis in axes else size for axis, size in enumerate(shape)])
        if keepdims
        else result
    )


def _sum(terms: Node, axes: tuple[int, ...], keepdims: bool) -> Any:
    if axes and terms.op == "multiply" and sums.may_go_to_matrix_unit(*terms.args):
        return _kept(summed_product(terms.args[0], terms.args[1], axes), terms.value.shape, axes, keepdims)
    return Tracked(sums.total(terms, axes, keepdims))


def reduce(
    ufunc: np.ufunc,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    array = track(a if where is True else np.where(where, a, _IDENTITIES.get(ufunc, initial)))
    axes = _axes(axis, len(array.shape))
    if initial is not None and not all(array.shape[axis] for axis in axes):
        shape = np.sum(np.zeros(array.shape), axes, keepdims=keepdims).shape
        return store(np.broadcast_to(track(initial), shape).astype(array.dtype), out)
    if ufunc in (np.logical_and, np.logical_or) or (array.dtype.kind == "b" and ufunc in _EXTREMES):
        either = np.any if ufunc in (np.logical_or, np.maximum, np.fmax) else np.all
        result = wrap(branches.logical(partial(either, axis=axes, keepdims=keepdims), array.read()))
    elif array.dtype.kind != "f":
        result = _of_integers(ufunc, array, partial(ufunc.reduce, axis=axes, keepdims=keepdims), dtype)
    elif ufunc is np.add:
        result = _sum(array.read(), axes, keepdims)
    elif ufunc in _EXTREMES:
        result = Tracked(ordering.extreme(ufunc, array.read(), axes, keepdims))
    elif ufunc is np.logaddexp:
        result = logsumexp(array, axes, keepdims=keepdims)
    elif ufunc in (np.multiply, np.hypot):
        result = _kept(_tree(ufunc, _last(array, axes)), array.shape, axes, keepdims)
    else:
        raise unfollowable(f"np.{ufunc.__name__}.reduce")
    if dtype is not None and np.dtype(dtype).kind in "biu":
        result = result.astype(dtype)
    return store(result if initial is None else ufunc(result, initial), out)


def _of_integers(ufunc: np.ufunc, array: Tracked, reduction: Callable[..., Any], dtype: Any = None) -> Any:
    ball = ball_of(array.read())
    # The same reduction, as a sum, says how many uncertain elements each result has.
    adding = getattr(np.add, reduction.func.__name__)  # type: ignore[attr-defined]
    radius = adding(radius_of(ball), **reduction.keywords)  # type: ignore[attr-defined]
    if ufunc is not np.add and ufunc not in _EXTREMES:
        radius = np.where(radius > 0, np.inf, 0.0)
    result = wrap(fixed(reduction(ball.value), radius))
    return result if dtype is None else result.astype(dtype)


def _tree(ufunc: np.ufunc, array: Any) -> Any:
    """Reduce the last axis by halves."""
    terms = array
    if array.shape[-1] == 0:
        return track(np.full(array.shape[:-1], float(ufunc.identity)))
    while array.shape[-1] > 1:
        half = array.shape[-1] // 2
        array = np.concatenate(
            [ufunc(array[..., :half], array[..., half : 2 * half]), array[..., 2 * half :]], -1
        )
    result = array[..., 0].copy()
    return _in_any_order(result, terms, partial(np.prod, axis=-1)) if ufunc is np.multiply else result


def _in_any_order(product: Tracked, factors: Tracked, multiply: Callable[[Any], Any]) -> Tracked:
    terms, values = factors.read().value, product.read().value

    def bound(rules: Rules, ball: Ball) -> Ball:
        return regrouping.in_any_order(rules, ball, *map(multiply, regrouping.extremes_of(abs(terms))))

    def from_product(rules: Rules, grad: Ball) -> Ball:
        """A backward pass may divide gradient · product by each factor, though that has left the range."""
        if not (divides := multiply(terms != 0) * (grad.value != 0) > 0).any():
            return grad
        size, lowest = abs(grad.value), multiply(np.minimum(abs(terms), 1.0))
        stored = abs(values) * np.minimum(size, 1.0)
        share = np.fmin(np.maximum(rules.saved_tiny / stored, underflow(rules.wide) / lowest), 1.0)
        overflows = abs(values) * np.maximum(size, 1.0) > rules.limit / HEADROOM
        return widen(grad, np.where(divides, np.where(overflows, np.inf, size * share), 0.0))

    return Tracked(adjust(product.read(), bound, pull=lambda grad: adjust(grad, from_product)))


def accumulate(ufunc: np.ufunc, a: Any, axis: int | None) -> Any:
    array = track(a) if axis is not None else track(a).reshape(-1)
    axis = normalize_axis_index(axis or 0, array.ndim)
    if array.dtype.kind != "f":
        return _of_integers(ufunc, array, partial(ufunc.accumulate, axis=axis))
    if ufunc is np.add:
        return Tracked(sums.running_total(array.read(), axis))
    if ufunc not in (np.multiply, np.logaddexp, *_EXTREMES):
        raise unfollowable(f"np.{ufunc.__name__}.accumulate")
    rows, step = np.moveaxis(array, axis, 0).copy(), 1
    if ufunc is np.logaddexp:
        # Each step rounds at the size of the result, so the longest chain is the worst order. The first is a
        # step too: log(exp(x)) is not exact.
        for index in range(len(rows)):
            rows[index] = ufunc(rows[index - 1] if index else -np.inf, rows[index])
        rows = wrap(functions.pulled_through_logs(rows.read(), len(rows)))
        return np.moveaxis(rows, 0, axis)
    while step < len(rows):
        rows, step = np.concatenate([rows[:step], ufunc(rows[:-step], rows[step:])]), 2 * step
    result = np.moveaxis(rows, 0, axis)
    return _in_any_order(result, array, partial(np.cumprod, axis=axis)) if ufunc is np.multiply else result


def _without_dtype(ufunc: np.ufunc) -> Callable[..., Any]:
    def handler(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, **options: Any) -> Any:
        return reduce(ufunc, a, axis, None, out, keepdims, **options)

    return handler


def _scan(ufunc: np.ufunc) -> Callable[..., Any]:
    def handler(
        a: Any, axis: int | None = None, dtype: Any = None, out: Any = None, *, include_initial: bool = False
    ) -> Any:
        result = accumulate(ufunc, a, axis)
        if include_initial:
            widths = [(int(other == (axis or 0) % result.ndim), 0) for other in range(result.ndim)]
            result = np.pad(result, widths, constant_values=ufunc.identity)
        return store(result, out)

    return handler


def _skipping_nan(function: Callable[..., Any], filler: float) -> Callable[..., Any]:
    return lambda a, *rest, **options: function(np.where(np.isnan(a), filler, a), *rest, **options)


def _only_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, *rest, where=True, **options: function(a, *rest, where=~np.isnan(a) & where, **options)


def _mean(array: Any, axis: Any, keepdims: bool, where: Any, fewer: float = 0) -> Any:
    if where is True:
        node = lift_float(array)
        return Tracked(sums.mean(node, _axes(axis, node.value.ndim), keepdims, fewer=fewer))
    count = np.sum(np.broadcast_to(where, np.shape(array)), axis, keepdims=keepdims)
    return reduce(np.add, array, axis, keepdims=keepdims, where=where) / np.maximum(count - fewer, 0)


@follows(np.mean)
def mean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
) -> Any:
    return store(_mean(a, axis, keepdims, where), out)


@follows(np.var)
def variance(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: float | None = None,
) -> Any:
    centred = a - (_mean(a, axis, True, where) if mean is None else mean)
    return store(
        _mean(np.square(centred), axis, keepdims, where, ddof if correction is None else correction), out
    )


@follows(np.std)
def deviation(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, *rest: Any, **options: Any
) -> Any:
    return store(np.sqrt(variance(a, axis, dtype, None, *rest, **options)), out)


@follows(np.average)
def _average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    if weights is None and not returned:
        return mean(a, axis, keepdims=keepdims)
    weights = track(np.ones(np.shape(a)) if weights is None else weights)
    if weights.shape != np.shape(a):
        weights = np.moveaxis(weights[(...,) + (None,) * (np.ndim(a) - 1)], 0, axis)
    scale = np.sum(np.broadcast_to(weights, np.shape(a)), axis, keepdims=keepdims)
    result = np.sum(a * weights, axis, keepdims=keepdims) / scale
    return (result, scale) if returned else result


@follows(np.linalg.vector_norm)
def _vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: float = 2) -> Any:
    if ord == 2:
        return np.sqrt(np.sum(np.square(x), axis, keepdims=keepdims))
    if ord in (np.inf, -np.inf):
        return reduce(np.maximum if ord > 0 else np.minimum, abs(x), axis, keepdims=keepdims)
    if ord == 0:
        return np.sum(x != 0, axis, keepdims=keepdims).astype(np.float64)
    return np.sum(abs(x) ** ord, axis, keepdims=keepdims) ** (1 / ord)


@follows(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = _axes(axis, x.ndim)
    if ord in (None, "fro") or len(axes) == 1:
        return _vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord in (None, "fro") else ord)
    if len(axes) != 2 or ord not in (1, -1, np.inf, -np.inf):
        raise unfollowable(f"the matrix norm of order {ord!r}")
    added = np.sum(abs(x), axes[0 if abs(ord) == 1 else 1], keepdims=True)
    return reduce(np.maximum if ord > 0 else np.minimum, added, axes, keepdims=keepdims)


# The logarithm of a sum of nine million ones. A mask whose rounding is larger does not change by adding it.
SWALLOWED = 16


def _finite_max(x: Any, axis: Any) -> Any:
    largest = reduce(np.maximum, x, axis, keepdims=True, initial=None if np.size(x) else -np.inf)
    return np.where(np.isfinite(nominal(largest)), largest, 0.0)


def _masked_out(largest: Any) -> Any:
    """The rows that hold only a finite mask such as −1e30, whose rounding swallows any sum's logarithm."""
    graph, values = current(), nominal(largest)
    vast = -SWALLOWED / graph.rules.fine
    if np.any(values < vast):
        for node in (node for node in (graph.known or {}).values() if node.constant):
            if (masks := np.extract((node.value < vast) & (node.value > -np.inf), node.value)).size:
                return values < min(masks.max() / 2, vast)
    return False


def logsumexp(a: Any, axis: Any = None, b: Any = None, keepdims: bool = False) -> Any:
    """The states that a loss over alignments has not reached are masked rows. A rounding of such a mask
    would make exp(a − largest) anything, and leave every later step unjudged."""
    largest = _finite_max(a, axis)
    if b is None and np.any(masked := _masked_out(largest)):
        result = np.where(masked, largest, logsumexp(np.where(masked, 0.0, a), axis, keepdims=True))
    else:
        terms = np.exp(a - largest)
        result = np.log(np.sum(terms if b is None else terms * b, axis, keepdims=True)) + largest
    return result if keepdims else np.squeeze(result, axis)


def softmax(x: Any, axis: Any = None) -> Any:
    terms = np.exp(x - np.max(x, axis, keepdims=True))
    return terms / np.sum(terms, axis, keepdims=True)


def log_softmax(x: Any, axis: Any = None) -> Any:
    shifted = x - _finite_max(x, axis)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


def _extreme_index(
    ufunc: np.ufunc, a: Any, axis: int | None = None, out: Any = None, *, keepdims: bool = False
) -> Any:
    flat = a if axis is not None else a.reshape(-1)
    result = wrap(
        decided(
            lift_float(flat),
            partial(ordering.extreme_index, ufunc, axis=normalize_axis_index(axis or 0, flat.ndim)),
        )
    )
    return store(_kept(result, a.shape, _axes(axis, a.ndim), keepdims), out)


@follows(np.sort)
def _sort(a: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Any:
    return wrap(ordering.sort(lift(a if axis is not None else a.reshape(-1)), -1 if axis is None else axis))


@follows(np.argsort)
def _argsort(a: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Any:
    scores, axis = (lift_float(a.reshape(-1)), -1) if axis is None else (lift_float(a), axis)
    stable = bool(stable or kind in ("stable", "mergesort"))
    return wrap(decided(scores, partial(ordering.sort_order, axis=axis, stable=stable)))


@follows(np.quantile)
def _quantile(a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Any:
    q, axes = settle(q), _axes(axis, a.ndim)
    if np.ndim(q):
        return np.stack([_quantile(a, each, axis, method=method, keepdims=keepdims) for each in q])
    ranked = _sort(_last(a, axes))
    rank = float(np.quantile(np.arange(ranked.shape[-1]), q, method=method))  # type: ignore[call-overload]
    result, share = ranked[..., math.floor(rank)].copy(), rank % 1
    if share:
        above = ranked[..., math.ceil(rank)]
        result = result * (1 - share) + above * share
    if share and q != 0.5:
        # A kernel finds the share in its registers, from a rank as large as the count.
        gap = abs(nominal(above) - nominal(ranked)[..., math.floor(rank)])
        result = Tracked(adjust(result.read(), lambda rules, x: widen(x, gap * (rank * 2 * rules.fine))))
    return _kept(np.where(np.isnan(ranked[..., -1]), np.nan, result), a.shape, axes, keepdims)


FUNCTIONS.update(
    {
        np.sum: partial(reduce, np.add),
        np.prod: partial(reduce, np.multiply),
        np.max: _without_dtype(np.maximum),
        np.amax: _without_dtype(np.maximum),
        np.min: _without_dtype(np.minimum),
        np.amin: _without_dtype(np.minimum),
        np.nanmax: _without_dtype(np.fmax),
        np.nanmin: _without_dtype(np.fmin),
        np.any: _without_dtype(np.logical_or),
        np.all: _without_dtype(np.logical_and),
        np.ptp: lambda a, axis=None, keepdims=False: (
            np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)
        ),
        np.count_nonzero: lambda a, axis=None, *, keepdims=False: np.sum(a != 0, axis, keepdims=keepdims),
        np.cumsum: _scan(np.add),
        np.cumprod: _scan(np.multiply),
        np.nansum: _skipping_nan(np.sum, 0.0),
        np.nanprod: _skipping_nan(np.prod, 1.0),
        np.nancumsum: _skipping_nan(np.cumsum, 0.0),
        np.nancumprod: _skipping_nan(np.cumprod, 1.0),
        np.nanargmax: _skipping_nan(np.argmax, -np.inf),
        np.nanargmin: _skipping_nan(np.argmin, np.inf),
        np.nanmean: _only_numbers(mean),
        np.nanvar: _only_numbers(variance),
        np.nanstd: _only_numbers(deviation),
        np.argmax: partial(_extreme_index, np.maximum),
        np.argmin: partial(_extreme_index, np.minimum),
        # A full sort is one of the orders that a partition may give.
        np.partition: lambda a, kth, axis=-1: _sort(a, axis),
        np.argpartition: lambda a, kth, axis=-1: _argsort(a, axis),
        np.median: lambda a, axis=None, *, keepdims=False: _quantile(a, 0.5, axis, keepdims=keepdims),
        np.percentile: lambda a, q, *rest, **options: _quantile(a, np.divide(q, 100), *rest, **options),
        np.linalg.matrix_norm: lambda x, *, keepdims=False, ord="fro": _norm(x, ord, (-2, -1), keepdims),
    }
)
if hasattr(np, "cumulative_sum"):
    FUNCTIONS.update({np.cumulative_sum: _scan(np.add), np.cumulative_prod: _scan(np.multiply)})
