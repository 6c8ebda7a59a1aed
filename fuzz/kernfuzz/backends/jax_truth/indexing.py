"""Reading and writing at positions that are data.

An index may be uncertain, as a tied argmax is. The truth's is used, and what it could reach is not judged.
"""

import functools
import math
import operator
from typing import Any

import attrs
import numpy as np
from jax import lax

from kernfuzz.backends.jax_truth.elementwise import detached
from kernfuzz.backends.jax_truth.table import maps
from kernfuzz_oracles import any_winner
from kernfuzz_oracles.following.indexing import gathered, lose
from kernfuzz_oracles.following.operands import lift, nominal, unsure
from kernfuzz_oracles.following.tracked import Tracked, track, wrap
from kernfuzz_oracles.primitives.leaves import unjudged, with_lost_gradient


@attrs.frozen(eq=False)
class _Windows:
    """For each element of a gather's result, or of a scatter's updates. All broadcast to its shape."""

    # Its position along each axis of the operand, with the window moved inside if it was not.
    coordinates: list[np.ndarray]
    inside: np.ndarray
    # By axis of the operand: whether a kernel may take another index there.
    uncertain: dict[int, np.ndarray]


def _windows(
    shape: tuple[int, ...],
    indices: Any,
    sizes: Any,
    window_axes: Any,
    dropped: Any,
    indexed: Any,
    batched: dict[int, int],
) -> _Windows:
    """A window of `sizes` in an operand of `shape` starts at each vector along the last axis of `indices`.

    The vectors name the axes `indexed`. The window's axes, but for `dropped` and `batched`, lie at
    `window_axes` of the result. `batched` pairs axes of the operand with those of `indices`.
    """
    rank = indices.ndim - 1 + len(window_axes)
    others = [axis for axis in range(rank) if axis not in window_axes]

    def along(axis: int, size: int) -> np.ndarray:
        return np.arange(size).reshape([size if other == axis else 1 for other in range(rank)])

    def component(array: np.ndarray, which: int) -> np.ndarray:
        return np.expand_dims(array[..., which], tuple(window_axes))

    kept = [axis for axis in range(len(shape)) if axis not in dropped and axis not in batched]
    offsets = {axis: along(place, sizes[axis]) for axis, place in zip(kept, window_axes, strict=True)}
    offsets |= {axis: along(others[place], shape[axis]) for axis, place in batched.items()}
    coordinates = [offsets.get(axis, np.zeros((1,) * rank, int)) for axis in range(len(shape))]
    inside, uncertain = np.ones(np.expand_dims(nominal(indices).any(-1), tuple(window_axes)).shape, bool), {}
    flags = unsure(indices) if isinstance(indices, Tracked) else None
    for which, axis in enumerate(indexed):
        start = component(nominal(indices), which).astype(np.int64)
        moved = np.clip(start, 0, shape[axis] - sizes[axis])
        coordinates[axis], inside = coordinates[axis] + moved, inside & (moved == start)
        if flags is not None and flags[..., which].any():
            uncertain[axis] = component(flags, which)
    return _Windows(coordinates, inside, uncertain)


def _positions(windows: _Windows, shape: tuple[int, ...]) -> np.ndarray:
    """Row-major, in the operand."""
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return np.asarray(sum(map(np.multiply, windows.coordinates, steps), np.zeros(windows.inside.shape, int)))


def _anywhere(windows: _Windows) -> Any:
    return functools.reduce(operator.or_, windows.uncertain.values(), np.False_)


@maps("exact", "gather")
def _gather(
    x: Any, indices: Any, *, dimension_numbers: Any, slice_sizes: Any, mode: Any, fill_value: Any, **_: Any
) -> Any:
    d = dimension_numbers
    batched = dict(zip(d.operand_batching_dims, d.start_indices_batching_dims, strict=True))
    windows = _windows(
        x.shape, indices, slice_sizes, d.offset_dims, d.collapsed_slice_dims, d.start_index_map, batched
    )
    positions, elsewhere = _positions(windows, x.shape), _anywhere(windows)
    result = wrap(gathered(lift(x), lambda array: array.reshape(-1)[positions], elsewhere))
    if mode == lax.GatherScatterMode.CLIP or windows.inside.all():
        return result
    if mode == lax.GatherScatterMode.FILL_OR_DROP:
        filled = np.where(windows.inside, result, np.asarray(fill_value, x.dtype))
        return wrap(unjudged(lift(filled), elsewhere))
    # A broken promise to stay in bounds: jax reads the nearest element, and drops its gradient.
    return np.where(windows.inside, result, detached(result))


def _scatter(
    combine: np.ufunc | None,
    x: Any,
    indices: Any,
    updates: Any,
    *,
    dimension_numbers: Any,
    mode: Any,
    **_: Any,
) -> Any:
    d = dimension_numbers
    batched = dict(zip(d.operand_batching_dims, d.scatter_indices_batching_dims, strict=True))
    lengths = (updates.shape[axis] for axis in d.update_window_dims)
    sizes = [
        1 if axis in d.inserted_window_dims or axis in batched else next(lengths) for axis in range(x.ndim)
    ]
    if not (x.size and updates.size):
        return x
    windows = _windows(
        x.shape,
        indices,
        sizes,
        d.update_window_dims,
        d.inserted_window_dims,
        d.scatter_dims_to_operand_dims,
        batched,
    )
    positions = _positions(windows, x.shape)
    updates = Tracked(with_lost_gradient(lift(updates), _anywhere(windows)))
    if mode != lax.GatherScatterMode.CLIP and not windows.inside.all():
        landing = np.broadcast_to(windows.inside, positions.shape)
        positions, updates = positions[landing], updates[landing]
    result, positions, updates = track(x).flatten(), positions.reshape(-1), updates.reshape(-1)
    if combine is not None:
        combine.at(result, positions, updates)
    elif np.unique(positions).size < positions.size:  # jax does not say which of them stays
        result = any_winner(result, positions, updates, elementwise=True)
    else:
        result[positions] = updates
    result = result.reshape(x.shape).copy()
    if windows.uncertain:
        lose(result, _reachable(windows, x.shape))
    return wrap(result.read())


def _reachable(windows: _Windows, shape: tuple[int, ...]) -> np.ndarray:
    """Where the updates with an uncertain index may land: anywhere along the axes that it names."""
    reached = np.zeros([1 if axis in windows.uncertain else size for axis, size in enumerate(shape)], bool)
    flags, *coordinates = np.broadcast_arrays(_anywhere(windows), *windows.coordinates)
    reached[tuple(0 if axis in windows.uncertain else at[flags] for axis, at in enumerate(coordinates))] = (
        True
    )
    return np.broadcast_to(reached, shape)


for _name, _combine in {
    "scatter": None,
    "scatter-add": np.add,
    "scatter-sub": np.subtract,
    "scatter-mul": np.multiply,
    "scatter-max": np.maximum,
    "scatter-min": np.minimum,
}.items():
    maps("exact" if _combine is None else "arithmetic", _name)(functools.partial(_scatter, _combine))


def _window(shape: tuple[int, ...], starts: Any, sizes: Any) -> tuple[tuple[slice, ...], bool]:
    """The slices of a window that is moved inside the array, and whether its start is uncertain."""
    firsts = [
        min(max(int(nominal(start)), 0), length - size)
        for start, length, size in zip(starts, shape, sizes, strict=True)
    ]
    window = tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))
    return window, any(isinstance(start, Tracked) and unsure(start).any() for start in starts)


@maps("exact", "dynamic_slice")
def _dynamic_slice(x: Any, *starts: Any, slice_sizes: Any, **_: Any) -> Any:
    window, uncertain = _window(x.shape, starts, slice_sizes)
    return wrap(gathered(lift(x), lambda array: array[window], np.True_)) if uncertain else x[window]


@maps("exact", "dynamic_update_slice")
def _dynamic_update_slice(x: Any, update: Any, *starts: Any, **_: Any) -> Any:
    window, uncertain = _window(x.shape, starts, update.shape)
    result = track(x).copy()
    result[window] = update
    if uncertain:
        lose(result, np.True_)
    return wrap(result.read())
