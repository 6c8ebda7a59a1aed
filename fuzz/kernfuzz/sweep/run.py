"""One planned sweep. Its calls, findings and verdict are those of any run, and its criteria its own."""

import math
import time
from collections.abc import Iterator

import attrs

from kernfuzz.campaign.calls import TargetCalls
from kernfuzz.campaign.pace import UNHURRIED
from kernfuzz.campaign.result import result_of
from kernfuzz.campaign.unexamined import of_dtypes, of_the_device
from kernfuzz.checks.paths import EPSILON, breach
from kernfuzz.data.events import INCONCLUSIVE, PASSED, Sighting, TargetResult, Unexamined
from kernfuzz.data.recipe import GRAD_OUT, Call
from kernfuzz.data.verdict import CRASH, HANG, Failure, Outcome, Verdict
from kernfuzz.declare.criteria import BASELINE, KERNEL, TRUTH, Criterion, Finite
from kernfuzz.errors import HarnessError
from kernfuzz.generate.sampler import Role, Step
from kernfuzz.sweep.measures import Measures, Reading, Standing
from kernfuzz.sweep.plan import Configuration, Plan
from kernfuzz.sweep.report import report_of
from kernfuzz.triage.capture import as_ordinary, capture
from kernfuzz.triage.hangs import patient_timeout
from kernfuzz.wording import counted
from kernfuzz.workers.worker import Interrupted, Worker

TOO_LARGE = "shrink the grid with --grid, or raise --timeout"


class SweepRun:
    def __init__(self, worker: Worker, calls: TargetCalls, plan: Plan) -> None:
        self._worker, self._calls, self._measures = worker, calls, Measures(plan)
        self._started, self._error = time.monotonic(), ""

    def measure(self) -> None:
        """Every configuration, up to an interruption or an error."""
        plan = self._measures.plan
        try:
            for configuration in plan.configurations:
                for dtype in plan.criteria:
                    self._measure(configuration, dtype)
        except HarnessError as error:
            self._error = str(error)
        except Interrupted:
            self._error = "it was interrupted"

    def _call(self, configuration: Configuration, dtype: str) -> Call:
        profile = self._calls.profile
        return Call(profile.name, configuration.case(profile.space, dtype, self._measures.plan.name))

    def _verdict(self, step: Step) -> Verdict:
        self._worker.recycle_if_due()
        return self._calls.run(self._worker, [step], UNHURRIED)[0]

    def _settle(self, step: Step, verdict: Verdict) -> Sighting | None:
        self._calls.count([step], [verdict])
        sighting = self._calls.examine(self._worker, [step], [verdict], UNHURRIED)
        # An interpreter on a grid that is meant for hardware would be as slow at every other point.
        if slow := self._calls.tally.reasons(Outcome.TOO_SLOW):
            raise HarnessError(f"{slow[0].reason}: {TOO_LARGE}")
        return sighting

    def _measure(self, configuration: Configuration, dtype: str) -> None:
        measures, call = self._measures, self._call(configuration, dtype)
        measures.runs += 1
        if not self._calls.worth_running(Step(call)):
            return
        verdict = self._verdict(Step(call))
        if verdict.measured is not None:
            measures.add(dtype, configuration, verdict.measured)
        budget = next(
            (each for each in measures.standings if each.dtype == dtype and not each.criterion), None
        )
        if not (verdict.failure or (budget and verdict.outcome is Outcome.PASSED)):
            self._settle(Step(call), verdict)
            return
        # Alone, the kernel shows whether a failure was its own, and gives a case that can be shrunk.
        ordinary = Step(self._worker.request(as_ordinary, call))
        alone = self._verdict(ordinary)
        sighting = self._settle(ordinary, alone)
        if budget and (sighting or (alone.checked_something and not alone.failure)):
            budget.add(Reading(alone.ratio, 1.0, configuration, measures.runs), sighting is None)
            budget.known = not self._calls.findings.new
        if verdict.failure and not sighting:
            self._failed_among_paths(call, configuration)

    def _failed_among_paths(self, call: Call, configuration: Configuration) -> None:
        """It failed beside the other paths, and not alone. One of them may only have been building."""
        timeout = patient_timeout(self._worker.settings.timeout)
        verdict = self._worker.run([call], timeout=timeout)[0]
        if verdict.measured is not None:
            self._measures.add(call.case.recipe.dtype, configuration, verdict.measured)
        elif verdict.failure is None:
            self._settle(Step(call, Role.REPEAT), verdict)
        elif verdict.shows(HANG):
            raise HarnessError(f"another path did not return within {timeout:.3g} s: {TOO_LARGE}")
        elif verdict.shows(CRASH):
            log = f"{verdict.failure.message}\n{verdict.failure.log}".strip()
            raise HarnessError(f"another path crashed, as the kernel alone does not: {log}")
        else:
            self._save(call, verdict.failure, verdict.where, self._measures.runs)

    def save_breaches(self) -> None:
        """For each required criterion that fails, its worst configuration that no known fault explains."""
        try:
            for standing in self._measures.standings:
                if standing.criterion and standing.required and standing.breaches:
                    standing.known = self._is_known(standing)
        except HarnessError as error:
            self._error = self._error or str(error)

    def _is_known(self, standing: Standing) -> bool:
        assert standing.criterion is not None
        breaches = sorted(standing.breaches, key=lambda reading: -reading.share)
        for place, reading in enumerate(breaches):
            call = self._call(reading.configuration, standing.dtype)
            if self._has_known_cause(call, reading.number):
                continue
            assert call.case.swept is not None
            swept = attrs.evolve(call.case.swept, criterion=standing.criterion.key)
            failure = breach(self._measures.plan.name, standing.criterion, reading.value, reading.limit)
            call = Call(call.target, attrs.evolve(call.case, swept=swept))
            sighting = self._save(call, failure, self._measures.where[KERNEL], reading.number)
            sighting.duplicates = len(breaches) - place - 1
            return sighting.finding.known is not None
        return True

    def _has_known_cause(self, call: Call, number: int) -> bool:
        if not any(
            each.known is not None and not each.victim.case.swept for each in self._calls.findings.saved
        ):
            return False
        ordinary = self._worker.request(as_ordinary, call)
        verdict = self._worker.run([ordinary])[0]
        return self._calls.failures.known_cause(self._worker, ordinary, verdict, number) is not None

    def _save(self, call: Call, failure: Failure, where: str, number: int) -> Sighting:
        """A failure between paths is not shrunk: one case stands for its symptom and dtype."""
        findings, dtype = self._calls.findings, call.case.recipe.dtype
        met = [sighting.finding for sighting in findings.sightings]
        for other in (*met, *(saved for saved in findings.saved if saved.known is not None)):
            case = other.victim.case
            alike = case.swept and (other.symptom, case.recipe.dtype) == (failure.symptom, dtype)
            if alike and (other in met or self._worker.run([other.victim])[0].shows(other.symptom)):
                return findings.sight(other, number)
        finding = capture(self._worker, findings.profile, [call], failure, where)
        findings.save(finding)
        return findings.sight(finding, number)

    def _beyond_criteria(self, dtype: str, criteria: list[Criterion]) -> Iterator[Unexamined]:
        profile, what = self._calls.profile, f"the values in {dtype}"
        largest = [sizes for (own, _), sizes in self._measures.largest.items() if own == dtype]
        if all(isinstance(criterion, Finite) for criterion in criteria):
            yield Unexamined(f"{what}: the sweep asks only that they are finite", True)
        elif not any(KERNEL in each.paths for each in criteria if not isinstance(each, Finite)):
            yield Unexamined(f"{what}: no required criterion compares the kernel with anything")
        elif largest and all(sizes.get(TRUTH, math.inf) < EPSILON for sizes in largest):
            yield Unexamined(f"{what}: the truth is zero, or too small for rel_max, in every configuration")
        left = [f"the {each}" for each in profile.demands if each != BASELINE]
        if left := ["the gradients"] * (GRAD_OUT in profile.space.slots) + left:
            yield Unexamined(f"{', '.join(left)}: a sweep's criteria leave that to kernfuzz run", True)

    def _gaps(self) -> list[Unexamined]:
        measures, plan = self._measures, self._measures.plan
        gaps = [
            Unexamined(f"{each.text}, in {each.dtype}: it was never measured")
            for each in measures.standings
            if each.required and not each.measured
        ]
        gaps += [
            Unexamined(f"{counted(count, 'run')} {label}") for label, count in measures.absent_paths.items()
        ]
        gaps += of_dtypes(self._calls.tally, plan.criteria)
        gaps += of_the_device((), self._calls.tally.reach.tuned)
        for dtype in self._calls.profile.space.dtypes:
            required = [
                each.criterion for each in measures.standings if each.dtype == dtype and each.required
            ]
            if not required:
                gaps.append(
                    Unexamined(f"{dtype}: the target declares it, and this sweep leaves it out", True)
                )
            elif None not in required:  # which stands for the checks of a run
                gaps += self._beyond_criteria(dtype, list(filter(None, required)))
        if plan.reduced and (fewer := plan.declared - len(plan.configurations)) > 0:
            gaps.append(
                Unexamined(f"{fewer:,} of {plan.declared:,} configurations: a CPU runs them only with --full")
            )
        return list(dict.fromkeys(gaps))

    def result(self) -> TargetResult:
        calls, measures, seconds = self._calls, self._measures, time.monotonic() - self._started
        calls.failures.close()
        skipped = measures.plan.skipped
        if not any(each.measured for each in measures.standings if each.required):
            skipped = skipped or "; ".join(measures.absent_paths)
        result = result_of(calls, seconds, skipped=skipped, error=self._error, gaps=self._gaps())
        if result.status == PASSED and calls.tally.lost:  # a criterion is a claim about every configuration
            reason = f"{counted(calls.tally.lost, 'run')} gave no answer, for want of time or memory"
            result = attrs.evolve(result, status=INCONCLUSIVE, reason=reason)
        return attrs.evolve(result, sweep=report_of(measures, calls.profile.space, result))
