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
# The other dims are about as long as the pattern has sizes of terms, and the case stays this light.
SHORT, WEIGHT = range(5, 10), 2**16
CASES_PER_SHAPE = 4
# A truth that loops along the dim, or pairs its positions, is slow at that weight. Once one has had more
# elements than this in its steps, the dim is dealt shorter, by at most the second factor.
MOST_EFFORT, MOST_SHORTENED = 2**21, 8


def is_long_sum(recipe: Recipe) -> bool:
    return any(array.pattern == PATTERN for array in recipe.arrays.values())


def _holders(space: Space, dims: dict[str, int], name: str) -> list[str]:
    """The inputs that can take the pattern and grow with a dim, or whose shape is not known."""
    shorter = dims | {name: space.dims[name].lo}

    def grows(slot: Slot) -> bool:
        return slot.shape is None or shape_of(slot.shape, dims) != shape_of(slot.shape, shorter)

    return [key for key, slot in space.slots.items() if PATTERN in slot.patterns and grows(slot)]


class LongSums:
    """Deals each long dim with each narrow dtype. Any dim may be the one that a kernel sums over."""

    def __init__(self, space: Space, generator: random.Random) -> None:
        self._space, self._random = space, generator
        narrow = [dtype for dtype in space.dtypes if is_float(dtype) and format_of(dtype).mantissa_bits < 12]
        long = [dim for dim in free_dims(space) if dim.hi >= SHORTEST]
        self._deck = Deck(list(itertools.product(long, narrow)))
        self._longest = {dim.name: dim.hi for dim in long}

    def learn(self, recipe: Recipe, effort: float) -> None:
        if effort > MOST_EFFORT:
            name = max(self._longest, key=recipe.dims.__getitem__)
            size = recipe.dims[name] * max(MOST_EFFORT / effort, 1 / MOST_SHORTENED)
            self._longest[name] = min(self._longest[name], int(size))

    def deal(self) -> list[Recipe]:
        """A few cases of one shape, each with the pattern in another input."""
        if (card := self._deck.deal(self._random)) is None or (dims := self._sizes(card[0])) is None:
            return []
        holders = _holders(self._space, dims, card[0].name)
        self._random.shuffle(holders)
        options = draw_options(self._random.randrange, self._space)
        return [
            attrs.evolve(self._recipe(card[1], dims, holder), options=options)
            for holder in itertools.islice(itertools.cycle(holders), CASES_PER_SHAPE)
        ]

    def _sizes(self, long: Dim) -> dict[str, int] | None:
        space = self._space
        short = {n: dim.sizes[position_of(dim, self._random.choice(SHORT))] for n, dim in space.dims.items()}
        ranks = {shape.rank.name: shape.rank.sizes[position_of(shape.rank, 2)] for shape in space.shapes}
        for others in (short | ranks, space.smallest | ranks):
            size = min(raised(space, others, long.name, WEIGHT)[long.name], self._longest[long.name])
            dims = others | {long.name: long.sizes[position_of(long, size)]}
            if dims[long.name] >= SHORTEST and space.possible(dims):
                return dims
        return None

    def _recipe(self, dtype: str, dims: dict[str, int], holder: str) -> Recipe:
        recipe = plain_recipe(self._space, dtype, dims, self._random.getrandbits(24))
        partner, indices = self._random.choice(PARTNERS), self._random.choice(("equal", "random"))
        arrays = {}
        for name, array in recipe.arrays.items():
            slot = self._space.slots[name]
            pattern = PATTERN if name == holder else indices if slot.indexing else partner
            arrays[name] = attrs.evolve(array, pattern=pattern) if pattern in slot.patterns else array
        return attrs.evolve(recipe, arrays=arrays)
