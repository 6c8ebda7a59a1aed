"""Changing a case's sizes while keeping as much of its literal arrays as fits."""

import attrs
import numpy as np

from kernfuzz.data.recipe import Case
from kernfuzz.declare.inputs import Indices, Offsets
from kernfuzz.declare.sizes import Dim, Shape, shape_of, size_of
from kernfuzz.generate.space import Slot, Space


def axis_dims(slot: Slot, dims: dict[str, int]) -> list[str | None]:
    """For each axis of an array, the dim that it is; None for a constant or arithmetic."""
    names: list[str | None] = []
    for axis in slot.shape or ():
        if isinstance(axis, Shape):
            names += [dim.name for dim in axis.axes[: dims[axis.rank.name]]]
        else:
            names.append(axis.name if isinstance(axis, Dim) else None)
    return names


def _cut(
    array: np.ndarray, slot: Slot, old: dict[str, int], new: dict[str, int], name: str, kept: np.ndarray
) -> np.ndarray | None:
    shape = shape_of(slot.shape or (), new)
    if isinstance(slot.indexing, Offsets):
        return array if array.shape == shape and array[-1] == size_of(slot.indexing.total, new) else None
    if array.ndim != len(shape) or array.size == 0:
        return None
    for axis, (dim, size) in enumerate(zip(axis_dims(slot, new), shape, strict=True)):
        array = array.take(kept if dim == name else np.arange(size), axis, mode="wrap")
    if isinstance(slot.indexing, Indices):
        below, indices = size_of(slot.indexing.below, new), array.astype(np.int64)
        if isinstance(slot.indexing.below, Dim) and slot.indexing.below.name == name and below < old[name]:
            indices = np.searchsorted(kept, indices)  # follow the rows that stay
        if below < size_of(slot.indexing.below, old):
            array = np.where(array == slot.indexing.sentinel, array, indices % max(below, 1)).astype(
                array.dtype
            )
    return array


def keeping(case: Case, space: Space, name: str, kept: np.ndarray) -> Case:
    """The case with only these positions along one dim. A literal that cannot follow is dropped."""
    old = case.recipe.dims
    new = old | {name: len(kept)}
    if not space.possible(new):
        return case.with_recipe(dims=new)
    literals = {}
    for key, array in case.literals.items():
        slot = space.slots.get(key)
        if slot is not None and slot.shape is not None:
            if (cut := _cut(array, slot, old, new, name, kept)) is not None:
                literals[key] = cut
        elif slot is None and array.size:  # an upstream gradient: its axes are known only by their lengths
            for axis in [axis for axis, size in enumerate(array.shape) if size == old[name]][-1:]:
                array = array.take(kept, axis, mode="wrap")
            literals[key] = array
    return attrs.evolve(case.with_recipe(dims=new), literals=literals)


def resized(case: Case, space: Space, name: str, size: int) -> Case:
    if not case.literals:
        return case.with_recipe(dims=case.recipe.dims | {name: size})
    return keeping(case, space, name, np.arange(size))
