"""Replaying saved cases."""

import collections
import contextlib
import json
import re
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import attrs
import numpy as np

from kernfuzz.backends.simulated.device import WHERE as SIMULATED
from kernfuzz.campaign import configurations
from kernfuzz.campaign.findings import saved_findings
from kernfuzz.campaign.lines import Lines
from kernfuzz.campaign.selection import Selection, chosen_cases, is_orphan
from kernfuzz.campaign.session import Session
from kernfuzz.campaign.unexamined import of_the_device
from kernfuzz.checks.runner import Runner
from kernfuzz.corpus.store import Corpus
from kernfuzz.data.events import (
    ERROR,
    FAILED,
    FIXED,
    INCONCLUSIVE,
    KNOWN,
    PASSED,
    SKIPPED,
    Emit,
    LeftOut,
    Problem,
    Replayed,
    Sighting,
    Started,
    Summary,
    TargetResult,
    Unexamined,
)
from kernfuzz.data.finding import Finding
from kernfuzz.data.rates import CONFIDENCE, chance_to_see, interval
from kernfuzz.data.recipe import GRAD_OUT, Call, Case
from kernfuzz.data.verdict import GRADIENTS, HANG, VALUES, VARIES, Kind, Outcome, Verdict
from kernfuzz.declare.arguments import unknown
from kernfuzz.errors import HarnessError, short_path
from kernfuzz.generate.draw import plain_recipe
from kernfuzz.generate.expand import UNDECLARED
from kernfuzz.generate.profile import Profile
from kernfuzz.options import Options
from kernfuzz.triage.capture import environment, freeze
from kernfuzz.triage.fitting import fitted, retargeted
from kernfuzz.triage.hidden import newly_hidden, wrong_outputs
from kernfuzz.triage.rerun import rerun
from kernfuzz.triage.spared import spread_of
from kernfuzz.wording import counted
from kernfuzz.workers.discover import Catalog
from kernfuzz.workers.routing import RoutingWorker
from kernfuzz.workers.worker import Worker
from kernfuzz_oracles import is_float, numpy_dtype


def _unsupported(finding: Finding, catalog: Catalog) -> str | None:
    """Why the target no longer claims to handle the case."""
    victim = finding.victim
    space, recipe = catalog.profiles[victim.target].space, victim.case.recipe
    if finding.symptom == GRADIENTS and GRAD_OUT not in space.slots:
        return "it checks no gradients"
    if victim.case.pinned:
        return None if recipe.dtype in space.dtypes else f"{recipe.dtype} is not among its dtypes"
    return space.objection(recipe)


def _verify_expansion(worker: Worker, finding: Finding) -> None:
    for call, digests in zip(finding.calls, finding.digests, strict=True):
        if unstored := digests.keys() - call.case.literals.keys():
            now = worker.request(freeze, call)[1]
            for name in (name for name in unstored if now.get(name, digests[name]) != digests[name]):
                raise HarnessError(
                    f"{name} no longer expands to the saved bytes: its declaration has changed"
                )


def _judged(worker: Worker, finding: Finding, verdicts: Sequence[Verdict]) -> tuple[str, str]:
    last = verdicts[-1]
    # A race shows in its values on a GPU, and in its accesses in the simulator.
    same_race = last.failure and last.failure.kind is finding.kind is Kind.RACE
    outputs = wrong_outputs(finding) if finding.known is not None else None
    elsewhere = last.failure and outputs and outputs.isdisjoint(last.failure.outputs)
    if last.failure and (elsewhere or (last.failure.symptom != finding.symptom and not same_race)):
        return FAILED, f"now fails differently, as {last.failure.kind}: {last.failure.message}"
    if last.failure:
        return (FAILED, last.failure.message) if finding.known is None else (KNOWN, finding.known)
    if last.outcome is Outcome.BROKEN:
        raise HarnessError(last.reason)
    if last.outcome is Outcome.DISCARDED:
        if last.reason.endswith(UNDECLARED):
            return SKIPPED, last.reason
        return SKIPPED, f"kf.assume rejects it ({last.reason or 'in the truth'})"
    if last.outcome is not Outcome.PASSED:
        return SKIPPED, last.reason if last.outcome is Outcome.SKIPPED else str(
            LeftOut(last.outcome, last.reason)
        )
    if (vast := finding.victim.case.recipe.vast) and not (last.vast or last.refused):
        return SKIPPED, f"it ran, but no launch is given {vast} as a vast array any more"
    if (blind := _unjudged(finding, last)) and not _guards_against_nan(worker, finding):
        return SKIPPED, f"it ran, but {blind} any more"
    details = ["it was known to fail, and passes here"] if finding.known is not None else []
    if gone := _wrong_outputs(finding, last) - last.judged.keys():
        details.append(f"{' and '.join(sorted(gone))} was wrong, and is no output now: taken as renamed")
    details += configurations.changes(finding.victim.case.recipe.tuning, verdicts[0].tuned)
    if len(verdicts) < finding.repeats:
        details.append(_unsure(finding, len(verdicts)))
    elif finding.repeats > 1:
        details.append(f"{len(verdicts):,} runs, for {CONFIDENCE:.0%} confidence")
    if last.refused:
        details.append(f"it now refuses {', '.join(last.refused)}")
    return FIXED if finding.known is not None else PASSED, "; ".join(details)


def _wrong_outputs(finding: Finding, verdict: Verdict) -> set[str]:
    """Those whose values were wrong, and that no check looks at now."""
    triggers = finding.triggers if finding.symptom in (VALUES, GRADIENTS) else ()
    return {name for trigger in triggers for name in trigger.outputs} - set(verdict.covered)


def _unjudged(finding: Finding, verdict: Verdict) -> str:
    """What keeps a passing call from showing the saved failure, if anything does."""
    if finding.symptom not in (VALUES, GRADIENTS):
        return ""
    if not verdict.checked_something:
        return "no element is judged"
    wrong = sorted(_wrong_outputs(finding, verdict))
    seen = [name for name in wrong if name in verdict.judged and verdict.judged[name].judged]
    # An output with the name of an argument is read from that, so it keeps the name while the argument does.
    named = {*verdict.judged, *finding.victim.case.recipe.arrays}
    renamed = named.isdisjoint(wrong) and finding.symptom == VALUES
    return "" if seen or renamed or not wrong else f"no element of {' or '.join(wrong)} is judged"


def _refuses_nan(runner: Runner, call: Call, name: str, index: tuple[int, ...]) -> bool:
    """In a worker."""
    expectation = runner.expectation_of(runner.targets[call.target], call.case)
    if name not in expectation.everything or not is_float(dtype := expectation.declared_dtype(name)):
        return False
    shape = expectation.everything[name].value.shape
    if len(index) != len(shape) or any(at >= size for at, size in zip(index, shape, strict=True)):
        return False
    return bool(expectation.compare(name, np.full(shape, np.nan, numpy_dtype(dtype))).wrong[index])


def _guards_against_nan(worker: Worker, finding: Finding) -> bool:
    """A budget that takes any number judges no element, and may still refuse the NaN that was saved."""
    if (shown := re.match(r"(\w+)(\[[\d, ]+\])? = -?(nan|inf),", finding.message)) is None:
        return False
    return worker.request(_refuses_nan, finding.victim, shown[1], tuple(json.loads(shown[2] or "[]")))


def _dropped(finding: Finding, profile: Profile) -> str:
    """The demand that the case failed, if the target no longer makes it."""
    if finding.symptom == VARIES:
        return "" if profile.deterministic else "no deterministic output"
    is_demand = finding.symptom.startswith(("check ", "relation ")) or finding.symptom == "baseline"
    return f"no {finding.symptom}" if is_demand and finding.symptom not in profile.demands else ""


def _unsure(finding: Finding, runs: int) -> str:
    chance = chance_to_see(interval(finding.failures, finding.runs)[0], runs)
    needed = f"{CONFIDENCE:.0%} takes {finding.repeats:,} runs"
    return f"only {chance:.0%} sure: {needed}, and there was time for {runs:,}"


def _has_changed(worker: Worker, finding: Finding, verdict: Verdict) -> bool:
    """Whether a case is skipped by the target's doing, and not for want of hardware, memory or time."""
    if verdict.outcome is not Outcome.SKIPPED:
        return verdict.outcome in (Outcome.PASSED, Outcome.DISCARDED)
    if any(worker.request(Runner.why_not, call.target) for call in finding.calls):
        return False
    facts = worker.request(environment, finding.victim.target)
    return not finding.victim.case.swept and facts["device"] == finding.environment.get("device")


def _rerun(worker: Worker, catalog: Catalog, corpus: Corpus, finding: Finding) -> list[Verdict]:
    victim, profile = finding.victim, catalog.profiles[finding.victim.target]
    space = profile.space
    worker.recycle_if_due()
    # A hang that is a target's first call would be waited for ten times over.
    if finding.symptom == HANG and not finding.fresh and victim.case.recipe.dims != space.smallest:
        worker.run([Call(victim.target, Case(plain_recipe(space, victim.case.recipe.dtype, space.smallest)))])
    verdicts = rerun(worker, finding)
    if verdicts[-1].shows(finding.symptom):
        saved = saved_findings(corpus, profile, lambda problem: None)
        if hidden := newly_hidden(worker, finding, finding.calls, saved=saved):
            return [*verdicts, hidden[1]]
    return _with_stand_ins(worker, finding, verdicts) if verdicts[-1].outcome is Outcome.PASSED else verdicts


def _with_stand_ins(worker: Worker, finding: Finding, passed: list[Verdict]) -> list[Verdict]:
    victim, tuning = finding.victim, finding.victim.case.recipe.tuning
    for kernel, name in configurations.stand_ins(tuning, passed[0].tuned):
        call = Call(victim.target, victim.case.with_recipe(tuning=tuning.choosing(kernel, name)))
        last = rerun(worker, attrs.evolve(finding, calls=(*finding.calls[:-1], call)))[-1]
        if last.failure:
            message = f"its configuration is gone, but with {name} in {kernel}: {last.failure.message}"
            last.failure = attrs.evolve(last.failure, message=message)
        if last.outcome is not Outcome.PASSED:
            return [last]
    return passed


def _skipped(case: Replayed, detail: str, *, unguarded: bool) -> Replayed:
    gap = Unexamined(f"the saved case {case.id}: {detail}")
    return attrs.evolve(case, status=SKIPPED, detail=detail, unguarded=unguarded, unexamined=(gap,))


def _replayed(
    worker: Worker, catalog: Catalog, corpus: Corpus, case: Replayed, saved: Finding, against: str | None
) -> Replayed:
    if against is not None and catalog.profiles[against].op != saved.op:
        raise HarnessError(
            f"{against} computes {catalog.profiles[against].op}, and the case is one of {saved.op}"
        )
    finding = fitted(saved if against is None else retargeted(saved, against), catalog)
    if objection := _unsupported(finding, catalog):
        return _skipped(case, f"{case.target} does not take the case: {objection}", unguarded=against is None)
    verdicts = _rerun(worker, catalog, corpus, finding)
    last, (status, detail) = verdicts[-1], _judged(worker, finding, verdicts)
    if status == KNOWN and finding.spared:
        profile = catalog.profiles[finding.target]
        others = saved_findings(corpus, profile, lambda problem: None)
        if spread := spread_of(worker, finding, profile.space, others):
            status, detail = FAILED, spread[0][1].message
    if finding.victim.case.recipe.vast and last.outcome is Outcome.PASSED and last.where != SIMULATED:
        return _skipped(
            case, f"only the simulator runs its vast array, and this is {last.where}", unguarded=False
        )
    case = attrs.evolve(case, status=status, detail=detail, runs=len(verdicts), where=last.where)
    lines, warnings = Lines(), {warning for verdict in verdicts for warning in verdict.warnings}
    for verdict in verdicts:
        lines.add(verdict)
    case = attrs.evolve(case, warnings=tuple(sorted(warnings)), coverage=tuple(lines.covered()))
    if status == SKIPPED:
        return _skipped(case, detail, unguarded=against is None and _has_changed(worker, finding, last))
    if status not in (PASSED, FIXED):
        return case
    if dropped := _dropped(finding, catalog.profiles[finding.victim.target]):
        return _skipped(case, f"it ran, but {case.target} has {dropped} any more", unguarded=against is None)
    if against is None:
        _verify_expansion(worker, finding)
    gaps = list(of_the_device(last.limits, last.tuned))
    if len(verdicts) < finding.repeats:
        gaps.append(Unexamined(f"the saved case {case.id}: {_unsure(finding, len(verdicts))}", True))
    return attrs.evolve(case, unexamined=tuple(gaps))


def replay_case(
    worker: Worker, catalog: Catalog, corpus: Corpus, folder: Path, selection: Selection
) -> Replayed:
    start, saved = time.monotonic(), None
    case = Replayed(folder.name, selection.against or corpus.target_of(folder), ERROR)
    try:
        saved = corpus.load(folder)
        if not (selection.full or selection.ids or selection.against) and is_orphan(saved, catalog, corpus):
            case = _skipped(case, f"{saved.source} no longer declares {saved.target}", unguarded=True)
        else:
            case = _replayed(worker, catalog, corpus, case, saved, selection.against)
    except HarnessError as error:
        case = attrs.evolve(case, detail=str(error) if saved is None else f"{short_path(folder)}: {error}")
    if case.status == SKIPPED and selection.skips_as_errors:
        case = attrs.evolve(case, status=ERROR, detail=f"skipped: {case.detail}")
    return attrs.evolve(case, finding=saved and saved.without_arrays(), seconds=time.monotonic() - start)


def _result(name: str, cases: Sequence[Replayed]) -> TargetResult:
    def having(*statuses: str) -> list[Replayed]:
        return [case for case in cases if case.status in statuses]

    def sightings(status: str) -> list[Sighting]:
        return [
            Sighting(case.finding, n)
            for n, case in enumerate(cases, 1)
            if case.status == status and case.finding
        ]

    ran, errors = having(PASSED, FAILED, KNOWN, FIXED), having(ERROR)
    status = FAILED if having(FAILED) else INCONCLUSIVE if errors else PASSED if ran else SKIPPED
    lines = Lines()
    lines.include(each for case in cases for each in case.coverage)
    return TargetResult(
        name=name,
        status=status,
        reason=cases[0].detail if status == SKIPPED else "",
        error="\n".join(case.detail for case in errors),
        cases=len(ran),
        findings=sightings(FAILED),
        known=sightings(KNOWN),
        seconds=sum(case.seconds for case in cases),
        where=dict(collections.Counter(case.where for case in ran if case.where)),
        left_out=dict(collections.Counter(LeftOut(Outcome.SKIPPED, c.detail) for c in having(SKIPPED))),
        unexamined=list(dict.fromkeys(gap for case in cases for gap in case.unexamined)),
        warnings=sorted({warning for case in cases for warning in case.warnings}),
        coverage=lines.covered(),
    )


def replay(
    options: Options, selection: Selection, emit: Emit, stopping: threading.Event | None = None
) -> Summary:
    session, corpus = Session(emit, stopping, strict=options.strict), Corpus(options.corpus)
    selection = attrs.evolve(selection, skips_as_errors=selection.skips_as_errors or options.strict)
    replayed, notes, loaded = list[Replayed](), list[str](), set[str]()
    with session.running(), contextlib.ExitStack() as stack:
        corpus.require_present()
        worker = stack.enter_context(RoutingWorker(options.worker_settings(), session.stopping))
        catalog = worker.catalog()
        loaded.update(catalog.profiles)
        for problem in catalog.problems:
            session(Problem(problem))
        if selection.against is not None and selection.against not in catalog.profiles:
            raise HarnessError(
                catalog.broken.get(selection.against)
                or unknown("target", selection.against, catalog.profiles)
            )
        folders, others = chosen_cases(corpus, catalog, selection)
        if others:
            notes.append(f"{counted(others, 'saved case')} of other targets not replayed")
        session(Started(list(dict.fromkeys(map(corpus.target_of, folders))), None, cases=len(folders)))
        for folder in folders:
            replayed.append(replay_case(worker, catalog, corpus, folder, selection))
            session(replayed[-1])
        if selection.against is not None and not folders:
            raise HarnessError(f"no saved case of the TARGETS has the op of {selection.against}")
        if options.strict and not folders:
            raise HarnessError("no saved case was replayed, and --strict is set")
    if session.stopping.is_set():
        session(Problem("the replay was interrupted"))
    by_target: dict[str, list[Replayed]] = {}
    for case in replayed:
        by_target.setdefault(case.target, []).append(case)
    for name, cases in by_target.items():
        session.keep(_result(name, cases))
    if loaded & by_target.keys():
        session.require_a_verdict("no target ran: every case was skipped")
    return session.finish(list(by_target), replayed=replayed, notes=notes)
