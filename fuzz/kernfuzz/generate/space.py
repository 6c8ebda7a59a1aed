"""The recipes that a target admits, as plain data that processes without the user's code can draw from."""

import math
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from kernfuzz.data.recipe import VAST, Recipe, json_text
from kernfuzz.declare.inputs import Indices, Offsets
from kernfuzz.declare.sizes import Axis, Dim, Shape, shape_of, size_of
from kernfuzz.patterns.layouts import VAST_ROWS

# The product of the dims bounds the work or the output, so it may be this much above the largest input.
PRODUCT_PER_ELEMENT = 16


@attrs.frozen
class Slot:
    """What may vary about one array. One that is derived, or only written, has layouts and no patterns."""

    shape: tuple[Axis, ...] | None  # None where only running the user's code would tell
    layouts: tuple[str, ...]
    patterns: dict[str, int] = attrs.field(factory=dict)  # simplest first, with weights
    dtype: str | None = None
    scalable: bool = False
    specials: tuple[str, ...] = ("none",)
    indexing: Indices | Offsets | None = None

    @property
    def plain_pattern(self) -> str:
        """What an ordinary test would use."""
        return next(
            (name for name in ("normal", "random", "unique", *self.patterns) if name in self.patterns), ""
        )

    def can_be_vast(self, dims: Mapping[str, int]) -> bool:
        """Whether it may have any stride along its first axis, and has the rows for that layout."""
        shape = shape_of(self.shape or (), dims)
        strided = "stepped_rows" in self.layouts or ("sliced" in self.layouts and len(shape) == 2)
        return strided and len(shape) > 1 and shape[0] in VAST_ROWS and 0 not in shape


@attrs.frozen
class Space:
    dtypes: tuple[str, ...]
    dims: dict[str, Dim]  # a Shape appears as its rank and its axes
    shapes: tuple[Shape, ...]
    choices: dict[str, tuple[Any, ...]]
    seeds: dict[str, int]
    slots: dict[str, Slot]
    max_elements: int
    max_product: int
    smallest: dict[str, int]

    def active(self, dims: Mapping[str, int]) -> dict[str, int]:
        """The dims without the axes that a shape's rank leaves out."""
        if not self.shapes:
            return dict(dims)
        unused = {axis.name for shape in self.shapes for axis in shape.axes[dims[shape.rank.name] :]}
        return {name: size for name, size in dims.items() if name not in unused}

    def elements(self, dims: Mapping[str, int]) -> int:
        """Of the largest input, with an empty axis counted as one."""
        shapes = (shape_of(slot.shape, dims) for slot in self.slots.values() if slot.shape is not None)
        return max((math.prod([size or 1 for size in shape]) for shape in shapes), default=1)

    def product(self, dims: Mapping[str, int]) -> int:
        ranks = [shape.rank.name for shape in self.shapes]
        return math.prod([size or 1 for name, size in self.active(dims).items() if name not in ranks])

    def weight(self, dims: Mapping[str, int]) -> int:
        """One number for how large a case is."""
        return max(self.elements(dims), self.product(dims) // PRODUCT_PER_ELEMENT)

    def excess(self, dims: Mapping[str, int], weight: int) -> float:
        """By what factor the dims are above `weight` or the target's caps."""
        return max(
            self.elements(dims) / min(weight, self.max_elements),
            self.product(dims) / min(weight * PRODUCT_PER_ELEMENT, self.max_product),
        )

    def possible(self, dims: Mapping[str, int]) -> bool:
        """Whether every array can exist at these sizes."""
        for slot in self.slots.values():
            shape = shape_of(slot.shape or (), dims)
            if min(shape, default=0) < 0 or (slot.indexing and not _indexable(slot.indexing, shape, dims)):
                return False
        return True

    def objection(self, recipe: Recipe) -> str | None:
        """Why the target does not take a recipe, or None if it does."""
        if recipe.dtype not in self.dtypes:
            return f"{recipe.dtype} is not among its dtypes"
        if recipe.dims.keys() != self.dims.keys() or recipe.options.keys() != {*self.choices, *self.seeds}:
            return "its dims or options are others"
        for name, size in self.active(recipe.dims).items():
            if size not in self.dims[name].sizes:
                return f"{name} = {size} is outside {self.dims[name]}"
        if not self.possible(recipe.dims):
            return "its sizes do not fit together"
        for name, values in self.choices.items():
            if json_text(recipe.options[name]) not in map(json_text, values):
                return f"{name} = {recipe.options[name]!r} is not among its choices"
        for name, array in recipe.arrays.items():
            slot = self.slots.get(name)
            if (
                slot
                and array.layout not in slot.layouts
                and not (array.layout == VAST and slot.can_be_vast(recipe.dims))
            ):
                return f"it does not take {name} in the layout {array.layout}"
            if slot and array.special not in slot.specials:
                return f"it does not take non-finite values or sentinels in {name}"
        return None


def _indexable(spec: Indices | Offsets, shape: tuple[int, ...], dims: Mapping[str, int]) -> bool:
    most = np.iinfo(spec.dtype).max
    if isinstance(spec, Offsets):
        segments, total = size_of(spec.segments, dims), size_of(spec.total, dims)
        return segments >= 0 and segments * spec.min_length <= total <= most and (segments > 0 or total == 0)
    below = size_of(spec.below, dims)
    if not 0 <= below <= most + 1:
        return False
    return 0 in shape or below >= (shape[-1] if spec.unique and shape else 1)
