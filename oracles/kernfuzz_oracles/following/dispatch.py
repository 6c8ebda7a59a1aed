"""numpy's protocols beyond a bare ufunc call: options, ufunc methods, and functions."""

from __future__ import annotations

import dis
import inspect
from typing import Any

import numpy as np

from ..graph.ball import is_exact
from ..graph.node import current
from ..primitives import moves, sums
from ..primitives.arithmetic import negative
from ..primitives.leaves import fixed, widened
from ..readings.bound import ball_of
from . import indexing, reductions
from .operands import cells_in, has_cell, lift_float, nominal, settle, unsure
from .refusal import truth_frame, unfollowable
from .tracked import FUNCTIONS, Tracked, call, follows, is_complex, store, track

_BINARY_OPERATOR = dis.opmap["BINARY_OP"]


def _is_augmented_assignment() -> bool:
    frame = truth_frame()
    return frame is not None and frame.f_code.co_code[frame.f_lasti] == _BINARY_OPERATOR


@follows("__call__")
def _call(ufunc: np.ufunc, *operands: Any, out: Any = None, where: Any = True, **options: Any) -> Any:
    dtype = options.pop("dtype", None)
    for ignored in ("casting", "order", "subok"):
        options.pop(ignored, None)
    if is_complex(operands):
        result = FUNCTIONS["complex"](ufunc, *operands)
    elif ufunc in FUNCTIONS:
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
    positions, strays = np.asarray(moves.positions_in(array.shape)[nominal(index)]), None
    if ufunc in (np.add, np.subtract) and array.dtype.kind == "f":
        updates = lift_float(operands[0])
        updates = updates if ufunc is np.add else negative(updates)
        updates = moves.broadcast(updates, positions.shape)
        array.replace(sums.scatter_total(array.read(), positions, updates))
        strays = indexing.strays(index, updates, array.shape)
    else:
        _apply_in_rounds(ufunc, array, positions, operands)
    if strays is not None:
        array.replace(widened(array.read(), strays))
    elif any(unsure(cell).any() for cell in cells_in(index)):
        indexing.lose(array, np.True_)
    current().gradient_doubt |= has_cell(index)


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
    if is_complex(arguments):
        return FUNCTIONS["complex function"](function, arguments, options)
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
    nodes = [cell.read() for cell in cells_in([arguments, list(options.values())])]
    computed = [node for node in nodes if node.value.dtype.kind == "f" and not node.constant]
    selects = function in _SELECTIONS and all(
        is_exact(ball_of(node)) and not node.active for node in computed
    )
    if computed and not selects and function not in _INSPECTIONS:
        raise unfollowable(_name(function))
    result = function(*settle(arguments), **{name: settle(value) for name, value in options.items()})
    if not (computed and selects):
        return result
    if not isinstance(result, tuple):
        return Tracked(fixed(result, None))
    parts = (Tracked(fixed(result[0], None)), *result[1:])
    return parts if type(result) is tuple else type(result)(*parts)
