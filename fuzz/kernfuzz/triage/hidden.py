"""What fails behind a fault that is reported first, such as a stray load or one wrong output of two.

Once such a fault is marked known, its cases are judged again with it overlooked.
"""

from collections.abc import Iterable, Sequence

import attrs

from kernfuzz.data.finding import Finding
from kernfuzz.data.recipe import Call
from kernfuzz.data.verdict import GRADIENTS, VALUES, Failure, Kind, Verdict, wrong_in
from kernfuzz.workers.worker import Worker

# These are reported whatever the results are.
_IN_FRONT = (Kind.OUT_OF_BOUNDS, Kind.RACE, Kind.INPUT_MUTATED)


def _can_hide(failure: Failure) -> bool:
    return failure.kind in _IN_FRONT or (bool(failure.place) and failure.kind is not Kind.HANG)


def wrong_outputs(finding: Finding) -> set[str]:
    """Those that a steady fault of values spoils. There are none for any other: a flaky one's may change."""
    steady = finding.persistent and finding.repeats == len(finding.calls) == 1 and not finding.transient
    if not (steady and finding.symptom in (VALUES, GRADIENTS)):
        return set()
    return {output for trigger in finding.triggers for output in trigger.outputs}


def _behind(
    worker: Worker, calls: Sequence[Call], finding: Finding, outputs: Iterable[str] = ()
) -> tuple[Call, Verdict]:
    """The last call with its fault and these outputs overlooked, and its verdict after the others."""
    case, faults = calls[-1].case, [*map(wrong_in, sorted(wrong_outputs(finding)))] or [finding.symptom]
    overlooked = (*case.recipe.overlooked, *map(wrong_in, sorted(outputs)), *faults)
    call = Call(calls[-1].target, case.with_recipe(overlooked=overlooked))
    if len(calls) > 1:
        worker.restart()
    return call, worker.run([*calls[:-1], call])[-1]


def with_what_it_hides(worker: Worker, finding: Finding, failure: Failure) -> Finding:
    if not _can_hide(failure) or finding.victim.case.swept:
        return finding
    hidden = _behind(worker, finding.calls, finding)[1].failure
    return attrs.evolve(finding, hides=hidden.symptom if hidden else "")


def with_its_gradients(worker: Worker, finding: Finding, found: Call) -> Finding:
    """Wrong outputs hide the gradients. The shrunk case may have none to speak of, so `found` counts too."""
    if finding.symptom != VALUES or not wrong_outputs(finding):
        return finding
    spoilt = any(_behind(worker, [call], finding)[1].shows(GRADIENTS) for call in (finding.victim, found))
    return attrs.evolve(finding, hides=GRADIENTS if spoilt else "")


def _spoilt_by(saved: Iterable[Finding], known: Finding) -> set[str]:
    """The outputs that other known findings spoil in such a case as this one's."""
    recipe = known.victim.case.recipe
    others = (each for each in saved if each.known is not None and each.id != known.id)
    alike = (each for each in others if any(trigger.met_by(recipe) for trigger in each.triggers))
    return {output for each in alike for output in wrong_outputs(each)}


def newly_hidden(
    worker: Worker,
    known: Finding,
    calls: Sequence[Call],
    *,
    any_fault: bool = False,
    saved: Iterable[Finding] = (),
) -> tuple[Call, Verdict] | None:
    """For calls that fail as the known finding does: a failure behind that, which its own case had not.

    With `any_fault`, also a second such fault that its case had: that is no effect of the first.
    What the known ones among the `saved` findings account for is not new.
    """
    if known.known is None or not (wrong_outputs(known) or known.hides is not None):
        return None
    call, verdict = _behind(worker, calls, known, _spoilt_by(saved, known))
    if (failure := verdict.failure) is None:
        return None
    if wrong_outputs(known):
        is_new = failure.symptom == known.symptom or (failure.symptom == GRADIENTS and known.hides == "")
    else:
        is_second = any_fault and _can_hide(failure)
        is_new = failure.symptom != known.symptom and (failure.symptom != known.hides or is_second)
    return (call, verdict) if is_new else None
