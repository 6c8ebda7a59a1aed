"""Gathers and scatters. torch's own op has checked that every index is in range."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernfuzz.backends.torch_truth.autograd import stopped
from kernfuzz.backends.torch_truth.native import Like
from kernfuzz.backends.torch_truth.ops.elementwise import scaled
from kernfuzz.backends.torch_truth.table import Form, add, maps
from kernfuzz_oracles.following.indexing import lose
from kernfuzz_oracles.following.operands import nominal, settle
from kernfuzz_oracles.following.refusal import unfollowable
from kernfuzz_oracles.following.tracked import Tracked, track
from kernfuzz_oracles.graph.node import current
from kernfuzz_oracles.primitives.moves import positions_in

# Each reduction of a scatter, with the value that it leaves unchanged.
_REDUCTIONS: dict[str, tuple[np.ufunc, float]] = {
    **dict.fromkeys(("sum", "add", "mean"), (np.add, 0)),
    **dict.fromkeys(("prod", "multiply"), (np.multiply, 1)),
    "amax": (np.maximum, -np.inf),
    "amin": (np.minimum, np.inf),
}


def _index(indices: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(
        slice(None) if index is None else index != 0 if index.dtype == np.uint8 else index
        for index in indices
    )


def _lose_contested(result: Any, index: Any, values: Any) -> None:
    """Of different values that are written to one place, torch does not say which stays."""
    if not isinstance(result, Tracked):
        return
    positions, kept = np.asarray(positions_in(result.shape)[nominal(index)]), np.asarray(nominal(result))
    written, stayed = np.asarray(nominal(values)), kept.reshape(-1)[positions]
    lost = (written != stayed) & ((written == written) | (stayed == stayed))
    # A kernel's stores to it are then no race. To the simulator, which sees bits, 0 and −0 differ too.
    current().any_order |= bool((lost | (np.signbit(written) != np.signbit(stayed))).any())
    if lost.any():
        contested = np.zeros(result.size, bool)
        contested[positions[lost.reshape(positions.shape)]] = True
        lose(result, contested.reshape(result.shape))


@maps("index_put")
def _index_put(x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    result, index = track(x).copy(), _index(indices)
    if accumulate:
        np.add.at(result, index, values)
    else:
        result[index] = values
        _lose_contested(result, index, values)
    return result


@maps("put")
def _put(x: Any, index: Any, values: Any, accumulate: bool = False) -> Any:
    return _index_put(x.reshape(-1), [index.reshape(-1)], values.reshape(-1), accumulate)


@maps("nonzero_static")
def _nonzero_static(x: Any, *, size: int, fill_value: int = -1) -> Any:
    found = np.argwhere(x)[:size]
    return np.pad(found, [(0, size - len(found)), (0, 0)], constant_values=fill_value)


def _corner(x: Any, shape: Sequence[int], dim: int | None = None) -> Any:
    """An index may be smaller than the tensors that it goes with."""
    whole = None if dim is None else dim % x.ndim
    return x[tuple(slice(None if axis == whole else size) for axis, size in enumerate(shape))]


def _along(index: Any, dim: int) -> tuple[Any, ...]:
    grid = list(np.indices(index.shape, sparse=True))
    grid[dim] = index
    return tuple(grid)


@maps("gather")
def _gather(x: Any, dim: int, index: Any, *, sparse_grad: bool = False) -> Any:
    x, index = np.atleast_1d(track(x)), np.atleast_1d(index)
    return np.take_along_axis(_corner(x, index.shape, dim), index, dim)


def _reduced(x: Any, index: Any, values: Any, reduce: str, include_self: bool) -> Any:
    (ufunc, neutral), result = _REDUCTIONS[reduce], track(x).copy()
    if not include_self:
        result[index] = neutral if x.dtype.kind == "f" or np.isfinite(neutral) else values
    if ufunc is np.multiply and x.dtype.kind == "f":
        # torch's backward pass divides the result by each factor, so it rounds untouched elements too.
        ufunc.at(factors := track(np.ones(x.shape)), index, values)
        return result * factors
    ufunc.at(result, index, values)
    if reduce != "mean":
        return result
    counts = np.full(x.shape, int(include_self))
    np.add.at(counts, nominal(index), 1)
    return (np.divide if x.dtype.kind == "f" else np.floor_divide)(result, np.maximum(counts, 1))


@maps("scatter scatter_reduce")
def _scatter(
    x: Any, dim: int, index: Any, source: Any, reduce: str | None = None, include_self: bool = True
) -> Any:
    x, index = np.atleast_1d(track(x)), np.atleast_1d(index)
    values = _corner(np.atleast_1d(source), index.shape) if hasattr(source, "shape") else source
    if not index.size:
        return x
    if reduce is not None:
        return _reduced(x, _along(index, dim), values, reduce, include_self)
    result = x.copy()
    np.put_along_axis(_corner(result, index.shape, dim), index, values, dim)
    _lose_contested(result, _along(index, dim), values)
    return result


@maps("max_unpool2d max_unpool3d", Form.SHAPED)
def _max_unpool(like: Like, x: Any, index: Any, size: Sequence[int], *window: Any) -> Any:
    """Windows that overlap may have one maximum, so an index may repeat."""
    planes = math.prod(like.shape[: -len(size)])
    return _scatter(np.zeros((planes, math.prod(size))), 1, index.reshape(planes, -1), x.reshape(planes, -1))


def _slices(x: Any, dim: int, index: Any) -> list[Any]:
    return [None] * (dim % max(x.ndim, 1)) + [index.reshape(-1)]


@maps("index_reduce")
def _index_reduce(x: Any, dim: int, index: Any, source: Any, reduce: str, include_self: bool = True) -> Any:
    return _reduced(np.atleast_1d(x), _index(_slices(x, dim, index)), source, reduce, include_self)


@maps("index_copy index_fill")
def _index_copy(x: Any, dim: int, index: Any, source: Any) -> Any:
    return _index_put(np.atleast_1d(x), _slices(x, dim, index), source)


@maps("embedding")
def _embedding(table: Any, index: Any, padding: int = -1, by_frequency: bool = False, sparse: Any = 0) -> Any:
    if by_frequency:
        raise unfollowable("an embedding with scale_grad_by_freq")
    if padding >= 0:  # that row gets no gradient
        table = np.where((np.arange(len(table)) == padding)[:, None], stopped(table), table)
    return np.take(track(table), index, 0)


def _unused() -> Any:
    raise unfollowable("the bookkeeping that torch.embedding_bag returns", "Use F.embedding_bag.")


@maps("embedding_bag")
def _embedding_bag(
    table: Any,
    index: Any,
    offsets: Any,
    by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Any = None,
    has_end: bool = False,
    padding: int | None = None,
) -> Any:
    index, count = settle(index), len(offsets) - has_end
    bags = np.searchsorted(settle(offsets), np.arange(len(index)), "right") - 1
    kept = (bags < count) & (index != (-1 if padding is None else padding % len(table)))
    rows = _embedding(table, index[kept], -1, by_frequency)
    rows = rows if weights is None else rows * weights[kept, None]
    empty = np.zeros((count, table.shape[1]))
    return _reduced(empty, bags[kept], rows, ("sum", "mean", "amax")[mode], False), *[_unused] * 3


@maps("segment_reduce", Form.SHAPED)
def _segment_reduce(
    like: Like,
    x: Any,
    reduce: str,
    *,
    lengths: Any = None,
    offsets: Any = None,
    axis: int = 0,
    initial: float | None = None,
    **ignored: Any,
) -> Any:
    if axis % x.ndim:
        raise unfollowable("a segment_reduce along another axis than the first")
    ends = settle(offsets) if lengths is None else np.cumsum([0, *settle(lengths)])
    lengths, how = np.diff(ends), {"max": "amax", "min": "amin", "mean": "sum"}.get(reduce, reduce)
    start = np.full(like.shape, float(_REDUCTIONS[how][1] if initial is None else initial))
    result = _reduced(start, np.repeat(np.arange(len(lengths)), lengths), x[ends[0] : ends[-1]], how, True)
    if reduce != "mean":
        return result
    return result / np.expand_dims(np.maximum(lengths, initial is not None), tuple(range(1, x.ndim)))


@maps("histc")
def _histc(x: Any, bins: int = 100, low: Any = 0, high: Any = 0) -> Any:
    """What lies outside the range is counted in one more bin, which is dropped."""
    x = track(x).reshape(-1)
    if low == high and x.size:
        low, high = x.min(), x.max()
    if nominal(low) == nominal(high):
        low, high = low - 1, high + 1
    inside = (x >= low) & (x <= high)
    # The top of the range belongs to the last bin, however it is rounded.
    place = np.clip((x - low) * bins / (high - low), 0.5, bins - 0.5)
    return np.bincount(np.floor(np.where(inside, place, bins)).astype(np.int64), minlength=bins + 1)[:bins]


@maps("one_hot", Form.SHAPED)
def _one_hot(like: Like, index: Any, classes: int = -1) -> Any:
    return index[..., None] == np.arange(like.shape[-1])


add(
    Form.CHECKED,
    {
        "index": lambda x, indices: track(x)[_index(indices)],
        "index_select": lambda x, dim, index: np.take(np.atleast_1d(track(x)), index, dim),
        "take": lambda x, index: np.take(track(x), index),
        "scatter_add": lambda x, dim, index, source: _scatter(x, dim, index, source, "sum"),
        "index_add": lambda x, dim, index, y, alpha=1: _index_reduce(x, dim, index, scaled(y, alpha), "sum"),
        "nonzero": lambda x: np.argwhere(x),
        "bincount": lambda x, weights=None, minlength=0: np.bincount(track(x), weights, minlength=minlength),
    },
)
