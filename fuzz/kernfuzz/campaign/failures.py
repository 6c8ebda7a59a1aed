"""From a failing call to a finding in the corpus, in bouts that a timed run can spare.

A failure is on disk before it is announced or shrunk, and a better case replaces it only once that is on disk
too. So a kill at any moment loses nothing that was announced.
"""

import math
import threading
import time
from collections.abc import Mapping, Sequence

import attrs

from kernfuzz.campaign.findings import Findings
from kernfuzz.data.events import Examining, Found, Notice, Sighting
from kernfuzz.data.finding import Finding
from kernfuzz.data.recipe import Call
from kernfuzz.data.tuning import as_it_ran
from kernfuzz.data.verdict import HANG, Failure, Verdict
from kernfuzz.errors import HarnessError
from kernfuzz.generate.space import Space
from kernfuzz.triage.attribute import attribute
from kernfuzz.triage.capture import capture
from kernfuzz.triage.culprits import DamagedBy
from kernfuzz.triage.experiments import Experiments
from kernfuzz.triage.hangs import patient_timeout
from kernfuzz.triage.hidden import newly_hidden
from kernfuzz.triage.investigate import ACQUITTALS, Investigation
from kernfuzz.triage.rerun import rerun
from kernfuzz.wording import duration
from kernfuzz.workers.worker import Interrupted, Worker

# Until it is shrunk, a failure is saved with this many of the target's calls before it.
UNSHRUNK_HISTORY = 3
# After this long, an investigation settles for the case that it has.
INVESTIGATION_SECONDS = 90.0


@attrs.frozen
class Terms:
    """What an investigation must know of the run."""

    seconds: float = math.inf  # of this bout
    slowest: float = 0.0
    timeout: float | None = None
    suspects: Mapping[str, Space] = attrs.field(factory=dict)


@attrs.define(eq=False)
class _Open:
    """A failure that is saved, and whose shrinking has begun or is due."""

    saved: Finding
    number: int
    investigation: Investigation | None = None  # None for one that an earlier run left
    owned: bool = True  # its folder is a stand-in, to be replaced
    inherited: bool = False  # an earlier run saved it, so only a better case may take its place
    sighting: Sighting | None = None


class Failures:
    """Whoever records a failure or goes on with one holds `lock`."""

    def __init__(self, findings: Findings) -> None:
        self._findings, self._corpus = findings, findings.corpus
        self._open: list[_Open] = []
        self.lock = threading.Lock()
        self.replaced: set[str] = set()  # the ids of stand-ins that have left the corpus

    @property
    def awaits_a_worker(self) -> bool:
        """Whether a failure is open, and no bout on it is under way."""
        return bool(self._open) and not self.lock.locked()

    def take_over(self, finding: Finding) -> None:
        """A case that an earlier run saved, and did not finish shrinking."""
        self._open.append(_Open(finding, 1, inherited=True))

    def _investigation(
        self, worker: Worker, log: Sequence[Call], call: Call, failure: Failure, terms: Terms
    ) -> Investigation:
        return Investigation(
            profiles=self._findings.profiles,
            log=log,
            victim=call,
            failure=failure,
            seconds=INVESTIGATION_SECONDS,
            slowest=terms.slowest,
            timeout=terms.timeout,
            others=[
                t for other in self._findings.candidates(worker, failure.symptom) for t in other.triggers
            ],
            suspects=terms.suspects,
        )

    def _unexplained(
        self, worker: Worker, log: Sequence[Call], call: Call, failure: Failure, terms: Terms
    ) -> Finding | Investigation:
        experiments, findings = Experiments(worker, failure.symptom), self._findings
        candidates = findings.candidates(worker, failure.symptom)
        outcome = findings.at_place_of(failure) or attribute(
            experiments, findings.profile.space, call, failure, candidates
        )
        if isinstance(outcome, Finding):
            return outcome
        if outcome is not call:
            failure, log = experiments.once(outcome).failure or failure, []
        return self._investigation(worker, log, outcome, failure, terms)

    def record(
        self, worker: Worker, log: Sequence[Call], call: Call, verdict: Verdict, number: int, terms: Terms
    ) -> Sighting | None:
        """Account for a failing call. Raises one of ACQUITTALS if the kernel is innocent."""
        assert verdict.failure is not None
        findings, deadline = self._findings, time.monotonic() + terms.seconds
        if verdict.tuned:
            tuning = as_it_ran(call.case.recipe.tuning, verdict.tuned)
            call = Call(call.target, call.case.with_recipe(tuning=tuning))
        # An open failure has no needs yet to match this one with, and the target has failed either way.
        if any(each.sighting and each.saved.symptom == verdict.failure.symptom for each in self._open):
            return None
        if isinstance(case := self._unexplained(worker, log, call, verdict.failure, terms), Finding):
            return self._looking_behind(worker, call, findings.sight(case, number), number, terms)
        if case.failure.symptom == HANG:  # or minutes would pass in silence
            wait = duration(patient_timeout(worker.settings.timeout))
            findings.emit(Notice(f"{call.target}: case {number:,} timed out; giving it up to {wait} alone"))
        case.screen(worker)
        history = [earlier for earlier in case.log[-UNSHRUNK_HISTORY:] if earlier.target == call.target]
        unshrunk = capture(worker, findings.profile, [*history, case.victim], case.failure, verdict.where)
        folder = self._corpus.folder_of(unshrunk)
        entry = _Open(unshrunk, number, case, owned=not folder.exists())
        if entry.owned:
            findings.save(unshrunk)
        self._open.append(entry)
        findings.emit(Examining(call.target, number, case.failure.kind, folder.is_dir()))
        sighting = self._advance(worker, entry, deadline)
        return sighting and self._looking_behind(worker, call, sighting, number, terms)

    def _looking_behind(
        self, worker: Worker, call: Call, sighting: Sighting, number: int, terms: Terms
    ) -> Sighting:
        """That of the failure which a known fault hides in this call, or else the same."""
        if not sighting.duplicates and (spread := self._findings.spread(worker, sighting.finding, number)):
            return spread
        hidden = newly_hidden(worker, sighting.finding, [call], any_fault=True)
        return (hidden and self.record(worker, worker.log[:-1], *hidden, number, terms)) or sighting

    def known_cause(self, worker: Worker, call: Call, verdict: Verdict, number: int) -> Sighting | None:
        """The known finding that a failure is down to, if there is one. Nothing is saved."""
        if verdict.failure is None or not self._findings.may_be_known(verdict.failure):
            return None
        cause: Finding | Investigation | None = self._unexplained(worker, [], call, verdict.failure, Terms())
        if isinstance(cause, Investigation):
            shrunk = cause.run(worker)
            cause = shrunk and self._findings.twin_of(worker, shrunk, call.case.recipe)
        return self._findings.sight(cause, number) if cause and cause.known is not None else None

    def go_on(self, worker: Worker, terms: Terms) -> None:
        """Another bout on the oldest open failure. Raises as `record` does."""
        if not self._open:
            return
        entry, deadline = self._open[0], time.monotonic() + terms.seconds
        if entry.investigation is None:
            if (failure := rerun(worker, entry.saved)[-1].failure) is None:
                self._open.remove(entry)  # it stays in the corpus, and guards the fix
                return
            entry.investigation = self._investigation(
                worker, entry.saved.calls[:-1], entry.saved.victim, failure, terms
            )
        self._advance(worker, entry, deadline)

    def _advance(self, worker: Worker, entry: _Open, deadline: float) -> Sighting | None:
        findings, investigation = self._findings, entry.investigation
        assert investigation is not None
        try:
            # Cut short, a known fault would be reported as a new one.
            finding = investigation.run(
                worker, math.inf if findings.may_be_known(investigation.failure) else deadline
            )
            if finding is None:
                self._pause(worker, entry, investigation)
                return entry.sighting
            worker.restart()
            sighting = findings.keep(worker, finding, entry.number, investigation.victim.case.recipe)
            findings.locate(investigation.failure, sighting.finding)
        except ACQUITTALS as acquittal:
            self._open.remove(entry)
            entry.owned &= not entry.inherited or isinstance(acquittal, DamagedBy)
            self._withdraw(entry)
            raise
        except (Interrupted, HarnessError):  # if only this worker is gone, another takes the failure up
            entry.sighting = entry.sighting or findings.sight(entry.saved, entry.number, announce=False)
            raise
        self._open.remove(entry)
        entry.owned &= sighting.folder not in (None, self._corpus.folder_of(entry.saved))
        self._withdraw(entry)
        return sighting

    def _pause(self, worker: Worker, entry: _Open, investigation: Investigation) -> None:
        smaller = investigation.so_far(worker) or attrs.evolve(entry.saved, cut_short=True)
        worker.restart()
        folder = self._corpus.folder_of(smaller)
        same = smaller.id == entry.saved.id
        if (entry.owned if same else not folder.exists()) and self._findings.save(smaller):
            entry.owned &= not same
            self._withdraw(entry)
            entry.saved, entry.owned, entry.sighting = smaller, True, None
        entry.sighting = entry.sighting or self._findings.sight(entry.saved, entry.number, announce=False)

    def _withdraw(self, entry: _Open) -> None:
        if entry.sighting:
            self._findings.sightings.remove(entry.sighting)
        if entry.owned:
            self._corpus.remove(self._corpus.folder_of(entry.saved))
            self.replaced.add(entry.saved.id)

    def close(self) -> None:
        """The run is over, so what is open is announced as it is."""
        for entry in self._open:
            if entry.sighting:
                self._findings.emit(Found(entry.sighting))
        self._open = []
