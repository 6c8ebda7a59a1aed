"""Drawing and mutating recipes. Every driver goes through here, so they share one recipe space."""

import math
from typing import Any

import attrs

from kernfuzz.data.recipe import DENSE, GRAD_OUT, ArrayRecipe, Recipe
from kernfuzz.declare.sizes import position_of, shape_of
from kernfuzz.generate.sizes import Chooser, draw_dims, draw_size, fit, pick
from kernfuzz.generate.space import Slot, Space
from kernfuzz.patterns.layouts import LAYOUTS
from kernfuzz_oracles import format_of, is_float

# A fault often needs all inputs to agree (all exact, all of one scale), so each case draws these first.
VALUE_STYLES = {"plain": 15, "exact": 15, "alike": 12, "one hostile": 23, "hostile": 35}
SCALE_STYLES = {"unit": 51, "moderate": 16, "same large": 7, "one wide": 10, "same wide": 7, "wide": 9}
POISONS = {"nan": 3, "large": 2}
GUARDS = {"nan": 6, "large": 3, "zero": 1}
# Which upstream gradient alone has the drawn layout. With two outputs, they are alike in half of the cases.
UPSTREAMS = (None, None, None, 0, 0, 1, 1, 2)
# A size of 1 is a constant to Triton and no tile to Mosaic. These are tried in turn, as ordinary sizes.
USUAL_SIZES = (128, 32, 8, 2)


def _wide_scale(choose: Chooser, dtype: str) -> int:
    if not is_float(dtype):
        return choose(16)
    number_format = format_of(dtype)
    top, bottom = int(math.log2(number_format.largest)), int(math.log2(number_format.smallest))
    kind = choose(5)
    if kind == 0:  # where squares and products leave the range
        return (top // 2, bottom // 2)[choose(2)] + choose(7) - 3
    if kind == 1:
        return top - choose(6)
    if kind == 2:  # where kernels keep their constants: finite masks, epsilons and the ends of float16
        return min(max((1, -1)[choose(2)] * (9 + choose(24)), bottom), top)
    return bottom + choose(top - bottom + 1)


def _draw_layout(choose: Chooser, slot: Slot, rank: int) -> str:
    weights = {name: LAYOUTS[name][2] for name in slot.layouts if name != DENSE and LAYOUTS[name][1] <= rank}
    return pick(choose, weights) if weights else slot.layouts[0]


def draw_layouts(choose: Chooser, space: Space, dims: dict[str, int]) -> dict[str, str]:
    style = pick(choose, {"dense": 45, "some": 40, "alike": 15})
    if style == "dense":
        return {name: slot.layouts[0] for name, slot in space.slots.items()}
    ranks = {name: len(shape_of(s.shape, dims)) for name, s in space.slots.items() if s.shape is not None}
    layouts: dict[str, str] = {}
    for name, slot in space.slots.items():
        shared = next(iter(layouts.values()), None)
        if style == "some" and choose(5) < 2:
            layouts[name] = slot.layouts[0]
        elif style == "alike" and shared in slot.layouts:
            layouts[name] = str(shared)
        else:
            layouts[name] = _draw_layout(choose, slot, ranks.get(name, max(ranks.values(), default=2)))
    return layouts


def draw_arrays(choose: Chooser, space: Space, dtype: str, layouts: dict[str, str]) -> dict[str, ArrayRecipe]:
    values = pick(choose, VALUE_STYLES)
    scales = "unit" if values in ("plain", "exact") else pick(choose, SCALE_STYLES)
    tensors = [name for name, slot in space.slots.items() if slot.patterns and not slot.indexing]
    chosen = tensors[choose(len(tensors))] if tensors else None
    exact = ("counts", "integers", "ones")[choose(5) // 2] if values == "exact" else ""
    shared_pattern, shared_scale = "", _wide_scale(choose, dtype) if scales == "same wide" else 0
    if scales == "same large":  # activations that no norm has tamed: products outgrow what kernels expect
        shared_scale = 3 + choose(9)
    arrays = {}
    for name, slot in space.slots.items():
        if not slot.patterns:
            arrays[name] = ArrayRecipe("", layout=layouts[name])
            continue
        pattern, scale, special = pick(choose, slot.patterns), 0, "none"
        if name in tensors:
            if values == "plain" or (values == "one hostile" and name != chosen):
                pattern = slot.plain_pattern
            elif (wanted := exact or (shared_pattern if values == "alike" else "")) in slot.patterns:
                pattern = wanted
            shared_pattern = pattern
        if slot.scalable:
            if scales == "wide" or (scales == "one wide" and name == chosen):
                scale = _wide_scale(choose, slot.dtype or dtype)
            else:
                scale = choose(15) - 6 if scales == "moderate" else shared_scale
        if len(slot.specials) > 1 and choose(3) >= (1 if slot.indexing else 2):
            special = slot.specials[1 + choose(len(slot.specials) - 1)]
        arrays[name] = ArrayRecipe(pattern, choose(2**32), scale, layouts[name], special)
    return arrays


def _draw_seed(choose: Chooser, bits: int) -> int:
    edges = (0, 1, 2**bits - 1, 2 ** (bits - 1), 2 ** (bits - 1) - 1, 2 ** (bits // 2))
    kind = choose(3 * len(edges))
    return edges[kind] % 2**bits if kind < len(edges) else choose(2**bits)


def draw_options(choose: Chooser, space: Space) -> dict[str, Any]:
    options = {name: values[choose(len(values))] for name, values in space.choices.items()}
    return options | {name: _draw_seed(choose, bits) for name, bits in space.seeds.items()}


def _upstream(space: Space, arrays: dict[str, ArrayRecipe]) -> int | None:
    """How many outputs there are is known only once the truth has run."""
    if GRAD_OUT not in arrays or DENSE not in space.slots[GRAD_OUT].layouts:
        return None
    return UPSTREAMS[arrays[GRAD_OUT].seed % len(UPSTREAMS)]


def redraw(choose: Chooser, space: Space, base: Recipe, *, same_layouts: bool = False) -> Recipe:
    """New values at the same sizes, dtype and options."""
    if same_layouts:
        layouts = {name: array.layout for name, array in base.arrays.items()}
    else:
        layouts = draw_layouts(choose, space, base.dims)
    options = base.options | {name: _draw_seed(choose, bits) for name, bits in space.seeds.items()}
    arrays = draw_arrays(choose, space, base.dtype, layouts)
    return Recipe(
        base.dtype,
        base.dims,
        options,
        arrays,
        poison=pick(choose, POISONS),
        guard=pick(choose, GUARDS),
        stress=choose(5) == 4,
        upstream=base.upstream if same_layouts else _upstream(space, arrays),
    )


def draw_recipe(choose: Chooser, space: Space, given: dict[str, int] | None = None) -> Recipe:
    dtype = space.dtypes[choose(len(space.dtypes))]
    return redraw(
        choose, space, Recipe(dtype, draw_dims(choose, space, given), draw_options(choose, space), {})
    )


def plain_recipe(space: Space, dtype: str, dims: dict[str, int], seed: int = 0) -> Recipe:
    """What an ordinary test would run: normal values, dense, with the first of every choice."""
    arrays = {
        name: ArrayRecipe(slot.plain_pattern, seed * len(space.slots) + index, layout=slot.layouts[0])
        for index, (name, slot) in enumerate(space.slots.items())
    }
    options = {name: values[0] for name, values in space.choices.items()}
    return Recipe(dtype, dims, options | {name: seed % 2**bits for name, bits in space.seeds.items()}, arrays)


def ordinary_sizes(space: Space, given: dict[str, int]) -> dict[str, int] | None:
    """The given sizes, and ordinary ones for the other dims. None if no case has the given ones."""
    usual = [
        {name: dim.sizes[position_of(dim, size)] for name, dim in space.dims.items()} for size in USUAL_SIZES
    ]
    small = [dims for dims in usual if space.excess(dims, space.max_elements) <= 1]
    return next((dims | given for dims in (*small, space.smallest) if space.possible(dims | given)), None)


def _mutate_dim(choose: Chooser, space: Space, recipe: Recipe) -> Recipe:
    names = list(space.active(recipe.dims))
    name = names[choose(len(names))]
    dim, size = space.dims[name], recipe.dims[name]
    here = position_of(dim, size)
    moves = (here + 1, here - 1, position_of(dim, size * 2), position_of(dim, size // 2))
    kind = choose(3 * len(moves))
    if kind < len(moves):
        size = dim.sizes[min(max(moves[kind], 0), len(dim.sizes) - 1)]
    else:
        size = draw_size(choose, dim) if kind % 2 else dim.sizes[choose(len(dim.sizes))]
    dims = recipe.dims | {name: size}
    # Without this limit, following the largest error would drift to the slowest cases.
    weight = max(4 * space.weight(recipe.dims), 2**14)
    return attrs.evolve(recipe, dims=dims) if fit(choose, space, dims, weight) else recipe


def mutate(choose: Chooser, space: Space, recipe: Recipe) -> Recipe:
    """The recipe with one to three fields redrawn."""
    other = redraw(choose, space, recipe)
    for _ in range(1 + choose(3)):
        field = pick(choose, {"dim": 4, "array": 4, "option": 2, "dtype": 1})
        if field == "dim" and space.dims:
            recipe = _mutate_dim(choose, space, recipe)
        elif field == "option" and recipe.options:
            name = list(recipe.options)[choose(len(recipe.options))]
            recipe = attrs.evolve(recipe, options=recipe.options | {name: draw_options(choose, space)[name]})
        elif field == "dtype":
            recipe = attrs.evolve(recipe, dtype=space.dtypes[choose(len(space.dtypes))])
        elif recipe.arrays:
            name = list(recipe.arrays)[choose(len(recipe.arrays))]
            part = ("seed", "pattern", "scale", "layout", "special")[choose(5)]
            value = getattr(other.arrays[name], part)
            if part == "scale" and space.slots[name].scalable:
                value = recipe.arrays[name].scale + choose(9) - 4
            array = attrs.evolve(recipe.arrays[name], **{part: value})
            recipe = attrs.evolve(recipe, arrays=recipe.arrays | {name: array})
    return attrs.evolve(recipe, poison=other.poison, guard=other.guard, reuse=False)
