"""Putting fitted needs to fresh cases. A need stands only if the cases that break it pass.

Probing changes one thing in the shrunk case at a time, so it takes a relation between two dims for a bound
on each, and the luck of one set of values for a need. A fresh case changes everything at once.
"""

import itertools
import random
import time
from collections.abc import Sequence

import attrs

from kernfuzz.data.needs import FIRST_CALL, Need, SizeRule, Trigger, one_of_configurations, one_of_values
from kernfuzz.data.recipe import Call, Case, json_text
from kernfuzz.data.verdict import CRASH, HANG, Outcome
from kernfuzz.patterns.layouts import CONTIGUOUS
from kernfuzz.triage.fresh_cases import COSTLY_SHAPES, FreshCases
from kernfuzz.triage.probe import MODULI, Probe
from kernfuzz_oracles import format_of

# Other draws of the values that a bound is tried with.
LUCK_DRAWS = 8
LEAST_TILE = 16
# Another option may only widen the budget, as a mean's division does, so that few values show the fault.
OPTION_ROUNDS = 4
# Needs of values come first: once one is dropped, the others must hold with any values.
_ORDER = (
    "values",
    "scale",
    "special",
    "layout",
    "upstream",
    "duplicates",
    "stream",
    "trials",
    "dtype",
    "option",
    "configuration",
    "size",
    "history",
)


def _widened(need: Need, failing: Case, fresh: FreshCases) -> Need | None:
    """The nearest weaker need that a failing case meets, if any is worth stating."""
    recipe, space = failing.recipe, fresh.probe.space
    if (rule := need.sizes) is not None:
        size = recipe.dims[need.name]
        tiles = [SizeRule(rule.least, None, m, None) for m in MODULI if m > rule.modulus and m <= rule.least]
        weaker = [*tiles, SizeRule(rule.least, powers=False)] if rule.remainder is None else []
        # A bound below which a case has failed was set by another dim, or by the values. It has no heir.
        wider = next((r for r in (*weaker, SizeRule(rule.least)) if size in r and rule.least in r), None)
        if wider is None or (wider.is_threshold and wider.least <= max(space.smallest[need.name], 1)):
            return None
        return Need("size", need.name, wider.describe(need.name), sizes=wider)
    if need.aspect == "layout":
        value, every = recipe.arrays[need.name].layout, fresh.layouts(need.name)
        failing_layouts = [layout for layout in every if layout in (*need.failing, value)]
        if len(failing_layouts) > 1 and set(failing_layouts) == set(every) - set(CONTIGUOUS):
            return Need("layout", need.name, f"{need.name} not contiguous", failing=failing_layouts)
        return None if value == every[0] else one_of_values("layout", need.name, failing_layouts)
    if need.aspect == "configuration":
        every, met = fresh.probe.configurations[need.name], [*need.failing, recipe.tuning.chosen[need.name]]
        passing = [name for name in every if name not in met]
        return one_of_configurations(need.name, [n for n in every if n in met], passing) if passing else None
    if need.aspect in ("dtype", "option"):
        value = recipe.dtype if need.aspect == "dtype" else recipe.options[need.name]
        declared = space.dtypes if need.aspect == "dtype" else space.choices[need.name]
        values = [each for each in declared if json_text(each) in map(json_text, [*need.failing, value])]
        return one_of_values(need.aspect, need.name, values) if len(values) < len(declared) else None
    return None


def _is_luck(need: Need, fresh: FreshCases) -> bool:
    """Whether passes would say little, in a failure that takes particular values."""
    probe = fresh.probe
    if need.aspect == "dtype":  # the others have wider budgets, which hide it until the values are just right
        return max(probe.space.dtypes, key=lambda dtype: format_of(dtype).mantissa_bits) in need.failing
    if need.sizes is None or not probe.cheap:
        return False
    if (tile := need.sizes.least - 1) >= LEAST_TILE and tile.bit_count() == 1:
        return False  # luck puts a bound anywhere, and so seldom at the very start of a second tile
    # If other draws seldom fail at this size, they would seldom fail below it either, bound or no bound.
    return 2 * sum(bool(probe.fails(case)) for case in probe.redrawn(probe.case, LUCK_DRAWS)) < LUCK_DRAWS


def _tested(need: Need, fresh: FreshCases) -> Need | None:
    """The need itself if it holds; otherwise a weaker one, which is still to be tested, or none."""
    probe, experiments, passes = fresh.probe, fresh.probe.experiments, 0
    if need.aspect == "history" and need.name == FIRST_CALL:  # every attempt so far has shown that
        return need
    if fresh.noisy and _is_luck(need, fresh):
        return None
    rounds = OPTION_ROUNDS if fresh.noisy and probe.cheap and need.aspect == "option" else 1
    count = rounds * fresh.count
    if need.aspect == "configuration":  # each of the others is claimed to pass
        count = max(count, len(probe.configurations[need.name]) - len(need.failing))
    draws = (fresh.draw(need, number) for number in range(count))
    for drawn in filter(None, itertools.chain(fresh.in_step(need), draws, fresh.nearby(need))):
        for case in fresh.values(drawn, need):
            if time.monotonic() > probe.deadline:
                return None
            if need.aspect == "history":
                fails = experiments.shows(experiments.fresh([Call(probe.reproducer.victim.target, case)]))
            else:
                fails = bool(probe.fails(case))
            if need.aspect == "configuration" and not probe.ran_as_chosen(case, need.name):
                break
            if fails:
                return _widened(need, case, fresh)
            passes += experiments.last.outcome in (Outcome.PASSED, Outcome.FAILED)
    for case in fresh.along(need):
        if probe.fails(case):
            return _widened(need, case, fresh)
    return need if passes and time.monotonic() < probe.deadline else None


def _suffice(fresh: FreshCases) -> bool:
    """Whether each fresh shape that meets the needs fails, with some values."""
    probe, failures = fresh.probe, 0
    for number in range(COSTLY_SHAPES // 2 if probe.experiments.symptom == HANG else fresh.count):
        drawn, passed = fresh.draw(None, number), False
        for case in fresh.values(drawn, None) if drawn and not fresh.is_as_if_dense(drawn) else ():
            fails = probe.fails(case)
            if fails or (fails is False and probe.experiments.last.failure):
                failures, passed = failures + 1, False
                break
            tuned = (need.name for need in fresh.needs if need.aspect == "configuration")
            passed |= fails is False and all(probe.ran_as_chosen(case, kernel) for kernel in tuned)
        if passed:
            return False
    return failures > 0


def _is_relative(need: Need, calls: Sequence[Call]) -> bool:
    """Where an earlier call has another dtype or option, what matters may be any of many pairs."""
    recipes = [call.case.recipe for call in calls]
    if need.aspect == "dtype":
        return len({recipe.dtype for recipe in recipes}) > 1
    values = {json_text(recipe.options[need.name]) for recipe in recipes if need.name in recipe.options}
    return need.aspect == "option" and len(values) > 1


def _weaken(fresh: FreshCases) -> None:
    """Leave, in place, only the needs that hold."""
    needs, held = fresh.needs, 0
    while held < len(needs):
        if (tested := _tested(needs[held], fresh)) is needs[held]:
            held += 1
        else:
            needs[held : held + 1] = [] if tested is None else [tested]


def confirmed(trigger: Trigger, probe: Probe) -> Trigger:
    if probe.reproducer.fails_alone or probe.case.raises:  # its attempts ask how it fails, and not whether
        return attrs.evolve(trigger, confirmed=[])
    erratic = probe.reproducer.rate is not None or len(probe.reproducer.calls) > 2
    if probe.experiments.symptom == CRASH and erratic:  # a damaged heap gives way where it pleases
        return attrs.evolve(trigger, confirmed=[])
    noisy = probe.marginal or probe.by_chance or bool(trigger.of("values", "scale", "special"))
    needs = sorted(trigger.needs, key=lambda need: _ORDER.index(need.aspect))
    needs = [
        attrs.evolve(need, untested=[]) for need in needs if not _is_relative(need, probe.reproducer.calls)
    ]
    whole = len(needs) == len(trigger.needs)
    fresh = FreshCases(probe, trigger.needs, needs, noisy, random.Random(0))
    _weaken(fresh)
    sufficient = not needs or (whole and _suffice(fresh))
    if not (sufficient or noisy) and whole and probe.cheap:
        # What is missing may be particular values, and then ordinary ones were too mild a test of each need.
        fresh.noisy = True
        _weaken(fresh)
    order = [(need.aspect, need.name) for need in trigger.needs]
    shown = sorted(needs, key=lambda need: order.index((need.aspect, need.name)))
    return attrs.evolve(trigger, confirmed=shown, sufficient=sufficient or not needs)
