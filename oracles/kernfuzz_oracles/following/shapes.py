"""numpy's functions that move data, and those that ask about an array's shape."""

from __future__ import annotations

import copy
import itertools
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..primitives import moves
from ..primitives.leaves import with_lost_gradient
from . import indexing
from .operands import has_cell, lift, nominal, promoted, settle, unsure
from .refusal import unfollowable
from .tracked import FUNCTIONS, Tracked, follows, store, track, wrap

Handler = Callable[..., Any]

# The first argument's elements rearranged; and split into several arrays.
_REARRANGEMENTS = (
    *(np.squeeze, np.expand_dims),
    *(np.transpose, np.swapaxes, np.moveaxis, np.rollaxis, np.matrix_transpose, np.linalg.matrix_transpose),
    *(np.flip, np.fliplr, np.flipud, np.rot90, np.roll, np.tile, np.repeat, np.resize, np.delete),
    *(
        np.broadcast_to,
        np.diagonal,
        np.linalg.diagonal,
        sliding_window_view,
        np.fft.fftshift,
        np.fft.ifftshift,
    ),
)
_SPLITS = (
    np.split,
    np.array_split,
    np.hsplit,
    np.vsplit,
    np.dsplit,
    *filter(None, [getattr(np, "unstack", None)]),
)
# These put zeros of their own among the elements; and these join a sequence of arrays.
_WITH_ZEROS = (np.tril, np.triu, np.diag, np.diagflat)
_JOINS = (np.concatenate, np.stack, np.hstack, np.vstack, np.dstack, np.column_stack)


MOVES = (*_REARRANGEMENTS, *_SPLITS, *_WITH_ZEROS, *_JOINS)


def _bound(function: Handler, arguments: tuple[Any, ...], options: dict[str, Any]) -> Callable[[Any], Any]:
    arguments, options = settle(arguments), {name: settle(value) for name, value in options.items()}
    return lambda array: function(array, *arguments, **options)


def _rearrange(function: Handler, array: Any, *arguments: Any, **options: Any) -> Any:
    step = _bound(function, arguments, options)
    return array.derive(step) if isinstance(array, Tracked) else step(array)


def _assembled(function: Handler, sources: Any, *arguments: Any, **options: Any) -> Any:
    """`function` takes the list of sources first. It is called again later, so the rest is copied."""
    arguments, options = copy.deepcopy((settle(arguments), {name: settle(options[name]) for name in options}))
    key = (function, pickle.dumps((arguments, options)))
    return wrap(moves.assemble(promoted(sources), lambda parts: function(parts, *arguments, **options), key))


def _split(function: Handler, array: Any, *arguments: Any, **options: Any) -> Any:
    split = _bound(function, arguments, options)
    pieces = split(np.broadcast_to(False, array.shape))
    return type(pieces)(
        array.derive(lambda whole, at=index: split(whole)[at]) for index in range(len(pieces))
    )


def _with_zeros(function: Handler, array: Any, *arguments: Any, **options: Any) -> Any:
    return _assembled(_of_first, [array], function, *arguments, **options)


def _of_first(parts: list[Any], function: Handler, *arguments: Any, **options: Any) -> Any:
    return function(parts[0], *arguments, **options)


def _join(
    function: Handler, arrays: Any, *arguments: Any, out: Any = None, dtype: Any = None, **options: Any
) -> Any:
    result = _assembled(function, arrays, *arguments, **options)
    return store(result if dtype is None else result.astype(dtype), out)


for _handler, _functions in (
    (_rearrange, _REARRANGEMENTS),
    (_split, _SPLITS),
    (_with_zeros, _WITH_ZEROS),
    (_join, _JOINS),
):
    FUNCTIONS.update({function: partial(_handler, function) for function in _functions})


@follows(np.block)
def _block(arrays: Any) -> Any:
    def leaves(nested: Any) -> list[Any]:
        return [leaf for item in nested for leaf in leaves(item)] if isinstance(nested, list) else [nested]

    return _assembled(_blocked, leaves(arrays), _nested(arrays, itertools.repeat(None)))


def _nested(like: Any, supply: Any) -> Any:
    return [_nested(item, supply) for item in like] if isinstance(like, list) else next(supply)


def _blocked(parts: list[Any], like: Any) -> Any:
    return np.block(_nested(like, iter(parts)))


@follows(np.pad)
def _pad(array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Any:
    if mode in ("edge", "reflect", "symmetric", "wrap") and options.get("reflect_type") != "odd":
        return _rearrange(np.pad, array, pad_width, mode, **options)
    if mode not in ("constant", "empty"):
        raise unfollowable(f"np.pad in mode {mode!r}")
    filling = track(options.get("constant_values", 0)).astype(array.dtype)
    return _assembled(_padded, [array, filling], pad_width)


def _padded(parts: list[Any], widths: Any) -> Any:
    return np.pad(parts[0], widths, constant_values=parts[1])


def _gather(array: Any, indices: Any, select: Callable[[Any, Any], Any], spread: Callable[[Any], Any]) -> Any:
    """`spread` lays something of the indices' shape out as the result is."""
    chosen = nominal(indices)
    if not has_cell(indices):
        return array.derive(lambda values: select(values, chosen))
    return wrap(
        indexing.gathered(lift(array), lambda values: select(values, chosen), spread(unsure(indices)))
    )


@follows(np.take)
def _take(a: Any, indices: Any, axis: int | None = None, out: Any = None, mode: Any = "raise") -> Any:
    after = 0 if axis is None else np.ndim(a) - 1 - axis % np.ndim(a)
    select = partial(np.take, axis=axis, mode=mode)
    return store(_gather(a, indices, select, lambda flags: flags[(...,) + (None,) * after]), out)


@follows(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Any:
    return _gather(arr, indices, partial(np.take_along_axis, axis=axis), lambda flags: flags)


def _writable(array: Any, values: Any, step: str) -> bool:
    if not isinstance(array, Tracked) and array.dtype.kind == "f" and not lift(values).constant:
        raise unfollowable(f"{step} into a plain array", "Make that array with np.zeros or np.array.")
    return isinstance(array, Tracked)


@follows(np.put_along_axis)
def _put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    if not _writable(arr, values, "np.put_along_axis"):
        np.put_along_axis(arr, settle(indices), settle(values), axis)
    elif axis is None:
        arr.flat[indices] = values
    else:
        index = list(np.indices(arr.shape, sparse=True))
        index[axis] = nominal(indices)
        rows, node = unsure(indices).any(axis, keepdims=True), lift(values)
        fits = node.value.ndim and rows.shape[:-1] == node.value.shape[:-1]
        arr[tuple(index)] = Tracked(with_lost_gradient(node, rows if fits else rows.any()))
        if rows.any():
            indexing.lose(arr, rows)


@follows(np.put)
def _put(a: Any, ind: Any, v: Any) -> None:
    _writable(a, v, "np.put")
    a.flat[np.ravel(ind)] = np.resize(v, np.size(ind))


@follows(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any) -> None:
    a[np.diag_indices(min(a.shape), a.ndim)] = np.resize(val, min(a.shape))


@follows(np.copyto)
def _copyto(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    store(src, dst, where)


@follows(np.putmask)
def _putmask(a: Any, mask: Any, values: Any) -> None:
    store(np.resize(values, a.shape), a, mask)


@follows(np.insert)
def _insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Any:
    return _assembled(_inserted, [arr, values], obj, axis)


def _inserted(parts: list[Any], obj: Any, axis: int | None) -> Any:
    return np.insert(parts[0], obj, parts[1], axis)


@follows(np.append)
def _append(arr: Any, values: Any, axis: int | None = None) -> Any:
    return np.concatenate([arr, values], axis)


@follows(np.meshgrid)
def _meshgrid(*vectors: Any, **options: Any) -> tuple[Any, ...]:
    blanks = [np.zeros(np.size(vector), bool) for vector in vectors]

    def grid(index: int, vector: Any) -> Any:
        return np.meshgrid(*blanks[:index], vector, *blanks[index + 1 :], **options)[index]

    return tuple(_rearrange(partial(grid, index), vector) for index, vector in enumerate(vectors))


def _each(function: Handler) -> Handler:
    def handler(*arrays: Any) -> Any:
        results = tuple(_rearrange(function, array) for array in arrays)
        return results[0] if len(results) == 1 else results

    return handler


def blank(array: Any) -> Any:
    """A plain array of the same shape and dtype that costs nothing."""
    return np.broadcast_to(np.zeros((), array.dtype), array.shape) if isinstance(array, Tracked) else array


def _of_blanks(function: Handler) -> Handler:
    return lambda *arguments, **options: function(*map(blank, arguments), **options)


def filled(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    value = track(fill_value)
    value = value if dtype is None else track(value.astype(dtype))
    return wrap(moves.move(value.read(), lambda array: np.full(settle(shape), array)))


@follows(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Any:
    like = blank(a)
    return filled(np.shape(like) if shape is None else shape, fill_value, dtype or np.asarray(like).dtype)


def _like(fill_value: int) -> Handler:
    return lambda a, *arguments, **options: _full_like(a, fill_value, *arguments, **options)


FUNCTIONS.update({function: _each(function) for function in (np.atleast_1d, np.atleast_2d, np.atleast_3d)})
FUNCTIONS.update(
    {
        function: _of_blanks(function)
        for function in (
            *(np.shape, np.ndim, np.size, np.result_type, np.can_cast, np.iscomplexobj, np.isrealobj),
            *(np.tril_indices_from, np.triu_indices_from, np.diag_indices_from),
        )
    }
)
FUNCTIONS.update(
    {
        np.reshape: lambda a, shape, order="C", **options: a.reshape(shape, order=order, **options),
        np.ravel: lambda a, order="C": a.reshape(-1, order="F" if order == "F" else "C"),
        np.copy: lambda a, order="K", subok=False: a.copy(),
        np.real: lambda val: val,
        np.imag: lambda val: val.imag,
        np.astype: lambda x, dtype, *, copy=True: x.astype(dtype, copy=copy),
        np.compress: lambda condition, a, axis=None: np.take(a, np.flatnonzero(condition), axis),
        np.extract: lambda condition, arr: np.ravel(arr)[np.ravel(condition) != 0],
        np.broadcast_arrays: lambda *arrays: tuple(
            np.broadcast_to(array, np.broadcast_shapes(*map(np.shape, arrays))) for array in arrays
        ),
        np.zeros_like: _like(0),
        np.empty_like: _like(0),
        np.ones_like: _like(1),
    }
)
