"""Making one target's calls and accounting for their verdicts, whoever chose them: a run or a sweep."""

import contextlib
import math
import threading
from collections.abc import Iterator, Sequence

from kernfuzz.campaign.failures import Failures, Terms
from kernfuzz.campaign.findings import Findings
from kernfuzz.campaign.lines import Lines
from kernfuzz.campaign.pace import Pace, Turn
from kernfuzz.campaign.reach import Reach
from kernfuzz.campaign.retry import Retries
from kernfuzz.campaign.tally import Tally
from kernfuzz.data.events import Progress, Sighting
from kernfuzz.data.recipe import Call, Case
from kernfuzz.data.verdict import HANG, Kind, Outcome, Verdict
from kernfuzz.errors import HarnessError
from kernfuzz.generate.sampler import Role, Step
from kernfuzz.generate.space import Space
from kernfuzz.triage.culprits import DamagedBy, Unclaimed, rule_out_damage
from kernfuzz.triage.experiments import Experiments
from kernfuzz.triage.hangs import OnlySlow, SlowOnce, patient_timeout
from kernfuzz.triage.scatter import describe_variation
from kernfuzz.wording import duration
from kernfuzz.workers.worker import STOP_GRACE_SECONDS, Interrupted, Meanwhile, Worker

# When the run is stopped, a call this many times slower than the target's others may be a hang.
STUCK_FACTOR = 4


class TargetCalls:
    """Several threads may call it, each with a worker of its own. `roster` holds every target of the run."""

    def __init__(self, findings: Findings, max_findings: float, roster: dict[str, "TargetCalls"]) -> None:
        self.profile, self.findings, self.failures = findings.profile, findings, Failures(findings)
        self.tally, self.pace = Tally(Reach(self.profile.space)), Pace()
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.warned: dict[
            str, Case
        ] = {}  # the simulator's warnings, each with the lightest case that gave it
        self.lines = Lines()
        self.retries = Retries(self.notes, self.warnings)
        self.stopped_inside = ""  # the call that the end of the run cut off
        self.unsettled: dict[Call, str] = {}  # calls that may have failed, and why that is not known
        self.suspected = False  # of damage to memory that another target met
        self.lock = threading.RLock()  # for the tally
        self._max_findings, self._roster = max_findings, roster
        self._described_variation = False
        roster[self.profile.name] = self

    @property
    def has_enough_findings(self) -> bool:
        return len(self.findings.new) >= self._max_findings

    @property
    def damages_memory(self) -> bool:
        """Then no other target may share its process."""
        return self.suspected or self.findings.damages_memory

    def _weight(self, step: Step) -> int:
        return 0 if step.role is Role.BYSTANDER else self.profile.space.weight(step.call.case.recipe.dims)

    def _described(self, call: Call) -> str:
        recipe = call.case.recipe
        values = self.profile.space.active(recipe.dims) | recipe.options
        return ", ".join([recipe.dtype, *(f"{name}={value}" for name, value in values.items())])

    def worth_running(self, step: Step) -> bool:
        """A case that is not is counted as left out."""
        if step.role is Role.BYSTANDER:
            other = self._roster.get(step.call.target)
            return other is None or not other.damages_memory
        case, counted = step.call.case, step.role is Role.CASE
        if kind := self.findings.avoids(case.recipe):
            if counted:
                article = "an" if kind is Kind.EXCEPTION else "a"
                self.tally.avoid(f"sure to repeat {article} {kind} already found")
            return False
        if self.pace.too_heavy < math.inf and self._weight(step) >= self.pace.too_heavy:
            if counted:
                reason = (
                    "as large as a case that took too long, or too much memory (max_elements= sets a cap)"
                )
                self.tally.add(case, Verdict(Outcome.NOT_RUN, reason))
            return False
        return True

    def run(
        self,
        worker: Worker,
        steps: Sequence[Step],
        turn: Turn,
        *,
        meanwhile: Meanwhile | None = None,
        instrumented: bool = False,
    ) -> list[Verdict]:
        """Verdicts for the first of the steps, up to one that fails. `count` and `examine` come next."""
        calls = [step.call for step in steps]
        try:
            *earlier, last = self.pace.run(worker, calls, map(self._weight, steps), turn, meanwhile)
        except Interrupted as stop:
            if meanwhile:
                meanwhile.arrived(stop.verdicts)
            self._cut_off(worker, steps, stop)
            raise
        symptoms = {sighting.finding.symptom for sighting in self.findings.sightings}
        return [*earlier, self.retries.settled(worker, calls[len(earlier)], last, instrumented, symptoms)]

    def _cut_off(self, worker: Worker, steps: Sequence[Step], stop: Interrupted) -> None:
        done = len(stop.verdicts)
        for step, verdict in zip(steps, stop.verdicts, strict=False):
            if verdict.failure and step.role is not Role.BYSTANDER:
                self._leave_unsettled(step.call, verdict)
        if stop.waited is None or done == len(steps):
            return
        call = steps[done].call
        owner = self._roster.get(call.target, self)
        earlier = [*worker.log, *(step.call for step in steps[:done])]
        number = 1 + sum(each.target == call.target for each in earlier)
        what = f"call {number:,} of its process ({owner._described(call)})"
        owner.stopped_inside = f"{what}: the run was stopped inside it"
        if stop.waited >= max(STOP_GRACE_SECONDS, STUCK_FACTOR * owner.tally.slowest[0]):
            owner.unsettled[call] = (
                f"{what} never returned: the run was stopped after {duration(stop.waited)}"
            )

    def _leave_unsettled(self, call: Call, verdict: Verdict) -> None:
        """Unless it looks like one more case of a known finding."""
        known = (sighting.finding for sighting in self.findings.known)
        triggers = (trigger for each in known if verdict.shows(each.symptom) for trigger in each.triggers)
        if not any(trigger.met_by(call.case.recipe) for trigger in triggers):
            what = "never returned" if verdict.shows(HANG) else "failed"
            self.unsettled[call] = (
                f"a call ({self._described(call)}) {what}, but its worker was stopped just then"
            )

    def count(self, steps: Sequence[Step], verdicts: Sequence[Verdict]) -> None:
        """A timeout is counted later, once it is known whether it is a hang."""
        with self.lock:
            for step, verdict in zip(steps, verdicts, strict=False):
                if step.role is not Role.BYSTANDER:
                    self._note_simulated(step, verdict)
                if verdict.outcome is Outcome.TOO_SLOW and step.role is not Role.BYSTANDER:
                    self.pace.too_slow(self._weight(step))
                if verdict.too_large and step.role is not Role.BYSTANDER:
                    self.pace.too_heavy = min(self.pace.too_heavy, self._weight(step))
                if (
                    step.role is Role.CASE
                    and verdict.outcome is not Outcome.BROKEN
                    and not (verdict.put_off or verdict.shows(HANG))
                ):
                    self.tally.add(step.call.case, verdict)

    def _note_simulated(self, step: Step, verdict: Verdict) -> None:
        self.lines.add(verdict)
        for warning in verdict.warnings:
            other = self.warned.get(warning)
            if other is None or self._weight(step) < self.profile.space.weight(other.recipe.dims):
                self.warned[warning] = step.call.case

    def examine(
        self, worker: Worker, steps: Sequence[Step], verdicts: Sequence[Verdict], turn: Turn
    ) -> Sighting | None:
        """Follow up on the worker's latest verdicts. Gives the finding, if the last one failed."""
        own = [(s, v) for s, v in zip(steps, verdicts, strict=False) if s.role is not Role.BYSTANDER]
        sighting = None
        for step, verdict in own:
            if verdict.outcome is Outcome.BROKEN:
                self._broken(worker, step.call, verdict, turn)
            elif verdict.failure:
                sighting = self._failed(worker, worker.log[:-1], step, verdict, turn)
            else:
                self.unsettled.pop(step.call, None)
        varied = next(((step, v) for step, v in own if v.varied and not v.failure), None)
        if varied and not self._described_variation:
            self._described_variation = True
            self.notes.append(describe_variation(Experiments(worker, ""), varied[0].call, varied[1].varied))
        self.findings.emit(Progress(self.profile.name, self.tally.cases, len(self.findings.new)))
        return sighting

    def _broken(self, worker: Worker, call: Call, verdict: Verdict, turn: Turn) -> None:
        # A kernel that damages the heap can bring the process down in anyone's code, a few calls later.
        log = worker.log[:-1]
        if not verdict.spoiled or worker.run([call])[0].outcome is Outcome.BROKEN:
            raise HarnessError(f"{verdict.reason}\n  in the case: {self._described(call)}")
        with self._handing_over(worker, turn):
            rule_out_damage(worker, log, self._suspects)
            what = verdict.reason.splitlines()[0]
            self.warnings.append(f"once, and not in a fresh worker, {what}: a kernel may be damaging memory")

    @property
    def _suspects(self) -> dict[str, Space]:
        return {name: other.profile.space for name, other in self._roster.items() if other is not self}

    def _terms(self, turn: Turn) -> Terms:
        return Terms(turn.shrinking, self.tally.slowest[1], self.pace.timeout, self._suspects)

    @contextlib.contextmanager
    def _handing_over(self, worker: Worker, turn: Turn) -> Iterator[None]:
        """A failure that another target's damage to memory caused is that target's."""
        try:
            yield
        except DamagedBy as damage:
            culprit = self._roster[damage.call.target]
            self.notes.append(f"a failure here was the doing of {culprit.profile.name}, which damages memory")
            culprit.suspected = True
            if damage.verdict is None:
                culprit.warnings.append("the process died while it ran alone: it may be damaging memory")
            elif not culprit.findings.damages_memory:
                culprit._failed(worker, damage.log, Step(damage.call, Role.REPEAT), damage.verdict, turn)
            worker.restart()
        except Unclaimed:
            self.warnings.append("the process died once, after other targets' calls, and never again")

    def _failed(
        self, worker: Worker, log: Sequence[Call], step: Step, verdict: Verdict, turn: Turn
    ) -> Sighting | None:
        timed_out, settled, sighting = verdict.shows(HANG), verdict, None
        number = max(self.tally.cases + (timed_out and step.role is Role.CASE), 1)
        try:
            with self._handing_over(worker, turn), self.failures.lock:
                if not self.has_enough_findings:  # or another worker was first
                    sighting = self.failures.record(
                        worker, log, step.call, verdict, number, self._terms(turn)
                    )
        except OnlySlow:
            settled = Verdict(Outcome.TOO_SLOW, "the kernel passed --timeout, but is only slow")
            self.pace.too_slow(self._weight(step), again=True)
        except SlowOnce as once:
            settled = self._slow_once(worker, step, once)
        except Interrupted:
            self._leave_unsettled(step.call, verdict)
            raise
        self.unsettled.pop(step.call, None)
        if timed_out and step.role is Role.CASE:
            with self.lock:
                self.tally.add(step.call.case, settled)
                self._note_simulated(step, settled)
        if settled is not verdict and settled.failure:  # given time, it returned something wrong
            return self._failed(worker, [], Step(step.call, Role.REPEAT), settled, turn)
        return sighting

    def _slow_once(self, worker: Worker, step: Step, once: SlowOnce) -> Verdict:
        if once.warmed:
            self.pace.timeout = patient_timeout(worker.settings.timeout)
            longer = duration(self.pace.timeout)
            self.notes.append(
                f"a call passed --timeout, and was quick when repeated, so later ones got {longer}"
            )
        else:
            self.warnings.append(
                f"a call ({self._described(step.call)}) passed --timeout once, and never again"
            )
        return (
            Verdict(Outcome.TOO_SLOW, "the kernel passed --timeout")
            if once.verdict.shows(HANG)
            else once.verdict
        )

    def go_on_shrinking(self, worker: Worker, turn: Turn) -> bool:
        """Take up an open failure, unless there is none or another worker is at it."""
        if not self.failures.awaits_a_worker:
            return False
        with contextlib.suppress(OnlySlow, SlowOnce), self._handing_over(worker, turn), self.failures.lock:
            self.failures.go_on(worker, self._terms(turn))
        return True
