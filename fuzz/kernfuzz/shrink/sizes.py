"""Shrinking sizes. Failures sit at tile boundaries, not in intervals, so those are tried directly."""

import itertools
from collections.abc import Callable, Sequence

from kernfuzz.declare.sizes import Dim, position_of
from kernfuzz.shrink.resize import resized
from kernfuzz.shrink.search import Search

# After the boundaries, steps of these lengths find failures with other periods, such as multiples of 3.
STEPS = (1, 2, 3, 4, 5, 6, 7, 8, 16, 32, 64, 128)
# Pairs are made of only the largest dims, as their number is quadratic.
PAIRED_DIMS = 4


def _boundaries(dim: Dim, size: int) -> list[int]:
    """Positions in the dim below `size`, ascending: the least, powers of two, and `size` less whole tiles."""
    powers = [2**exponent for exponent in range(size.bit_length())]
    sizes = {near for power in powers for near in (power, size % power, power + size % power)}
    positions = {0, 1, 2, 3, *(position_of(dim, near) for near in sizes)}
    positions |= {position_of(dim, power) + 1 for power in powers}
    return sorted(
        position for position in positions if position < len(dim.sizes) and dim.sizes[position] < size
    )


def _minimize(dim: Dim, size: int, attempt: Callable[[int], bool]) -> None:
    passing, failing = -1, position_of(dim, size) + (size > dim.hi)
    for position in _boundaries(dim, size):
        if attempt(dim.sizes[position]):
            failing = position
            break
        passing = position
    while failing - passing > 1:  # a threshold between two boundaries
        middle = (passing + failing) // 2
        passing, failing = (passing, middle) if attempt(dim.sizes[middle]) else (middle, failing)
    for step in STEPS if failing > passing + 1 or failing > STEPS[-1] // 4 else ():
        stride = step
        while failing >= stride and attempt(dim.sizes[failing - stride]):
            failing, stride = failing - stride, stride * 2


def _shrink_together(search: Search, places: Sequence[tuple[int, str]]) -> None:
    """Dims that have one size, each named by its call and its name, all at once."""

    def attempt(size: int) -> bool:
        cases = {index: search.case(index) for index, _ in places}
        for index, name in places:
            cases[index] = resized(cases[index], search.space(index), name, size)
        return search.offer(cases)

    index, name = places[0]
    _minimize(search.space(index).dims[name], search.case(index).recipe.dims[name], attempt)


def _drop_axes(search: Search, index: int) -> None:
    for shape in search.space(index).shapes:
        for axis in reversed(range(len(shape.axes))):
            case = search.case(index)
            sizes = [case.recipe.dims[dim.name] for dim in shape.axes]
            rank = case.recipe.dims[shape.rank.name]
            sizes = [*sizes[:axis], *sizes[axis + 1 : rank], *[shape.axes[0].lo] * len(sizes)]
            dims = {dim.name: size for dim, size in zip(shape.axes, sizes, strict=False)}
            if shape.rank.lo < rank and axis < rank:
                search.offer(
                    {index: case.with_recipe(dims=case.recipe.dims | dims | {shape.rank.name: rank - 1})}
                )


def _sized(search: Search) -> dict[tuple[int, str], int]:
    """Every dim that could be smaller, largest first."""
    sizes = {
        (index, name): size
        for index in range(len(search.calls))
        for name, size in search.space(index).active(search.case(index).recipe.dims).items()
        if size > search.space(index).dims[name].lo
        and all(name != shape.rank.name for shape in search.space(index).shapes)
    }
    return dict(sorted(sizes.items(), key=lambda item: -item[1]))


def _shrink_pair(search: Search, index: int, names: Sequence[str]) -> None:
    """Two dims whose ratio or difference matters, such as a length and its number of segments."""
    space = search.space(index)
    for lower in (lambda size: size // 2, lambda size: size - 1):
        while True:
            case = old = search.case(index)
            for name in names:
                dim = space.dims[name]
                case = resized(case, space, name, dim.sizes[position_of(dim, lower(old.recipe.dims[name]))])
            moved = all(case.recipe.dims[name] < old.recipe.dims[name] for name in names)
            if not (moved and search.offer({index: case})):
                break


def _pour(search: Search, index: int, source: str, sink: str) -> None:
    """Where the sum of two dims matters, as of new and cached tokens, one of them can carry all of it."""
    space, case = search.space(index), search.case(index)
    dims, least = case.recipe.dims, max(space.dims[source].lo, 1)
    if dims[source] > least and dims[sink] > 1:
        poured = resized(resized(case, space, source, least), space, sink, dims[sink] + dims[source] - least)
        if space.product(poured.recipe.dims) < space.product(dims):
            search.offer({index: poured})


def _shrink_in_proportion(search: Search, name: str) -> None:
    """A dim of the victim with its namesakes in earlier calls, as where a cache's key is half the width."""
    victim = len(search.calls) - 1
    sizes = {index: search.case(index).recipe.dims.get(name, 0) for index in range(victim + 1)}
    others = [index for index, size in sizes.items() if size > 1]

    def attempt(size: int) -> bool:
        scaled = {index: sizes[index] * size // sizes[victim] for index in others}
        return search.offer({i: resized(search.case(i), search.space(i), name, n) for i, n in scaled.items()})

    if victim in others and len({sizes[index] for index in others}) > 1:
        _minimize(search.space(victim).dims[name], sizes[victim], attempt)


def shrink_sizes(search: Search) -> None:
    for index in range(len(search.calls)):
        _drop_axes(search, index)
    for place in _sized(search):
        sizes = _sized(search)
        # An earlier call often matters only at the victim's shape, and a kernel only when it is square.
        equal = [other for other, size in sizes.items() if size == sizes.get(place)]
        same_name = [other for other in equal if other[1] == place[1]]
        for places in dict.fromkeys(map(tuple, (same_name, [place], equal))):
            if places and place in places and _sized(search).get(place) == sizes.get(place):
                _shrink_together(search, places)
    victim = len(search.calls) - 1
    largest = [name for (index, name), size in _sized(search).items() if index == victim and size > 1]
    for name in largest:
        _shrink_in_proportion(search, name)
    for names in itertools.combinations(largest[:PAIRED_DIMS], 2):
        _shrink_pair(search, victim, names)
        _pour(search, victim, *reversed(names))
        _pour(search, victim, *names)
