"""Running a saved finding again, as often as it takes."""

import time

from kernfuzz.data.finding import Finding
from kernfuzz.data.verdict import Outcome, Verdict
from kernfuzz.triage.hangs import patient_timeout
from kernfuzz.workers.worker import Worker

# A rare failure may call for more repeats than CI can wait for; replay then says what confidence it reached.
MAX_REPEAT_SECONDS = 30.0
BATCH = 500


def rerun(worker: Worker, finding: Finding) -> list[Verdict]:
    """The victim's verdicts, ending with the first that is not a pass."""
    deadline, timeout = time.monotonic() + MAX_REPEAT_SECONDS, worker.settings.timeout
    # Any saved case may be the first of its shape or dtype, and so have something to build.
    patient = patient_timeout(timeout)
    verdicts: list[Verdict] = []
    while len(verdicts) < finding.repeats and time.monotonic() < deadline:
        if finding.fresh:
            worker.restart()
            ran = worker.run(finding.calls, timeout=patient)
            # Without its history, the victim's pass would mean nothing.
            missing = (v for v in ran[:-1] if v.outcome not in (Outcome.PASSED, Outcome.FAILED))
            verdicts.append(next(missing, ran[-1]) if ran[-1].outcome is Outcome.PASSED else ran[-1])
        else:
            calls = [finding.victim] * min(finding.repeats - len(verdicts), BATCH)
            verdicts += worker.run(
                calls, seconds=deadline - time.monotonic(), until_failure=True, timeout=patient
            )
        if verdicts[-1].outcome is Outcome.PASSED and verdicts[-1].seconds > timeout:
            verdicts[-1] = worker.run([finding.victim])[0]
        if verdicts[-1].outcome is not Outcome.PASSED:
            break
    return verdicts
