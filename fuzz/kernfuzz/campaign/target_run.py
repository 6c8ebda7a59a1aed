"""One target's share of a campaign: it hands batches to workers and accounts for their verdicts."""

import collections
import math
import threading
import time

from kernfuzz.campaign.events import FAILED, INCONCLUSIVE, PASSED, SKIPPED, Emit, Progress, TargetResult
from kernfuzz.campaign.ledger import Ledger
from kernfuzz.campaign.options import DEFAULT_CASES, DEFAULT_SECONDS, Options
from kernfuzz.campaign.record import TargetRecord, extended
from kernfuzz.campaign.tally import Tally
from kernfuzz.checks.runner import Runner
from kernfuzz.checks.verdict import Outcome, Verdict
from kernfuzz.declare.options import Skip
from kernfuzz.errors import HarnessError, short_path
from kernfuzz.explore.inputs import admits
from kernfuzz.generate.classes import Coverage, all_classes
from kernfuzz.generate.recipe import Call
from kernfuzz.generate.sampler import Sampler, Step
from kernfuzz.triage.hangs import OnlySlow
from kernfuzz.triage.lab import Lab
from kernfuzz.triage.scatter import describe_variation
from kernfuzz.workers.worker import Worker

# Fixed, not timed: mutations see the verdicts of whole batches, so a seed gives the same cases on any machine.
BATCH = 48
# From this many attempts on, a target that keeps fewer than one in twenty is given up.
PATIENCE, LEAST_KEPT = 300, 0.05
# A kernel that refuses most sizes is still worth fuzzing, down to this share.
LEAST_UNSKIPPED = 0.005
MAX_HANGS = 3
# Each failure may take this long to investigate; after the deadline, only the shorter time.
INVESTIGATION_SECONDS, LATE_INVESTIGATION_SECONDS = 90.0, 20.0


def _why_not(runner: Runner, name: str) -> str:
    try:
        runner.backend_of(runner.targets[name])
    except Skip as reason:
        return str(reason)
    return ""


class TargetRun:
    def __init__(self, ledger: Ledger, sampler: Sampler, options: Options, emit: Emit) -> None:
        self.profile, self.ledger, self.tally = ledger.profile, ledger, Tally()
        self.coverage = Coverage(self.profile.space)
        self.seconds = 0.0
        self._sampler, self._options, self._emit = sampler, options, emit
        unlimited = options.seconds is None and options.cases is None
        self._max_cases = DEFAULT_CASES if unlimited else options.cases or math.inf
        self._max_seconds = DEFAULT_SECONDS if unlimited else math.inf
        self._queue: collections.deque[Step] = collections.deque()
        self._in_flight = 0  # cases that workers hold
        self._too_heavy = math.inf
        self._asked_support = self._described_variation = False
        self._skipped = self._error = ""
        self._notes: list[str] = []
        self._lock = threading.RLock()

    def resume(self, earlier: TargetRecord) -> None:
        """Take over what the campaign has learnt, as far as it fits the declaration as it is now."""
        space = self.profile.space
        self.coverage.met = all_classes(space).intersection(earlier.classes)
        self.coverage.pairs = {pair for pair in earlier.met_pairs() if self.coverage.met.issuperset(pair)}
        for elite in earlier.elites:
            if admits(space, elite.recipe):
                self._sampler.learn(elite.recipe, elite.ratio)

    def record(self, earlier: TargetRecord, start: float) -> TargetRecord:
        with self._lock:
            return extended(earlier, self.result(), start, self.coverage, self._sampler.elites)

    @property
    def finished(self) -> bool:
        tally = self.tally
        spent = tally.cases + self._in_flight >= self._max_cases and not (
            self._queue and self._queue[0].role == "repeat"
        )
        hangs = sum(s.duplicates for s in self.ledger.sightings if s.finding.kind == "hang")
        return bool(
            self._skipped
            or self._error
            or spent
            or (self.seconds > self._max_seconds and self.has_verdict)
            or len(self.ledger.new) >= self._options.max_findings
            or hangs >= MAX_HANGS
            or (tally.attempts >= PATIENCE and tally.cases < LEAST_UNSKIPPED * tally.attempts)
        )

    @property
    def has_verdict(self) -> bool:
        """Whether it has run enough to be called anything. Even a late target gets that far."""
        return (
            self.tally.cases > self.tally.unjudged
            or self.tally.attempts >= PATIENCE
            or self.seconds > DEFAULT_SECONDS
        )

    def work(self, worker: Worker, seconds: float, deadline: float) -> None:
        """Run batches for about `seconds`."""
        start = time.monotonic()
        try:
            if not self._asked_support:
                self._skipped, self._asked_support = worker.request(_why_not, self.profile.name), True
                start = time.monotonic()  # importing a framework is not this target's time
            while steps := self._take():
                worker.recycle_if_due()
                self._run(worker, steps, start + seconds - time.monotonic(), deadline)
                self._emit(Progress(self.profile.name, self.tally.cases, len(self.ledger.new)))
                if time.monotonic() > start + seconds:
                    break
        except HarnessError as error:
            self._error = self._error or f"{short_path(self.profile.file)}: {error}".removeprefix(": ")
        finally:
            self.seconds += time.monotonic() - start

    def _take(self) -> list[Step]:
        steps: list[Step] = []
        with self._lock:
            while not steps and not self.finished:
                if not self._queue:
                    self._queue.extend(next(self._sampler.steps) for _ in range(BATCH))
                while self._queue and (
                    self._queue[0].role == "repeat" or self.tally.cases + self._in_flight < self._max_cases
                ):
                    step = self._queue.popleft()
                    if self._worth_running(step):
                        steps.append(step)
                        self._in_flight += step.role == "case"
        return steps

    def _worth_running(self, step: Step) -> bool:
        case = step.call.case
        if step.role == "bystander":
            return True
        if kind := self.ledger.avoids(case.recipe):
            reason = f"sure to repeat a {kind} already found"
        elif self._too_heavy < math.inf and self.profile.space.weight(case.recipe.dims) >= self._too_heavy:
            reason = "as large as a case that took too long (max_elements= sets a cap)"
        else:
            return True
        if step.role == "case":
            self.tally.leave_out(Outcome.NOT_RUN, reason)
        return False

    def _run(self, worker: Worker, steps: list[Step], seconds: float, deadline: float) -> None:
        verdicts: list[Verdict] = []
        try:
            verdicts = worker.run([step.call for step in steps], seconds=seconds, until_failure=True)
        finally:
            with self._lock:
                self._in_flight -= sum(step.role == "case" for step in steps)
                self._queue.extendleft(reversed(steps[len(verdicts) :]))
                own = [
                    (step, v) for step, v in zip(steps, verdicts, strict=False) if step.role != "bystander"
                ]
                for step, verdict in own:
                    self._count(step, verdict)
                number = max(self.tally.cases, 1)
        for step, verdict in own:
            if verdict.outcome is Outcome.BROKEN:
                self._broken(worker, step.call, verdict)
            elif verdict.failure:
                self._failed(worker, step, verdict, number, deadline)
        varied = next(((step, v) for step, v in own if v.varied and not v.failure), None)
        if varied and not self._described_variation:
            self._described_variation = True
            self._notes.append(describe_variation(Lab(worker, ""), varied[0].call, varied[1].varied))
        tally = self.tally
        if tally.discarded >= PATIENCE * (1 - LEAST_KEPT) and tally.cases < LEAST_KEPT * (
            tally.cases + tally.discarded
        ):
            raise HarnessError(self._overly_strict())

    def _overly_strict(self) -> str:
        tally = self.tally
        place = next(
            label for label, _ in tally.left_out.most_common() if label.startswith(Outcome.DISCARDED)
        )
        return (
            f"kf.assume ({place.partition(': ')[2] or 'in the truth'}) rejected {tally.discarded} of "
            f"{tally.cases + tally.discarded} cases: declare inputs that meet the condition, with bounds or kf.Derived"
        )

    def _count(self, step: Step, verdict: Verdict) -> None:
        recipe = step.call.case.recipe
        if verdict.outcome is Outcome.TOO_SLOW:
            self._too_slow(step.call)
        if step.role != "case" or verdict.outcome is Outcome.BROKEN:
            return
        if verdict.outcome not in (Outcome.PASSED, Outcome.FAILED):
            self.tally.leave_out(verdict.outcome, verdict.reason)
            return
        self.tally.add(recipe, verdict)
        if not step.call.case.pinned:
            self.coverage.add(recipe)
            if not verdict.failure:
                self._sampler.learn(recipe, verdict.ratio)

    def _too_slow(self, call: Call) -> None:
        self._too_heavy = min(self._too_heavy, self.profile.space.weight(call.case.recipe.dims) / 4)

    def _broken(self, worker: Worker, call: Call, verdict: Verdict) -> None:
        # A kernel that damages the heap can bring the process down in anyone's code, a few calls later.
        if verdict.spoiled and worker.run([call])[0].outcome is not Outcome.BROKEN:
            self._notes.append(
                f"once, and not in a fresh worker, {verdict.reason.splitlines()[0]}: a kernel may be damaging memory"
            )
            return
        recipe = call.case.recipe
        sizes = ", ".join(
            f"{name}={value}"
            for name, value in (self.profile.space.active(recipe.dims) | recipe.options).items()
        )
        raise HarnessError(f"{verdict.reason}\n  in the case: {recipe.dtype}{', ' * bool(sizes)}{sizes}")

    def _failed(self, worker: Worker, step: Step, verdict: Verdict, number: int, deadline: float) -> None:
        seconds = min(INVESTIGATION_SECONDS, max(deadline - time.monotonic(), LATE_INVESTIGATION_SECONDS))
        try:
            self.ledger.record(worker, step.call, verdict, number, seconds, self.tally.slowest)
        except OnlySlow:
            with self._lock:
                self.tally.cases -= step.role == "case"
                self.tally.leave_out(Outcome.TOO_SLOW, "the kernel passed --timeout, but is only slow")
                self._too_slow(step.call)

    def _status(self) -> tuple[str, str]:
        tally, left_out = self.tally, "; ".join(label for label, _ in self.tally.left_out.most_common(3))
        if self.ledger.new:
            return FAILED, ""
        if self._error:
            return INCONCLUSIVE, ""
        if self._skipped or (tally.skipped and tally.skipped + tally.discarded == tally.attempts):
            return SKIPPED, self._skipped or left_out.replace(f"{Outcome.SKIPPED}: ", "")
        if tally.cases == 0:
            return INCONCLUSIVE, f"no case ran ({left_out})" if left_out else "no case ran"
        if tally.cases == tally.unjudged:
            return INCONCLUSIVE, "no element was judged: in every case, zeros would have passed too"
        return PASSED, ""

    def result(self) -> TargetResult:
        tally, (status, reason) = self.tally, self._status()
        return TargetResult(
            name=self.profile.name,
            status=status,
            reason=reason,
            error=self._error,
            cases=tally.cases,
            unjudged=tally.unjudged,
            findings=self.ledger.new,
            known=[sighting for sighting in self.ledger.sightings if sighting.finding.known is not None],
            seconds=self.seconds,
            where=dict(tally.where.most_common()),
            judged_share=tally.judged_share,
            slack=tally.median_slack(),
            left_out=dict(tally.left_out.most_common()),
            refused=dict(tally.refused.most_common()),
            notes=list(dict.fromkeys([*self._notes, *tally.hints()])),
            ratios=dict(sorted(tally.ratios.items())),
            classes_met=sorted(self.coverage.met),
            classes_missed=sorted(self.coverage.missed()),
            pairs=(len(self.coverage.pairs), self.coverage.possible_pairs()),
        )
