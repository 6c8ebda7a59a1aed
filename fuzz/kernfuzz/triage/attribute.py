"""Putting a failure down to a finding: it meets that finding's needs, and passes without them."""

from collections.abc import Sequence

from kernfuzz.data.finding import Finding
from kernfuzz.data.needs import Trigger
from kernfuzz.data.recipe import Call
from kernfuzz.data.verdict import CRASH, EXHAUSTS_MEMORY, HANG, VARIES, Failure
from kernfuzz.generate.space import Space
from kernfuzz.triage.experiments import Experiments
from kernfuzz.triage.hidden import wrong_outputs
from kernfuzz.triage.variations import without_need

# A fault whose shrunk cases keep differing stops being shrunk after this many, and takes what resembles them.
# A known one, which must not hide others, is given twice as many.
MAX_TRIGGERS = 4
FLAKY_RERUNS, RERUN_SECONDS = 8, 1.0
# Symptoms that cost a process each time, and so are not rerun just to see whether they come back.
COSTLY = (CRASH, HANG, EXHAUSTS_MEMORY)


def attribute(
    experiments: Experiments, space: Space, call: Call, failure: Failure, candidates: Sequence[Finding]
) -> Finding | Call:
    """The finding that explains the failure; or else a failing call that none of them explains."""
    if not candidates:
        return call
    steady = _is_steady(experiments, call, any(finding.repeats > 1 for finding in candidates))
    for finding in candidates:
        outputs = {output for trigger in finding.triggers for output in trigger.outputs}
        # The others are looked at behind a finding that has wrong outputs.
        covered = set(failure.outputs) <= outputs or wrong_outputs(finding) & set(failure.outputs)
        if finding.known is not None and not covered:
            continue
        saturated = len(finding.triggers) >= MAX_TRIGGERS * (1 if finding.known is None else 2)
        for trigger in finding.triggers:
            if saturated and _resembles(trigger, call):
                return finding
            if not trigger.met_by(call.case.recipe):
                continue
            if not steady:
                if finding.transient or finding.repeats > 1:
                    return finding
            elif finding.persistent or experiments.symptom in COSTLY:
                survivor = None if finding.fresh else _survivor(experiments, space, call, trigger)
                if survivor is None:
                    return finding
                call = survivor
    return call


def _survivor(experiments: Experiments, space: Space, call: Call, trigger: Trigger) -> Call | None:
    """The call without one of the trigger's needs, if it still fails: then it has another cause too."""
    for need in trigger.needs if experiments.symptom != HANG else ():
        case = without_need(need, call.case, space)
        if (
            case is not None
            and space.possible(case.recipe.dims)
            and experiments.shows(experiments.once(other := Call(call.target, case)))
        ):
            return other
    return None


def _resembles(trigger: Trigger, call: Call) -> bool:
    needs = trigger.of("layout", "option", "special", "dtype", "trials")
    return all(need.met_by(call.case.recipe) for need in needs)


def _is_steady(experiments: Experiments, call: Call, beside_flaky: bool) -> bool:
    """Whether the call fails alike whenever it is repeated. Beside a flaky finding, that takes more proof."""
    if experiments.symptom in COSTLY or experiments.symptom == VARIES:
        return experiments.symptom in COSTLY
    runs = experiments.series(call, FLAKY_RERUNS, RERUN_SECONDS) if beside_flaky else [experiments.once(call)]
    return all(map(experiments.shows, runs)) and len({verdict.damage for verdict in runs}) == 1
