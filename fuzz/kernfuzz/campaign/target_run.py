"""One target's share of a campaign: whose cases run next, and when it has had enough."""

import itertools
import math
import time
from collections.abc import Sequence

import attrs

from kernfuzz.atheris.driver import AtherisDriver, AtherisFailed
from kernfuzz.atheris.inputs import admits
from kernfuzz.backends.simulated.device import WHERE as SIMULATED
from kernfuzz.campaign import unexamined
from kernfuzz.campaign.calls import TargetCalls
from kernfuzz.campaign.findings import why_unfit
from kernfuzz.campaign.pace import Turn
from kernfuzz.campaign.priority import score_of
from kernfuzz.campaign.result import result_of
from kernfuzz.campaign.session import strictly
from kernfuzz.campaign.supply import Supply, marked
from kernfuzz.checks.runner import Runner
from kernfuzz.data.events import TargetResult, Unexamined
from kernfuzz.data.finding import Finding
from kernfuzz.data.recipe import Call, Case
from kernfuzz.data.verdict import HANG, Outcome, Verdict
from kernfuzz.errors import HarnessError, short_path
from kernfuzz.generate.classes import Coverage, all_classes
from kernfuzz.generate.sampler import Role, Sampler, Step
from kernfuzz.generate.steering import Steering
from kernfuzz.generate.variants import Variants
from kernfuzz.options import DEFAULT_CASES, DEFAULT_SECONDS, ENGINES, Options
from kernfuzz.state.record import TargetRecord, extended
from kernfuzz.wording import counted
from kernfuzz.workers.worker import Meanwhile, Worker, WorkerLost

# From this many attempts on, a target that keeps fewer than one in twenty is given up.
PATIENCE, LEAST_KEPT = 300, 0.05
# A kernel that refuses most sizes is still worth fuzzing, down to this share.
LEAST_UNSKIPPED = 0.005
MAX_HANGS = 3
# Of a rare failure, when its campaign is resumed. `replay` goes further.
MAX_REPEATS = 300
# After the deadline, a slow target that has had no judged case gets this many attempts and seconds.
LATE_ATTEMPTS, LATE_SECONDS = 30, 3.0


class TargetRun:
    def __init__(
        self, calls: TargetCalls, sampler: Sampler, atheris: AtherisDriver | None, options: Options
    ) -> None:
        self.profile, self.calls, self.atheris, self.seconds = calls.profile, calls, atheris, 0.0
        self._sampler, self._coverage = sampler, Coverage(self.profile.space)
        unlimited = options.seconds is None and options.cases is None
        self._max_seconds = DEFAULT_SECONDS if unlimited else options.seconds_each or math.inf
        self._half_way = time.monotonic() + (options.seconds or math.inf) / 2
        max_cases = DEFAULT_CASES if unlimited else options.cases or math.inf
        shared = options.workers > 1 or options.scheduler is not None
        self._variants = Variants(self.profile, sampler.seed)
        self._steering = Steering(self.profile.space, f"{sampler.seed} {self.profile.name}")
        self._steers = ENGINES[options.engine] < 1  # Hypothesis alone means just that
        self._supply = Supply(calls, sampler.steps, self._variants, self._steered, max_cases, shared=shared)
        if atheris and atheris.alone:  # the sampler gives only the examples
            self._supply.add(itertools.takewhile(lambda step: step.call.case.pinned, sampler.steps))
            self._supply.drawing = False
        self._asked_support, self._strict = False, options.strict
        self._gaps = [Unexamined(gap, True) for gap in self.profile.gaps]
        self._skipped = self._error = ""

    def begin_with(self, calls: list[Call]) -> None:
        self._supply.add(map(Step, calls))

    def _steered(self) -> list[Step]:
        recipes = self._steering.deal() if self._steers else ()
        return [Step(Call(self.profile.name, Case(recipe))) for recipe in recipes]

    def resume(self, earlier: TargetRecord, found: Sequence[tuple[Finding, bool]]) -> None:
        """Take over what the campaign has learnt, as far as it fits the declaration as it is now."""
        space, coverage, findings = self.profile.space, self._coverage, self.calls.findings
        coverage.met = all_classes(space).intersection(earlier.classes)
        coverage.pairs = {pair for pair in earlier.met_pairs() if coverage.met.issuperset(pair)}
        for elite in earlier.elites:
            if admits(space, elite.recipe):
                self._sampler.learn(elite.recipe, elite.ratio)
        self.calls.lines.resume(earlier.coverage)
        # A warning stands only while its case still gives it: the kernel may have been mended.
        witnesses = (Case(recipe) for recipe in earlier.witnesses if admits(space, recipe))
        self._supply.add(Step(Call(self.profile.name, case), Role.REPEAT) for case in witnesses)
        for finding in findings.saved:
            if finding.unfinished and finding.known is None and findings.is_loadable(finding):
                self.calls.failures.take_over(finding)
        for finding, in_corpus in found:
            if finding.known is None:
                self._run_again(finding, in_corpus=in_corpus)

    def _run_again(self, finding: Finding, *, in_corpus: bool) -> None:
        """A campaign's finding counts only while it still fails, and is not forgotten in silence."""
        loadable = self.calls.findings.is_loadable(finding)
        if why := why_unfit(finding, self.profile) or (
            not loadable and "it calls a target that is not loaded"
        ):
            # Removing the case from the corpus is how one gives it up.
            self._gaps.append(Unexamined(f"the campaign's finding {finding.id}: {why}", not in_corpus))
        elif not (finding.unfinished and in_corpus):
            history = [Step(call, Role.BYSTANDER) for call in finding.calls[:-1]]
            repeats = [*history, Step(finding.victim, Role.REPEAT)] * (min(finding.repeats, MAX_REPEATS) - 1)
            self._supply.add([*history, Step(finding.victim), *repeats])

    def record(self, earlier: TargetRecord, start: float) -> TargetRecord:
        kept = [each for each in earlier.findings if each.id not in self.calls.failures.replaced]
        earlier = attrs.evolve(earlier, findings=kept)
        with self.calls.lock:
            # Examples run again in any case.
            unsettled = (call.case for call in list(self.calls.unsettled))
            recipes = [case.recipe for case in (*unsettled, *self.calls.warned.values()) if not case.pinned]
            witnesses = list({id(recipe): recipe for recipe in (*recipes, *self._steering.kept)}.values())
            result = strictly(self.result()) if self._strict else self.result()
            return extended(earlier, result, start, self._coverage, self._sampler.elites, witnesses)

    @property
    def score(self) -> float:
        closest = max((ratio for ratio, _ in self._sampler.elites), default=0.0)
        return score_of(len(self._coverage.pairs), len(self.calls.findings.new), closest)

    @property
    def _wants_cases(self) -> bool:
        tally = self.calls.tally
        hangs = sum(s.duplicates for s in self.calls.findings.sightings if s.finding.symptom == HANG)
        return not (
            self._supply.is_spent
            or (self.seconds > self._max_seconds and self.has_verdict)
            or self.calls.has_enough_findings
            or hangs >= MAX_HANGS
            or (tally.attempts >= PATIENCE and tally.cases < LEAST_UNSKIPPED * tally.attempts)
        )

    @property
    def finished(self) -> bool:
        if self._skipped or self._error:
            return True
        return not self._wants_cases and not self.calls.failures.awaits_a_worker

    @property
    def has_verdict(self) -> bool:
        """Whether it has run enough to be called anything. Even a late target gets that far."""
        tally = self.calls.tally
        return (
            bool(self.calls.findings.new)
            or (bool(tally.reach.dtypes) and not tally.reach.blind_outputs())
            or tally.attempts >= PATIENCE
            or (tally.attempts >= LATE_ATTEMPTS and self.seconds > LATE_SECONDS)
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
                if not self.calls.go_on_shrinking(worker, turn):
                    self._fuzz(worker, attrs.evolve(turn, seconds=start + turn.seconds - time.monotonic()))
                if time.monotonic() > start + turn.seconds:
                    break
            if self.calls.damages_memory:  # the next target must not inherit the damage
                worker.restart()
        except HarnessError as error:
            self._error = self._error or f"{short_path(self.profile.file)}: {error}".removeprefix(": ")
        finally:
            with self.calls.lock:
                self.seconds += (seconds := time.monotonic() - start)
        return seconds

    def _fuzz(self, worker: Worker, turn: Turn) -> None:
        atheris = self.atheris if self.calls.retries.trusts_atheris else None
        self._supply.drawing = not (atheris and atheris.alone)
        self._supply.half_time = self.seconds > self._max_seconds / 2 or time.monotonic() > self._half_way
        # Atheris gets its turn between two batches of the sampler, a point that timing does not move.
        free = self._supply.is_empty or (self._supply.shared and self._supply.drawing)
        if atheris and free and (length := atheris.claim(self.calls.tally.attempts)):
            self._stint(worker, atheris, length, turn)
        elif steps := self._supply.take():
            self._run(worker, steps, turn)

    def _stint(self, worker: Worker, atheris: AtherisDriver, length: int, turn: Turn) -> None:
        end = time.monotonic() + min(turn.allowance, self._max_seconds - self.seconds)

        def passes(step: Step) -> bool | None:
            with self.calls.lock:
                late = (time.monotonic() > end and self.has_verdict) or self.calls.failures.awaits_a_worker
                if self.finished or late or not self.calls.retries.trusts_atheris:
                    return None
                if not self._supply.lend(step := self._variants.of(step)):
                    return False
            verdicts = self._run(worker, [step], attrs.evolve(turn, seconds=math.inf), instrumented=True)
            worker.recycle_if_due()
            return verdicts[0].outcome is Outcome.PASSED

        def sample() -> None:
            if steps := [step for step in self._supply.take() if step.role is not Role.BYSTANDER]:
                self._run(worker, steps, attrs.evolve(turn, seconds=end - time.monotonic()))

        try:
            if atheris.has_leads(worker, sample):
                atheris.stint(worker, length, passes)
        except AtherisFailed as error:
            if atheris.alone:
                raise
            self.calls.retries.drop_atheris(str(error))

    def _run(
        self, worker: Worker, steps: list[Step], turn: Turn, *, instrumented: bool = False
    ) -> list[Verdict]:
        counted = 0

        def arrived(verdicts: Sequence[Verdict]) -> None:
            nonlocal counted
            ran, new = steps[counted : len(verdicts)], verdicts[counted:]
            with self.calls.lock:
                counted += len(new)
                self._supply.settle(ran)
                self._supply.put_off(step for step, verdict in zip(ran, new, strict=True) if verdict.put_off)
                self.calls.count(ran, new)
                self._learn(ran, new)

        # With several workers this process has enough to do.
        meanwhile = Meanwhile(self._supply.draw_ahead, arrived, eager=not self._supply.shared)
        try:
            verdicts = self.calls.run(worker, steps, turn, meanwhile=meanwhile, instrumented=instrumented)
            arrived(verdicts)
        finally:
            self._supply.take_back(steps[counted:])
        if verdicts[-1].failure:  # triage must be able to make the call again
            steps = [marked(step, can_wait=False) for step in steps]
        try:
            self.calls.examine(worker, steps, verdicts, turn)
        except WorkerLost:  # a failure that is not saved yet runs again elsewhere
            self._supply.repeat(step for step in steps if step.call in self.calls.unsettled)
            raise
        self._require_kept_cases()
        return verdicts

    def _learn(self, steps: list[Step], verdicts: Sequence[Verdict]) -> None:
        for step, verdict in zip(steps, verdicts, strict=False):
            if step.role is Role.CASE:
                self._variants.learn(
                    verdict.tuned,
                    simulated=verdict.where == SIMULATED,
                    risk=verdict.thread_risk,
                    flags=verdict.has_flags,
                )
            if step.spare:
                self._sampler.long_sums.learn(
                    step.call.case.recipe, math.inf if verdict.put_off else verdict.effort
                )
            if step.role is not Role.BYSTANDER and verdict.trace:
                self._steering.learn(step.call.case, verdict.trace, passed=verdict.outcome is Outcome.PASSED)
            if step.role is Role.CASE and verdict.outcome in (Outcome.PASSED, Outcome.FAILED):
                self._sampler.interpreted |= verdict.interpreted
                if not (step.call.case.pinned or step.call.case.recipe.vast):
                    self._coverage.add(step.call.case.recipe)
                    if not verdict.failure:
                        # Which close cases have a ratio depends on the worker, and must not steer.
                        self._sampler.learn(step.call.case.recipe, 0.0 if verdict.close else verdict.ratio)

    def _require_kept_cases(self) -> None:
        tally = self.calls.tally
        drawn = tally.cases + tally.discarded
        if tally.discarded >= PATIENCE * (1 - LEAST_KEPT) and tally.cases < LEAST_KEPT * drawn:
            place = tally.reasons(Outcome.DISCARDED)[0].reason or "in the truth"
            raise HarnessError(
                f"kf.assume ({place}) rejected {tally.discarded} of {drawn} cases: "
                "declare inputs that meet the condition, with bounds or kf.Derived"
            )

    def result(self) -> TargetResult:
        calls, coverage = self.calls, self._coverage
        gaps = [*unexamined.of_the_space(calls.tally, coverage), *self._gaps]
        if waiting := self._supply.slow_cases:
            gaps.append(Unexamined(f"{counted(waiting, 'case')} with a slow truth: the run ended first"))
        return attrs.evolve(
            result_of(calls, self.seconds, skipped=self._skipped, error=self._error, gaps=gaps),
            classes_met=sorted(coverage.met),
            classes_missed=sorted(coverage.missed()),
            pairs=(len(coverage.pairs), coverage.possible_pairs()),
        )
