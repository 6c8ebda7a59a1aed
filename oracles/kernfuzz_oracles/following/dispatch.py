"""numpy's protocols beyond a bare ufunc call: options, ufunc methods, and functions."""

from __future__ import annotations

import dis
import inspect
from typing import Any

import numpy as np

from ..budget import moves, sums
from ..budget.arithmetic import negative
from ..budget.ball import Ball, is_exact, widen
from ..budget.rules import current
from . import indexing, reductions
from .operands import cells_in, has_cell, lift_float, nominal, settle
from .refusal import doubt, truth_frame, unfollowable
from .tracked import FUNCTIONS, Tracked, call, follows, store, track

_BINARY_OPERATOR = dis.opmap["BINARY_OP"]


def _is_augmented_assignment() -> bool:
    frame = truth_frame()
    return frame is not None and frame.f_code.co_code[frame.f_lasti] == _BINARY_OPERATOR


@follows("__call__")
def _call(ufunc: np.ufunc, *operands: Any, out: Any = None, where: Any = True, **options: Any) -> Any:
    dtype = options.pop("dtype", None)
    for ignored in ("casting", "order", "subok"):
        options.pop(ignored, None)
    if ufunc in FUNCTIONS:
        result = FUNCTIONS[ufunc](*operands, **options)
    else:
        result = call(ufunc, *operands) if has_cell(operands) else ufunc(*operands)
    if dtype is not None:
        result = result.astype(dtype)
    target = None if out is None else out[0]
    plain = isinstance(target, np.ndarray) and isinstance(result, Tracked)
    if plain and target is operands[0] and target.base is None and _is_augmented_assignment():
        # `plain += tracked` rebinds the name to what is returned. Other names get the values at least.
        target[...] = nominal(result)
        return result if result.dtype == target.dtype else result.astype(target.dtype)
    return store(result, out, where)


@follows("reduce")
def _reduce(ufunc: np.ufunc, array: Any, axis: Any = 0, **options: Any) -> Any:
    return reductions.reduce(ufunc, array, axis, **options)


@follows("accumulate")
def _accumulate(ufunc: np.ufunc, array: Any, axis: int = 0, dtype: Any = None, out: Any = None) -> Any:
    return store(reductions.accumulate(ufunc, array, axis), out)


@follows("outer")
def _outer(ufunc: np.ufunc, first: Any, second: Any, **options: Any) -> Any:
    return ufunc(track(first)[(...,) + (None,) * np.ndim(second)], second, **options)


@follows("reduceat")
def _reduceat(
    ufunc: np.ufunc, array: Any, indices: Any, axis: int = 0, dtype: Any = None, out: Any = None
) -> Any:
    rows = np.moveaxis(array, axis, 0)
    starts = [int(start) for start in settle(indices)]
    for start in starts:
        if not 0 <= start < len(rows):
            raise IndexError(f"index {start} out-of-bounds in {ufunc.__name__}.reduceat [0, {len(rows)})")
    parts = [
        ufunc.reduce(rows[start : max(end, start + 1)], axis=0)
        for start, end in zip(starts, [*starts[1:], len(rows)], strict=False)
    ]
    return store(np.moveaxis(np.stack(parts) if parts else rows[:0].copy(), 0, axis), out)


@follows("at")
def _at(ufunc: np.ufunc, array: Any, index: Any, *operands: Any) -> None:
    if not isinstance(array, Tracked):
        if array.dtype.kind == "f" and any(not cell.read().constant for cell in cells_in(operands)):
            raise unfollowable(
                f"np.{ufunc.__name__}.at into a plain array", "Make that array with np.zeros or np.array."
            )
        ufunc.at(array, settle(index), *settle(operands))
        return
    positions = np.asarray(current().positions(array.shape)[nominal(index)])
    if ufunc in (np.add, np.subtract) and array.dtype.kind == "f":
        updates = lift_float(operands[0])
        updates = updates if ufunc is np.add else negative(updates)
        updates = moves.move(updates, lambda values: np.broadcast_to(values, positions.shape))
        array.replace(sums.scatter_total(array.read(), positions, updates))
        if (strays := indexing.strays(index, updates, array.shape)) is not None:
            array.replace(widen(array.read(), strays))
            return
    else:
        _apply_in_rounds(ufunc, array, positions, operands)
    if has_cell(index):
        indexing.lose(array, np.True_)
        if current().tape is not None:
            doubt()


def _apply_in_rounds(
    ufunc: np.ufunc, array: Tracked, positions: np.ndarray, operands: tuple[Any, ...]
) -> None:
    """ufunc.at, where each round applies every slot's next update."""
    flat = positions.reshape(-1)
    updates = [np.broadcast_to(track(operand), positions.shape).reshape(-1) for operand in operands]
    order = np.argsort(flat, kind="stable")
    rank = np.arange(flat.size) - np.searchsorted(flat[order], flat[order])
    by_rank = np.argsort(rank, kind="stable")
    for chosen in np.split(order[by_rank], np.flatnonzero(np.diff(rank[by_rank])) + 1):
        slots = np.unravel_index(flat[chosen], array.shape)
        array[slots] = ufunc(array[slots], *(update[chosen] for update in updates))


@follows("function")
def _function(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    handler = FUNCTIONS.get(function)
    if handler is None:
        return _unknown(function, arguments, options)
    try:
        return handler(*arguments, **options)
    except TypeError:
        try:
            inspect.signature(handler).bind(*arguments, **options)
        except TypeError as error:
            raise unfollowable(f"this form of {_name(function)} ({error})") from None
        raise


def _name(function: Any) -> str:
    return f"{function.__module__.replace('numpy', 'np', 1)}.{function.__name__}"


# These only look at their arguments, or select from them, so exact arguments give an exact result.
_INSPECTIONS = (np.allclose, np.array_equal, np.array_equiv, np.isin, np.lexsort)
_SELECTIONS = (np.unique, np.unique_counts, np.unique_inverse, np.unique_values)


def _unknown(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    balls = [cell.read() for cell in cells_in([arguments, list(options.values())])]
    computed = [ball for ball in balls if ball.value.dtype.kind == "f" and not ball.constant]
    selects = function in _SELECTIONS and all(is_exact(ball) and ball.node is None for ball in computed)
    if computed and not selects and function not in _INSPECTIONS:
        raise unfollowable(_name(function))
    result = function(*settle(arguments), **{name: settle(value) for name, value in options.items()})
    if not (computed and selects):
        return result
    if not isinstance(result, tuple):
        return Tracked(Ball(result))
    parts = (Tracked(Ball(result[0])), *result[1:])
    return parts if type(result) is tuple else type(result)(*parts)
