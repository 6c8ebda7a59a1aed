"""Keeping a campaign's record as it runs. A failure to write it never stops the run."""

import contextlib
import os
import time
from collections.abc import Sequence
from typing import IO

import attrs

from kernfuzz.campaign.target_run import TargetRun
from kernfuzz.corpus.store import Corpus
from kernfuzz.data.events import Emit, Notice, TargetResult
from kernfuzz.data.finding import Finding
from kernfuzz.errors import HarnessError, short_path
from kernfuzz.options import Options
from kernfuzz.state.folder import StateFolder, new_id
from kernfuzz.state.record import CampaignRecord, TargetRecord, extended
from kernfuzz.wording import counted, duration

# The most that a killed run forgets. Its findings are in the corpus at once.
SAVE_SECONDS = 3.0
# A campaign with less than this left of its time is over.
LEAST_SECONDS_LEFT = 1.0


class Checkpoint:
    """`options` are those given, with the seed and the remaining time of a campaign that is resumed."""

    def __init__(self, options: Options, names: Sequence[str], emit: Emit, started: float) -> None:
        self.folder = None if options.state is None else StateFolder(options.state)
        self._emit, self._started, self._saved = emit, started, started
        self._lock: IO[bytes] | None = None
        self._complained = self.kept = False
        self.earlier = self._resumed(options, names) or CampaignRecord(id=new_id(), seed=options.seed)
        self.options = attrs.evolve(options, seed=self.earlier.seed)
        left = self.earlier.seconds_left or 0
        if not options.length_given and left > LEAST_SECONDS_LEFT:
            self.options = attrs.evolve(self.options, seconds=left, cases=None)
        self._before = {name: TargetRecord(name=name) for name in names}
        self._before |= {target.name: target for target in self.earlier.targets}
        self._targets = dict(self._before)
        self._stamps: dict[str, object] = {}
        self._copied: set[Finding] = set()

    def _resumed(self, options: Options, names: Sequence[str]) -> CampaignRecord | None:
        if self.folder is None or not options.resume:
            return None
        if options.campaign is not None:
            candidates = iter([self.folder.load(self.folder.find(options.campaign))])
        else:
            candidates = self.folder.resumable(names)
        for record in candidates:
            try:
                self._lock = self.folder.lock(record.id)
                if self._lock is None:
                    continue
            except OSError as error:
                self._complain(error)
            cases = counted(sum(target.cases for target in record.targets), "case")
            self._emit(Notice(f"resuming campaign {record.id}, after {cases} in {duration(record.seconds)}"))
            return record
        if options.campaign is not None:
            raise HarnessError(f"the campaign {options.campaign} is still running")
        self._emit(Notice(f"no campaign of these targets to resume in {short_path(self.folder.root)}"))
        return None

    def before(self, name: str) -> TargetRecord:
        return self._before[name]

    def findings(self, name: str) -> list[tuple[Finding, bool]]:
        """The target's findings of earlier runs, each with whether the corpus has it.

        They are sought by id, which a renamed target's cases keep.
        """
        assert self.folder is not None
        ids = {milestone.id for target in self.earlier.targets for milestone in target.findings}
        found, corpus = [], Corpus(self.options.corpus)
        for store in (corpus, self.folder.copies(self.earlier.id)):
            for folder in (folder for folder in store.folders(name) if folder.name in ids):
                ids.remove(folder.name)
                with contextlib.suppress(HarnessError):  # the run reports the corpus's damaged cases
                    found.append((store.load(folder), store is corpus))
        return found

    def note(self, result: TargetResult) -> None:
        """Of a target that cannot run at all."""
        self._targets[result.name] = extended(self._before[result.name], result, self.earlier.seconds)

    def save_if_due(self, runs: Sequence[TargetRun]) -> None:
        if time.monotonic() - self._saved >= SAVE_SECONDS:
            self.save(runs)

    def save(self, runs: Sequence[TargetRun], *, finished: bool = False) -> None:
        if self.folder is None:
            return
        for run in runs:
            stamp = (run.seconds, run.calls.tally.attempts, tuple(run.calls.findings.sightings), run.finished)
            if self._stamps.get(name := run.profile.name) != stamp:
                self._stamps[name], self._targets[name] = (
                    stamp,
                    run.record(self._before[name], self.earlier.seconds),
                )
        self._saved = time.monotonic()
        seconds, limit = self._saved - self._started, self.options.seconds
        record = attrs.evolve(
            self.earlier,
            runs=self.earlier.runs + 1,
            updated=round(time.time(), 3),
            seconds=round(self.earlier.seconds + seconds, 3),
            seconds_left=None if limit is None or finished else round(max(limit - seconds, 0), 3),
            finished=finished,
            corpus=os.path.relpath(self.options.corpus.resolve(), self.folder.root.resolve()),
            targets=list(self._targets.values()),
        )
        try:
            self._lock = self._lock or self.folder.lock(record.id)
            self.folder.save(record)
            self.kept = True
            for run in runs:
                self._copy_findings(run, self.folder.copies(record.id))
                if run.atheris:
                    run.atheris.save()
            if finished:
                self.folder.prune()
        except OSError as error:
            self._complain(error)

    def _copy_findings(self, run: TargetRun, copies: Corpus) -> None:
        for finding in {sighting.finding for sighting in run.calls.findings.new} - self._copied:
            with contextlib.suppress(HarnessError):  # the corpus has it, and the next save tries again
                copies.save(finding)
                self._copied.add(finding)

    def _complain(self, error: OSError) -> None:
        if self.folder is not None and not self._complained:
            self._complained, place = True, short_path(self.folder.root)
            self._emit(
                Notice(
                    f"cannot keep the campaign in {place}: {error.strerror}; findings still go to the corpus"
                )
            )

    def close(self) -> None:
        if self._lock is not None:
            self._lock.close()
