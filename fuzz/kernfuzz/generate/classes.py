"""The classes of size, value, index and layout that a target has met, alone and in pairs."""

import itertools

from kernfuzz.data.recipe import Recipe
from kernfuzz.declare.sizes import Dim, position_of
from kernfuzz.generate.sizes import is_prime
from kernfuzz.generate.space import Space
from kernfuzz.patterns.layouts import LAYOUTS

# Multiples of this count as whole tiles: the widest that every common tile size shares.
TILE = 16


def _size_class(dim: Dim, size: int) -> str:
    if size <= 1 or size in (dim.lo, dim.hi):
        return str(size) if size <= 1 else "lower bound" if size == dim.lo else "upper bound"
    for shift, side in ((0, ""), (1, "below "), (-1, "above ")):
        if size + shift >= TILE and (size + shift).bit_count() == 1:
            return f"{side}a power of two"
        if size + shift >= TILE and (size + shift) % TILE == 0:
            return f"{side}a tile multiple"
    return "prime" if is_prime(size) else "other"


def _scale_class(scale: int) -> str:
    return "unit" if scale == 0 else "moderate" if abs(scale) <= 8 else "huge" if scale > 0 else "tiny"


def classes_of(space: Space, recipe: Recipe) -> list[str]:
    """Each as `what: class`, in a fixed order."""
    met = [f"dtype: {recipe.dtype}"]
    met += [
        f"size {name}: {_size_class(space.dims[name], n)}" for name, n in space.active(recipe.dims).items()
    ]
    met += [f"option {name}: {recipe.options[name]}" for name in space.choices]
    for name, slot in space.slots.items():
        array = recipe.arrays[name]
        met.append(f"layout {name}: {array.layout}")
        if slot.patterns:
            met.append(f"{'indices' if slot.indexing else 'values'} {name}: {array.pattern}")
        if slot.scalable:
            met.append(f"scale {name}: {_scale_class(array.scale)}")
    return met


def all_classes(space: Space) -> set[str]:
    known = {f"dtype: {dtype}" for dtype in space.dtypes}
    for name, dim in space.dims.items():
        powers = (2**exponent + shift for exponent in range(dim.hi.bit_length() + 1) for shift in (-1, 0, 1))
        sizes = [*dim.sizes[: 4 * TILE], dim.hi, *(dim.sizes[position_of(dim, size)] for size in powers)]
        known |= {f"size {name}: {_size_class(dim, size)}" for size in sizes}
    known |= {f"option {name}: {value}" for name, values in space.choices.items() for value in values}
    for name, slot in space.slots.items():
        rank = 2 if slot.shape is None else sum(len(getattr(axis, "axes", [axis])) for axis in slot.shape)
        known |= {f"layout {name}: {layout}" for layout in slot.layouts if LAYOUTS[layout][1] <= rank}
        known |= {f"{'indices' if slot.indexing else 'values'} {name}: {key}" for key in slot.patterns}
        if slot.scalable:
            known |= {f"scale {name}: {_scale_class(scale)}" for scale in (0, 1, 99, -99)}
    return known


class Coverage:
    def __init__(self, space: Space) -> None:
        self._space = space
        self.met: set[str] = set()
        self.pairs: set[tuple[str, str]] = set()

    def add(self, recipe: Recipe) -> None:
        classes = classes_of(self._space, recipe)
        self.met.update(classes)
        self.pairs.update(itertools.combinations(classes, 2))

    def missed(self) -> set[str]:
        return all_classes(self._space) - self.met

    def possible_pairs(self) -> int:
        """Pairs of classes of different things. Some may not be able to meet."""
        things = [name.partition(": ")[0] for name in self.met | self.missed()]
        return sum(first != second for first, second in itertools.combinations(things, 2))
