"""Finding what a failure needs, by varying one thing at a time."""

import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from kernfuzz.checks.verdict import Outcome
from kernfuzz.declare.inputs import json_text
from kernfuzz.declare.sizes import Dim, position_of, shape_of
from kernfuzz.generate.recipe import Call, Case
from kernfuzz.generate.space import Space
from kernfuzz.shrink.resize import resized
from kernfuzz.triage.lab import Lab
from kernfuzz.triage.needs import BY_VALUE, Need, SizeRule, Trigger, with_plain_values, without_duplicates
from kernfuzz.triage.reproduce import Reproducer

MODULI = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
ODD_MODULI = (3, 5, 7)
LEAST_TILE = 8
# A probe may be this many times the failing case, or this large outright.
GROWTH, SMALL_WEIGHT = 4, 2**14
MAX_OPTION_VALUES = 8


def _rules(size: int, seen: Mapping[int, bool], noisy: bool) -> Iterator[SizeRule]:
    """From the simplest. Where the values matter, other sizes fail by chance, and only a tile is believed."""
    yield SizeRule(size)
    if not noisy:
        yield SizeRule(size, size)
    for modulus in [m for m in MODULI if m >= LEAST_TILE] if noisy else (*MODULI, *ODD_MODULI):
        if seen.get(size + modulus):
            yield SizeRule(size, None, modulus, size % modulus)
        yield SizeRule(size, None, modulus, None)


def _best_rule(size: int, seen: Mapping[int, bool], noisy: bool) -> SizeRule:
    """Of the rules that admit no passing size, the one that covers most: a second fault may own the rest."""
    rules = [rule for rule in _rules(size, seen, noisy) if size in rule]
    sound = [rule for rule in rules if all(seen[n] for n in seen if n in rule)]
    if noisy:
        sound = [rule for rule in sound if all(n in rule for n in seen if seen[n])]
    return max(sound, key=lambda rule: sum(n in rule for n in seen), default=SizeRule(size))


def _size_probes(dim: Dim, size: int) -> list[int]:
    here = position_of(dim, size)
    sizes = [dim.sizes[min(here + step, len(dim.sizes) - 1)] for step in (1, 2, 3)]
    for modulus in MODULI:
        sizes += [size + modulus, (size // modulus + 1) * modulus]
    return sorted(
        {probe for probe in (*sizes, 2 * size, 2 * size + 1) if probe > size and probe in dim.sizes}
    )


@attrs.define
class Probe:
    lab: Lab
    reproducer: Reproducer
    spaces: Mapping[str, Space]
    deadline: float
    outputs: set[str]

    @property
    def case(self) -> Case:
        return self.reproducer.victim.case

    @property
    def space(self) -> Space:
        return self.spaces[self.reproducer.victim.target]

    def fails(self, case: Case | None) -> bool | None:
        """None where the experiment cannot be made, or checks nothing."""
        space, old = self.space, self.case.recipe
        if case is None or time.monotonic() > self.deadline or not space.possible(case.recipe.dims):
            return None
        if space.excess(case.recipe.dims, max(GROWTH * space.weight(old.dims), SMALL_WEIGHT)) > 1 and (
            space.weight(case.recipe.dims) > space.weight(old.dims)
        ):
            return None
        calls = (
            *(self._following(call, case) for call in self.reproducer.calls[:-1]),
            Call(self.reproducer.victim.target, case),
        )
        verdict = self.reproducer.attempt(self.lab, calls)
        if verdict is not None and verdict.failure is not None:
            self.outputs.update(verdict.failure.outputs)
            return True
        last = self.lab.last
        return False if last.outcome is Outcome.FAILED or last.checked_something else None

    def _following(self, call: Call, case: Case) -> Call:
        """An earlier call, changed along with the victim in whatever the two had in common."""
        old, new, own = self.case.recipe, case.recipe, call.case.recipe
        dims = {
            name: new.dims[name] if old.dims.get(name) == size else size for name, size in own.dims.items()
        }
        changed = call.case.with_recipe(dims=dims, dtype=new.dtype if own.dtype == old.dtype else own.dtype)
        return call if self.spaces[call.target].objection(changed.recipe) else Call(call.target, changed)

    def sizes(self, noisy: bool) -> Iterator[Need]:
        ranks = [shape.rank.name for shape in self.space.shapes]
        for name, size in self.space.active(self.case.recipe.dims).items():
            dim, seen = self.space.dims[name], {size: True}
            # Where each attempt is slow, only the threshold that shrinking found is known.
            for probe in [] if name in ranks or self.lab.symptom == "hang" else _size_probes(dim, size):
                if (outcome := self.fails(resized(self.case, self.space, name, probe))) is not None:
                    seen[probe] = outcome
            rule = _best_rule(size, seen, noisy)
            if not rule.is_threshold or size > max(self.space.smallest[name], 1):
                yield Need("size", name, rule.describe(name), sizes=rule)

    def _choice(self, aspect: str, name: str, own: Any, cases: list[tuple[Any, Case]]) -> Iterator[Need]:
        """A value that could not be tried is not shown as failing, but is not ruled out either."""
        outcomes = [
            (
                value,
                json_text(value) == json_text(own)
                or (self.fails(case) if index < MAX_OPTION_VALUES else None),
            )
            for index, (value, case) in enumerate(cases)
        ]
        if any(outcome is False for _, outcome in outcomes):
            shown = " or ".join(repr(value) if name else value for value, outcome in outcomes if outcome)
            failing = [value for value, outcome in outcomes if outcome is not False]
            yield Need(aspect, name, f"{name} = {shown}" if name else shown, failing=failing)

    def choices(self) -> Iterator[Need]:
        case, options = self.case, self.case.recipe.options
        for name, values in self.space.choices.items():
            cases = [(value, case.with_recipe(options=options | {name: value})) for value in values]
            yield from self._choice("option", name, options[name], cases)
        cases = [(dtype, case.with_recipe(dtype=dtype)) for dtype in self.space.dtypes]
        yield from self._choice("dtype", "", case.recipe.dtype, cases)

    def arrays(self) -> Iterator[Need]:
        case, space = self.case, self.space
        for name, slot in space.slots.items():
            array = case.recipe.arrays[name]
            if array.layout != slot.layouts[0] and not self.fails(
                case.with_array(name, layout=slot.layouts[0])
            ):
                yield Need("layout", name, f"{name} {array.layout}")
            if array.special != "none" and not self.fails(case.with_array(name, special="none")):
                yield Need(
                    "special", name, f"{'sentinels' if slot.indexing else 'non-finite values'} in {name}"
                )
            elif slot.indexing:
                if self.fails(without_duplicates(case, space, name)) is False and self._has_duplicates(name):
                    yield Need("duplicates", name, f"duplicates in {name}")
            elif slot.patterns and self._needs_its_values(name):
                if array.scale and not self.fails(case.with_array(name, scale=0)):
                    yield Need("scale", name, f"{name} scaled by 2^{array.scale}", failing=[array.scale])
                else:
                    yield Need("values", name, f"these values of {name} ({array.pattern.replace('_', ' ')})")

    def _needs_its_values(self, name: str) -> bool:
        """Random values can miss by chance, above all in a tiny case, so a second draw is tried."""
        plain = with_plain_values(self.case, self.space, name)
        return all(self.fails(plain.with_array(name, seed=seed)) is False for seed in (101, 102))

    def _has_duplicates(self, name: str) -> bool:
        given = self.case.literals.get(name)
        if given is not None:
            return len(set(given.ravel().tolist())) < given.size
        return math.prod(shape_of(self.space.slots[name].shape or (), self.case.recipe.dims)) > 1


def find_trigger(probe: Probe, precision: str) -> Trigger:
    # The cheap aspects first: sizes take the most experiments, and get what time is left.
    others = [*probe.arrays(), *probe.choices()]
    needs = [*probe.sizes(any(need.aspect in BY_VALUE for need in others)), *others]
    reproducer, space = probe.reproducer, probe.space
    if reproducer.fresh:
        count = len(reproducer.calls) - 1
        text = {0: "to be the first call", 1: "an earlier call"}.get(count, f"{count} earlier calls")
        needs.append(Need("history", "", text))
    slots = space.slots.values()
    variable = {
        "size": any(len(dim.sizes) > 1 for dim in space.dims.values()),
        "dtype": len(space.dtypes) > 1,
        "option": bool(space.choices),
        "layout": any(len(slot.layouts) > 1 for slot in slots),
        "scale": any(slot.scalable for slot in slots),
        "duplicates": any(getattr(slot.indexing, "unique", True) is False for slot in slots),
        "history": True,
    }
    needless = [
        aspect for aspect, varies in variable.items() if varies and all(n.aspect != aspect for n in needs)
    ]
    return Trigger(needs, needless, sorted(probe.outputs), space.product(probe.case.recipe.dims), precision)
