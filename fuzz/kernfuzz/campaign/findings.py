"""A target's findings. Each new failure is put down to one of them, or investigated and saved."""

import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs

from kernfuzz.corpus.store import Corpus
from kernfuzz.data.events import Emit, Examining, Found, Problem, Sighting
from kernfuzz.data.finding import Finding
from kernfuzz.data.needs import Trigger
from kernfuzz.data.recipe import Call, Recipe
from kernfuzz.data.verdict import VARIES, Verdict
from kernfuzz.errors import HarnessError
from kernfuzz.generate.profile import Profile
from kernfuzz.triage.capture import capture
from kernfuzz.triage.experiments import Experiments
from kernfuzz.triage.hangs import OnlySlow
from kernfuzz.triage.identity import same_fault
from kernfuzz.triage.investigate import Investigation
from kernfuzz.triage.rerun import rerun
from kernfuzz.triage.variations import without_need
from kernfuzz.workers.worker import Interrupted, Worker

# Until it is shrunk, a failure is saved with this many of the target's calls before it.
UNSHRUNK_HISTORY = 3
# Every crash costs a process: after this many duplicates, cases that are sure to crash are not run.
CRASHES_BEFORE_AVOIDING = 10
# A fault whose shrunk cases keep differing stops being shrunk after this many, and takes what resembles them.
# A known one, which must not hide others, is given twice as many.
MAX_TRIGGERS = 4
FLAKY_RERUNS, RERUN_SECONDS = 8, 1.0
# Symptoms that cost a process each time, and so are not rerun just to see whether they come back.
COSTLY = ("crash", "hang")


@attrs.define(eq=False)
class Findings:
    profile: Profile
    profiles: Mapping[str, Profile]
    corpus: Corpus
    emit: Emit
    started: float
    unconfirmed: list[Finding]  # saved by earlier runs, and not yet seen to fail here
    sightings: list[Sighting] = attrs.field(factory=list)
    _confirmed: list[Finding] = attrs.field(factory=list)
    _lock: threading.Lock = attrs.field(factory=threading.Lock)

    @property
    def new(self) -> list[Sighting]:
        return [sighting for sighting in self.sightings if sighting.finding.known is None]

    def avoids(self, recipe: Recipe) -> str | None:
        """The kind of finding that the recipe is sure to repeat, where that is too costly to confirm."""
        for sighting in self.sightings:
            finding = sighting.finding
            costly = finding.kind == "hang" or (
                finding.kind == "crash" and sighting.duplicates >= CRASHES_BEFORE_AVOIDING
            )
            if costly and not finding.transient:
                for trigger in finding.triggers:
                    if all(need.visible_in_recipe for need in trigger.needs) and trigger.met_by(recipe):
                        return finding.kind
        return None

    def record(
        self, worker: Worker, call: Call, verdict: Verdict, number: int, seconds: float, slowest: float
    ) -> None:
        """Account for a failing call, the last in the worker's log. Raises OnlySlow for a false hang."""
        failure, log = verdict.failure, worker.log[:-1]
        assert failure is not None
        with self._lock:
            experiments = Experiments(worker, failure.symptom)
            candidates = self._candidates(worker, failure.symptom)
            outcome = self._attribute(experiments, call, verdict, candidates)
            if isinstance(outcome, Finding):
                self._sight(outcome, number)
                return
            if outcome is not call:
                call, failure, log = outcome, experiments.once(outcome).failure or failure, []
            history = [earlier for earlier in log[-UNSHRUNK_HISTORY:] if earlier.target == call.target]
            unshrunk = capture(worker, self.profile, [*history, call], failure, verdict.where)
            provisional = None if self.corpus.folder_of(unshrunk).exists() else self._save(unshrunk)
            self.emit(Examining(call.target, number, failure.kind, self.corpus.folder_of(unshrunk).is_dir()))
            triggers = [trigger for finding in candidates for trigger in finding.triggers]
            try:
                finding = Investigation(worker, self.profiles, failure, seconds, slowest, triggers).run(
                    log, call
                )
            except (Interrupted, HarnessError):
                self._sight(unshrunk, number)
                raise
            except OnlySlow:
                if provisional:
                    self.corpus.remove(provisional)
                raise
            worker.restart()
            home = self._keep(finding, candidates, number, call.case.recipe)
            if provisional and home not in (None, provisional):
                self.corpus.remove(provisional)

    def _candidates(self, worker: Worker, symptom: str) -> list[Finding]:
        """The findings with this symptom. A saved one counts only if it still fails, and here."""
        for finding in [finding for finding in self.unconfirmed if finding.symptom == symptom]:
            self.unconfirmed.remove(finding)
            loadable = all(call.target in self.profiles for call in finding.calls)
            if loadable and finding.triggers and rerun(worker, finding)[-1].shows(symptom):
                self._confirmed.append(finding)
        return [finding for finding in self._confirmed if finding.symptom == symptom]

    def _attribute(
        self, experiments: Experiments, call: Call, verdict: Verdict, candidates: Sequence[Finding]
    ) -> Finding | Call:
        """The finding that explains the failure; or else a failing call that none of them explains."""
        assert verdict.failure is not None
        if not candidates:
            return call
        steady = _is_steady(experiments, call, any(finding.repeats > 1 for finding in candidates))
        for finding in candidates:
            outputs = {output for trigger in finding.triggers for output in trigger.outputs}
            if finding.known is not None and not set(verdict.failure.outputs) <= outputs:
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
                    survivor = None if finding.fresh else self._survivor(experiments, call, trigger)
                    if survivor is None:
                        return finding
                    call = survivor
        return call

    def _survivor(self, experiments: Experiments, call: Call, trigger: Trigger) -> Call | None:
        """The call without one of the trigger's needs, if it still fails: then it has another cause too."""
        space = self.profile.space
        for need in trigger.needs if experiments.symptom != "hang" else ():
            case = without_need(need, call.case, space)
            if (
                case is not None
                and space.possible(case.recipe.dims)
                and experiments.shows(experiments.once(other := Call(call.target, case)))
            ):
                return other
        return None

    def _keep(self, finding: Finding, candidates: Sequence[Finding], number: int, met: Recipe) -> Path | None:
        """Save the finding, or merge it into its twin. Gives the folder that holds it, if one does."""
        trigger = finding.triggers[0]
        for twin in candidates:
            alike = twin.transient == finding.transient or twin.kind == finding.kind or twin.known is None
            if twin.id == finding.id or (
                alike and any(same_fault(t, trigger, strict=twin.known is not None) for t in twin.triggers)
            ):
                twin.triggers.append(trigger if twin.known is not None else trigger.admitting(met))
                self._sight(twin, number)
                # A known case is under version control, and a run that finds nothing new leaves it alone.
                return self._save(twin) if twin.known is None else self.corpus.folder_of(twin)
        folder = self._save(finding)
        if folder is not None:
            finding = attrs.evolve(finding, known=self.corpus.load(folder).known)
        self._confirmed.append(finding)
        self._sight(finding, number)
        return folder

    def _save(self, finding: Finding) -> Path | None:
        try:
            return self.corpus.save(finding)
        except HarnessError as error:
            self.emit(Problem(str(error)))
            return None

    def _sight(self, finding: Finding, number: int) -> None:
        for sighting in self.sightings:
            if sighting.finding is finding:
                sighting.duplicates += 1
                return
        folder = self.corpus.folder_of(finding)
        sighting = Sighting(
            finding, number, time.monotonic() - self.started, folder if folder.is_dir() else None
        )
        self.sightings.append(sighting)
        self.emit(Found(sighting))


def _resembles(trigger: Trigger, call: Call) -> bool:
    return all(need.met_by(call.case.recipe) for need in trigger.of("layout", "option", "special", "dtype"))


def _is_steady(experiments: Experiments, call: Call, doubtful: bool) -> bool:
    """Whether the call fails alike whenever it is repeated. Beside a flaky finding, that takes more proof."""
    if experiments.symptom in COSTLY or experiments.symptom == VARIES:
        return experiments.symptom in COSTLY
    runs = experiments.series(call, FLAKY_RERUNS, RERUN_SECONDS) if doubtful else [experiments.once(call)]
    return all(map(experiments.shows, runs)) and len({verdict.damage for verdict in runs}) == 1
