"""One target's share of a campaign: it hands batches to workers and accounts for their verdicts."""

import collections
import itertools
import math
import threading
import time
from collections.abc import Sequence

from kernfuzz.atheris.driver import AtherisDriver, AtherisFailed
from kernfuzz.atheris.inputs import admits
from kernfuzz.campaign.findings import Findings
from kernfuzz.campaign.pace import Pace, Turn
from kernfuzz.campaign.priority import score_of
from kernfuzz.campaign.retry import Doubts
from kernfuzz.campaign.tally import Tally
from kernfuzz.checks.runner import Runner
from kernfuzz.data.events import FAILED, INCONCLUSIVE, PASSED, SKIPPED, Emit, Progress, TargetResult
from kernfuzz.data.finding import Finding
from kernfuzz.data.recipe import Call
from kernfuzz.data.verdict import Outcome, Verdict
from kernfuzz.errors import HarnessError, short_path
from kernfuzz.generate.classes import Coverage, all_classes
from kernfuzz.generate.sampler import Sampler, Step
from kernfuzz.options import DEFAULT_CASES, DEFAULT_SECONDS, Options
from kernfuzz.state.record import TargetRecord, extended
from kernfuzz.triage.experiments import Experiments
from kernfuzz.triage.hangs import OnlySlow
from kernfuzz.triage.scatter import describe_variation
from kernfuzz.workers.worker import Interrupted, Worker

# Fixed, not timed: mutations see the verdicts of whole batches, so a seed gives the same cases anywhere.
BATCH = 48
# With several workers this many steps are drawn ahead, so that none waits while another's thread draws.
AHEAD = 6 * BATCH
# From this many attempts on, a target that keeps fewer than one in twenty is given up.
PATIENCE, LEAST_KEPT = 300, 0.05
# A kernel that refuses most sizes is still worth fuzzing, down to this share.
LEAST_UNSKIPPED = 0.005
MAX_HANGS = 3
# After the deadline, a slow target that has had no judged case gets this many attempts and seconds.
LATE_ATTEMPTS, LATE_SECONDS = 30, 3.0
# Each failure may take this long to investigate; when the run has little time, only the shorter.
INVESTIGATION_SECONDS, LATE_INVESTIGATION_SECONDS = 90.0, 20.0


class TargetRun:
    def __init__(
        self, findings: Findings, sampler: Sampler, driver: AtherisDriver | None, options: Options, emit: Emit
    ) -> None:
        self.profile, self.findings, self.tally = findings.profile, findings, Tally()
        self.coverage = Coverage(self.profile.space)
        self.seconds, self.driver = 0.0, driver
        self._sampler, self._options, self._emit = sampler, options, emit
        unlimited = options.seconds is None and options.cases is None
        self._max_cases = DEFAULT_CASES if unlimited else options.cases or math.inf
        self._max_seconds = DEFAULT_SECONDS if unlimited else math.inf
        self._queue: collections.deque[Step] = collections.deque()
        if driver and driver.alone:  # the examples
            self._queue.extend(itertools.takewhile(lambda step: step.call.case.pinned, sampler.steps))
        self._drawn: list[Step] = []  # the batch after those in the queue
        self._in_flight = 0  # cases that workers hold
        self._ahead = AHEAD if options.workers > 1 or options.scheduler else 0
        self._pace = Pace()
        # Failures that are not shrunk yet, and what was saved of each.
        self._unsettled: dict[Call, Finding | None] = {}
        self._asked_support = self._described_variation = False
        self._skipped = self._error = ""
        self._notes: list[str] = []
        self._doubts = Doubts(self._notes)
        self._lock, self._examining, self._drawing = threading.RLock(), threading.Lock(), threading.Lock()

    def resume(self, earlier: TargetRecord, saved: Sequence[Finding]) -> None:
        """Take over what the campaign has learnt, as far as it fits the declaration as it is now."""
        space = self.profile.space
        self.coverage.met = all_classes(space).intersection(earlier.classes)
        self.coverage.pairs = {pair for pair in earlier.met_pairs() if self.coverage.met.issuperset(pair)}
        for elite in earlier.elites:
            if admits(space, elite.recipe):
                self._sampler.learn(elite.recipe, elite.ratio)
        # Its findings run first: they count only while they still fail, and some may not be shrunk yet.
        ids = {milestone.id for milestone in earlier.findings}
        for finding in saved:
            loadable = all(call.target in self.findings.profiles for call in finding.calls)
            unshrunk = not finding.triggers and not finding.victim.case.swept
            if loadable and finding.known is None and (finding.id in ids or unshrunk):
                self._queue.extend(Step(call, "bystander") for call in finding.calls[:-1])
                self._queue.append(Step(finding.victim))
                if not finding.triggers:
                    self._unsettled[finding.victim] = finding

    def record(self, earlier: TargetRecord, start: float) -> TargetRecord:
        with self._lock:
            return extended(earlier, self.result(), start, self.coverage, self._sampler.elites)

    @property
    def score(self) -> float:
        closest = max((ratio for ratio, _ in self._sampler.elites), default=0.0)
        return score_of(len(self.coverage.pairs), len(self.findings.new), closest)

    @property
    def finished(self) -> bool:
        tally = self.tally
        with self._lock:
            repeat = self._queue and self._queue[0].role == "repeat"
            spent = tally.cases + self._in_flight >= self._max_cases and not repeat
        hangs = sum(s.duplicates for s in self.findings.sightings if s.finding.kind == "hang")
        return bool(
            self._skipped
            or self._error
            or spent
            or (self.seconds > self._max_seconds and self.has_verdict)
            or len(self.findings.new) >= self._options.max_findings
            or hangs >= MAX_HANGS
            or (tally.attempts >= PATIENCE and tally.cases < LEAST_UNSKIPPED * tally.attempts)
        )

    @property
    def has_verdict(self) -> bool:
        """Whether it has run enough to be called anything. Even a late target gets that far."""
        return (
            self.tally.cases > self.tally.unjudged
            or self.tally.attempts >= PATIENCE
            or (self.tally.attempts >= LATE_ATTEMPTS and self.seconds > LATE_SECONDS)
            or self.seconds > DEFAULT_SECONDS
        )

    def work(self, worker: Worker, turn: Turn) -> float:
        """Take a turn. Gives its seconds."""
        start = time.monotonic()
        try:
            if not self._asked_support:
                self._skipped, self._asked_support = worker.request(Runner.why_not, self.profile.name), True
                start = time.monotonic()  # importing a framework is not this target's time
            while not self.finished:
                worker.recycle_if_due()
                if (driver := self._free_driver()) and (length := driver.claim(self.tally.attempts)):
                    self._run_atheris(worker, driver, length, turn)
                elif steps := self._take():
                    self._run(worker, steps, start + turn.seconds - time.monotonic(), turn)
                if time.monotonic() > start + turn.seconds:
                    break
        except HarnessError as error:
            self._error = self._error or f"{short_path(self.profile.file)}: {error}".removeprefix(": ")
        finally:
            with self._lock:
                self.seconds += (seconds := time.monotonic() - start)
        return seconds

    def _free_driver(self) -> AtherisDriver | None:
        """It gets its turn between two batches of the sampler, a point that timing does not move."""
        driver = self.driver if self._doubts.trusts_atheris else None
        return driver if driver and (not self._queue or (self._ahead and not driver.alone)) else None

    def _run_atheris(self, worker: Worker, driver: AtherisDriver, length: int, turn: Turn) -> None:
        end = time.monotonic() + min(turn.allowance, self._max_seconds - self.seconds)

        def passes(step: Step) -> bool | None:
            with self._lock:
                late = time.monotonic() > end and self.has_verdict
                if self.finished or late or not self._doubts.trusts_atheris:
                    return None
                if not self._worth_running(step):
                    return False
                self._in_flight += step.role == "case"
            verdicts = self._run(worker, [step], math.inf, turn, instrumented=True)
            worker.recycle_if_due()
            return verdicts[0].outcome is Outcome.PASSED

        def sample() -> None:
            if steps := [step for step in self._take() if step.role != "bystander"]:
                self._run(worker, steps, end - time.monotonic(), turn)

        try:
            if driver.has_leads(worker, sample):
                driver.stint(worker, length, passes)
        except AtherisFailed as error:
            if driver.alone:
                raise
            self._doubts.drop_atheris(str(error))

    def _draw_ahead(self) -> None:
        """The next batch, while a worker runs this one. So mutations see verdicts exactly one batch late."""
        if self._drawing.acquire(blocking=False):
            try:
                self._drawn = self._drawn or self._batch()
            finally:
                self._drawing.release()

    def _batch(self) -> list[Step]:
        if self.driver and self.driver.alone and self._doubts.trusts_atheris:
            return []
        return list(itertools.islice(self._sampler.steps, 2 * BATCH if self._ahead else BATCH))

    def _draw(self) -> None:
        if len(self._queue) <= self._ahead and self._drawing.acquire(blocking=not self._queue):
            try:
                steps, self._drawn = self._drawn or self._batch(), []
                with self._lock:
                    self._queue += steps
            finally:
                self._drawing.release()

    def _take(self) -> list[Step]:
        steps: list[Step] = []
        self._draw()
        with self._lock:
            while (
                self._queue
                and len(steps) < BATCH
                and (self._queue[0].role == "repeat" or self.tally.cases + self._in_flight < self._max_cases)
            ):
                step = self._queue.popleft()
                if self._worth_running(step):
                    steps.append(step)
                    self._in_flight += step.role == "case"
        return steps

    def _weight(self, step: Step) -> int:
        return 0 if step.role == "bystander" else self.profile.space.weight(step.call.case.recipe.dims)

    def _worth_running(self, step: Step) -> bool:
        case = step.call.case
        if step.role == "bystander":
            return True
        if kind := self.findings.avoids(case.recipe):
            reason = f"sure to repeat a {kind} already found"
        elif self._pace.too_heavy < math.inf and self._weight(step) >= self._pace.too_heavy:
            reason = "as large as a case that took too long (max_elements= sets a cap)"
        else:
            return True
        if step.role == "case":
            self.tally.leave_out(Outcome.NOT_RUN, reason)
        return False

    def _run(
        self, worker: Worker, steps: list[Step], seconds: float, turn: Turn, *, instrumented: bool = False
    ) -> list[Verdict]:
        verdicts: list[Verdict] = []
        calls = [step.call for step in steps]
        try:
            weights, left = map(self._weight, steps), Turn(seconds, turn.allowance)
            *earlier, last = self._pace.run(worker, calls, weights, left, self._draw_ahead)
            symptoms = {sighting.finding.symptom for sighting in self.findings.sightings}
            last = self._doubts.settled(worker, calls[len(earlier)], last, instrumented, symptoms)
            verdicts = [*earlier, last]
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
                self._failed(worker, step, verdict, number, turn)
        varied = next(((step, v) for step, v in own if v.varied and not v.failure), None)
        if varied and not self._described_variation:
            self._described_variation = True
            self._notes.append(describe_variation(Experiments(worker, ""), varied[0].call, varied[1].varied))
        tally = self.tally
        if tally.discarded >= PATIENCE * (1 - LEAST_KEPT) and tally.cases < LEAST_KEPT * (
            tally.cases + tally.discarded
        ):
            raise HarnessError(self._overly_strict())
        self._emit(Progress(self.profile.name, tally.cases, len(self.findings.new)))
        return verdicts

    def _overly_strict(self) -> str:
        tally = self.tally
        place = next(
            label for label, _ in tally.left_out.most_common() if label.startswith(Outcome.DISCARDED)
        )
        return (
            f"kf.assume ({place.partition(': ')[2] or 'in the truth'}) rejected {tally.discarded} of "
            f"{tally.cases + tally.discarded} cases: "
            "declare inputs that meet the condition, with bounds or kf.Derived"
        )

    def _count(self, step: Step, verdict: Verdict) -> None:
        recipe = step.call.case.recipe
        if verdict.outcome is Outcome.TOO_SLOW and step.role != "bystander":
            self._pace.too_slow(self._weight(step))
        if step.role != "case" or verdict.outcome is Outcome.BROKEN:
            return
        if verdict.outcome not in (Outcome.PASSED, Outcome.FAILED):
            self.tally.leave_out(verdict.outcome, verdict.reason)
            return
        self.tally.add(recipe, verdict)
        self._sampler.interpreted |= "interpreter" in verdict.where
        if not step.call.case.pinned:
            self.coverage.add(recipe)
            if not verdict.failure:
                self._sampler.learn(recipe, verdict.ratio)

    def _broken(self, worker: Worker, call: Call, verdict: Verdict) -> None:
        # A kernel that damages the heap can bring the process down in anyone's code, a few calls later.
        if verdict.spoiled and worker.run([call])[0].outcome is not Outcome.BROKEN:
            self._notes.append(
                f"once, and not in a fresh worker, {verdict.reason.splitlines()[0]}: "
                "a kernel may be damaging memory"
            )
            return
        recipe = call.case.recipe
        sizes = ", ".join(
            f"{name}={value}"
            for name, value in (self.profile.space.active(recipe.dims) | recipe.options).items()
        )
        raise HarnessError(f"{verdict.reason}\n  in the case: {recipe.dtype}{', ' * bool(sizes)}{sizes}")

    def _failed(self, worker: Worker, step: Step, verdict: Verdict, number: int, turn: Turn) -> None:
        seconds = min(INVESTIGATION_SECONDS, max(turn.allowance, LATE_INVESTIGATION_SECONDS))
        with self._examining:
            before = self.findings.new
            if len(before) >= self._options.max_findings:  # another worker was first
                return
            try:
                self.findings.record(worker, step.call, verdict, number, seconds, self.tally.slowest)
            except OnlySlow:
                with self._lock:
                    self.tally.cases -= step.role == "case"
                    self.tally.leave_out(Outcome.TOO_SLOW, "the kernel passed --timeout, but is only slow")
                    self._pace.too_slow(self._weight(step))
            except Interrupted:  # if only this worker is gone, another takes the failure up
                with self._lock:
                    saved = [s.finding for s in self.findings.new[len(before) :] if not s.finding.triggers]
                    self._unsettled[step.call] = self._unsettled.get(step.call) or next(iter(saved), None)
                    self._queue.appendleft(Step(step.call, "repeat"))
                raise
            else:
                if unshrunk := self._unsettled.pop(step.call, None):
                    self._supersede(unshrunk)

    def _supersede(self, unshrunk: Finding) -> None:
        """Its failure is now accounted for by a shrunk finding."""
        findings, folder = self.findings, self.findings.corpus.folder_of(unshrunk)
        others = [sighting for sighting in findings.sightings if sighting.finding is not unshrunk]
        if all(sighting.folder is not None for sighting in others):
            findings.sightings[:] = others
            if all(sighting.folder != folder for sighting in others):
                findings.corpus.remove(folder)

    def _status(self) -> tuple[str, str]:
        tally, left_out = self.tally, "; ".join(label for label, _ in self.tally.left_out.most_common(3))
        if self.findings.new:
            return FAILED, ""
        if self._error:
            return INCONCLUSIVE, ""
        if None in self._unsettled.values():
            return INCONCLUSIVE, "a case failed, but its worker was stopped before it could be saved"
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
            findings=self.findings.new,
            known=[sighting for sighting in self.findings.sightings if sighting.finding.known is not None],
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
