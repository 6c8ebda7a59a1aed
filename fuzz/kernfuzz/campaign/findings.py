"""A target's findings: those that were saved before, and those that this run meets. One fault gets one."""

import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import attrs

from kernfuzz.corpus.store import Corpus
from kernfuzz.data.events import Emit, Found, Problem, Sighting
from kernfuzz.data.finding import Explanation, Finding
from kernfuzz.data.needs import Trigger
from kernfuzz.data.recipe import Call, Recipe
from kernfuzz.data.verdict import CRASH, EXHAUSTS_MEMORY, HANG, Failure, Kind
from kernfuzz.errors import HarnessError
from kernfuzz.generate.profile import Profile
from kernfuzz.triage.attribute import attribute
from kernfuzz.triage.capture import as_ordinary, capture, portable
from kernfuzz.triage.experiments import Experiments
from kernfuzz.triage.hidden import wrong_outputs
from kernfuzz.triage.identity import same_fault
from kernfuzz.triage.rerun import rerun
from kernfuzz.triage.spared import SPREAD, spread_of
from kernfuzz.workers.worker import Worker

# Every crash costs a process: after this many duplicates, cases that are sure to crash are not run.
CRASHES_BEFORE_AVOIDING = 10


def why_unfit(finding: Finding, profile: Profile) -> str | None:
    if finding.signature != profile.signature:
        return "the target has another signature"
    return profile.space.objection(finding.victim.case.recipe)


def saved_findings(corpus: Corpus, profile: Profile, emit: Emit) -> Iterator[Finding]:
    """Those that the target still takes."""
    for folder in corpus.folders(profile.name):
        try:
            finding = corpus.load(folder)
        except HarnessError as error:
            if folder.exists():  # another run may just have replaced it
                emit(Problem(str(error)))
        else:
            if not why_unfit(finding, profile):
                yield finding


def _place_of(failure: Failure) -> str:
    """An exception's message ends with its line."""
    return failure.message if failure.kind is Kind.EXCEPTION else failure.place


@attrs.define(eq=False)
class Findings:
    profile: Profile
    profiles: Mapping[str, Profile]
    corpus: Corpus
    emit: Emit
    started: float
    saved: Sequence[Finding]  # by earlier runs
    sightings: list[Sighting] = attrs.field(factory=list)
    _rerun: set[Finding] = attrs.field(factory=set)
    _confirmed: list[Finding] = attrs.field(factory=list)  # seen to fail in this run
    _by_place: dict[tuple[str, str], Finding] = attrs.field(factory=dict)  # and by symptom

    @property
    def new(self) -> list[Sighting]:
        return [sighting for sighting in self.sightings if sighting.finding.known is None]

    @property
    def known(self) -> list[Sighting]:
        return [sighting for sighting in self.sightings if sighting.finding.known is not None]

    @property
    def damages_memory(self) -> bool:
        return any(s.finding.kind in (Kind.CRASH, Kind.OUT_OF_BOUNDS) for s in self.sightings)

    def is_loadable(self, finding: Finding) -> bool:
        return all(call.target in self.profiles for call in finding.calls)

    def may_be_known(self, failure: Failure) -> bool:
        """Whether it takes shrinking to say that the failure is new. A sweep's symptoms are its own."""
        known = (finding for finding in self.saved if finding.known is not None)
        return any(finding.symptom == failure.symptom or finding.victim.case.swept for finding in known)

    def avoids(self, recipe: Recipe) -> Kind | None:
        """The kind of finding that the recipe is sure to repeat, where that is too costly to confirm."""
        for sighting in self.sightings:
            finding = sighting.finding
            crashes = (
                finding.symptom in (CRASH, EXHAUSTS_MEMORY) and sighting.duplicates >= CRASHES_BEFORE_AVOIDING
            )
            if (finding.symptom == HANG or crashes) and not finding.transient:
                for trigger in finding.triggers:
                    if all(need.visible_in_recipe for need in trigger.needs) and trigger.met_by(recipe):
                        return finding.kind
        return None

    def candidates(self, worker: Worker, symptom: str) -> list[Finding]:
        """The shrunk findings with this symptom. A saved one counts only if it still fails, and here."""
        for finding in self.saved:
            wanted = finding.symptom == symptom and finding not in self._rerun and not finding.unfinished
            if wanted and finding.triggers and self.is_loadable(finding):
                if (failure := rerun(worker, finding)[-1].failure) and failure.symptom == symptom:
                    # An edit may have moved the lines that it names.
                    message = portable(failure.message) if _place_of(failure) else finding.message
                    self._confirmed.append(current := attrs.evolve(finding, message=message))
                    self.locate(failure, current)
                self._rerun.add(finding)
        return [finding for finding in self._confirmed if finding.symptom == symptom]

    def locate(self, failure: Failure, finding: Finding) -> None:
        """A known finding must not hide another fault of its line, and so is matched only by its needs."""
        if _place_of(failure) and finding.known is None:
            self._by_place.setdefault((_place_of(failure), failure.symptom), finding)

    def at_place_of(self, failure: Failure) -> Finding | None:
        """What a line raises, or the simulator sees there, is one fault, whatever inputs lead to it."""
        return self._by_place.get((_place_of(failure), failure.symptom))

    def twin_of(self, worker: Worker, finding: Finding, met: Recipe) -> Finding | None:
        """The finding that a newly shrunk one turns out to be, which takes over its trigger."""
        trigger = finding.triggers[0]
        for twin in self.candidates(worker, finding.symptom):
            alike = twin.transient == finding.transient or twin.kind == finding.kind or twin.known is None
            if twin.id == finding.id or (
                alike and any(same_fault(t, trigger, strict=twin.known is not None) for t in twin.triggers)
            ):
                if twin.known is None:
                    twin.triggers[0] = twin.triggers[0].refuted_by(finding.victim.case.recipe)
                elif outputs := wrong_outputs(twin):  # its own case may now spoil more of them
                    trigger = attrs.evolve(trigger, outputs=sorted(outputs))
                twin.triggers.append(trigger if twin.known is not None else trigger.admitting(met))
                return twin
        return self._known_as(worker, finding)

    def _known_as(self, worker: Worker, finding: Finding) -> Finding | None:
        """A known case that was never shrunk has no needs to match. It is a twin if these explain it."""
        for saved in self.saved:
            if saved.known is None or (saved.triggers and not saved.cut_short) or len(saved.calls) > 1:
                continue
            experiments, call = (
                Experiments(worker, finding.symptom),
                worker.request(as_ordinary, saved.victim),
            )
            verdict = experiments.once(call)
            if verdict.failure is None or not experiments.shows(verdict):
                continue
            twin = attrs.evolve(finding, id=saved.id, known=saved.known)
            if attribute(experiments, self.profile.space, call, verdict.failure, [twin]) is twin:
                self._confirmed.append(twin)
                return twin
        return None

    def keep(self, worker: Worker, finding: Finding, number: int, met: Recipe) -> Sighting:
        """Save a shrunk finding, or merge it into its twin. `met` is the recipe that first failed."""
        if twin := self.twin_of(worker, finding, met):
            if twin.known is None:  # a known case is under version control, and a run leaves it alone
                self.save(twin)
            return self.sight(twin, number)
        return self._add(finding, number)

    def spread(self, worker: Worker, known: Finding, number: int) -> Sighting | None:
        """Save the cases that a known finding spared, if they now fail. Shrunk, they would become it."""
        spread = spread_of(worker, known, self.profile.space, self.saved)
        sightings = [self._unshrunk(worker, known, call, failure, number) for call, failure in spread]
        return sightings[0] if sightings else None

    def _unshrunk(
        self, worker: Worker, known: Finding, call: Call, failure: Failure, number: int
    ) -> Sighting:
        finding = capture(worker, self.profile, [call], failure, known.where)
        trigger = Trigger(known.triggers[0].needs, [], list(failure.outputs), confirmed=[])
        finding = attrs.evolve(
            finding, persistent=True, triggers=[trigger], explanation=Explanation([SPREAD])
        )
        saved = next((each for each in self._confirmed if each.id == finding.id), None)
        return self.sight(saved, number) if saved else self._add(finding, number)

    def _add(self, finding: Finding, number: int) -> Sighting:
        if (folder := self.save(finding)) is not None:
            finding = attrs.evolve(finding, known=self.corpus.load(folder).known)
        self._confirmed.append(finding)
        return self.sight(finding, number)

    def save(self, finding: Finding) -> Path | None:
        try:
            return self.corpus.save(finding)
        except HarnessError as error:
            self.emit(Problem(str(error)))
            return None

    def sight(self, finding: Finding, number: int, *, announce: bool = True) -> Sighting:
        for sighting in self.sightings:
            if sighting.finding is finding:
                sighting.duplicates += 1
                return sighting
        folder = self.corpus.folder_of(finding)
        sighting = Sighting(
            finding, number, time.monotonic() - self.started, folder if folder.is_dir() else None
        )
        self.sightings.append(sighting)
        if announce:
            self.emit(Found(sighting))
        return sighting
