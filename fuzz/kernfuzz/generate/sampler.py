"""The order of a target's calls: seeded draws, mutations of the closest calls, and hostile histories."""

import collections
import enum
import functools
import random
from collections.abc import Iterator, Sequence

import attrs

from kernfuzz.data.recipe import Call, Case, Recipe
from kernfuzz.generate.decks import Deck, Sizes, boundaries, narrow_tails
from kernfuzz.generate.draw import draw_layouts, draw_options, draw_recipe, mutate, plain_recipe, redraw
from kernfuzz.generate.long_sums import LongSums
from kernfuzz.generate.profile import Profile
from kernfuzz.generate.sizes import filled
from kernfuzz.generate.strategy import hypothesis_recipes
from kernfuzz.patterns.layouts import CONTIGUOUS, STRIDE_ZERO

# Value draws per shape. jax compiles for each shape, so it gets more of them.
DRAWS = {"jax": (4, 8, 12)}
DEFAULT_DRAWS = (1, 1, 2, 3, 4)
# A case above this weight takes longer than a compilation, and is drawn at most twice per shape.
HEAVY = 2**15
HYPOTHESIS_BATCH = 32
# The share of shapes built around a boundary size: until each has been met once, and afterwards.
FIRST_DECK_SHARE, DECK_SHARE = 0.6, 0.12
# The same for pairs of sizes, which start once the boundaries have been met.
FIRST_TAILS_SHARE, TAILS_SHARE = 0.25, 0.03
# This shape is as large as the target allows: late, as it is slow, and not left to chance.
LARGEST_SHAPE = 200
# Cases above this weight wait for so many shapes. One of them could take all the time of a short run.
SLOW, QUICK_SHAPES = 2**16, 16
# Long sums follow one shape in so many: often in the first shapes after the quick ones, and then seldom.
FIRST_SUMS_EVERY, SUMS_EVERY, FIRST_SUMS_SHAPES = 12, 96, 200
ELITES = 8
# The share of cases after which the layouts are drawn again. About half of those draws change one.
RELAID_SHARE = 0.6
# A case in another layout costs a quarter of a new one or less, as its truth is known. From this shape on,
# when the common values and sizes have been met, a case is followed by up to this many of them.
LATE_SHAPE, LATE_RELAYS = 700, 3
# Saved cases join the mutations only after this many shapes: a short run does not depend on the corpus.
CORPUS_AFTER = 1000


class Role(enum.StrEnum):
    CASE = "case"  # judged and counted
    REPEAT = "repeat"  # only judged
    BYSTANDER = "bystander"  # only leaves state


@attrs.frozen
class Step:
    call: Call
    role: Role = Role.CASE
    spare: bool = False  # it is dropped if its truth is slow


class Sampler:
    """An endless stream of steps. It depends on the seed, and on how close earlier cases came to failing."""

    def __init__(
        self,
        profile: Profile,
        seed: int,
        *,
        hypothesis_share: float,
        neighbours: Sequence[Profile] = (),
        saved: Sequence[Recipe] = (),
    ) -> None:
        self._profile, self._space, self.seed = profile, profile.space, seed
        self._neighbours, self._saved = neighbours, saved
        self._hypothesis_share = hypothesis_share
        # Separate streams, so that other targets and feedback leave the blind draws as they are.
        self._random, self._mutating, self._mixing = (
            random.Random(f"{seed} {profile.name} {purpose}") for purpose in ("draw", "mutate", "mix")
        )
        self._elites: list[tuple[float, Recipe]] = []
        self._from_hypothesis: list[Recipe] = []
        self._earlier: collections.deque[Case] = collections.deque(maxlen=16)
        self._shapes = 0
        self._boundaries = Deck(boundaries(self._space))
        self.long_sums = LongSums(self._space, random.Random(f"{seed} {profile.name} sums"))
        self.interpreted = False  # then the kernel, and not the truth, is what a case costs
        self.steps = self._steps()

    @property
    def elites(self) -> list[tuple[float, Recipe]]:
        return self._elites

    def learn(self, recipe: Recipe, ratio: float) -> None:
        """Keep the passing cases that came nearest to their budget."""
        ratio = round(ratio, 2)  # so that the order of a sum seldom changes the choice
        better = ratio > 0 and (len(self._elites) < ELITES or ratio > self._elites[-1][0])
        if better and self._space.weight(recipe.dims) <= HEAVY:
            others = [elite for elite in self._elites if elite[1].dims != recipe.dims or elite[0] >= ratio]
            self._elites = sorted([*others, (ratio, recipe)], key=lambda elite: -elite[0])[:ELITES]

    def _step(self, recipe: Recipe) -> Step:
        return Step(Call(self._profile.name, Case(recipe)))

    def _steps(self) -> Iterator[Step]:
        for example in self._profile.examples:
            yield from (Step(call, Role.BYSTANDER) for call in example.calls[:-1])
            yield Step(example.calls[-1])
            yield from (Step(example.calls[-1], Role.REPEAT) for _ in range(example.repeats - 1))
        draws = DRAWS.get(self._profile.backend, DEFAULT_DRAWS)
        waiting: list[Step] = []
        while True:
            self._shapes += 1
            group = self._group(head := self._in_turn(self._head()), self._random.choice(draws))
            if self._shapes <= QUICK_SHAPES and self._is_slow(head):
                waiting += group
            else:
                yield from group
            if self._shapes == QUICK_SHAPES:
                yield from waiting
            if self._sums_are_due():
                yield from (attrs.evolve(self._step(each), spare=True) for each in self.long_sums.deal())
            parents = [recipe for _, recipe in self._elites]
            parents += self._saved if self._shapes > CORPUS_AFTER else []
            if self._hypothesis_share < 1 and parents and self._mutating.random() < 0.3:
                yield self._step(
                    mutate(self._mutating.randrange, self._space, self._mutating.choice(parents))
                )

    def _sums_are_due(self) -> bool:
        since = self._shapes - QUICK_SHAPES
        every = FIRST_SUMS_EVERY if since < FIRST_SUMS_SHAPES else SUMS_EVERY
        return self._hypothesis_share < 1 and since >= 0 and since % every == 0

    def _is_slow(self, recipe: Recipe) -> bool:
        return self._space.weight(recipe.dims) > max(SLOW, 2 * self._space.weight(self._space.smallest))

    def _in_turn(self, recipe: Recipe) -> Recipe:
        """Where each shape is compiled, a short run meets few. So the first ones take the dtypes in turn."""
        dtypes = self._space.dtypes
        if self._profile.backend not in DRAWS or self._shapes > len(dtypes):
            return recipe
        if (dtype := dtypes[self._shapes - 1]) == recipe.dtype:
            return recipe
        return redraw(self._random.randrange, self._space, attrs.evolve(recipe, dtype=dtype))

    def _head(self) -> Recipe:
        choose = self._random.randrange
        if self._shapes == LARGEST_SHAPE and self._hypothesis_share < 1:
            recipe = draw_recipe(choose, self._space)
            return attrs.evolve(recipe, dims=filled(choose, self._space, recipe.dims))
        if self._random.random() < self._hypothesis_share:
            if not self._from_hypothesis:
                batch = hypothesis_recipes(self._space, self._random.getrandbits(64), HYPOTHESIS_BATCH)
                self._from_hypothesis = batch[1:] or batch  # every batch starts with the same simplest recipe
            return self._from_hypothesis.pop()
        return draw_recipe(choose, self._space, self._dealt())

    @functools.cached_property
    def _tails(self) -> Deck[Sizes]:
        """Built late: it weighs every pair of dims, and a short run never gets this far."""
        return Deck(narrow_tails(self._space))

    def _dealt(self) -> Sizes | None:
        chance, early = self._random.random(), self._boundaries.is_new
        if chance < (FIRST_DECK_SHARE if early else DECK_SHARE):
            return self._boundaries.deal(self._random)
        if not early and 1 - chance < (FIRST_TAILS_SHARE if self._tails.is_new else TAILS_SHARE):
            return self._tails.deal(self._random)
        return None

    def _group(self, recipe: Recipe, draws: int) -> Iterator[Step]:
        """Cases at one shape, with what provokes state between them."""
        chance, name = self._random.random, self._profile.name
        heavy = self._space.weight(recipe.dims) > HEAVY
        for index in range(min(draws, 2) if heavy else draws):
            recipe = self._varied(recipe) if index else recipe
            yield from self._bystanders(recipe)
            step = self._step(recipe)
            yield step
            if chance() < (0.5 if self._profile.deterministic else 0.06 if index else 0.2):
                yield Step(Call(name, step.call.case.with_recipe(stress=not recipe.stress)), Role.REPEAT)
            yield from map(self._step, self._relays(recipe))
        if self._earlier and chance() < 0.05:
            yield Step(Call(name, self._random.choice(self._earlier)), Role.REPEAT)
        if not heavy:
            self._earlier.append(step.call.case)

    def _varied(self, recipe: Recipe) -> Recipe:
        choose, kind = self._random.randrange, self._random.random()
        if kind < 0.25:
            return attrs.evolve(redraw(choose, self._space, recipe, same_layouts=True), reuse=True)
        # A cache whose key lacks the dtype or an option shows only when that changes at one shape.
        if kind < 0.37:
            recipe = attrs.evolve(recipe, dtype=self._random.choice(self._space.dtypes))
        elif kind < 0.55 and self._space.choices:
            name = self._random.choice(list(self._space.choices))
            changed = {name: draw_options(choose, self._space)[name]}
            recipe = attrs.evolve(recipe, options=recipe.options | changed)
        return redraw(choose, self._space, recipe)

    def _relays(self, recipe: Recipe) -> Iterator[Recipe]:
        late = self._shapes >= LATE_SHAPE and not self.interpreted
        met = [recipe]
        for _ in range(LATE_RELAYS if late else self._random.random() < RELAID_SHARE):
            if (relaid := self._relaid(recipe)) and relaid not in met:
                met.append(relaid)
                yield relaid

    def _relaid(self, recipe: Recipe) -> Recipe | None:
        """The same values in other strides. Their truth is already computed, so the case is a cheap one."""
        changed = {}
        for name, layout in draw_layouts(self._random.randrange, self._space, recipe.dims).items():
            layouts = {layout, recipe.arrays[name].layout}
            # Stride 0 changes the values.
            if len(layouts) > 1 and layouts.isdisjoint(STRIDE_ZERO) and not layouts <= set(CONTIGUOUS):
                changed[name] = attrs.evolve(recipe.arrays[name], layout=layout)
        return attrs.evolve(recipe, arrays=recipe.arrays | changed, reuse=False) if changed else None

    def _bystanders(self, recipe: Recipe) -> Iterator[Step]:
        """Now and then, another target just before this one: at the same sizes where it takes them."""
        if self._neighbours and self._mixing.random() < 0.03:
            other = self._mixing.choice(self._neighbours)
            space = other.space
            dtype = recipe.dtype if recipe.dtype in space.dtypes else space.dtypes[0]
            first = plain_recipe(space, dtype, recipe.dims, self._mixing.getrandbits(24))
            if space.objection(first) or space.excess(first.dims, HEAVY) > 1:
                first = attrs.evolve(first, dims=space.smallest)
            yield Step(Call(other.name, Case(first)), Role.BYSTANDER)
