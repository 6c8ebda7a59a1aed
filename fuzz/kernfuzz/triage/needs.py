"""What a failure needs, as data: enough to say whether another case could be the same fault."""

from typing import Any

import attrs

from kernfuzz.declare.inputs import Indices, json_text
from kernfuzz.declare.sizes import Dim, position_of, shape_of
from kernfuzz.generate.layouts import DENSE
from kernfuzz.generate.recipe import Case, Recipe
from kernfuzz.generate.space import Space
from kernfuzz.shrink.resize import resized

# A passing size is looked for this far below a failing one, before the dim's lower bound is taken.
NEARBY = 4
# The aspects that only expanding a recipe can show.
BY_VALUE = ("values", "scale", "duplicates")
FIRST_CALL = "to be the first call"


@attrs.frozen
class SizeRule:
    """The sizes that fail: from `least` to `most`, and perhaps only with, or without, some remainder."""

    least: int
    most: int | None = None
    modulus: int = 1
    remainder: int | None = 0  # None: any but zero

    def __contains__(self, size: int) -> bool:
        left = size % self.modulus
        in_range = self.least <= size <= (size if self.most is None else self.most)
        return in_range and (left != 0 if self.remainder is None else left == self.remainder)

    @property
    def is_threshold(self) -> bool:
        return self.most is None and self.modulus == 1

    def describe(self, name: str) -> str:
        if self.most is not None:
            return (
                f"{name} = {self.least}"
                if self.most == self.least
                else f"{name} from {self.least} to {self.most}"
            )
        if self.modulus == 1:
            return f"{name} at least {self.least}"
        relation = {None: "not ", 0: "", 1: "just past "}.get(self.remainder, f"{self.remainder} past ")
        first = 0 if self.remainder is None else self.remainder or 1  # the first that goes without saying
        start = f" (from {self.least})" if self.least > self.modulus + first else ""
        return f"{name} {relation}a multiple of {self.modulus}{start}"


@attrs.frozen
class Need:
    aspect: str  # size, dtype, option, layout, scale, values, special, duplicates or history
    name: str  # the dim or the input
    text: str
    sizes: SizeRule | None = None
    failing: list[Any] = attrs.field(factory=list)  # the dtypes, option values or scale that fail

    @property
    def visible_in_recipe(self) -> bool:
        return self.aspect in ("size", "dtype", "option", "layout", "special")

    def met_by(self, recipe: Recipe) -> bool:
        """False only where the recipe plainly lacks it."""
        if self.sizes is not None:
            return recipe.dims.get(self.name, 0) in self.sizes
        if self.aspect == "dtype":
            return recipe.dtype in self.failing
        if self.aspect == "option":
            return json_text(recipe.options.get(self.name)) in map(json_text, self.failing)
        if self.aspect == "layout":
            return self.name in recipe.arrays and recipe.arrays[self.name].layout != DENSE
        if self.aspect == "special":
            return self.name in recipe.arrays and recipe.arrays[self.name].special != "none"
        return True

    def removed_from(self, case: Case, space: Space) -> Case | None:
        """The case without this need, and otherwise as like it as can be."""
        recipe = case.recipe
        if self.sizes is not None and self.name in space.dims:
            dim = space.dims[self.name]
            here, edge = position_of(dim, recipe.dims[self.name]), position_of(dim, self.sizes.least - 1)
            whole = position_of(dim, recipe.dims[self.name] // self.sizes.modulus * self.sizes.modulus)
            positions = [
                *range(here - 1, max(here - NEARBY, -1), -1),
                whole,
                edge,
                min(here + 1, len(dim.sizes) - 1),
            ]
            size = next((dim.sizes[p] for p in positions if dim.sizes[p] not in self.sizes), None)
            return None if size is None else resized(case, space, self.name, size)
        if self.aspect == "dtype":
            return next((case.with_recipe(dtype=d) for d in space.dtypes if d not in self.failing), None)
        if self.aspect == "option":
            options = (recipe.options | {self.name: value} for value in space.choices.get(self.name, ()))
            cases = (case.with_recipe(options=changed) for changed in options)
            return next((other for other in cases if not self.met_by(other.recipe)), None)
        if self.name not in space.slots:
            return None
        if self.aspect == "layout":
            return case.with_array(self.name, layout=space.slots[self.name].layouts[0])
        if self.aspect == "special":
            return case.with_array(self.name, special="none")
        if self.aspect == "duplicates":
            return without_duplicates(case, space, self.name)
        return with_plain_values(case, space, self.name)


def with_plain_values(case: Case, space: Space, name: str) -> Case:
    return case.with_array(name, pattern=space.slots[name].plain_pattern, scale=0)


def without_duplicates(case: Case, space: Space, name: str) -> Case | None:
    """With distinct indices, and a table made as long as that takes."""
    spec = space.slots[name].indexing
    if not isinstance(spec, Indices) or spec.unique:
        return None
    count = (shape_of(spec.shape, case.recipe.dims) or (1,))[-1]
    if isinstance(spec.below, Dim) and case.recipe.dims[spec.below.name] < count:
        dim = space.dims[spec.below.name]
        case = resized(
            case, space, dim.name, dim.sizes[min(position_of(dim, count - 1) + 1, len(dim.sizes) - 1)]
        )
    return case.with_array(name, pattern="identity").with_array(name, layout=space.slots[name].layouts[0])


@attrs.frozen
class Trigger:
    """One way to set a fault off: the needs of one shrunk case."""

    needs: list[Need]
    needless: list[str]
    outputs: list[str]  # those that were wrong while the needs were probed
    elements: int = 0  # the product of the shrunk case's dims
    precision: str = ""  # the looser precision under which it passes

    def met_by(self, recipe: Recipe) -> bool:
        return all(need.met_by(recipe) for need in self.needs)

    def admitting(self, recipe: Recipe) -> "Trigger":
        """With the dtype and options of a case that shrank to this one, which only its small sizes need."""
        own = {("dtype", ""): recipe.dtype} | {("option", name): v for name, v in recipe.options.items()}
        needs = [
            attrs.evolve(need, failing=[*need.failing, own[need.aspect, need.name]])
            if (need.aspect, need.name) in own and not need.met_by(recipe)
            else need
            for need in self.needs
        ]
        return attrs.evolve(self, needs=needs)

    def of(self, *aspects: str) -> list[Need]:
        return [need for need in self.needs if need.aspect in aspects]
