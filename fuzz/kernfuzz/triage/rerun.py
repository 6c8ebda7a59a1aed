"""Running a saved finding again, as often as it takes."""

import time

from kernfuzz.data.finding import Finding
from kernfuzz.data.verdict import Outcome, Verdict
from kernfuzz.workers.worker import Worker

# A rare failure may call for more repeats than CI can wait for; replay then says what confidence it reached.
MAX_REPEAT_SECONDS = 30.0
BATCH = 500


def rerun(worker: Worker, finding: Finding) -> list[Verdict]:
    """The victim's verdicts, ending with the first that is not a pass."""
    deadline = time.monotonic() + MAX_REPEAT_SECONDS
    verdicts: list[Verdict] = []
    while len(verdicts) < finding.repeats and time.monotonic() < deadline:
        if finding.fresh:
            worker.restart()
            ran = worker.run(finding.calls)
            # Without its history, the victim's pass would mean nothing.
            missing = (v for v in ran[:-1] if v.outcome in (Outcome.SKIPPED, Outcome.BROKEN))
            verdicts.append(next(missing, ran[-1]) if ran[-1].outcome is Outcome.PASSED else ran[-1])
        else:
            calls = [finding.victim] * min(finding.repeats - len(verdicts), BATCH)
            verdicts += worker.run(calls, seconds=deadline - time.monotonic(), until_failure=True)
        if verdicts[-1].outcome is not Outcome.PASSED:
            break
    return verdicts
