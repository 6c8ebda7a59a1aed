"""Cases like a finding's own that passed. If one of them fails later, the finding does not explain it.

Where a fault takes particular values, its other needs are as weak as "at least 2 rows". Nearly any new
failure meets those, and shrinking may give it the values, so a known finding would answer for it.
"""

import itertools
from collections.abc import Iterable, Iterator

import attrs

from kernfuzz.data.finding import Finding, Spared
from kernfuzz.data.needs import Trigger
from kernfuzz.data.recipe import Call, Case
from kernfuzz.data.verdict import Failure, Kind, Outcome
from kernfuzz.generate.space import Space
from kernfuzz.triage.capture import freeze
from kernfuzz.triage.fitting import with_todays_arrays
from kernfuzz.triage.probe import Probe
from kernfuzz.triage.rerun import rerun
from kernfuzz.triage.variations import with_plain_values
from kernfuzz.workers.worker import Worker

KEPT, TRIED = 4, 8
# A case that passes by less than this may fail by the same fault on another processor.
CLEAR_RATIO = 0.5
# It must fail so many times running. A fault that comes and goes is a finding of its own.
RUNS = 8
# The others depend on what memory holds, or on timing, so a pass may be luck.
_OF_THE_INPUTS = (Kind.MISMATCH, Kind.NONFINITE, Kind.GRADIENT, Kind.EXCEPTION)
SPREAD = "that fault has spread, or there is a second; this is not shrunk, as it would become the known case"


def spared_cases(probe: Probe, trigger: Trigger, kind: Kind) -> list[Spared]:
    """The latest shapes at which the probe saw a pass that its recipe does not explain."""
    if probe.marginal or not probe.cheap or kind not in _OF_THE_INPUTS:
        return []
    alike = {repr(recipe.dims): recipe for recipe in probe.passed if trigger.met_by(recipe)}
    spared, space, experiments = list[Spared](), probe.space, probe.experiments
    for recipe in itertools.islice(reversed(alike.values()), TRIED):
        case = Case(recipe)
        for name in (name for name, slot in space.slots.items() if slot.patterns and not slot.indexing):
            case = with_plain_values(case, space, name)  # shrinking leaves zeros, on which most faults pass
        passes = len(spared) < KEPT and probe.fails(case) is False
        if passes and experiments.last.outcome is Outcome.PASSED and experiments.last.ratio <= CLEAR_RATIO:
            digests = experiments.worker.request(freeze, Call(probe.reproducer.victim.target, case))[1]
            spared.append(Spared(case.recipe, digests))
    return spared


def _failing(worker: Worker, finding: Finding, space: Space) -> Iterator[tuple[Call, Failure]]:
    for spared in finding.spared:
        if space.objection(spared.recipe):
            continue
        call = Call(finding.target, Case(with_todays_arrays(spared.recipe, space)))
        first = worker.run([call])[0]
        # On another device the known fault itself may reach further.
        if first.failure and first.shows(finding.symptom) and first.where == finding.where:
            steady = all(verdict.shows(finding.symptom) for verdict in worker.run([call] * (RUNS - 1)))
            now = worker.request(freeze, call)[1]
            if steady and all(now.get(name, digest) == digest for name, digest in spared.digests.items()):
                yield call, first.failure


def _answers_for(worker: Worker, other: Finding, call: Call, space: Space) -> bool:
    if SPREAD in other.explanation.lines:  # its needs are borrowed, so it stands for its own case alone
        return with_todays_arrays(other.victim.case.recipe, space) == call.case.recipe
    fits = len(other.calls) == 1 and any(trigger.met_by(call.case.recipe) for trigger in other.triggers)
    return fits and rerun(worker, other)[-1].shows(other.symptom) and not any(_failing(worker, other, space))


def spread_of(
    worker: Worker, known: Finding, space: Space, saved: Iterable[Finding]
) -> list[tuple[Call, Failure]]:
    """The cases that a known finding spared, that now fail as it does, and that no other one explains."""
    if known.known is None or not (failing := list(_failing(worker, known, space))):
        return []
    others = [each for each in saved if each.known is not None and each.symptom == known.symptom]
    lead = f"a case that passed beside the known {known.id} now fails"
    return [
        (call, attrs.evolve(failure, message=f"{lead}: {failure.message}"))
        for call, failure in failing
        if not any(each.id != known.id and _answers_for(worker, each, call, space) for each in others)
    ]
