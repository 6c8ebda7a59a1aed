"""Cases that meet a failure's needs, or break one of them, and are otherwise drawn anew."""

import random
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from kernfuzz.data.needs import BY_VALUE, Need, SizeRule
from kernfuzz.data.recipe import DENSE, VAST, Case, json_text
from kernfuzz.data.tuning import Tuning
from kernfuzz.declare.inputs import Offsets
from kernfuzz.declare.sizes import position_of, shape_of
from kernfuzz.generate.draw import draw_arrays
from kernfuzz.generate.sizes import draw_size
from kernfuzz.patterns.layouts import LAYOUTS, placement
from kernfuzz.shrink.redrawing import reseeded
from kernfuzz.shrink.resize import resized
from kernfuzz.triage.probe import Probe
from kernfuzz.triage.variations import can_be_distinct, without_need

# Fresh shapes for each need, and for all of them together; fewer where an attempt takes a new process.
SHAPES, COSTLY_SHAPES = 12, 4
# Where the values matter, a shape passes only if this many hostile draws of them do.
HOSTILE_DRAWS = 4
HARSHER = (1, 3)  # powers of two by which scales are moved away from 1
FRESH_WEIGHT = 2**15  # a fresh case may be this large, whatever the shrunk one is
TILE = 128  # the widest that is common
# Sizes drawn for a dim, among which one that suits is sought.
SIZE_DRAWS = 16
# A relation is sought this far from the shrunk sizes, in this many cases.
NEARBY, NEARBY_CASES = 3, 100
SCANNED_SIZES = 200
IN_STEP = ((2, 0), (3, 0), (1, 1), (1, 2))  # a factor, and a shift


@attrs.define
class FreshCases:
    probe: Probe
    fitted: Sequence[Need]  # as probing left them
    needs: list[Need]  # those that still stand
    noisy: bool
    generator: random.Random

    @property
    def count(self) -> int:
        return COSTLY_SHAPES if self.probe.reproducer.fresh else SHAPES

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
            # Whole tiles take the fast paths, where many a fault does not show, and some only do.
            drawn = sorted(drawn, key=lambda size: -min(size & -size, TILE)) if number % 3 == 1 else drawn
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
        names = [
            name
            for name in space.active(case.recipe.dims)
            if name not in (*ranks, first, *self.probe.fixed_dims)
        ]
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
        layouts = [layout for layout in slot.layouts if LAYOUTS[layout][1] <= rank or layout in own]
        return [*layouts, VAST] if recipe.vast == name else layouts

    def draw(self, broken: Need | None, number: int) -> Case | None:
        """A case that meets every need but `broken`, and is otherwise drawn anew. It keeps its values."""
        if (case := self._resized(broken, number)) is None:
            return None
        space, recipe = self.probe.space, case.recipe
        options = {n: self._pick("option", n, values, broken, number) for n, values in space.choices.items()}
        dtype = self._pick("dtype", "", space.dtypes, broken, number)
        chosen = {
            kernel: self._pick("configuration", kernel, every, broken, number)
            for kernel, every in self.probe.configurations.items()
            if kernel in recipe.tuning.chosen
        }
        tuning = Tuning(recipe.tuning.chosen | chosen, recipe.tuning.trials)
        case = case.with_recipe(dtype=dtype, options=recipe.options | options, tuning=tuning)
        for name in (need.name for need in self.needs if need.aspect == "layout"):
            case = case.with_array(
                name, layout=self._pick("layout", name, self.layouts(name), broken, number)
            )
        if broken is None or broken.aspect in (
            "size",
            "dtype",
            "option",
            "configuration",
            "layout",
            "history",
        ):
            return case
        other = without_need(broken, case, space)
        if other is None or broken.aspect != "duplicates":
            return other
        # Stride 0 makes duplicates too, so a pass without both would not say which one mattered.
        kept = other.recipe.arrays[broken.name].layout == case.recipe.arrays[broken.name].layout
        # The probe tried 0, 1, 2 and so on. That order alone hides some faults, so here they are shuffled.
        is_offsets = isinstance(space.slots[broken.name].indexing, Offsets)
        shuffled = other if is_offsets else other.with_array(broken.name, pattern="unique")
        return shuffled if kept and can_be_distinct(other, space, broken.name) else None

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

    def nearby(self, broken: Need) -> Iterator[Case]:
        """Exact sizes and a few values of several options are often one relation: a pad and a length."""
        space, own = self.probe.space, self.probe.case
        axes: dict[tuple[str, str], Sequence[Any]] = {}
        for need in self.fitted:
            if need.sizes and need.sizes.most is not None:
                here = position_of(space.dims[need.name], own.recipe.dims[need.name])
                axes["size", need.name] = space.dims[need.name].sizes[
                    max(here - NEARBY, 0) : here + NEARBY + 1
                ]
            elif need.aspect == "option" and len(space.choices[need.name]) > 2:
                axes["option", need.name] = space.choices[need.name]
        if len(axes) < 2 or (broken.aspect, broken.name) not in axes or not self.probe.cheap:
            return
        for _ in range(NEARBY_CASES):
            case = own
            for (aspect, name), values in axes.items():
                value = self.generator.choice(values)
                if aspect == "size":
                    case = resized(case, space, name, value)
                else:
                    case = case.with_recipe(options=case.recipe.options | {name: value})
            if not broken.met_by(case.recipe):
                yield case

    def along(self, broken: Need) -> Iterator[Case]:
        """Sizes all along one dim, for a need that is no threshold: a second range may be narrow."""
        if broken.sizes is None or broken.sizes.is_threshold or not self.probe.cheap:
            return
        own, sizes = self.probe.case, self.probe.space.dims[broken.name].sizes
        for place in range(0, len(sizes), stride := -(-len(sizes) // SCANNED_SIZES)):
            size = sizes[min(place + self.generator.randrange(stride), len(sizes) - 1)]
            if size not in broken.sizes and self.probe.affordable(own.recipe.dims | {broken.name: size}):
                yield resized(own, self.probe.space, broken.name, size)

    def values(self, case: Case, broken: Need | None) -> Iterator[Case]:
        """The case with one set of values, and one schedule, after another."""
        for number, each in enumerate(self._values(case, broken)):
            yield self.probe.rescheduled(each, self._seed()) if number and self.probe.simulated else each

    def _values(self, case: Case, broken: Need | None) -> Iterator[Case]:
        """Inputs with a need of their own keep to it."""
        space, bound = self.probe.space, {n.name for n in self.needs if n.aspect in (*BY_VALUE, "special")}
        # The pattern that gave duplicates at the shrunk size may give none at this one.
        duplicated = {
            need.name: "all_first" if isinstance(space.slots[need.name].indexing, Offsets) else "equal"
            for need in self.needs
            if need.aspect == "duplicates" and need is not broken
        }
        for name, pattern in duplicated.items():
            yield case.with_array(name, pattern=pattern)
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
            arrays |= {name: attrs.evolve(arrays[name], pattern=each) for name, each in duplicated.items()}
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
            if layout == VAST:
                continue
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
