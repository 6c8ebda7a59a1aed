"""What only a kernel's own calls reveal that it has: autotune configurations, and a simulator's schedule.

They are laid over the sampler's steps, from a stream of their own, so a seed draws the same sizes and values
whatever is learnt. The steps of a kernel that has neither pass through untouched.
"""

import random
from collections.abc import Iterable, Iterator

import attrs

from kernfuzz.data.recipe import Call
from kernfuzz.data.tuning import FIRST_CONFIGURATION, Trials, Tuned, Tuning, in_order
from kernfuzz.generate.profile import Profile
from kernfuzz.generate.sampler import Role, Step

# A choice lasts for this many cases at one shape, so that they share its compilation.
CASES_PER_CHOICE = 4
# One choice in so many is a first call, which compiles several configurations. The second choice is.
FIRST_CALL_EVERY = 12
# A configuration that has not run yet is dealt this often before it waits for its turn like the others.
EAGER_DEALS = 3


@attrs.define
class _Kernel:
    """Its configurations are dealt from a shuffled deck of its own, so that several kernels combine."""

    # Those that pruning has left in some case, each with how often it is still to be dealt out of turn.
    eager: dict[str, int] = attrs.field(factory=dict)
    deck: list[str] = attrs.field(factory=list)

    def learn(self, tuned: Tuned) -> None:
        self.eager |= {name: EAGER_DEALS for name in tuned.offered if name not in self.eager}
        self.eager |= dict.fromkeys(
            tuned.dropped if tuned.tried else (tuned.configuration, *tuned.dropped), 0
        )

    def deal(self, generator: random.Random) -> str:
        if most := max(self.eager.values()):
            name = generator.choice([name for name, left in self.eager.items() if left == most])
            self.eager[name] -= 1
            return name
        self.deck = self.deck or generator.sample(list(self.eager), len(self.eager))
        return self.deck.pop()


class Variants:
    def __init__(self, profile: Profile, seed: int) -> None:
        self._profile, self._random = profile, random.Random(f"{seed} {profile.name} variants")
        self._kernels: dict[str, _Kernel] = {}
        self._simulated = False
        self._tuning, self._schedule = FIRST_CONFIGURATION, 0
        self._shape: object = None
        self._choices = self._left = 0  # made so far; cases that the latest still serves

    def learn(self, tuned: Iterable[Tuned], *, simulated: bool) -> None:
        self._simulated |= simulated
        for each in in_order(tuned):
            self._kernels.setdefault(each.kernel, _Kernel()).learn(each)

    def applied(self, steps: Iterable[Step]) -> Iterator[Step]:
        for step in steps:
            yield step if step.role is Role.BYSTANDER else self.of(step)

    def of(self, step: Step) -> Step:
        """A repeat keeps the choices of the case before it, or its results could differ by right."""
        case = step.call.case
        recipe = case.recipe
        if step.role is Role.CASE:
            self._schedule = self._random.getrandbits(32) if self._simulated else 0
            if self._kernels:
                self._choose((recipe.dtype, recipe.dims))
        # A mutation brings its parent's choices.
        if (recipe.tuning, recipe.schedule) == (self._tuning, self._schedule):
            return step
        case = case.with_recipe(tuning=self._tuning, schedule=self._schedule)
        return Step(Call(step.call.target, case), step.role)

    def _choose(self, shape: object) -> None:
        self._left -= 1
        if self._left > 0 and shape == self._shape:
            return
        # Trials write what a configuration leaves unwritten, so a first call uses up nobody's turn.
        first = self._choices % FIRST_CALL_EVERY == 1
        eager = any(any(kernel.eager.values()) for kernel in self._kernels.values())
        chosen = {
            name: self._random.choice(list(kernel.eager)) if first else kernel.deal(self._random)
            for name, kernel in self._kernels.items()
        }
        self._tuning = Tuning(chosen, Trials.FIRST_CALL if first else Trials.NEVER)
        self._shape, self._choices = shape, self._choices + 1
        self._left = 1 if eager else CASES_PER_CHOICE
