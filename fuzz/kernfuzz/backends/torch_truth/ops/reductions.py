"""Reductions, scans, softmax and sorting."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernfuzz.backends.torch_truth.autograd import is_active
from kernfuzz.backends.torch_truth.table import Form, Function, add, maps
from kernfuzz_oracles.following import reductions
from kernfuzz_oracles.following.operands import lift, nominal
from kernfuzz_oracles.following.tracked import track, wrap


def _axes(x: Any, dim: int | Sequence[int] | None) -> tuple[int, ...]:
    """An empty list means every axis, and a tensor with no axes still takes 0 and -1."""
    dims = [dim] if isinstance(dim, int) else dim
    return tuple(axis % x.ndim for axis in dims) if dims and x.ndim else tuple(range(x.ndim))


def _over(reduce: Function) -> Function:
    return lambda x, dim=None, keepdim=False: reduce(track(x), _axes(x, dim))


def _along(function: Function) -> Function:
    """For a function of rows and of the op's arguments, whose `dim` comes first."""
    return lambda x, *rest, **options: function(np.atleast_1d(track(x)), *rest, **options)


def _truth_over(reduce: Function) -> Function:
    """For `any` and `all`, an empty list means no axis."""
    return lambda x, dim=None, keepdim=False: reduce(track(x), () if dim == [] else _axes(x, dim))


def _extreme(reduce: Function, index: Function) -> Function:
    def with_indices(x: Any, dim: int, keepdim: bool = False) -> Any:
        x = x.copy()
        return reduce(x, dim), lambda: index(x, dim)

    return _along(with_indices)


def _variance(x: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    return np.var(x, _axes(x, dim), ddof=1 if correction is None else correction)


def _and_mean(spread: Function) -> Function:
    return lambda x, dim=None, **options: (spread(x, dim, **options), np.mean(x, _axes(x, dim)))


def _deviation(*arguments: Any, **options: Any) -> Any:
    return np.sqrt(_variance(*arguments, **options))


@maps("linalg_vector_norm")
def norm(x: Any, order: float = 2, dim: Any = None, keepdim: bool = False) -> Any:
    x = abs(x) if x.dtype.kind == "c" else x
    if order == 1:
        return np.sum(abs(x), _axes(x, dim))
    axes = _axes(x, dim)
    zero = ~nominal(x).any(axes, keepdims=True)
    if not (1 < order < np.inf and is_active(x) and zero.any()):
        return np.linalg.vector_norm(x, axis=axes, ord=order)
    # A root's slope is NaN at zero, and would excuse a kernel's. torch has a kink there, as abs has.
    elsewhere = np.linalg.vector_norm(np.where(zero, 1.0, x), axis=axes, ord=order)
    return np.where(zero.reshape(elsewhere.shape), np.sum(abs(x), axes), elsewhere)


def safe_softmax(x: Any, dim: int, dtype: Any = None) -> Any:
    """A row that is masked throughout gives zeros."""
    hidden = (nominal(x) == -np.inf).all(dim, keepdims=True)
    if not hidden.any():
        return reductions.softmax(x, dim)
    return np.where(hidden, 0.0, reductions.softmax(np.where(hidden, 0.0, x), dim))


def _ranked(x: Any, dim: int, descending: bool, stable: bool, ranks: slice = slice(None)) -> Any:
    """These ranks of the sorted values, and their indices. NaN is the largest, as it is in numpy."""
    x, kept = x.copy(), (slice(None),) * (dim % x.ndim) + (ranks,)

    def indices() -> Any:
        if not descending:
            order = np.argsort(x, dim, stable=stable)
        else:
            order = x.shape[dim] - 1 - np.flip(np.argsort(np.flip(x, dim), dim, stable=stable), dim)
        # A tie among those that are not kept leaves the kept ones certain.
        return wrap(lift(order[kept]))

    values = np.sort(x, dim)
    return (np.flip(values, dim) if descending else values)[kept], indices


def _sort(x: Any, dim: int = -1, descending: bool = False, stable: bool | None = False) -> Any:
    return _ranked(x, dim, descending, bool(stable))


def _topk(x: Any, k: int, dim: int = -1, largest: bool = True, ordered: bool = True) -> Any:
    return _ranked(x, dim, largest, False, slice(k))


def _kthvalue(x: Any, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    return _ranked(x, dim, False, False, slice(k - 1, k))


def _median(x: Any, dim: int, keepdim: bool = False) -> Any:
    """The lower of two middle values, or else the row's NaN."""
    values, indices = _kthvalue(x, (x.shape[dim] + 1) // 2, dim)
    nans = np.isnan(nominal(x))
    if not nans.any():
        return values, indices
    spoilt, first = nans.any(dim, keepdims=True), nans.argmax(dim, keepdims=True)
    return np.where(spoilt, np.nan, values), lambda: np.where(spoilt, first, indices())


def _running(extreme: np.ufunc) -> Function:
    def scan(x: Any, dim: int) -> Any:
        x, values = x.copy(), extreme.accumulate(x, dim)

        def indices() -> Any:
            places = np.arange(x.shape[dim]).reshape(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
            return np.maximum.accumulate(np.where((x == values) | np.isnan(x), places, 0), dim)

        return values, indices

    return _along(scan)


def _bucketize(x: Any, edges: Any, *, out_int32: bool = False, right: bool = False) -> Any:
    return np.searchsorted(track(edges), x, "right" if right else "left")


@maps("searchsorted")
def _searchsorted(
    edges: Any, x: Any, *, out_int32: bool = False, right: bool = False, side: Any = None, sorter: Any = None
) -> Any:
    right = right or side == "right"
    edges = edges if sorter is None else np.take_along_axis(track(edges), sorter, -1)
    if edges.ndim == 1:
        return _bucketize(x, edges, right=right)
    rows = math.prod(edges.shape[:-1])
    pairs = zip(x.reshape(rows, -1), edges.reshape(rows, -1), strict=True)
    return np.stack([_bucketize(*pair, right=right) for pair in pairs])


add(
    Form.CHECKED,
    {
        "sum": _over(np.sum),
        "nansum": _over(np.nansum),
        "mean": _over(np.mean),
        "prod": _over(np.prod),
        "amax max.default": _over(np.max),
        "amin min.default": _over(np.min),
        "aminmax": lambda x, dim=None, keepdim=False: (np.min(x, _axes(x, dim)), np.max(x, _axes(x, dim))),
        "max.dim": _extreme(np.max, np.argmax),
        "min.dim": _extreme(np.min, np.argmin),
        "argmax": _along(lambda x, dim=None, keepdim=False: np.argmax(x, dim)),
        "argmin": _along(lambda x, dim=None, keepdim=False: np.argmin(x, dim)),
        "any": _truth_over(np.any),
        "all": _truth_over(np.all),
        "count_nonzero": _over(np.count_nonzero),
        "var.correction": _variance,
        "std.correction": _deviation,
        "var_mean.correction": _and_mean(_variance),
        "std_mean.correction": _and_mean(_deviation),
        "norm": lambda x, order=2, *rest: norm(x, 2 if order is None else order, *rest),
        "dist": lambda x, y, order=2: norm(x - y, order),
        "logsumexp": _over(reductions.logsumexp),
        "_softmax": _along(lambda x, dim, to_float: reductions.softmax(x, dim)),
        "_log_softmax": _along(lambda x, dim, to_float: reductions.log_softmax(x, dim)),
        "_safe_softmax": _along(safe_softmax),
        "cumsum": _along(np.cumsum),
        "cumprod": _along(np.cumprod),
        "logcumsumexp": _along(np.logaddexp.accumulate),
        "cummax": _running(np.maximum),
        "cummin": _running(np.minimum),
        "sort": _along(_sort),
        "topk": _along(_topk),
        "kthvalue": _along(_kthvalue),
        "median.dim": _along(_median),
        "median.default": lambda x: _median(x.reshape(-1), 0)[0],
        "bucketize": _bucketize,
    },
)
