"""What fails behind a fault that is reported first, such as a stray load, and that may be harmless.

Once such a fault is marked known, its cases are judged again with it overlooked.
"""

from collections.abc import Sequence

import attrs

from kernfuzz.data.finding import Finding
from kernfuzz.data.recipe import Call
from kernfuzz.data.verdict import Failure, Kind, Verdict
from kernfuzz.workers.worker import Worker

# These are reported whatever the results are.
_IN_FRONT = (Kind.OUT_OF_BOUNDS, Kind.RACE, Kind.INPUT_MUTATED)


def _can_hide(failure: Failure) -> bool:
    return failure.kind in _IN_FRONT or (bool(failure.place) and failure.kind is not Kind.HANG)


def _behind(worker: Worker, calls: Sequence[Call], symptom: str) -> tuple[Call, Verdict]:
    """The last call with that symptom overlooked, and its verdict after the others."""
    case = calls[-1].case
    call = Call(calls[-1].target, case.with_recipe(overlooked=(*case.recipe.overlooked, symptom)))
    if len(calls) > 1:
        worker.restart()
    return call, worker.run([*calls[:-1], call])[-1]


def with_what_it_hides(worker: Worker, finding: Finding, failure: Failure) -> Finding:
    if not _can_hide(failure) or finding.victim.case.swept:
        return finding
    hidden = _behind(worker, finding.calls, finding.symptom)[1].failure
    return attrs.evolve(finding, hides=hidden.symptom if hidden else "")


def newly_hidden(
    worker: Worker, known: Finding, calls: Sequence[Call], *, any_fault: bool = False
) -> tuple[Call, Verdict] | None:
    """For calls that fail as the known finding does: a failure behind that, which its own case had not.

    With `any_fault`, also a second such fault that its case had: that is no effect of the first.
    """
    if known.known is None or known.hides is None:
        return None
    call, verdict = _behind(worker, calls, known.symptom)
    if (failure := verdict.failure) is None or failure.symptom == known.symptom:
        return None
    return (call, verdict) if failure.symptom != known.hides or (any_fault and _can_hide(failure)) else None
