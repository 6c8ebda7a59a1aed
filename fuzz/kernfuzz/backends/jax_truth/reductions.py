"""Primitives that combine or rank the elements along axes."""

import functools
from typing import Any

import numpy as np

from kernfuzz.backends.jax_truth.table import Kind, maps
from kernfuzz_oracles.following.tracked import track

_OF_BOOLEANS: dict[np.ufunc, np.ufunc] = {np.bitwise_and: np.logical_and, np.bitwise_or: np.logical_or}


def identity(ufunc: np.ufunc, dtype: np.dtype[Any]) -> Any:
    """Of a sum, a maximum or a minimum."""
    if ufunc is np.add:
        return 0
    least, most = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (-np.inf, np.inf)
    return least if ufunc is np.maximum else most


def _reduce(ufunc: np.ufunc, x: Any, *, axes: Any, **_: Any) -> Any:
    if ufunc is np.add and x.dtype.kind == "f":
        x = track(x)  # a sum of constants is as inexact as any other
    if x.dtype.kind == "b":
        ufunc = _OF_BOOLEANS.get(ufunc, ufunc)
    if ufunc in (np.maximum, np.minimum) and not x.size:
        return ufunc.reduce(np.zeros(x.shape, x.dtype), tuple(axes), initial=identity(ufunc, x.dtype))
    return ufunc.reduce(x, tuple(axes))


def _accumulate(ufunc: np.ufunc, x: Any, *, axis: int, reverse: bool, **_: Any) -> Any:
    x = track(x) if x.dtype.kind == "f" else x
    return np.flip(ufunc.accumulate(np.flip(x, axis), axis), axis) if reverse else ufunc.accumulate(x, axis)


_COMBINATIONS: list[tuple[Kind, np.ufunc, str | None, str | None]] = [
    ("arithmetic", np.add, "reduce_sum", "cumsum"),
    ("arithmetic", np.multiply, "reduce_prod", "cumprod"),
    ("arithmetic", np.logaddexp, None, "cumlogsumexp"),
    ("exact", np.maximum, "reduce_max", "cummax"),
    ("exact", np.minimum, "reduce_min", "cummin"),
    ("exact", np.bitwise_and, "reduce_and", None),
    ("exact", np.bitwise_or, "reduce_or", None),
    ("exact", np.bitwise_xor, "reduce_xor", None),
]
for _kind, _ufunc, _whole, _running in _COMBINATIONS:
    for _name, _function in ((_whole, _reduce), (_running, _accumulate)):
        if _name:
            maps(_kind, _name)(functools.partial(_function, _ufunc))


@maps("exact", "argmax")
def _argmax(x: Any, *, axes: tuple[int], **_: Any) -> Any:
    return np.argmax(x, axes[0])


@maps("exact", "argmin")
def _argmin(x: Any, *, axes: tuple[int], **_: Any) -> Any:
    return np.argmin(x, axes[0])


@maps("exact", "sort")
def _sort(*operands: Any, dimension: int, is_stable: bool, num_keys: int, **_: Any) -> Any:
    """By the last key first, and then stably by each one before it."""
    arrays = list(operands)
    for key in reversed(range(num_keys)):
        stable = is_stable or key < num_keys - 1
        order = np.argsort(arrays[key], dimension, stable=stable)
        # A tie leaves the order open, but not the sorted key.
        arrays = [
            np.sort(array, dimension) if index == key else np.take_along_axis(array, order, dimension)
            for index, array in enumerate(arrays)
        ]
    return arrays


@maps("exact", "top_k")
def _top_k(x: Any, *, k: int, axis: int = -1, **_: Any) -> Any:
    """Of tied elements the truth names the first, as jax does. A kernel may name any, as for argmax."""
    rows = track(np.moveaxis(x, axis, -1))
    last = rows.shape[-1] - 1
    values, indices = np.sort(rows), last - np.argsort(rows[..., ::-1])
    return [np.moveaxis(each[..., ::-1][..., :k], -1, axis) for each in (values, indices)]
