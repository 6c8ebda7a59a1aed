"""Judging a case with a vast array, in which a 32-bit offset overflows."""

import functools

import attrs

from kernfuzz.backends.simulated.device import WHERE as SIMULATED
from kernfuzz.checks.raised import Attempt
from kernfuzz.data.recipe import VAST, Case
from kernfuzz.data.verdict import CRASH, GRADIENTS, VALUES, Outcome, Verdict
from kernfuzz.declare.options import Skip
from kernfuzz.declare.target import Target
from kernfuzz.generate.profile import NO_MEMORY_LIMIT, space_of
from kernfuzz.generate.space import Space
from kernfuzz.generate.vast import declared_elements, is_telling
from kernfuzz.simulator.strays import WRAP


@functools.cache
def _space(target: Target) -> Space:
    return space_of(target, NO_MEMORY_LIMIT)


def _warning(name: str, place: str) -> str:
    return (
        f"a 32-bit offset into {name} wraps{f' at {place}' if place else ''} if its rows lie far apart, "
        "as in a slice of an array of over 2^31 elements"
    )


def judged_vast(dense: Attempt, vast: Attempt, target: Target, case: Case, name: str) -> Verdict:
    """The dense twin runs first. Only the simulator keeps a wrapped offset from doing harm, and it tells.

    Whatever the vast array then cannot show leaves the twin's verdict.
    """
    space = _space(target)
    twin = dense(case.with_array(name, layout=space.slots[name].layouts[0]))
    if twin.outcome is not Outcome.PASSED or twin.where != SIMULATED or target.backend != "torch":
        return twin
    refused = attrs.evolve(twin, refused=(f"{name} {VAST}",))
    if not space.slots[name].can_be_vast(case.recipe.dims):
        return refused
    try:
        verdict = vast(case)
    except (MemoryError, Skip):
        return refused
    if verdict.failure is None or verdict.shows(CRASH):
        return verdict
    if verdict.failure.symptom not in (WRAP, VALUES, GRADIENTS):  # other layouts show a fault of strides
        return refused
    if is_telling(space, name, case.recipe.dims):
        reach = f"; the declared sizes give {name} up to {declared_elements(space, name):,} elements"
        verdict.failure = attrs.evolve(verdict.failure, message=verdict.failure.message + reach)
        return verdict
    if verdict.shows(WRAP):
        return attrs.evolve(twin, warnings=(*twin.warnings, _warning(name, verdict.failure.place)))
    return twin
