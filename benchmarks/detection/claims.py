"""Holding the needs that a finding prints against the trigger that was planted. No kernel runs here."""

import itertools
import random
from collections.abc import Iterator

from kernfuzz.data.finding import Finding
from kernfuzz.data.needs import Need
from kernfuzz.data.recipe import DENSE, Recipe
from kernfuzz.declare.sizes import shape_of
from kernfuzz.generate.draw import draw_recipe, mutate
from kernfuzz.generate.profile import space_of
from kernfuzz.generate.space import Space
from kernfuzz.patterns.layouts import VAST_ROWS, Placement, placement

from .planting import Kernel

RECIPES = 3000
# Needs that no recipe shows, each with the planted triggers that make it true.
_TRUE_WITH = {
    "values": {"values", "sums"},
    "scale": {"values", "sums"},
    "special": {"values", "options"},  # a sentinel is counted as an option
    "duplicates": {"duplicates", "empty"},  # an empty segment is two equal offsets
    "history": {"order"},
    "stream": set(),
}


class Facts:
    """A recipe's dims, options and dtype as attributes, and its layouts."""

    def __init__(self, space: Space, recipe: Recipe) -> None:
        self._space, self._recipe = space, recipe
        vars(self).update(recipe.dims | recipe.options, dtype=recipe.dtype)

    def shape(self, name: str) -> tuple[int, ...]:
        return shape_of(self._space.slots[name].shape or (), self._recipe.dims)

    def placed(self, name: str) -> Placement:
        return placement(self._recipe.arrays[name].layout, self.shape(name))

    def dense(self, name: str, *order: int, shape: tuple[int, ...] = ()) -> bool:
        """Whether the array has no gaps, with its axes in this order."""
        shape = shape or self.shape(name)
        strides, step = placement(self._recipe.arrays[name].layout, shape).strides, 1
        for axis in reversed(order or range(len(shape))):
            if shape[axis] > 1 and strides[axis] != step:
                return 0 in shape
            step *= shape[axis]
        return True


def _meets(need: Need, recipe: Recipe, space: Space) -> bool:
    """As a reader takes the words: only the layouts that are named, or the same strides by another name."""
    if need.aspect != "layout":
        return need.met_by(recipe)
    shape, own = shape_of(space.slots[need.name].shape or (), recipe.dims), recipe.arrays[need.name].layout

    def steps(layout: str) -> list[int]:
        placed = placement(layout, shape)
        return [placed.offset, *(step for size, step in zip(shape, placed.strides, strict=True) if size > 1)]

    return own in need.failing or (
        bool(shape) and steps(own) != steps(DENSE) and steps(own) in map(steps, need.failing)
    )


def _recipes(space: Space, shrunk: Recipe) -> Iterator[Recipe]:
    choose = random.Random(0).randrange
    for _ in range(RECIPES):
        for recipe in (draw_recipe(choose, space), mutate(choose, space, shrunk)):
            # A mutation keeps the vast layout, even at sizes that no run gives it.
            if not recipe.vast or Facts(space, recipe).shape(recipe.vast)[0] in VAST_ROWS:
                yield recipe


def false_claims(kernel: Kernel, finding: Finding) -> Iterator[str]:
    """Each printed need that a failing case can do without, and the whole line if it is not enough."""
    space, trigger, shrunk = space_of(kernel.target), finding.triggers[0], finding.victim.case.recipe
    shown = trigger.needs if trigger.confirmed is None else trigger.confirmed
    visible = [need for need in shown if need.aspect not in _TRUE_WITH]
    for need in shown:
        if need not in visible and _TRUE_WITH[need.aspect].isdisjoint(kernel.triggers):
            yield f"{need.text}: nothing of the sort was planted"
    recipes = list(_recipes(space, shrunk))
    fails = [bool(kernel.when(Facts(space, recipe))) for recipe in recipes]
    for need in visible:
        for recipe in itertools.islice(
            (r for r in itertools.compress(recipes, fails) if not _meets(need, r, space)), 1
        ):
            yield f"{need.text}: it also fails at {_described(recipe)}"
    for recipe, failing in zip(recipes, fails, strict=True) if trigger.stated else ():
        # An empty array goes without saying, and so does a layout that makes no difference at some size.
        empty = any(size == 0 and shrunk.dims[name] for name, size in recipe.dims.items())
        moot = any(need.aspect == "layout" for need in visible) and min(recipe.dims.values()) < 2
        if not (failing or empty or moot) and all(_meets(need, recipe, space) for need in visible):
            yield f"{', '.join(trigger.stated)}: it cannot fail at {_described(recipe)}"
            return


def _described(recipe: Recipe) -> str:
    layouts = {name: array.layout for name, array in recipe.arrays.items()}
    return f"{recipe.dtype} {recipe.dims | recipe.options} {layouts}"
