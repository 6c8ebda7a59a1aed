"""Sizes that are dealt from shuffled decks and not drawn, so that bad luck cannot leave one out for long."""

import itertools
import random
from typing import Generic, TypeVar

import attrs

from kernfuzz.declare.sizes import Dim, position_of
from kernfuzz.generate.sizes import ANY_WEIGHT, SMALL
from kernfuzz.generate.space import Space

Sizes = dict[str, int]
Card = TypeVar("Card")


def free_dims(space: Space) -> list[Dim]:
    axes = {axis.name for shape in space.shapes for axis in shape.axes[1:]}
    return [dim for dim in space.dims.values() if len(dim.sizes) > 1 and dim.name not in axes]


def _powers(dim: Dim) -> list[int]:
    return [position_of(dim, 2**exponent) for exponent in range(dim.hi.bit_length() + 1)]


def boundaries(space: Space) -> list[Sizes]:
    """What every run should meet early: each dim's bounds, and each power of two with its neighbours."""
    cards = []
    for dim in free_dims(space):
        near = {0, len(dim.sizes) - 1, *(place + shift for place in _powers(dim) for shift in (-1, 0, 1))}
        cards += [{dim.name: dim.sizes[place]} for place in sorted(near) if 0 <= place < len(dim.sizes)]
    return cards


def narrow_tails(space: Space) -> list[Sizes]:
    """One dim just past a power of two, and another tiny: each tiny size may have a code path of its own."""
    cards = []
    for long, narrow in itertools.permutations(free_dims(space), 2):
        tails = {long.sizes[place + 1] for place in _powers(long) if place + 1 < len(long.sizes)}
        pairs = itertools.product(sorted(tails), narrow.sizes[: SMALL + 1])
        cards += [{long.name: n, narrow.name: m} for n, m in pairs if n > 2 * SMALL and 0 < m <= SMALL]
    return [card for card in cards if space.excess(space.smallest | card, ANY_WEIGHT) <= 1]


@attrs.define
class Deck(Generic[Card]):
    cards: list[Card]
    _dealt: int = 0

    @property
    def is_new(self) -> bool:
        """Whether some card has never been dealt."""
        return self._dealt < len(self.cards)

    def deal(self, generator: random.Random) -> Card | None:
        if not self.cards:
            return None
        if (place := self._dealt % len(self.cards)) == 0:
            generator.shuffle(self.cards)
        self._dealt += 1
        return self.cards[place]
