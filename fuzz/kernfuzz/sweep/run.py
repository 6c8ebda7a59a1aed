"""Running one planned sweep, and saving what fails."""

import contextlib
import time
from collections.abc import Callable

import attrs

from kernfuzz.checks.paths import breach, unrounded_inputs
from kernfuzz.checks.runner import Runner
from kernfuzz.corpus.store import Corpus
from kernfuzz.data.events import Sighting
from kernfuzz.data.recipe import Call, Case
from kernfuzz.data.verdict import Failure, Outcome, Verdict
from kernfuzz.declare.criteria import KERNEL
from kernfuzz.errors import HarnessError
from kernfuzz.generate.profile import Profile
from kernfuzz.sweep.plan import Configuration
from kernfuzz.sweep.result import Reading, SweepResult, Tally
from kernfuzz.triage.capture import capture
from kernfuzz.workers.worker import Interrupted, Worker


def _ordinary(runner: Runner, call: Call) -> Call:
    """In a worker: the configuration as a case of `kernfuzz run`, which holds its scaled inputs outright."""
    case, target = call.case, runner.targets[call.target]
    scaled = case.swept is not None and case.swept.scale != 1
    return Call(
        call.target, Case(case.recipe, unrounded_inputs(runner, target, case) if scaled else {}, True)
    )


@attrs.define
class SweepRun:
    worker: Worker
    profile: Profile
    corpus: Corpus
    result: SweepResult
    _started: float = attrs.field(factory=time.monotonic)

    def run(self, progress: Callable[[SweepResult], None]) -> None:
        """Fills in the result, up to an interruption or an error."""
        result = self.result
        try:
            for configuration in result.plan.configurations:
                for dtype in result.plan.criteria:
                    self._measure(configuration, dtype)
                    progress(result)
        except HarnessError as error:
            result.error = str(error)
        except Interrupted:
            result.error = "it was interrupted"
        result.seconds = time.monotonic() - self._started

    def _call(self, configuration: Configuration, dtype: str) -> Call:
        return Call(self.profile.name, configuration.case(self.profile.space, dtype, self.result.plan.name))

    def _verdict(self, call: Call) -> Verdict | None:
        """None where the call was left out."""
        self.worker.recycle_if_due()
        verdict = self.worker.run([call])[0]
        if verdict.outcome is Outcome.BROKEN:
            raise HarnessError(verdict.reason)
        # An interpreter on a grid meant for hardware is only slow; `kernfuzz run` tells that from a hang.
        if verdict.shows("hang") or verdict.outcome is Outcome.TOO_SLOW:
            cause = verdict.failure.message if verdict.failure else verdict.reason
            raise HarnessError(f"{cause}: shrink the grid with --grid, or raise --timeout")
        if verdict.outcome in (Outcome.PASSED, Outcome.FAILED):
            return verdict
        self.result.unfinished |= verdict.outcome is Outcome.OUT_OF_MEMORY
        self.result.left_out[f"{verdict.outcome}: {verdict.reason}".removesuffix(": ")] += 1
        return None

    def _measure(self, configuration: Configuration, dtype: str) -> None:
        result, call = self.result, self._call(configuration, dtype)
        result.runs += 1
        if (verdict := self._verdict(call)) is None:
            return
        if verdict.measured is not None:
            result.add(dtype, configuration, verdict.measured)
        else:
            result.left_out["failed before there was anything to compare"] += 1
        budget = next((t for t in result.tallies if t.dtype == dtype and t.criterion is None), None)
        if verdict.failure is None and budget is None:
            return
        # Alone, the kernel shows whether a crash was its own, and gives a case that triage can shrink.
        ordinary = self.worker.request(_ordinary, call)
        alone = self._verdict(ordinary)
        if alone and budget and (alone.failure or alone.checked_something):
            budget.add(Reading(alone.ratio, 1.0, configuration, result.runs), alone.failure is None)
        if alone and alone.failure:
            self._save(ordinary, alone.failure, alone.where, result.runs)
        elif verdict.shows("crash"):
            raise HarnessError(f"another path crashed, as the kernel alone does not: {_log(verdict)}")
        elif verdict.failure:
            self._save(call, verdict.failure, verdict.where, result.runs)
        if budget:
            budget.known = all(sighting.finding.known is not None for sighting in result.sightings)

    def save_breaches(self) -> None:
        """The worst configuration of each required criterion that fails."""
        for tally in self.result.tallies:
            if tally.criterion and tally.required and tally.failures:
                self._save_breach(tally)

    def _save_breach(self, tally: Tally) -> None:
        worst, criterion, plan = tally.worst, tally.criterion, self.result.plan
        assert worst is not None and criterion is not None
        case = self._call(worst.configuration, tally.dtype).case
        assert case.swept is not None
        case = attrs.evolve(case, swept=attrs.evolve(case.swept, criterion=criterion.key))
        failure = breach(plan.name, criterion, worst.value, worst.limit)
        sighting = self._save(Call(self.profile.name, case), failure, self.result.where[KERNEL], worst.number)
        sighting.duplicates, tally.known = tally.failures - 1, sighting.finding.known is not None

    def _save(self, call: Call, failure: Failure, where: str, number: int) -> Sighting:
        """One case for each symptom and dtype. A known one stands for the later ones, if it still fails."""
        dtype = call.case.recipe.dtype
        for sighting in self.result.sightings:
            if (sighting.finding.symptom, sighting.finding.victim.case.recipe.dtype) == (
                failure.symptom,
                dtype,
            ):
                sighting.duplicates += 1
                return sighting
        finding = None
        for folder in self.corpus.folders(call.target):
            with contextlib.suppress(HarnessError):
                saved = self.corpus.load(folder)
                alike = (saved.symptom, saved.victim.case.recipe.dtype) == (failure.symptom, dtype)
                if alike and saved.known and saved.victim.case.pinned:
                    finding = saved if self.worker.run([saved.victim])[0].shows(saved.symptom) else finding
        if finding is None:
            finding = capture(self.worker, self.profile, [call], failure, where)
            self.corpus.save(finding)
        sighting = Sighting(finding, number, time.monotonic() - self._started, self.corpus.folder_of(finding))
        self.result.sightings.append(sighting)
        return sighting


def _log(verdict: Verdict) -> str:
    assert verdict.failure is not None
    return f"{verdict.failure.message}\n{verdict.failure.log}".strip()
