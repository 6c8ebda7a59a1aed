"""Cases aimed at the branches of a simulated kernel that no case has taken, or that few have."""

import math
import random
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import attrs

from kernfuzz.data.recipe import Case, Recipe
from kernfuzz.data.trace import Fork, Operands, Trace
from kernfuzz.generate.draw import draw_recipe, mutate, redraw
from kernfuzz.generate.nudges import Gap, gap_of, rescaled, resized
from kernfuzz.generate.sampler import HEAVY
from kernfuzz.generate.sizes import filled, pick, raised
from kernfuzz.generate.space import Space

# The most of a target's calls that are steered. A heavy case counts as several.
SHARE = 1 / 3
# Cases are dealt a few at a time, so that the next ones start from the best of these.
ROUND = 8
PARENTS = 3
# A way that no case can take must cost little: it gets this many tries after its last progress, and then
# this share of the calls.
PATIENCE, TRICKLE = 32, 0.01
# If this many cases all compared the same numbers, those do not depend on the case.
CONSTANT_AFTER = 24
# A way is rare until it has been taken this many times and by this share of the calls, or by a tenth of them.
ENOUGH_HITS, ENOUGH_SHARE, COMMON_SHARE = 12, 0.02, 0.1
# Varying a case may lose its way, so it is tried this many times for each hit that is wanted.
TRIES_PER_HIT = 3
# A loop that has had no second round in this many calls gets the largest sizes.
SINGLE_ROUNDS = 24
# Draws until a change is found that has not been tried.
ATTEMPTS = 8


class _Parent(NamedTuple):
    distance: float
    weight: int
    recipe: Recipe
    gaps: tuple[Gap, ...] = ()


def _distance(gap: Gap) -> float:
    """Below 1, which is that of a comparison that was never made."""
    return 1 - 1 / (1 + math.log1p(abs(gap.shift)))


@attrs.define(eq=False)
class _Way:
    """One way out of a fork that some case has reached."""

    second_round: bool  # of a loop, which sizes lead to, and no comparison
    hits: int = 0
    misses: int = 0
    spent: float = 0.0  # on it since it last came nearer, or was first taken
    # The passing cases that came nearest, or once it has been taken, the lightest that took it.
    parents: list[_Parent] = attrs.field(factory=list)
    operands: set[tuple[Operands | None, ...]] = attrs.field(factory=set)  # up to two different ones

    def offer(self, parent: _Parent) -> None:
        if len(self.parents) == PARENTS and parent[:2] >= self.parents[-1][:2]:
            return
        if self.parents and parent.distance < self.parents[0].distance:
            self.spent = 0.0
        place = (parent.recipe.dims, parent.recipe.options)
        twins = [each for each in self.parents if (each.recipe.dims, each.recipe.options) == place]
        if all(parent.distance < twin.distance for twin in twins):
            others = [each for each in self.parents if each not in twins]
            self.parents = sorted([*others, parent], key=lambda each: each[:2])[:PARENTS]

    def is_rare(self, calls: int) -> bool:
        return 0 < self.hits < min(ENOUGH_HITS + ENOUGH_SHARE * calls, max(COMMON_SHARE * calls, 2))

    def wants_cases(self, calls: int) -> bool:
        if not self.parents:
            return False
        if self.hits:
            return self.is_rare(calls) and self.spent < TRIES_PER_HIT * (ENOUGH_HITS + ENOUGH_SHARE * calls)
        movable = len(self.operands) > 1 or self.misses < CONSTANT_AFTER
        return movable and self.spent < PATIENCE + TRICKLE * calls


class Steering:
    """It depends only on the seed and on what it has learnt, and deals nothing until it has seen a trace."""

    def __init__(self, space: Space, seed: str) -> None:
        self._space, self._random = space, random.Random(f"{seed} steer")
        self._ways: dict[tuple[str, int], _Way] = {}
        self._calls, self._spent = 0, 0.0
        self._tried: set[int] = set()
        self._largest = self._large_sizes()

    def _large_sizes(self) -> Iterator[dict[str, int]]:
        """Each dim alone at its largest, and then all: a persistent kernel's loop needs many tiles."""
        space = self._space
        yield from (raised(space, space.smallest, name) for name in space.active(space.smallest))
        yield filled(self._random.randrange, space, dict(space.smallest))

    def learn(self, case: Case, trace: Trace, *, passed: bool) -> None:
        """A way that a failing case took is not sought again, and that case is not varied."""
        self._calls += 1
        usable, weight = passed and not case.pinned, self._space.weight(case.recipe.dims)
        for key, ran in trace.ran.items():
            for fork, taken, bit in trace.outlines[key].ways():
                if not ran >> fork.statement & 1:
                    continue
                if (way := self._ways.get((key, bit))) is None:
                    way = self._ways[key, bit] = _Way(fork.loop and not taken)
                if ran & bit:
                    if not way.hits:
                        way.parents, way.spent = [], 0.0
                    way.hits += 1
                    if usable:
                        way.offer(_Parent(0.0, weight, case.recipe))
                elif usable and not (way.hits or way.second_round):
                    operands = tuple(trace.compared.get((key, each.number)) for each in fork.comparisons)
                    _missed(way, fork, taken, operands, _Parent(0.0, weight, case.recipe))

    @property
    def kept(self) -> list[Recipe]:
        """For a later run: a case for each rare way, and the nearest one to each way not yet taken."""
        ways = (way for way in self._ways.values() if not way.hits or way.is_rare(self._calls))
        return [way.parents[0].recipe for way in ways if way.parents]

    def deal(self) -> Iterator[Recipe]:
        if self._calls >= SINGLE_ROUNDS and any(
            way.second_round and not way.hits for way in self._ways.values()
        ):
            for dims in filter(self._space.possible, self._largest):
                yield draw_recipe(self._random.randrange, self._space, dims)
        for _ in range(ROUND):
            wanting = [way for way in self._ways.values() if way.wants_cases(self._calls)]
            if not wanting or self._spent >= SHARE * self._calls:
                return
            way = min(wanting, key=lambda each: (each.hits > 0, each.spent))
            recipe = self._varied(way) if way.hits else self._nearer(way)
            cost = 1 + self._space.weight(recipe.dims) / HEAVY
            way.spent, self._spent = way.spent + cost, self._spent + cost
            yield attrs.evolve(recipe, reuse=False, schedule=self._random.getrandbits(32))

    def _varied(self, way: _Way) -> Recipe:
        """Either may be what takes the way: the sizes and options, or the values."""
        parent, change = self._random.choice(way.parents).recipe, self._random.choice((redraw, mutate))
        if way.second_round:  # what one round carries to the next shows only with some values and dtypes
            parent, change = attrs.evolve(parent, dtype=self._random.choice(self._space.dtypes)), redraw
        return attrs.evolve(change(self._random.randrange, self._space, parent), tuning=parent.tuning)

    def _nearer(self, way: _Way) -> Recipe:
        choose = self._random.randrange
        for _ in range(ATTEMPTS):
            parent = way.parents[min(choose(len(way.parents)), choose(len(way.parents)))]
            gap = self._random.choice(parent.gaps)
            # Whole numbers are seldom values, and others seldom sizes.
            nudge = pick(choose, {resized: 9, rescaled: 1} if gap.is_whole else {resized: 1, rescaled: 3})
            recipe = nudge(choose, self._space, parent.recipe, gap)
            if recipe != parent.recipe and (mark := zlib.crc32(repr(recipe).encode())) not in self._tried:
                self._tried.add(mark)
                return recipe
        return self._varied(way)


def _missed(
    way: _Way, fork: Fork, taken: bool, operands: tuple[Operands | None, ...], parent: _Parent
) -> None:
    way.misses += 1
    if len(way.operands) < 2:
        way.operands.add(operands)
    made = [(pair, each.holds) for pair, each in zip(operands, fork.comparisons, strict=True) if pair]
    if gaps := tuple(filter(None, (gap_of(pair, holds, taken) for pair, holds in made))):
        distance = sum(map(_distance, gaps)) + len(operands) - len(made)
        way.offer(parent._replace(distance=distance, gaps=gaps))
