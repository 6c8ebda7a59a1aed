"""Atheris's inputs: recipes as JSON, and the mutator over their fields."""

import json
from collections.abc import Sequence

import attrs
import cattrs

from kernfuzz.data.recipe import Recipe
from kernfuzz.declare.sizes import position_of
from kernfuzz.generate.draw import mutate
from kernfuzz.generate.sizes import Chooser, fit
from kernfuzz.generate.space import Space

_CONVERTER = cattrs.Converter()
# A branch may need a large case, but coverage must not drift to the slowest ones.
MAX_WEIGHT = 2**19


def encode(recipe: Recipe) -> str:
    return json.dumps(_CONVERTER.unstructure(recipe), separators=(",", ":"))


def admits(space: Space, recipe: Recipe) -> bool:
    """Whether a recipe that was stored is one that could be drawn today."""
    if recipe.arrays.keys() != space.slots.keys() or space.objection(recipe):
        return False
    return space.excess(recipe.dims, space.max_elements + space.max_product) <= 1 and all(
        array.seed >= 0 and array.pattern in (space.slots[name].patterns or ("",))
        for name, array in recipe.arrays.items()
    )


def decode(space: Space, text: str | bytes) -> Recipe | None:
    try:
        recipe = _CONVERTER.structure(json.loads(text), Recipe)
    except (ValueError, TypeError, cattrs.BaseValidationError):
        return None
    return recipe if admits(space, recipe) else None


def mutant(choose: Chooser, space: Space, parent: Recipe, numbers: Sequence[int]) -> Recipe:
    """Redraw a few fields; or build one size from the numbers in the code, as dispatch conditions are."""
    names = list(space.active(parent.dims))
    if not (names and numbers and choose(3) == 0):
        return mutate(choose, space, parent)
    dim = space.dims[names[choose(len(names))]]
    first, second = numbers[choose(len(numbers))], numbers[choose(len(numbers))]
    multiple = first * (1 + choose(4))
    size = (first, first, first + 1, first - 1, multiple, multiple + second)[choose(6)]
    dims = parent.dims | {dim.name: dim.sizes[position_of(dim, size)]}
    return attrs.evolve(parent, dims=dims) if fit(choose, space, dims, MAX_WEIGHT) else parent
