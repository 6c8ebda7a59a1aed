"""Changes to a recipe that may turn a comparison inside its kernel.

Nothing says how an operand comes from the case, so each change is a guess: that it is a size or an option,
that it moves with one or in proportion to one, or that it grows with the values of an array.
"""

import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import attrs

from kernfuzz.data.recipe import Recipe
from kernfuzz.data.trace import Operands
from kernfuzz.declare.sizes import position_of
from kernfuzz.generate.sizes import Chooser, fit, pick
from kernfuzz.generate.space import Space

_TESTS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
# How often each guess is tried. An operand that equals a size most likely is that size.
SAME, MOVES_WITH, PROPORTIONAL = 12, 2, 1
# The other dims give way before a case grows past this weight, unless it or the new size needs more.
LIGHT = 2**18
# As an exponent of two: the end of float32's range.
MOST_SCALE = 127


class Gap(NamedTuple):
    """A comparison that came out the wrong way."""

    left: float
    right: float
    shift: float  # of the left side, that would turn it

    @property
    def is_whole(self) -> bool:
        return self.left.is_integer() and self.right.is_integer()


def gap_of(operands: Operands, symbol: str, wanted: bool) -> Gap | None:
    """None if `left symbol right` is already as wanted."""
    (left, right), test = operands, _TESTS[symbol]
    if test(left, right) == wanted:
        return None
    beyond = next(step for step in (0, 1, -1) if test(step, 0) == wanted)
    return Gap(left, right, right - left + beyond)


def _guesses(value: float, gap: Gap) -> Iterator[tuple[float, int]]:
    for side, shift in ((gap.left, gap.shift), (gap.right, -gap.shift)):
        yield value + shift, SAME if value == side else MOVES_WITH
        if side and side != value and (side + shift) / side > 0:
            yield value * (side + shift) / side, PROPORTIONAL


def _moves(space: Space, recipe: Recipe, gap: Gap) -> dict[tuple[bool, str, int], int]:
    """Whether it is of a dim, its name, and a position among its sizes or choices; with a weight."""
    moves: dict[tuple[bool, str, int], int] = {}
    for name, size in space.active(recipe.dims).items():
        dim = space.dims[name]
        for guess, weight in _guesses(size, gap):
            # A dim with a step must not fall short of a bound that it is meant to pass.
            place = position_of(dim, goal := round(min(max(guess, 0), dim.hi)))
            place += size < goal and dim.sizes[place] < goal
            if dim.sizes[place] != size:
                moves[True, name, place] = max(weight, moves.get((True, name, place), 0))
    for name, values in space.choices.items():
        value = recipe.options[name]
        others = [n for n, other in enumerate(values) if isinstance(other, int | float) and other != value]
        if others and isinstance(value, int | float):
            for guess, weight in _guesses(value, gap):
                place = min((abs(values[other] - guess), other) for other in others)[1]
                moves[False, name, place] = max(weight, moves.get((False, name, place), 0))
    return moves


def resized(choose: Chooser, space: Space, recipe: Recipe, gap: Gap) -> Recipe:
    """With one size or option changed, if any can be."""
    if not (moves := _moves(space, recipe, gap)):
        return recipe
    is_dim, name, place = pick(choose, moves)
    if not is_dim:
        return attrs.evolve(recipe, options=recipe.options | {name: space.choices[name][place]})
    given = {name: space.dims[name].sizes[place]}
    dims = recipe.dims | given
    weight = max(LIGHT, 4 * space.weight(recipe.dims), 4 * space.weight(space.smallest | given))
    return attrs.evolve(recipe, dims=dims) if fit(choose, space, dims, weight, given) else recipe


def rescaled(choose: Chooser, space: Space, recipe: Recipe, gap: Gap) -> Recipe:
    """With one array, or all, scaled by about the ratio of the operands, or by its square root."""
    names = [name for name, slot in space.slots.items() if slot.scalable]
    if not (names and gap.left and gap.right):
        return recipe
    ratio = (math.log2(abs(gap.right)) - math.log2(abs(gap.left))) * (1, 1, -1, 0.5)[choose(4)]
    step, arrays = int(math.copysign(math.floor(abs(ratio)) + 1, ratio)), dict(recipe.arrays)
    for name in names if choose(3) == 0 else [names[choose(len(names))]]:
        scale = min(max(arrays[name].scale + step, -MOST_SCALE), MOST_SCALE)
        arrays[name] = attrs.evolve(arrays[name], scale=scale)
    return attrs.evolve(recipe, arrays=arrays)
