"""Drawing hostile sizes."""

import bisect
import math
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

from kernfuzz.declare.sizes import Dim, position_of
from kernfuzz.generate.space import Space

# Every driver is a source of these: an int in [0, n), where 0 is the simplest answer.
Chooser = Callable[[int], int]
T = TypeVar("T")

# Sizes up to this are a kind of their own, and the other kinds leave them to it.
SMALL = 8
TILES = (8, 16, 32, 64, 128, 256, 512, 1024)
ANY_WEIGHT = 2**62
# The weight limits of cases, and how often each is drawn: most cases are small, a few as large as allowed.
WEIGHTS = {2**7: 30, 2**11: 80, 2**14: 58, 2**17: 25, 2**19: 4, ANY_WEIGHT: 3}
# One shape in this many spans several tiles in every dim, which independent draws seldom do in three.
TILED_ONE_IN, TILED_WEIGHT = 12, 2**17
# A space whose sizes seldom fit together falls back on its smallest case rather than stall.
MAX_ATTEMPTS = 40


def pick(choose: Chooser, weights: Mapping[T, int]) -> T:
    left = choose(sum(weights.values()))
    for item, weight in weights.items():
        if (left := left - weight) < 0:
            return item
    raise ValueError("there is nothing to pick")


def is_prime(number: int) -> bool:
    """Fermat's test to three bases: the rare composite that passes is as awkward a size as a prime."""
    return number in (2, 3, 5) or (
        number > 5 and all(pow(base, number - 1, number) == 1 for base in (2, 3, 5))
    )


def _spread(choose: Chooser, lo: int, hi: int) -> int:
    """Uniform in the logarithm."""
    bits = lo.bit_length() + choose(hi.bit_length() - lo.bit_length() + 1)
    least, most = max(lo, 2**bits // 2), min(hi, 2**bits - 1)
    return least + choose(most - least + 1)


def _near_power(choose: Chooser, lo: int, hi: int) -> int:
    return (
        2 ** max(_spread(choose, max(lo, min(SMALL, hi)), hi + 1).bit_length() - 1, 0) + (0, 1, -1)[choose(3)]
    )


def _near_tile(choose: Chooser, lo: int, hi: int) -> int:
    tile = TILES[choose(max(bisect.bisect_right(TILES, hi), 1))]
    return tile * _spread(choose, max(lo // tile, 1), max(hi // tile, 1)) + (0, 1, -1)[choose(3)]


def _prime(choose: Chooser, lo: int, hi: int) -> int:
    return next((size for size in range(_spread(choose, lo, hi), lo, -1) if is_prime(size)), lo)


_KINDS: dict[Callable[[Chooser, int, int], int], int] = {
    lambda choose, lo, hi: lo: 6,
    lambda choose, lo, hi: 1: 3,
    lambda choose, lo, hi: lo + 1 + choose(SMALL): 16,
    _near_power: 22,
    _near_tile: 18,
    _prime: 7,
    _spread: 10,
    lambda choose, lo, hi: lo + choose(hi - lo + 1): 10,
    lambda choose, lo, hi: hi: 8,
}


def draw_size(choose: Chooser, dim: Dim, at_most: int | None = None) -> int:
    sizes = dim.sizes
    last = len(sizes) - 1 if at_most is None else position_of(dim, at_most)
    if not isinstance(sizes, range) or last < 8:
        return sizes[choose(last + 1)]
    # In units of the step, "one past a power of two" stays just past one.
    units = pick(choose, _KINDS)(choose, sizes[0] // sizes.step, sizes[last] // sizes.step)
    return min(max(units * sizes.step, sizes[0]), sizes[last])


def fit(choose: Chooser, space: Space, dims: dict[str, int], weight: int, keep: Collection[str] = ()) -> bool:
    """Redraw dims, lower each time, until the case is light enough. Says whether the result is possible."""
    ranks = [shape.rank.name for shape in space.shapes]
    while (excess := space.excess(dims, weight)) > 1:
        loose = [name for name, size in space.active(dims).items() if size > max(space.dims[name].lo, 1)]
        loose = [name for name in loose if name not in keep]
        loose = [name for name in loose if name not in ranks] or loose
        if not loose:
            return False
        name = loose[choose(len(loose))]
        limit = min(max(int(dims[name] / excess), math.isqrt(dims[name])), dims[name] - 1)
        dims[name] = draw_size(choose, space.dims[name], limit)
        if dims[name] == 0:  # emptiness is drawn on purpose, not as a way to save memory
            dims[name] = space.dims[name].sizes[position_of(space.dims[name], limit)]
    return space.possible(dims)


def filled(choose: Chooser, space: Space, dims: dict[str, int]) -> dict[str, int]:
    """Each dim in a random order raised as far as the caps allow: offsets overflow only at the very top."""
    ranks = [shape.rank.name for shape in space.shapes]
    names = [name for name in space.active(dims) if name not in ranks]
    while names:
        name = names.pop(choose(len(names)))
        larger = raised(space, dims, name)
        dims = larger if space.possible(larger) and space.excess(larger, ANY_WEIGHT) <= 1 else dims
    return dims


def raised(space: Space, dims: dict[str, int], name: str, weight: int = ANY_WEIGHT) -> dict[str, int]:
    """With one dim as large as the caps and the weight allow."""
    sizes = space.dims[name].sizes
    beyond = bisect.bisect_right(sizes, 1.0, key=lambda size: space.excess(dims | {name: size}, weight))
    return dims | {name: sizes[max(beyond - 1, 0)]}


def _tiled(choose: Chooser, space: Space) -> dict[str, int]:
    """Every dim a few tiles long: all whole, as fast paths need, or all with a tail."""
    tile, ragged = TILES[1 + choose(4)], choose(3) > 0
    dims = {}
    for name, dim in space.dims.items():
        size = tile * (1 + choose(2)) + (1 + choose(tile - 1) * choose(2) if ragged else tile * choose(2))
        size = size if size <= dim.hi else size - tile
        fits = max(dim.lo, tile) <= size <= dim.hi
        dims[name] = dim.sizes[position_of(dim, size)] if fits else draw_size(choose, dim)
    return dims


def draw_dims(choose: Chooser, space: Space, given: dict[str, int] | None = None) -> dict[str, int]:
    """`given` are the sizes that some dims should have, if that is possible."""
    tier = pick(choose, WEIGHTS)
    weight = max(tier, space.weight(space.smallest) * max(tier // 2**9, 2))
    if given:
        weight = max(weight, 4 * space.weight(space.smallest | given))
    largest = not given and tier == ANY_WEIGHT and choose(3) == 2
    if not given and not largest and choose(TILED_ONE_IN) == TILED_ONE_IN - 1:
        tiled = _tiled(choose, space)
        if fit(choose, space, tiled, max(weight, TILED_WEIGHT)):
            return tiled
    for attempt in range(MAX_ATTEMPTS):
        dims: dict[str, int] = {}
        for name, dim in space.dims.items():
            twins = [size for size in dims.values() if size > 1 and size in dim.sizes]
            if twins and choose(8) == 7:  # square shapes, and full permutations
                dims[name] = twins[choose(len(twins))]
            else:
                dims[name] = draw_size(choose, dim)
        keep: Collection[str] = ()
        if given and attempt < MAX_ATTEMPTS // 2:  # an empty neighbour would waste the size
            dims = {name: size or space.dims[name].sizes[:2][-1] for name, size in dims.items()} | given
            keep = given
        if fit(choose, space, dims, weight, keep):
            return filled(choose, space, dims) if largest else dims
    return dict(space.smallest)
