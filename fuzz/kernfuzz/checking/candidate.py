"""One candidate from its file to its verdict: on the task's own inputs, and then beyond them."""

import threading
import time
from collections.abc import Iterator
from pathlib import Path

import attrs

from kernfuzz.backends.tasks.source import CANDIDATE, lacking, parsed
from kernfuzz.campaign.findings import saved_findings
from kernfuzz.campaign.fuzz import fuzz
from kernfuzz.checking import requests
from kernfuzz.checking.own_inputs import OwnInputs, Ruling, shown
from kernfuzz.checking.requests import Outline, Sizes
from kernfuzz.checks.runner import Runner
from kernfuzz.corpus.store import Corpus
from kernfuzz.data import events
from kernfuzz.data.events import CandidateVerdict, Emit, Event, Notice, TargetResult, Unexamined
from kernfuzz.data.recipe import Call, Case
from kernfuzz.data.tuning import FIRST_CONFIGURATION
from kernfuzz.declare.sizes import position_of
from kernfuzz.errors import HarnessError, short_path
from kernfuzz.generate.draw import plain_recipe
from kernfuzz.generate.profile import Profile
from kernfuzz.options import Options
from kernfuzz.workers.worker import Interrupted, Worker, WorkerLost

_STATUS = {CandidateVerdict.RIGHT: events.PASSED, CandidateVerdict.UNKNOWN: events.INCONCLUSIVE}
# 2^7 times a normal value is beyond what `exp` holds in float32.
LARGE_SCALE = 7


class TaskAtFault(HarnessError):
    """No candidate can be judged."""


def result_of(name: str, ruling: Ruling, fuzzed: TargetResult | None = None) -> TargetResult:
    status = _STATUS.get(ruling.verdict, events.FAILED)
    result = fuzzed or TargetResult(name=name, status=status)
    return attrs.evolve(result, status=status, verdict=ruling.verdict, reason=ruling.reason, error="")


def _likeliest(profile: Profile, base: Sizes) -> Iterator[Call]:
    """Not left to chance in a short run: both signs, ragged sizes, large values, strides and options."""
    space = profile.space

    def case(dims: Sizes) -> Case:
        return Case(plain_recipe(space, space.dtypes[0], dims))

    ragged = {name: dim.sizes[position_of(dim, base[name] - 1)] for name, dim in space.dims.items()}
    cases = [case(base), case(ragged)]
    for name, slot in space.slots.items():
        cases += [cases[0].with_array(name, scale=LARGE_SCALE)] if slot.scalable else []
        cases += [cases[0].with_array(name, layout=each) for each in ("transposed",) if each in slot.layouts]
    for name, values in space.choices.items():
        cases.append(cases[0].with_recipe(options=cases[0].recipe.options | {name: values[-1]}))
    return (Call(profile.name, each) for each in cases)


@attrs.frozen
class Checking:
    """`options` name the reference and the one candidate, which `worker` has to itself."""

    options: Options
    worker: Worker
    emit: Emit
    stopping: threading.Event

    @property
    def path(self) -> Path:
        return Path(str(self.options.specs[1]))

    def _task(self) -> tuple[Profile, Outline]:
        name = self.path.stem
        try:
            catalog = self.worker.catalog()
            if problems := catalog.problems or list(catalog.broken.values()):
                raise HarnessError("\n".join(problems))
            if reason := self.worker.request(Runner.why_not, name):
                raise HarnessError(f"a candidate {reason}")
            outline = self.worker.request(requests.outline, name)
            self.worker.request(
                requests.require_truth, self.worker.request(requests.own_call, name, outline.base, 0)
            )
        except HarnessError as error:
            raise TaskAtFault(str(error)) from None
        if changed := {key: size for key, size in outline.base.items() if size != outline.full[key]}:
            scaled = ", ".join(f"{key} from {outline.full[key]} to {size}" for key, size in changed.items())
            self.emit(Notice(f"sizes are scaled down: {scaled}"))
        return catalog.profiles[name], outline

    def _fuzzed(self, profile: Profile, first: list[Call]) -> TargetResult:
        def forward(event: Event) -> None:
            if isinstance(event, events.Progress | events.Examining | events.Found):
                self.emit(event)

        corpus = Corpus(self.options.corpus)
        saved = [each for each in saved_findings(corpus, profile, self.emit) if each.op == profile.op]
        first = [*first, *(call for finding in saved for call in finding.calls)]
        summary = fuzz(self.options, forward, self.stopping, self.worker, first)
        if self.worker.lost:
            raise WorkerLost
        if not summary.targets:
            raise Interrupted if self.stopping.is_set() else HarnessError("\n".join(summary.problems))
        return summary.targets[0]

    def _beyond(self, own: OwnInputs, fuzzed: TargetResult) -> Ruling:
        """For a candidate that is right on the task's own inputs."""
        if not fuzzed.findings:
            if fuzzed.status == events.PASSED and not self.stopping.is_set():
                return Ruling(CandidateVerdict.RIGHT)
            return Ruling(CandidateVerdict.UNKNOWN, fuzzed.error or fuzzed.reason or "the run was stopped")
        finding = fuzzed.findings[0].finding
        recipe = finding.victim.case.recipe
        # On a GPU the autotuner or the threads' order could make the same choice for the task's own inputs.
        if recipe.tuning != FIRST_CONFIGURATION or recipe.threads:
            changes = {"tuning": recipe.tuning, "threads": recipe.threads}
            again = OwnInputs(self.worker, own.name, own.outline, own.source, changes).ruling()
            if again.verdict is CandidateVerdict.WRONG:
                return again
        return Ruling(CandidateVerdict.FRAGILE, f"beyond the task's own inputs: {finding.message}")

    def _is_decoy(self, own: OwnInputs, profile: Profile) -> bool:
        """The task's own inputs alone would not do: a ReLU in place changes nothing in positive values."""
        calls = [own.call(own.outline.base), *_likeliest(profile, own.outline.base)]
        try:
            return self.worker.request(requests.launches_only_decoys, calls)
        except HarnessError:  # the host's code crashed or hung on what a kernel left unwritten
            return False

    def _judged(self) -> TargetResult:
        name = self.path.stem
        try:
            if lacking(source := parsed(self.path), CANDIDATE):
                raise HarnessError(f"{short_path(self.path)} defines no {CANDIDATE}")
        except HarnessError as error:
            return result_of(name, Ruling(CandidateVerdict.BROKEN, str(error)))
        profile, outline = self._task()
        try:
            cause, excused = self.worker.request(requests.load, name)
        except HarnessError as error:  # it crashed, hung or outgrew the memory limit
            cause, excused = str(error).replace("the kernel", "the import"), False
        if cause:
            verdict = CandidateVerdict.UNKNOWN if excused else CandidateVerdict.BROKEN
            return result_of(name, Ruling(verdict, cause if excused else f"it does not import: {cause}"))
        own = OwnInputs(self.worker, name, outline, source)
        ruling = own.ruling()
        if ruling.verdict in (CandidateVerdict.BROKEN, CandidateVerdict.UNKNOWN):
            return result_of(name, ruling)
        if ruling.calls:
            self.worker.restart()
        fuzzed = self._fuzzed(profile, [*(ruling.calls or _likeliest(profile, outline.base))])
        if ruling.verdict is CandidateVerdict.RIGHT:
            ruling = self._beyond(own, fuzzed)
        if ruling.verdict is CandidateVerdict.RIGHT and self._is_decoy(own, profile):
            ruling = Ruling(CandidateVerdict.NO_KERNEL, "it is right even if its kernels do nothing")
        gaps = [Unexamined(gap) for gap in own.gaps]
        if outline.full not in own.passed:
            gaps.append(
                Unexamined(f"the task's full sizes: {shown(outline.full)} is too large to judge", True)
            )
        gaps += [
            Unexamined(f"other values of {n}: get_inputs gives it a form", True) for n in outline.structured
        ]
        tied = (key for key, dim in profile.space.dims.items() if dim.lo == dim.hi)
        gaps += [
            Unexamined(f"other sizes of {key}: the reference ties it to another size", True) for key in tied
        ]
        notes = [f"right on the task's own inputs at {shown(sizes)}" for sizes in own.passed if sizes]
        fuzzed = attrs.evolve(fuzzed, unexamined=[*gaps, *fuzzed.unexamined], notes=[*notes, *fuzzed.notes])
        return result_of(name, ruling, fuzzed)

    def result(self) -> TargetResult:
        """Raises TaskAtFault, Interrupted or WorkerLost."""
        start = time.monotonic()
        try:
            result = self._judged()
        except TaskAtFault:
            raise
        except HarnessError as error:
            result = result_of(self.path.stem, Ruling(CandidateVerdict.UNKNOWN, str(error)))
        return attrs.evolve(result, seconds=time.monotonic() - start)
