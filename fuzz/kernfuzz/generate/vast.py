"""Cases in which 32-bit offsets overflow: which arrays can be vast, and at what sizes that is a fault."""

import bisect
import math

import attrs

from kernfuzz.data.recipe import VAST, Recipe
from kernfuzz.declare.sizes import shape_of
from kernfuzz.generate.sizes import Chooser, fit
from kernfuzz.generate.space import Slot, Space
from kernfuzz.patterns.layouts import OFFSET_LIMIT, VAST_ROWS, WIDEST_TILE

# The rows make a case heavy already, so its other dims stay small.
WEIGHT, MOST_WEIGHT = 2**14, 2**21


def _declared_shape(space: Space, slot: Slot) -> tuple[int, ...]:
    return shape_of(slot.shape or (), {name: dim.hi for name, dim in space.dims.items()})


def declared_elements(space: Space, name: str) -> int:
    """Of an array at every dim's upper bound. `max_elements` caps what is run, and not what is claimed."""
    return math.prod(_declared_shape(space, space.slots[name]))


def _telling_rows(space: Space, name: str) -> int:
    """From so many rows on, an offset wraps only if it would in a dense array of the declared sizes too.

    A correct kernel may add a 32-bit offset within its tile to a 64-bit one of the tile. That wraps only
    where a few rows lie further apart than any declared row is long.
    """
    row = max(math.prod(_declared_shape(space, space.slots[name])[1:]), 1)
    return max(min(-(-OFFSET_LIMIT // row), WIDEST_TILE) + 1, VAST_ROWS.start)


def _rows(slot: Slot, dims: dict[str, int]) -> int:
    return next(iter(shape_of(slot.shape or (), dims)), 0)


def is_telling(space: Space, name: str, dims: dict[str, int]) -> bool:
    """Whether a wrap in this vast array is one that the declared sizes reach. 2^31 elements still fit."""
    enough = _rows(space.slots[name], dims) >= _telling_rows(space, name)
    return enough and declared_elements(space, name) > OFFSET_LIMIT


def row_dims(space: Space, name: str, dims: dict[str, int]) -> list[str]:
    """The dims on which the length of an array's first axis depends."""
    slot, ranks = space.slots[name], [shape.rank.name for shape in space.shapes]
    return [
        key
        for key, dim in space.dims.items()
        if key not in ranks and _rows(slot, dims | {key: dim.lo}) != _rows(slot, dims | {key: dim.hi})
    ]


def _with_rows(space: Space, name: str, dims: dict[str, int], rows: int) -> dict[str, int]:
    """With the first axis about that long, or as long as it can be."""
    slot = space.slots[name]
    keys = row_dims(space, name, dims)
    dims = dims | {key: max(space.dims[key].lo, min(dims[key], 1)) for key in keys}
    for key in keys:
        sizes = space.dims[key].sizes
        place = bisect.bisect_left(sizes, rows, key=lambda size: _rows(slot, dims | {key: size}))
        dims = dims | {key: sizes[min(place, len(sizes) - 1)]}
    return dims


def draw_vast(choose: Chooser, space: Space, recipe: Recipe, name: str) -> Recipe | None:
    """The recipe with one array vast and the others dense, if sizes for that can be found."""
    if space.slots[name].shape is None or len(_declared_shape(space, space.slots[name])) < 2:
        return None
    least = _telling_rows(space, name)
    most = min(2 * least, VAST_ROWS[-1])
    filled = {key: size or space.dims[key].sizes[:2][-1] for key, size in recipe.dims.items()}
    for rows in (least + choose(most - least + 1), least, VAST_ROWS.start):
        dims = _with_rows(space, name, filled, rows)
        kept = {key: dims[key] for key in row_dims(space, name, dims)}
        weight = max(WEIGHT, 4 * space.weight(space.smallest | kept))
        ranks = [shape.rank.name for shape in space.shapes]
        if fit(choose, space, dims, min(weight, MOST_WEIGHT), [*kept, *ranks]) and space.slots[
            name
        ].can_be_vast(dims):
            arrays = {
                key: attrs.evolve(array, layout=VAST if key == name else space.slots[key].layouts[0])
                for key, array in recipe.arrays.items()
            }
            return attrs.evolve(recipe, dims=dims, arrays=arrays, reuse=False)
    return None
