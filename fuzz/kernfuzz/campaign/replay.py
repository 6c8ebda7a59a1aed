"""Replaying saved cases."""

import collections
import shlex
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import attrs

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
    Problem,
    Recorder,
    Replayed,
    Sighting,
    Started,
    Summary,
    TargetResult,
)
from kernfuzz.data.finding import Finding
from kernfuzz.data.rates import CONFIDENCE, chance_to_see, interval
from kernfuzz.data.recipe import Call
from kernfuzz.data.verdict import GRADIENTS, VALUES, Outcome, Verdict
from kernfuzz.declare.arguments import unknown
from kernfuzz.declare.op import GRAD_OUT
from kernfuzz.errors import HarnessError, short_path
from kernfuzz.generate.draw import plain_recipe
from kernfuzz.options import Options
from kernfuzz.triage.capture import freeze
from kernfuzz.triage.rerun import rerun
from kernfuzz.workers.discover import Catalog
from kernfuzz.workers.worker import Interrupted, Worker


@attrs.frozen(kw_only=True)
class Selection:
    """Which cases to replay, and on what."""

    full: bool = False  # every case in the corpus, so that one without a target is an error
    ids: tuple[str, ...] = ()
    against: str | None = None
    skips_as_errors: bool = False


def retargeted(finding: Finding, name: str) -> Finding:
    calls = tuple(Call(name, call.case) if call.target == finding.target else call for call in finding.calls)
    return attrs.evolve(finding, calls=calls, known=None)


def fitted(finding: Finding, catalog: Catalog) -> Finding:
    """The finding with recipes that today's targets can expand. Raises HarnessError if they have changed."""
    calls = []
    for call in finding.calls:
        if call.target not in catalog.profiles:
            role = "its target" if call is finding.victim else "the target of an earlier call,"
            gone = f"{role} {call.target} is gone, or is not among the TARGETS"
            named = finding.source and call is finding.victim
            was = f"; if it has not moved, name {shlex.quote(finding.source)} among them" if named else ""
            raise HarnessError(catalog.broken.get(call.target) or gone + was)
        profile, recipe = catalog.profiles[call.target], call.case.recipe
        space = profile.space
        if call.target == finding.victim.target and profile.signature != finding.signature:
            old, new = finding.signature, profile.signature
            changes = [
                f"{name} was {old.get(name, 'absent')} and is {new.get(name, 'absent')}"
                for name in old | new
                if old.get(name) != new.get(name)
            ]
            raise HarnessError(f"{call.target} has another signature: {'; '.join(changes)}")
        if recipe.dims.keys() != space.dims.keys() or recipe.options.keys() != {*space.choices, *space.seeds}:
            raise HarnessError(f"{call.target} has another signature: its dims were {', '.join(recipe.dims)}")
        # Buffers and gradients belong to a kernel, and may have come or gone since.
        plain = plain_recipe(space, recipe.dtype, recipe.dims).arrays
        arrays = {name: recipe.arrays.get(name, array) for name, array in plain.items()}
        if profile.backend == "jax":  # the values are in the literals; the strides mean nothing to it
            arrays = {name: attrs.evolve(array, layout=plain[name].layout) for name, array in arrays.items()}
        case = call.case.with_recipe(arrays=arrays)
        if finding.symptom == "baseline":  # that check takes only inputs that it knows to be random
            case = attrs.evolve(case, literals={})
        calls.append(Call(call.target, case))
    return attrs.evolve(finding, calls=tuple(calls))


def fitted_alone(saved: Finding, catalog: Catalog, command: str, flags: str) -> Finding:
    """For a command that takes one id. Its source is not imported on a case's say-so, only suggested."""
    if saved.victim.case.swept:
        raise HarnessError(
            f"{saved.id} fails a sweep, whose criteria hold only on its grid and between its paths: "
            f"`kernfuzz replay` runs it, and `kernfuzz {command}` cannot"
        )
    if catalog.problems:
        raise HarnessError("\n".join(catalog.problems))
    if saved.target not in catalog.profiles and saved.target not in catalog.broken and saved.source:
        retry = f"kernfuzz {command} {saved.id} {shlex.quote(saved.source)}{flags}"
        raise HarnessError(f"{saved.target} is not among the TARGETS; if it has not moved: {retry}")
    return fitted(saved, catalog)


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


def _judged(finding: Finding, verdicts: Sequence[Verdict]) -> tuple[str, str]:
    last = verdicts[-1]
    if last.failure:
        same = last.failure.symptom == finding.symptom
        if finding.known is not None and same:
            return KNOWN, finding.known
        return (
            FAILED,
            last.failure.message
            if same
            else f"now fails differently, as {last.failure.kind}: {last.failure.message}",
        )
    if last.outcome is Outcome.BROKEN:
        raise HarnessError(last.reason)
    if last.outcome is not Outcome.PASSED:
        return (
            SKIPPED,
            last.reason if last.outcome is Outcome.SKIPPED else f"{last.outcome} {last.reason}".strip(),
        )
    if finding.symptom in (VALUES, GRADIENTS) and not last.checked_something:
        return SKIPPED, "it ran, but no element is judged any more"
    details = ["it was known to fail, and passes here"] if finding.known is not None else []
    if len(verdicts) < finding.repeats:
        chance = chance_to_see(interval(finding.failures, finding.runs)[0], len(verdicts))
        details.append(
            f"only {chance:.0%} sure: {CONFIDENCE:.0%} takes {finding.repeats:,} runs, "
            f"and there was time for {len(verdicts):,}"
        )
    elif finding.repeats > 1:
        details.append(f"{len(verdicts):,} runs, for {CONFIDENCE:.0%} confidence")
    if last.refused:
        details.append(f"it now refuses {', '.join(last.refused)}")
    return FIXED if finding.known is not None else PASSED, "; ".join(details)


def replay_case(
    worker: Worker, catalog: Catalog, corpus: Corpus, folder: Path, against: str | None = None
) -> Replayed:
    start, target, saved = time.monotonic(), against or corpus.target_of(folder), None
    try:
        saved = corpus.load(folder)
        if against is not None and catalog.profiles[against].op != saved.op:
            raise HarnessError(
                f"{against} computes {catalog.profiles[against].op}, and the case is one of {saved.op}"
            )
        finding = fitted(saved if against is None else retargeted(saved, against), catalog)
        if objection := _unsupported(finding, catalog):
            return Replayed(
                folder.name, target, SKIPPED, f"{target} does not take the case: {objection}", saved
            )
        worker.recycle_if_due()
        verdicts = rerun(worker, finding)
        status, detail = _judged(finding, verdicts)
        if status in (PASSED, FIXED) and against is None:
            _verify_expansion(worker, finding)
        return Replayed(
            folder.name,
            target,
            status,
            detail,
            saved,
            len(verdicts),
            time.monotonic() - start,
            verdicts[-1].where,
        )
    except HarnessError as error:
        message = str(error) if saved is None else f"{short_path(folder)}: {error}"
        return Replayed(folder.name, target, ERROR, message, saved, seconds=time.monotonic() - start)


def chosen_cases(corpus: Corpus, catalog: Catalog, selection: Selection) -> tuple[list[Path], int]:
    """The folders to replay, and how many others there are."""
    folders = corpus.folders()
    if selection.ids:
        return list(dict.fromkeys(map(corpus.find, selection.ids))), 0
    if selection.full and selection.against is None:
        return folders, 0
    files = {Path(file).resolve() for file in catalog.whole_files}

    def wanted(folder: Path) -> bool:
        name = corpus.target_of(folder)
        if selection.against is None and (name in catalog.selected or name in catalog.profiles):
            return name in catalog.selected
        try:
            finding = corpus.load(folder)
        except HarnessError:
            return name in catalog.selected
        if selection.against is not None:
            return (selection.full or name in catalog.selected) and finding.op == catalog.profiles[
                selection.against
            ].op
        return (
            bool(finding.source) and Path(finding.source).resolve() in files
        )  # its target has left the file

    chosen = [folder for folder in folders if wanted(folder)]
    return chosen, len(folders) - len(chosen)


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
        left_out=dict(collections.Counter(f"skipped: {case.detail}" for case in having(SKIPPED))),
    )


def replay(
    options: Options, selection: Selection, emit: Emit, stopping: threading.Event | None = None
) -> Summary:
    started, stopping, record = time.monotonic(), stopping or threading.Event(), Recorder(emit)
    corpus, replayed, notes = Corpus(options.corpus), list[Replayed](), list[str]()
    try:
        corpus.require_present()
        with Worker(options.worker_settings(), stopping) as worker:
            catalog = worker.catalog()
            for problem in catalog.problems:
                record(Problem(problem))
            if selection.against is not None and selection.against not in catalog.profiles:
                raise HarnessError(
                    catalog.broken.get(selection.against)
                    or unknown("target", selection.against, catalog.profiles)
                )
            folders, others = chosen_cases(corpus, catalog, selection)
            notes += [f"{others:,} saved case{'s' * (others > 1)} of other targets not replayed"] * (
                others > 0
            )
            record(Started(list(dict.fromkeys(map(corpus.target_of, folders))), None, cases=len(folders)))
            for folder in folders:
                case = replay_case(worker, catalog, corpus, folder, selection.against)
                if case.status == SKIPPED and selection.skips_as_errors:
                    case = attrs.evolve(case, status=ERROR, detail=f"skipped: {case.detail}")
                replayed.append(attrs.evolve(case, finding=case.finding and case.finding.without_arrays()))
                record(replayed[-1])
            if selection.against is not None and not folders:
                raise HarnessError(f"no saved case of the TARGETS has the op of {selection.against}")
    except HarnessError as error:
        record(Problem(str(error)))
    except Interrupted:
        record(Problem("the replay was interrupted"))
    by_target: dict[str, list[Replayed]] = {}
    for case in replayed:
        by_target.setdefault(case.target, []).append(case)
    if replayed and all(case.status == SKIPPED for case in replayed):
        record(Problem("no target ran: every case was skipped"))
    summary = Summary(
        targets=[_result(name, cases) for name, cases in by_target.items()],
        problems=record.problems,
        seconds=time.monotonic() - started,
        interrupted=stopping.is_set(),
        replayed=replayed,
        notes=notes,
    )
    record(summary)
    return summary
