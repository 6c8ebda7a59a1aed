"""Shrinking a failure that only some values show: a smaller case may fail, but with values of its own."""

from kernfuzz.data.recipe import Case
from kernfuzz.declare.sizes import Dim, position_of
from kernfuzz.generate.space import Space
from kernfuzz.shrink.search import Search

# These make the most of a few roundings. A failure that any values show could slip into another fault.
HARSH_PATTERNS = ("mixed_scales", "swing", "outlier_first")
DRAWS = 4


def reseeded(case: Case, space: Space, draw: int, pattern: str | None = None) -> Case:
    """Other values of the same patterns, or of this one in the tensors that take it."""
    for position, (name, slot) in enumerate(space.slots.items()):
        if slot.patterns:
            own = pattern if pattern in slot.patterns else case.recipe.arrays[name].pattern
            case = case.with_array(name, pattern=own, seed=1000 * (draw + 1) + position)
    return case


def _smaller(dim: Dim, size: int) -> list[int]:
    """Half, the start of the last power of two, and for a tiny size one less."""
    power = 2 ** max((size - 2).bit_length() - 1, 0)
    positions = {position_of(dim, size // 2), min(position_of(dim, power) + 1, len(dim.sizes) - 1)}
    positions |= {position_of(dim, size - 1)} if size <= 8 else set()
    return [dim.sizes[position] for position in sorted(positions) if 0 < dim.sizes[position] < size]


def shrink_by_redrawing(search: Search, index: int) -> None:
    space = search.space(index)
    ranks = [shape.rank.name for shape in space.shapes]
    by_chance = False
    for name in [name for name in space.active(search.case(index).recipe.dims) if name not in ranks]:
        while sizes := _smaller(space.dims[name], (case := search.case(index)).recipe.dims[name]):
            by_chance = by_chance or not all(
                search.fails({index: reseeded(case, space, n)}) for n in range(DRAWS)
            )
            patterns = (None, *HARSH_PATTERNS) if by_chance else ("normal",)
            # Stride 0 may have mattered only by making the values equal.
            bases = (case, case.dense())
            candidates = (
                reseeded(
                    bases[draw % 2].with_recipe(dims=case.recipe.dims | {name: size}), space, draw, pattern
                )
                for size in sizes
                for pattern in patterns
                for draw in range(DRAWS)
            )
            if not any(search.offer({index: candidate}) for candidate in candidates):
                break
