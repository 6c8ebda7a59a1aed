"""Cases like a finding's own that passed. If one of them fails later, the finding does not explain it.

Where a fault takes particular values, its other needs are as weak as "at least 2 rows". Nearly any new
failure meets those, and shrinking may give it the values, so a known finding would answer for it.
"""

import itertools
from collections.abc import Sequence

import attrs

from kernfuzz.data.finding import Finding
from kernfuzz.data.needs import Trigger
from kernfuzz.data.recipe import Call, Case, Recipe
from kernfuzz.data.verdict import Kind, Outcome, Verdict
from kernfuzz.generate.space import Space
from kernfuzz.triage.probe import Probe
from kernfuzz.triage.variations import with_plain_values
from kernfuzz.workers.worker import Worker

KEPT, TRIED = 4, 8
# A case that passes by less than this may fail by the same fault on another processor.
CLEAR_RATIO = 0.5
# The others depend on what memory holds, or on timing, so a pass may be luck.
_OF_THE_INPUTS = (Kind.MISMATCH, Kind.NONFINITE, Kind.GRADIENT, Kind.EXCEPTION)


def spared_cases(probe: Probe, trigger: Trigger, kind: Kind) -> list[Recipe]:
    """The latest shapes at which the probe saw a pass that its recipe does not explain."""
    if probe.marginal or not probe.cheap or kind not in _OF_THE_INPUTS:
        return []
    alike = {repr(recipe.dims): recipe for recipe in probe.passed if trigger.met_by(recipe)}
    spared, space = list[Recipe](), probe.space
    for recipe in itertools.islice(reversed(alike.values()), TRIED):
        case = Case(recipe)
        for name in (name for name, slot in space.slots.items() if slot.patterns and not slot.indexing):
            case = with_plain_values(case, space, name)  # shrinking leaves zeros, on which most faults pass
        if len(spared) < KEPT and probe.fails(case) is False:
            last = probe.experiments.last
            spared += [case.recipe] if last.outcome is Outcome.PASSED and last.ratio <= CLEAR_RATIO else []
    return spared


def spread_of(
    worker: Worker, finding: Finding, space: Space, saved: Sequence[Finding]
) -> tuple[Call, Verdict] | None:
    """A case that a known finding spared, and that now fails as it does, unless that is known too."""
    accepted = (each.victim.case.recipe for each in saved if each.known is not None)
    if finding.known is None or any(recipe in finding.spared for recipe in accepted):
        return None
    for recipe in finding.spared:
        if recipe.arrays.keys() == space.slots.keys() and not space.objection(recipe):
            call = Call(finding.target, Case(recipe))
            verdict = worker.run([call])[0]
            # On another device the known fault itself may reach further.
            if verdict.failure and verdict.shows(finding.symptom) and verdict.where == finding.where:
                message = f"a case that passed beside the known {finding.id} now fails"
                verdict.failure = attrs.evolve(
                    verdict.failure, message=f"{message}: {verdict.failure.message}"
                )
                return call, verdict
    return None
