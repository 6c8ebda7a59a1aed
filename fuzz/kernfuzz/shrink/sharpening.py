"""Making a failure that is barely over its budget a clear one, before it is shrunk."""

from collections.abc import Iterator

from kernfuzz.data.recipe import Case
from kernfuzz.declare.sizes import position_of
from kernfuzz.generate.long_sums import PATTERN, WEIGHT
from kernfuzz.generate.space import Space
from kernfuzz.shrink.redrawing import DRAWS, HARSH_PATTERNS, reseeded
from kernfuzz.shrink.search import Search

ROUNDS, GROWTH = 3, 4


def _harsher(case: Case, space: Space, first_draw: int) -> Iterator[Case]:
    """Other values of the same kind; one dim longer; one input of a kind that makes the most of roundings."""
    yield from (reseeded(case, space, first_draw + draw) for draw in range(DRAWS))
    ranks = [shape.rank.name for shape in space.shapes]
    for name, size in space.active(case.recipe.dims).items():
        dim = space.dims[name]
        dims = case.recipe.dims | {name: dim.sizes[position_of(dim, GROWTH * size)]}
        if name not in ranks and dims[name] > size and space.excess(dims, WEIGHT) <= 1:
            yield case.with_recipe(dims=dims)
    for name, slot in space.slots.items():
        for pattern in (pattern for pattern in (PATTERN, *HARSH_PATTERNS) if pattern in slot.patterns):
            yield case.with_array(name, pattern=pattern, seed=first_draw)


def sharpen(search: Search, index: int) -> None:
    for turn in range(ROUNDS):
        before = search.calls
        if not search.case(index).literals:  # values that were given stay
            for case in _harsher(search.case(index), search.space(index), turn * DRAWS):
                if not search.is_marginal:
                    return
                search.offer({index: case}, clearer=True)
        if search.calls is before:
            return
