"""What only a kernel's own calls reveal that it has: autotune configurations; outputs of flags; a
simulator's schedules, vast arrays and runs thread by thread.

They are laid over the sampler's steps, from a stream of their own, so a seed draws the same sizes and values
whatever is learnt. The steps of a kernel that has none pass through untouched.
"""

import random
from collections.abc import Iterable, Iterator

import attrs

from kernfuzz.data.recipe import Call, Case
from kernfuzz.data.tuning import FIRST_CONFIGURATION, Trials, Tuned, Tuning, in_order
from kernfuzz.data.verdict import ThreadRisk
from kernfuzz.generate.profile import Profile
from kernfuzz.generate.sampler import Role, Step
from kernfuzz.generate.vast import draw_vast

# A choice lasts for this many cases at one shape, so that they share its compilation.
CASES_PER_CHOICE = 4
# One choice in so many is a first call, which compiles several configurations. The second choice is.
FIRST_CALL_EVERY = 12
# A configuration that has not run yet is dealt this often before it waits for its turn like the others.
EAGER_DEALS = 3
# A vast case comes before one case in so many: often at first, and seldom after this many of them.
FIRST_VAST_EVERY, VAST_EVERY, FIRST_VAST_CASES = 6, 48, 12
# A case that runs thread by thread costs a whole compilation. Threads race mostly where a kernel works in
# place, so there one case in few does, until there have been so many.
THREADS_EVERY, IN_PLACE_EVERY, FIRST_IN_PLACE_CASES = 96, 4, 16
# Where the risk is low, the gap between such cases doubles, up to this many times.
LOW_RISK_DOUBLINGS = 3
# Every other poison is odd, and so a flag that is set. With such an output, one case in so many has zeros.
ZEROS_EVERY = 3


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
        self._simulated = self._threads = self._zeros = False
        self._flags, self._flag_cases = False, 0
        self._risk = ThreadRisk.LOW
        self._tuning, self._schedule = FIRST_CONFIGURATION, 0
        self._shape: object = None
        self._choices = self._left = 0  # made so far; cases that the latest still serves
        self._vast_cases = self._since_vast = 0
        self._thread_cases, self._since_threads = 0, THREADS_EVERY * 3 // 4

    def learn(
        self,
        tuned: Iterable[Tuned],
        *,
        simulated: bool,
        risk: ThreadRisk = ThreadRisk.LOW,
        flags: bool = False,
    ) -> None:
        self._flags |= flags
        self._simulated |= simulated
        self._risk = max(self._risk, risk)
        for each in in_order(tuned):
            self._kernels.setdefault(each.kernel, _Kernel()).learn(each)

    def applied(self, steps: Iterable[Step]) -> Iterator[Step]:
        follows = True  # a call that is meant to come just before this one
        for step in steps:
            if self._simulated and step.role is Role.CASE and not follows:
                yield from self._vast(step)
            follows = step.role is Role.BYSTANDER
            yield step if follows else self.of(step)

    def _vast(self, before: Step) -> Iterator[Step]:
        """When one is due: the values of the coming case, with the next array in turn vast."""
        space, case = self._profile.space, before.call.case
        self._since_vast += 1
        every = FIRST_VAST_EVERY if self._vast_cases < FIRST_VAST_CASES else VAST_EVERY
        if self._since_vast < every or case.pinned or case.recipe.reuse:
            return
        names = list(space.slots)
        turn = self._vast_cases % max(len(names), 1)
        self._since_vast, self._vast_cases = 0, self._vast_cases + 1
        drawn = (
            draw_vast(self._random.randrange, space, case.recipe, n) for n in names[turn:] + names[:turn]
        )
        if recipe := next(filter(None, drawn), None):
            yield self._chosen(Step(Call(before.call.target, Case(recipe))))

    def of(self, step: Step) -> Step:
        if name := step.call.case.recipe.vast:  # a mutation of a saved case, whose sizes may not suit it
            case = step.call.case.with_array(name, layout=self._profile.space.slots[name].layouts[0])
            step = Step(Call(step.call.target, case), step.role)
        return self._chosen(step)

    def _chosen(self, step: Step) -> Step:
        """A repeat keeps the choices of the case before it, or its results could differ by right."""
        case = step.call.case
        recipe = case.recipe
        if step.role is Role.CASE:
            self._flag_cases += self._flags
            self._zeros = self._flag_cases % ZEROS_EVERY == 1
            self._schedule = self._random.getrandbits(32) if self._simulated else 0
            if self._kernels:
                self._choose((recipe.dtype, recipe.dims))
            suits = self._simulated and not recipe.vast and self._tuning.trials is not Trials.FIRST_CALL
            self._threads = suits and self._threads_are_due()
        if self._zeros:
            case = case.with_recipe(poison="zero")
        # A mutation brings its parent's choices.
        elif (recipe.tuning, recipe.schedule, recipe.threads) == (
            self._tuning,
            self._schedule,
            self._threads,
        ):
            return step
        case = case.with_recipe(tuning=self._tuning, schedule=self._schedule, threads=self._threads)
        return Step(Call(step.call.target, case), step.role, step.spare)

    def _thread_gap(self) -> int:
        if self._risk is ThreadRisk.LOW:
            return THREADS_EVERY << min(self._thread_cases, LOW_RISK_DOUBLINGS)
        often = self._risk is ThreadRisk.HIGH and self._thread_cases < FIRST_IN_PLACE_CASES
        return IN_PLACE_EVERY if often else THREADS_EVERY

    def _threads_are_due(self) -> bool:
        self._since_threads += 1
        if self._since_threads < self._thread_gap():
            return False
        self._thread_cases, self._since_threads = self._thread_cases + 1, 0
        return True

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
