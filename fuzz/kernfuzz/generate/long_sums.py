"""Cases that show a running sum kept in 16 bits.

That takes a long dim, a narrow dtype and terms of one sign, all at once, which independent draws seldom give.
"""

import itertools
import random

import attrs

from kernfuzz.data.recipe import Recipe
from kernfuzz.declare.sizes import Dim, position_of, shape_of
from kernfuzz.generate.decks import Deck, free_dims
from kernfuzz.generate.draw import draw_options, plain_recipe
from kernfuzz.generate.sizes import raised
from kernfuzz.generate.space import Slot, Space
from kernfuzz_oracles import format_of, is_float

PATTERN = "absorbed"
# What the other inputs hold. A product with any of these keeps one sign and much of the pattern's sizes.
PARTNERS = ("counts", "counts", "ones", "positive", "constant", PATTERN)
# A shorter sum in 16 bits loses no more than the roundings that its terms may have.
SHORTEST = 32
# An axis that is this long in every case takes a turn too. A shorter one is mostly a head's, and one tile.
SHORTEST_FIXED = 256
# The other dims are about as long as the pattern has sizes of terms, and the case stays this light.
SHORT, WEIGHT = range(5, 10), 2**16
CASES_PER_SHAPE = 4
# A truth that loops along the dim, or pairs its positions, is slow at that weight. Once one has had more
# elements than this in its steps, the dim is dealt shorter, by at most the second factor.
MOST_EFFORT, MOST_SHORTENED = 2**21, 8


def is_long_sum(recipe: Recipe) -> bool:
    return any(array.pattern == PATTERN for array in recipe.arrays.values())


def _holders(space: Space, dims: dict[str, int], long: Dim | None) -> list[str]:
    """The inputs that can take the pattern and have the long axis, or whose shape is not known."""

    def has_it(slot: Slot) -> bool:
        if slot.shape is None:
            return True
        if long is None:
            return max(shape_of(slot.shape, dims), default=0) >= SHORTEST_FIXED
        return shape_of(slot.shape, dims) != shape_of(slot.shape, dims | {long.name: 2 * dims[long.name]})

    return [key for key, slot in space.slots.items() if PATTERN in slot.patterns and has_it(slot)]


class LongSums:
    """Deals each long dim with each narrow dtype. Any dim may be the one that a kernel sums over."""

    def __init__(self, space: Space, generator: random.Random) -> None:
        self._space, self._random = space, generator
        narrow = [dtype for dtype in space.dtypes if is_float(dtype) and format_of(dtype).mantissa_bits < 12]
        long = [dim for dim in free_dims(space) if dim.hi >= SHORTEST]
        least = (size for slot in space.slots.values() for size in shape_of(slot.shape or (), space.smallest))
        fixed = [None] if max(least, default=0) >= SHORTEST_FIXED else []
        self._deck = Deck[tuple[Dim | None, str]](list(itertools.product([*long, *fixed], narrow)))
        self._longest = {dim.name: dim.hi for dim in long}

    def learn(self, recipe: Recipe, effort: float) -> None:
        if effort > MOST_EFFORT and self._longest:
            name = max(self._longest, key=lambda name: recipe.dims[name] - self._space.dims[name].lo)
            size = recipe.dims[name] * max(MOST_EFFORT / effort, 1 / MOST_SHORTENED)
            self._longest[name] = min(self._longest[name], int(size))

    def deal(self) -> list[Recipe]:
        """A few cases of one shape, each with the pattern in another input."""
        if (card := self._deck.deal(self._random)) is None or (dims := self._sizes(card[0])) is None:
            return []
        holders = _holders(self._space, dims, card[0])
        self._random.shuffle(holders)
        options = draw_options(self._random.randrange, self._space)
        return [
            attrs.evolve(self._recipe(card[1], dims, holder), options=options)
            for holder in itertools.islice(itertools.cycle(holders), CASES_PER_SHAPE)
        ]

    def _stretched(self, dims: dict[str, int], long: Dim) -> dict[str, int]:
        size = min(raised(self._space, dims, long.name, WEIGHT)[long.name], self._longest[long.name])
        return dims | {long.name: long.sizes[position_of(long, size)]}

    def _sizes(self, long: Dim | None) -> dict[str, int] | None:
        """With the other dims short, or at their least where that lets the long one be twice as long."""
        space = self._space
        short = {n: dim.sizes[position_of(dim, self._random.choice(SHORT))] for n, dim in space.dims.items()}
        least = {name: max(size, min(short[name], 1)) for name, size in space.smallest.items()}
        ranks = {shape.rank.name: shape.rank.sizes[position_of(shape.rank, 2)] for shape in space.shapes}
        ways = [self._stretched(each | ranks, long) if long else each | ranks for each in (short, least)]
        ways = [dims for dims in ways if space.possible(dims) and space.excess(dims, WEIGHT) <= 1]
        if long is None:
            return next(iter(ways), None)
        enough = max([SHORTEST, *(dims[long.name] // 2 + 1 for dims in ways)])
        allowed = range(enough, self._longest[long.name] + 1)
        return next((dims for dims in ways if dims[long.name] in allowed), None)

    def _recipe(self, dtype: str, dims: dict[str, int], holder: str) -> Recipe:
        recipe = plain_recipe(self._space, dtype, dims, self._random.getrandbits(24))
        partner, indices = self._random.choice(PARTNERS), self._random.choice(("equal", "random"))
        arrays = {}
        for name, array in recipe.arrays.items():
            slot = self._space.slots[name]
            pattern = PATTERN if name == holder else indices if slot.indexing else partner
            arrays[name] = attrs.evolve(array, pattern=pattern) if pattern in slot.patterns else array
        return attrs.evolve(recipe, arrays=arrays)
