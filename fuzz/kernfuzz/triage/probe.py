"""Finding what a failure needs, by varying one thing at a time."""

import itertools
import math
import random
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs

from kernfuzz.data.needs import (
    BY_VALUE,
    FIRST_CALL,
    Need,
    SizeRule,
    Trigger,
    one_of_configurations,
    one_of_values,
)
from kernfuzz.data.recipe import Call, Case, Recipe, json_text
from kernfuzz.data.tuning import FIRST_CONFIGURATION, Trials, Tuning, configurations_of, not_followed
from kernfuzz.data.verdict import CRASH, HANG, Outcome
from kernfuzz.declare.inputs import Indices, Offsets
from kernfuzz.declare.sizes import Dim, position_of, shape_of, size_of
from kernfuzz.generate.space import Space
from kernfuzz.generate.vast import row_dims
from kernfuzz.patterns.indices import make_offsets
from kernfuzz.shrink.fields import SMALL_SCHEDULES
from kernfuzz.shrink.redrawing import reseeded
from kernfuzz.shrink.resize import resized
from kernfuzz.triage.experiments import Experiments
from kernfuzz.triage.reproduce import Reproducer
from kernfuzz.triage.variations import can_be_distinct, with_plain_values, without_duplicates

MODULI = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
ODD_MODULI = (3, 5, 7)
LEAST_TILE, USUAL_TILE = 8, 64
# A probe may be this many times the failing case, or this large outright.
GROWTH, SMALL_WEIGHT = 4, 2**14
MAX_OPTION_VALUES = 8
# Each configuration costs a compilation. If this many, from all over the list, fail, the rest are left.
AGREEING_CONFIGURATIONS = 8
# One probe is at a dim's upper bound, and may be this large.
FAR_WEIGHT = 2**17
# Other values that are tried before a pass is believed.
REDRAWS = 4
# An error within this many budgets passes at sizes where the budget is wider, which says nothing of tiles.
MARGINAL_RATIO = 64

# How an earlier call's size may have to follow the victim's, which was `was` and is `now`: not at all, in
# proportion, or at a fixed distance.
Follow = Callable[[int, int, int], int]
_FOLLOWS: list[Follow] = [
    lambda size, was, now: size,
    lambda size, was, now: size * now // max(was, 1),
    lambda size, was, now: size + now - was,
]


def _kept_relation(own: Any, was: Any, now: Any) -> Any:
    """An earlier call's dtype or option: the same as the victim's if it was, and another if it was not."""
    if json_text(own) == json_text(was):
        return now
    return was if json_text(own) == json_text(now) else own


def _rules(size: int, seen: Mapping[int, bool], noisy: bool) -> Iterator[SizeRule]:
    """From the simplest. Where the values matter, other sizes fail by chance, and only a tile is believed."""
    yield SizeRule(size)
    if not noisy:
        yield SizeRule(size, size)
    for modulus in [m for m in MODULI if m >= LEAST_TILE] if noisy else (*MODULI, *ODD_MODULI):
        if seen.get(size + modulus):
            yield SizeRule(size, None, modulus, size % modulus)
        yield SizeRule(size, None, modulus, None)
    yield SizeRule(size, powers=False)
    if not noisy and seen.get(2 * size):
        yield SizeRule(size, powers=True)
    if not noisy:
        yield SizeRule(size, max(itertools.takewhile(seen.__getitem__, sorted(seen))))


def _best_rule(size: int, seen: Mapping[int, bool], noisy: bool) -> SizeRule:
    """Of the rules that admit no passing size, the one that covers most: a second fault may own the rest."""
    rules = [rule for rule in _rules(size, seen, noisy) if size in rule]
    sound = [rule for rule in rules if all(seen[n] for n in seen if n in rule)]
    # Among a few sizes some odd modulus always fits a part, so it is believed only if it explains them all.
    loose = [rule for rule in sound if noisy or rule.modulus in ODD_MODULI]
    sound = [rule for rule in sound if rule not in loose or all(n in rule for n in seen if seen[n])]
    return max(sound, key=lambda rule: sum(n in rule for n in seen), default=SizeRule(size))


def _size_probes(dim: Dim, size: int) -> list[int]:
    here = position_of(dim, size)
    sizes = [dim.sizes[min(here + step, len(dim.sizes) - 1)] for step in (1, 2, 3)]
    for modulus in MODULI:
        sizes += [size + modulus, (size // modulus + 1) * modulus, 3 * modulus]
    return sorted(
        {probe for probe in (*sizes, 2 * size, 2 * size + 1) if probe > size and probe in dim.sizes}
    )


@attrs.define
class Probe:
    experiments: Experiments
    reproducer: Reproducer
    spaces: Mapping[str, Space]
    deadline: float
    outputs: set[str]
    simulated: bool = False
    configurations: dict[str, list[str]] = attrs.field(factory=dict)  # by autotuned kernel
    untested: set[str] = attrs.field(factory=set, init=False)  # aspects that could not be taken away
    passed: list[Recipe] = attrs.field(factory=list, init=False)
    by_chance: bool = False  # some values of the case's patterns fail, and some do not
    marginal: bool = False

    @property
    def case(self) -> Case:
        return self.reproducer.victim.case

    @property
    def space(self) -> Space:
        return self.spaces[self.reproducer.victim.target]

    @property
    def fixed_dims(self) -> list[str]:
        """The rows of a vast array stand for any number that reaches as far, so theirs is no need."""
        recipe = self.case.recipe
        return row_dims(self.space, recipe.vast, recipe.dims) if recipe.vast else []

    def affordable(self, dims: dict[str, int], small: int = SMALL_WEIGHT) -> bool:
        space, weight = self.space, self.space.weight(self.case.recipe.dims)
        limit = max(GROWTH * weight, small)
        return space.possible(dims) and (space.excess(dims, limit) <= 1 or space.weight(dims) <= weight)

    def fails(self, case: Case | None) -> bool | None:
        """None where the experiment cannot be made, or checks nothing."""
        if (
            case is None
            or time.monotonic() > self.deadline
            or not self.affordable(case.recipe.dims, FAR_WEIGHT)
        ):
            return None
        for history in self._histories(case):
            verdict = self.reproducer.attempt(
                self.experiments, (*history, Call(self.reproducer.victim.target, case))
            )
            if verdict is not None and verdict.failure is not None:
                self.outputs.update(verdict.failure.outputs)
                return True
        last = self.experiments.last
        if last.outcome is Outcome.PASSED and last.checked_something and not case.pinned:
            self.passed.append(case.recipe)
        return False if last.outcome is Outcome.FAILED or last.checked_something else None

    def rescheduled(self, case: Case, draw: int) -> Case:
        """One order of the programs may hide a failure by luck, as one draw of the values may."""
        return case.with_recipe(schedule=SMALL_SCHEDULES + draw) if self.simulated else case

    def redrawn(self, case: Case, draws: int = REDRAWS) -> Iterator[Case]:
        return (self.rescheduled(reseeded(case, self.space, draw), draw) for draw in range(draws))

    def ran_as_chosen(self, case: Case, kernel: str) -> bool:
        """Of the latest attempt. Another configuration stands in for one that is pruned or dropped."""
        last = self.experiments.last
        return (last.spoiled and not last.tuned) or kernel not in not_followed(case.recipe.tuning, last.tuned)

    @property
    def cheap(self) -> bool:
        """Whether an attempt is one call, and not a process or a series."""
        costly = self.reproducer.fresh or self.reproducer.rate is not None
        return not costly and self.experiments.symptom not in (CRASH, HANG)

    def note_chance(self) -> None:
        if self.cheap and self.fails(self.case):
            self.marginal = 1 < self.experiments.last.ratio < MARGINAL_RATIO
            self.by_chance = any(self.fails(case) is False for case in self.redrawn(self.case))

    def can_fail(self, case: Case) -> bool | None:
        """As `fails`, but one unlucky draw of the values does not make a size or an option a need."""
        outcome = self.fails(case)
        if outcome is not False or not self.cheap:
            return outcome
        failing = any(map(self.fails, itertools.islice(self.redrawn(case), None if self.by_chance else 1)))
        self.by_chance |= failing
        return failing

    def _is_relative(self, name: str, passing: int) -> bool:
        """Whether a dim's upper limit moves with another dim, as "fewer ids than rows" does."""
        case, space = resized(self.case, self.space, name, passing), self.space
        growth = -(-passing // max(self.case.recipe.dims[name], 1)) + 1
        for other, size in space.active(case.recipe.dims).items():
            dim = space.dims[other]
            larger = dim.sizes[position_of(dim, max(size, 1) * growth)]
            is_rank = any(other == shape.rank.name for shape in space.shapes)
            movable = other != name and not is_rank and larger > size
            if movable and self.can_fail(resized(case, space, other, larger)):
                return True
        return False

    def _following(self, call: Call, case: Case, follow: Follow) -> Call:
        """An earlier call, changed along with the victim in whatever the two had in common."""
        old, new, own = self.case.recipe, case.recipe, call.case.recipe
        dims = dict(own.dims)
        for name in own.dims.keys() & old.dims.keys():
            size, was, now = own.dims[name], old.dims[name], new.dims[name]
            dims[name] = now if size == was else follow(size, was, now)
        options = {
            name: _kept_relation(value, old.options[name], new.options[name])
            if name in old.options
            else value
            for name, value in own.options.items()
        }
        dtype = _kept_relation(own.dtype, old.dtype, new.dtype)
        changed = call.case.with_recipe(dims=dims, options=options, dtype=dtype)
        if dims != own.dims:  # a saved call holds its arrays outright, at the sizes that it had
            changed = attrs.evolve(changed, literals={})
        return call if self.spaces[call.target].objection(changed.recipe) else Call(call.target, changed)

    def _histories(self, case: Case) -> list[list[Call]]:
        histories = (
            [self._following(call, case, follow) for call in self.reproducer.calls[:-1]]
            for follow in _FOLLOWS
        )
        return list({repr([call.case.recipe for call in calls]): calls for calls in histories}.values())

    def _last_failing(self, name: str, failing: int, passing: int) -> int:
        dim = self.space.dims[name]
        low, high = position_of(dim, failing), position_of(dim, passing)
        while high - low > 1:
            middle = (low + high) // 2
            fails = self.can_fail(resized(self.case, self.space, name, dim.sizes[middle]))
            low, high = (middle, high) if fails else (low, middle)
        return max(dim.sizes[low], failing)

    def _band(self, name: str, least: int, most: int) -> SizeRule:
        """A range that comes again one tile later is a range of remainders."""
        sizes, width = self.space.dims[name].sizes, most - least + 1
        for modulus in (modulus for modulus in MODULI if modulus > width > 1):
            edges = {least: True, most: True, least - 1: False, most + 1: False}
            shifted = {size + modulus: fails for size, fails in edges.items() if size + modulus in sizes}
            cases = ((resized(self.case, self.space, name, size), fails) for size, fails in shifted.items())
            if least + modulus in shifted and all(self.can_fail(case) is fails for case, fails in cases):
                return SizeRule(least, None, modulus, least % modulus, width)
        return SizeRule(least, most)

    def _outcomes(self, name: str, size: int) -> dict[int, bool]:
        """Which larger sizes fail. If the neighbours do, and two whole tiles and the top, the rest will."""
        probes, seen = _size_probes(self.space.dims[name], size), {size: True}
        cases = {probe: resized(self.case, self.space, name, probe) for probe in probes}
        probes = [probe for probe in probes if self.affordable(cases[probe].recipe.dims)]
        tiles = [probe for probe in probes if probe % USUAL_TILE == 0]
        telling = {*probes[:3], *tiles[:1], max(probes, key=lambda probe: probe & -probe, default=size)}
        if (top := self.space.dims[name].hi) > size and self.affordable(
            self.case.recipe.dims | {name: top}, FAR_WEIGHT
        ):
            cases[top] = resized(self.case, self.space, name, top)
            telling.add(top)
        for stage in (sorted(telling), probes):
            for probe in stage:
                if probe not in seen and (outcome := self.can_fail(cases[probe])) is not None:
                    seen[probe] = outcome
            if all(seen.get(probe) for probe in telling):
                break
        return seen

    def sizes(self, noisy: bool) -> Iterator[Need]:
        ranks = [shape.rank.name for shape in self.space.shapes]
        for name, size in self.space.active(self.case.recipe.dims).items():
            if name in self.fixed_dims:
                self.untested.add("size")
                continue
            # Where each attempt is slow, only the threshold that shrinking found is known.
            seen = (
                {size: True}
                if name in ranks or self.experiments.symptom == HANG
                else self._outcomes(name, size)
            )
            rule = _best_rule(size, seen, noisy)
            if rule.most is not None:
                passing = min(n for n in seen if not seen[n])
                relative = self._is_relative(name, passing)
                rule = (
                    SizeRule(size)
                    if relative
                    else self._band(name, size, self._last_failing(name, rule.most, passing))
                )
            if not rule.is_threshold or size > max(self.space.smallest[name], 1):
                yield Need("size", name, rule.describe(name), sizes=rule)

    def _choice(self, aspect: str, name: str, own: Any, cases: list[tuple[Any, Case]]) -> Iterator[Need]:
        """A value that could not be tried is not shown as failing, but is not ruled out either."""
        outcomes = [
            (
                value,
                json_text(value) == json_text(own)
                or (self.can_fail(case) if index < MAX_OPTION_VALUES else None),
            )
            for index, (value, case) in enumerate(cases)
        ]
        failing, untested = ([value for value, got in outcomes if got is wanted] for wanted in (True, None))
        if untested:
            self.untested.add(aspect)
        if len(failing) + len(untested) < len(outcomes):
            yield one_of_values(aspect, name, failing, untested)

    def streams(self) -> Iterator[Need]:
        if self.case.recipe.stress and self.fails(self.case.with_recipe(stress=False)) is False:
            yield Need("stream", "", "a side stream")

    def choices(self) -> Iterator[Need]:
        case, options = self.case, self.case.recipe.options
        for name, values in self.space.choices.items():
            cases = [(value, case.with_recipe(options=options | {name: value})) for value in values]
            yield from self._choice("option", name, options[name], cases)
        cases = [(dtype, case.with_recipe(dtype=dtype)) for dtype in self.space.dtypes]
        yield from self._choice("dtype", "", case.recipe.dtype, cases)

    def _configuration(self, kernel: str, own: str, deadline: float) -> Iterator[Need]:
        every, tuning = self.configurations[kernel], self.case.recipe.tuning
        outcomes: dict[str, bool | None] = {own: True}
        for name in random.Random(0).sample(every, len(every)):
            agreed = len(outcomes) > AGREEING_CONFIGURATIONS and False not in outcomes.values()
            if name != own and not agreed and time.monotonic() < deadline:
                outcome = self.can_fail(case := self.case.with_recipe(tuning=tuning.choosing(kernel, name)))
                outcomes[name] = outcome if self.ran_as_chosen(case, kernel) else None
        failing, passing, untested = (
            [n for n in every if outcomes.get(n) is got] for got in (True, False, None)
        )
        if outcomes.keys() < set(every):
            self.untested.add("configuration")
        if passing:
            yield one_of_configurations(kernel, failing or [own], passing, untested)

    def autotuning(self) -> Iterator[Need]:
        case, tuning = self.case, self.case.recipe.tuning
        if (
            tuning.trials is Trials.FIRST_CALL
            and self.can_fail(case.with_recipe(tuning=Tuning(tuning.chosen))) is False
        ):
            yield Need("trials", "", "the autotuner's trials")
        if tuning.chosen and not self.configurations:  # a process that dies does not list them
            self.fails(case.with_recipe(tuning=FIRST_CONFIGURATION))
            self.configurations = configurations_of(self.experiments.last.tuned)
        deadline = (time.monotonic() + self.deadline) / 2  # the rest is for the sizes
        for kernel in self.configurations:
            if kernel in tuning.chosen:
                yield from self._configuration(kernel, tuning.chosen[kernel], deadline)
            else:
                self.untested.add("configuration")

    def arrays(self) -> Iterator[Need]:
        case, space = self.case, self.space
        for name, slot in space.slots.items():
            array = case.recipe.arrays[name]
            if array.layout != slot.layouts[0] and not self.fails(
                case.with_array(name, layout=slot.layouts[0])
            ):
                yield one_of_values("layout", name, [array.layout])
            if array.special != "none" and not self.fails(case.with_array(name, special="none")):
                yield Need(
                    "special", name, f"{'sentinels' if slot.indexing else 'non-finite values'} in {name}"
                )
            elif slot.indexing:
                fails = self.fails(without_duplicates(case, space, name))
                if fails is False and self._has_duplicates(name):
                    what = "an empty segment" if isinstance(slot.indexing, Offsets) else "duplicates"
                    yield Need("duplicates", name, f"{what} in {name}")
                elif self._forces_duplicates(name, tried=fails is not None):
                    self.untested.add("duplicates")
            elif slot.patterns and self._needs_its_values(name):
                if array.scale and not self.fails(case.with_array(name, scale=0)):
                    yield Need("scale", name, f"{name} scaled by 2^{array.scale}", failing=[array.scale])
                else:
                    yield Need("values", name, f"these values of {name} ({array.pattern.replace('_', ' ')})")

        if case.recipe.upstream is not None and self.fails(case.with_recipe(upstream=None)) is False:
            yield Need("upstream", "", "upstream gradients in unlike layouts")

    def _needs_its_values(self, name: str) -> bool:
        """Random values can miss by chance, above all in a tiny case, so a second draw is tried."""
        plain = with_plain_values(self.case, self.space, name)
        return all(self.fails(plain.with_array(name, seed=seed)) is False for seed in (101, 102))

    def _forces_duplicates(self, name: str, *, tried: bool) -> bool:
        """Whether the case has duplicates, and no experiment was without them."""
        spec, other = self.space.slots[name].indexing, without_duplicates(self.case, self.space, name)
        if not isinstance(spec, Indices) or other is None or not self._has_duplicates(name):
            return False
        return not tried or not can_be_distinct(other, self.space, name)

    def _has_duplicates(self, name: str) -> bool:
        given, spec = self.case.literals.get(name), self.space.slots[name].indexing
        if given is None and isinstance(spec, Offsets):
            array, dims = self.case.recipe.arrays[name], self.case.recipe.dims
            sizes = size_of(spec.segments, dims), size_of(spec.total, dims)
            given = make_offsets(*sizes, spec.min_length, array.pattern, array.seed)
        if given is not None:
            return len(set(given.ravel().tolist())) < given.size
        return math.prod(shape_of(self.space.slots[name].shape or (), self.case.recipe.dims)) > 1


def find_trigger(probe: Probe, precision: str, *, streams: bool) -> Trigger:
    """`streams` is False in an interpreter, where stress is another order of its own."""
    # The cheap aspects first: sizes take the most experiments, and get what time is left.
    probe.note_chance()
    others = [*probe.arrays(), *probe.choices(), *probe.autotuning(), *(probe.streams() if streams else ())]
    sizes = list(probe.sizes(probe.marginal or any(need.aspect in BY_VALUE for need in others)))
    needs = [*sizes, *others]
    reproducer, space = probe.reproducer, probe.space
    if reproducer.fresh:
        count = len(reproducer.calls) - 1
        text = {0: "to be the first call", 1: "an earlier call"}.get(count, f"{count} earlier calls")
        needs.append(Need("history", "" if count else FIRST_CALL, text))
    slots = space.slots.values()
    variable = {
        "size": any(len(dim.sizes) > 1 for dim in space.dims.values()),
        "dtype": len(space.dtypes) > 1,
        "option": bool(space.choices),
        "configuration": bool(probe.configurations),
        "layout": any(len(slot.layouts) > 1 for slot in slots),
        "scale": any(slot.scalable for slot in slots),
        "duplicates": any(getattr(slot.indexing, "unique", True) is False for slot in slots),
        "history": True,
    }
    unsettled = probe.untested | {need.aspect for need in needs}
    unsettled |= {"scale"} if "values" in unsettled else set()  # a pattern may matter for its size alone
    needless = [aspect for aspect, varies in variable.items() if varies and aspect not in unsettled]
    return Trigger(needs, needless, sorted(probe.outputs), space.product(probe.case.recipe.dims), precision)
