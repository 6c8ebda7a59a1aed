"""Putting fitted needs to fresh cases. A need stands only if the cases that break it pass.

Probing changes one thing in the shrunk case at a time, so it takes a relation between two dims for a bound
on each, and the luck of one set of values for a need. A fresh case changes everything at once.
"""

import itertools
import random
import time
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from kernfuzz.data.needs import BY_VALUE, FIRST_CALL, Need, SizeRule, Trigger, one_of_values
from kernfuzz.data.recipe import DENSE, Call, Case, json_text
from kernfuzz.data.verdict import HANG, Outcome
from kernfuzz.declare.sizes import position_of, shape_of
from kernfuzz.generate.draw import draw_arrays
from kernfuzz.generate.sizes import draw_size
from kernfuzz.patterns.layouts import CONTIGUOUS, LAYOUTS, placement
from kernfuzz.shrink.redrawing import reseeded
from kernfuzz.shrink.resize import resized
from kernfuzz.triage.probe import MODULI, Probe
from kernfuzz.triage.variations import can_be_distinct, without_need
from kernfuzz_oracles import format_of

# Fresh shapes for each need, and for all of them together; fewer where an attempt is a process or a series.
SHAPES, COSTLY_SHAPES = 12, 4
# Where the values matter, a shape passes only if this many hostile draws of them do.
HOSTILE_DRAWS, LUCK_DRAWS = 4, 8
HARSHER = (1, 3)  # powers of two by which scales are moved away from 1
FRESH_WEIGHT = 2**15
# Sizes drawn for a dim, among which one that suits is sought.
SIZE_DRAWS = 16
IN_STEP = ((2, 0), (3, 0), (1, 1), (1, 2))  # a factor, and a shift
# Needs of values come first: once one is dropped, the others must hold with any values.
_ORDER = (
    "values",
    "scale",
    "special",
    "layout",
    "duplicates",
    "stream",
    "dtype",
    "option",
    "size",
    "history",
)


@attrs.define
class _FreshCases:
    probe: Probe
    needs: list[Need]
    noisy: bool
    generator: random.Random

    @property
    def count(self) -> int:
        reproducer = self.probe.reproducer
        return COSTLY_SHAPES if reproducer.fresh or reproducer.rate is not None else SHAPES

    def _need(self, aspect: str, name: str) -> Need | None:
        return next((need for need in self.needs if (need.aspect, need.name) == (aspect, name)), None)

    def _sizes(self, name: str, broken: Need | None, number: int) -> list[int]:
        """Sizes that meet the dim's need, or break it if that is `broken`, in the order to try them."""
        dim, own, need = (
            self.probe.space.dims[name],
            self.probe.case.recipe.dims[name],
            self._need("size", name),
        )
        rule = need.sizes if need and need.sizes else SizeRule(min(own, 1))
        drawn = [draw_size(self.generator.randrange, dim) for _ in range(SIZE_DRAWS)]
        if need is None or need is not broken:
            # A limit on the product of the dims shows when the others are large.
            drawn = sorted(drawn, reverse=True) if broken and number % 3 == 0 else drawn
            return [size for size in drawn if size in rule]
        below = [draw_size(self.generator.randrange, dim, max(rule.least - 1, dim.lo)) for _ in range(2)]
        edges = [rule.least - 1, *([] if rule.most is None else [rule.most + 1])]
        tiles = [dim.sizes[position_of(dim, size // rule.modulus * rule.modulus)] for size in drawn]
        edges = [dim.sizes[position_of(dim, max(edge, dim.lo))] for edge in edges]
        ordered = [*self.generator.sample(edges, len(edges)), *drawn] if number % 2 == 0 else [*drawn, *tiles]
        return [size for size in (*ordered, *below, *edges) if size not in rule]

    def _resized(self, broken: Need | None, number: int) -> Case | None:
        case, space = self.probe.case, self.probe.space
        ranks = [shape.rank.name for shape in space.shapes]
        first = broken.name if broken and broken.sizes else None
        names = [name for name in space.active(case.recipe.dims) if name not in (*ranks, first)]
        for name in (*filter(None, [first]), *self.generator.sample(names, len(names))):
            sizes = self._sizes(name, broken, number)
            fitting = (n for n in sizes if self.probe.affordable(case.recipe.dims | {name: n}, FRESH_WEIGHT))
            if (size := next(fitting, None)) is not None:
                case = resized(case, space, name, size)
            elif name == first:
                return None
        return case

    def _pick(self, aspect: str, name: str, values: Sequence[Any], broken: Need | None, number: int) -> Any:
        if (need := self._need(aspect, name)) is None:
            return self.generator.choice(values)
        failing = [json_text(value) for value in need.failing]
        suiting = [value for value in values if (json_text(value) in failing) != (need is broken)]
        return suiting[number % len(suiting)] if need is broken else self.generator.choice(suiting)

    def layouts(self, name: str) -> list[str]:
        """Those of an array that differ from one another at its rank."""
        slot, recipe = self.probe.space.slots[name], self.probe.case.recipe
        rank = 2 if slot.shape is None else len(shape_of(slot.shape, recipe.dims))
        own = (slot.layouts[0], recipe.arrays[name].layout)
        return [layout for layout in slot.layouts if LAYOUTS[layout][1] <= rank or layout in own]

    def draw(self, broken: Need | None, number: int) -> Case | None:
        """A case that meets every need but `broken`, and is otherwise drawn anew. It keeps its values."""
        if (case := self._resized(broken, number)) is None:
            return None
        space, recipe = self.probe.space, case.recipe
        options = {n: self._pick("option", n, values, broken, number) for n, values in space.choices.items()}
        dtype = self._pick("dtype", "", space.dtypes, broken, number)
        case = case.with_recipe(dtype=dtype, options=recipe.options | options)
        for name in (need.name for need in self.needs if need.aspect == "layout"):
            case = case.with_array(
                name, layout=self._pick("layout", name, self.layouts(name), broken, number)
            )
        if broken is None or broken.aspect in ("size", "dtype", "option", "layout", "history"):
            return case
        other = without_need(broken, case, space)
        if other is None or broken.aspect != "duplicates":
            return other
        # Stride 0 makes duplicates too, so a pass without both would not say which one mattered.
        kept = other.recipe.arrays[broken.name].layout == case.recipe.arrays[broken.name].layout
        return other if kept and can_be_distinct(other, space, broken.name) else None

    def in_step(self, broken: Need) -> Iterator[Case]:
        """The dims with a need, all multiplied or all moved alike: chance seldom keeps such a relation."""
        space, own = self.probe.space, self.probe.case
        names = [need.name for need in self.needs if need.sizes]
        for factor, shift in IN_STEP if broken.sizes and len(names) > 1 else ():
            case = own
            for name in names:
                dim = space.dims[name]
                size = dim.sizes[position_of(dim, factor * own.recipe.dims[name] + shift)]
                case = resized(case, space, name, size)
            if not broken.met_by(case.recipe):
                yield case

    def values(self, case: Case, broken: Need | None) -> Iterator[Case]:
        """The case with one set of values after another. Inputs with a need of their own keep to it."""
        space, bound = self.probe.space, {n.name for n in self.needs if n.aspect in (*BY_VALUE, "special")}
        # The pattern that gave duplicates at the shrunk size may give none at this one.
        for need in (need for need in self.needs if need.aspect == "duplicates" and need is not broken):
            yield case.with_array(need.name, pattern="equal")
        yield case
        if not self.probe.cheap:
            return
        plain = case
        for name, slot in space.slots.items():
            if slot.patterns and name not in bound:
                plain = plain.with_array(name, pattern=slot.plain_pattern, scale=0, seed=self._seed())
        yield plain
        yield reseeded(case, space, self._seed())
        if not (self.noisy and broken):
            return
        for step in HARSHER if broken.aspect in ("size", "dtype", "option") else ():
            yield self._harsher(case, step)
        for _ in range(HOSTILE_DRAWS):
            layouts = {name: array.layout for name, array in case.recipe.arrays.items()}
            arrays = draw_arrays(self.generator.randrange, space, case.recipe.dtype, layouts)
            if broken.name in bound and broken.aspect != "size":
                arrays[broken.name] = attrs.evolve(case.recipe.arrays[broken.name], seed=self._seed())
            yield attrs.evolve(case.with_recipe(arrays=arrays), literals={})

    def _harsher(self, case: Case, step: int) -> Case:
        """Shrinking left the scales where the failure barely shows, so the least change of size hides it."""
        case = reseeded(case, self.probe.space, self._seed())
        for name, array in case.recipe.arrays.items():
            if array.scale:
                case = case.with_array(name, scale=array.scale + (step if array.scale > 0 else -step))
        return case

    def _seed(self) -> int:
        return self.generator.getrandbits(20)

    def is_as_if_dense(self, case: Case) -> bool:
        """Whether a layout that is needed makes no difference at these sizes, as a transpose of one row."""
        for need in (need for need in self.needs if need.aspect == "layout"):
            layout, declared = case.recipe.arrays[need.name].layout, self.probe.space.slots[need.name].shape
            if declared is None:
                shape = tuple(self.probe.space.active(case.recipe.dims).values())
                if min(shape, default=2) < 2:
                    return True
                continue
            shape = shape_of(declared, case.recipe.dims)
            own, dense = placement(layout, shape), placement(DENSE, shape)
            steps = zip(shape, own.strides, dense.strides, strict=True)
            if len(shape) < LAYOUTS[layout][1] or (
                not own.offset and all(a == b for n, a, b in steps if n > 1)
            ):
                return True
        return False


def _widened(need: Need, failing: Case, fresh: _FreshCases) -> Need | None:
    """The nearest weaker need that a failing case meets, if any is worth stating."""
    recipe, space = failing.recipe, fresh.probe.space
    if (rule := need.sizes) is not None:
        size = recipe.dims[need.name]
        tiles = [SizeRule(rule.least, None, m, None) for m in MODULI if m > rule.modulus and m <= rule.least]
        weaker = [*tiles, SizeRule(rule.least, but_powers=True)] if rule.remainder is None else []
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
    if need.aspect in ("dtype", "option"):
        value = recipe.dtype if need.aspect == "dtype" else recipe.options[need.name]
        count = len(space.dtypes if need.aspect == "dtype" else space.choices[need.name])
        values = [*need.failing, value]
        return one_of_values(need.aspect, need.name, values) if len(values) < count else None
    return None


def _is_luck(need: Need, fresh: _FreshCases) -> bool:
    """Whether passes would say little, in a failure that takes particular values."""
    probe = fresh.probe
    if need.aspect == "dtype":  # the others have wider budgets, which hide it until the values are just right
        return max(probe.space.dtypes, key=lambda dtype: format_of(dtype).mantissa_bits) in need.failing
    if need.sizes is None or not probe.cheap:
        return False
    # If other draws seldom fail at this size, they would seldom fail below it either, bound or no bound.
    redrawn = (reseeded(probe.case, probe.space, draw) for draw in range(LUCK_DRAWS))
    return 2 * sum(bool(probe.fails(case)) for case in redrawn) < LUCK_DRAWS


def _tested(need: Need, fresh: _FreshCases) -> Need | None:
    """The need itself if it holds; otherwise a weaker one, which is still to be tested, or none."""
    probe, experiments, passes = fresh.probe, fresh.probe.experiments, 0
    if need.aspect == "history" and need.name == FIRST_CALL:  # every attempt so far has shown that
        return need
    if fresh.noisy and _is_luck(need, fresh):
        return None
    draws = (fresh.draw(need, number) for number in range(fresh.count))
    for drawn in filter(None, itertools.chain(fresh.in_step(need), draws)):
        for case in fresh.values(drawn, need):
            if time.monotonic() > probe.deadline:
                return None
            if need.aspect == "history":
                fails = experiments.shows(experiments.fresh([Call(probe.reproducer.victim.target, case)]))
            else:
                fails = bool(probe.fails(case))
            if fails:
                return _widened(need, case, fresh)
            passes += experiments.last.outcome in (Outcome.PASSED, Outcome.FAILED)
    return need if passes else None


def _suffice(fresh: _FreshCases) -> bool:
    """Whether each fresh shape that meets the needs fails, with some values."""
    probe, failures = fresh.probe, 0
    for number in range(COSTLY_SHAPES // 2 if probe.experiments.symptom == HANG else fresh.count):
        drawn, passed = fresh.draw(None, number), False
        for case in fresh.values(drawn, None) if drawn and not fresh.is_as_if_dense(drawn) else ():
            fails = probe.fails(case)
            if fails or (fails is False and probe.experiments.last.failure):
                failures, passed = failures + 1, False
                break
            passed |= fails is False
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


def confirmed(trigger: Trigger, probe: Probe) -> Trigger:
    if probe.reproducer.fails_alone or probe.case.raises:  # its attempts ask how it fails, and not whether
        return attrs.evolve(trigger, confirmed=[])
    noisy = probe.marginal or probe.by_chance or bool(trigger.of("values", "scale", "special"))
    needs = sorted(trigger.needs, key=lambda need: _ORDER.index(need.aspect))
    needs = [need for need in needs if not _is_relative(need, probe.reproducer.calls)]
    whole = len(needs) == len(trigger.needs)
    fresh, held = _FreshCases(probe, needs, noisy, random.Random(0)), 0
    while held < len(needs):
        need = needs[held]
        if (tested := _tested(need, fresh)) is need:
            held += 1
        else:
            needs[held : held + 1] = [] if tested is None else [tested]
    order = [(need.aspect, need.name) for need in trigger.needs]
    shown = sorted(needs, key=lambda need: order.index((need.aspect, need.name)))
    return attrs.evolve(trigger, confirmed=shown, sufficient=not needs or (whole and _suffice(fresh)))
