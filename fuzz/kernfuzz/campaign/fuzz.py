"""A fuzzing run from start to summary."""

import contextlib
import functools
import math
import threading
from collections.abc import Iterator, Sequence

from kernfuzz.atheris.driver import AtherisDriver
from kernfuzz.atheris.session import MISSING, is_installed
from kernfuzz.campaign.calls import TargetCalls
from kernfuzz.campaign.checkpoint import Checkpoint
from kernfuzz.campaign.findings import Findings, saved_findings
from kernfuzz.campaign.pool import LentPool, Pool, open_pool, serve_all
from kernfuzz.campaign.schedule import Schedule
from kernfuzz.campaign.session import Session
from kernfuzz.campaign.target_run import TargetRun
from kernfuzz.corpus.store import Corpus
from kernfuzz.data.events import (
    INCONCLUSIVE,
    Emit,
    Notice,
    Started,
    Summary,
    TargetResult,
)
from kernfuzz.data.recipe import Call
from kernfuzz.errors import HarnessError
from kernfuzz.generate.sampler import Sampler
from kernfuzz.generate.strategy import warm_up
from kernfuzz.options import ENGINES, Options
from kernfuzz.workers.discover import Catalog
from kernfuzz.workers.worker import Worker, WorkerLost


def _target_runs(
    catalog: Catalog, checkpoint: Checkpoint, emit: Emit, started: float, atheris: bool
) -> Iterator[TargetRun]:
    options, corpus, resumed = (
        checkpoint.options,
        Corpus(checkpoint.options.corpus),
        checkpoint.earlier.runs > 0,
    )
    # Each run of a campaign draws from streams of its own, so that a resumed one repeats nothing.
    seed, alone = options.seed + 2**64 * checkpoint.earlier.runs, options.engine == "atheris"
    profiles = [catalog.profiles[name] for name in catalog.selected if name in catalog.profiles]
    roster: dict[str, TargetCalls] = {}
    for profile in profiles:
        saved = list(saved_findings(corpus, profile, emit))
        # A bystander from another framework would only cost its import.
        others = [other for other in profiles if other is not profile and other.backend == profile.backend]
        apart = profile.name in catalog.apart  # and one in another process would leave no state
        others = [other for other in others if (other.name in catalog.apart) == apart]
        sampler = Sampler(
            profile,
            seed,
            hypothesis_share=ENGINES[options.engine],
            neighbours=[other for other in others if other.op == profile.op] or others,
            saved=[finding.victim.case.recipe for finding in saved],
        )
        # By default the inputs of earlier runs are left out, or a seed would not give the same cases twice.
        driver = (
            AtherisDriver(profile, seed, checkpoint.folder, alone=alone, recall=alone or resumed)
            if atheris
            else None
        )
        findings = Findings(profile, catalog.profiles, corpus, emit, started, saved)
        run = TargetRun(TargetCalls(findings, options.max_findings, roster), sampler, driver, options)
        if resumed:
            run.resume(checkpoint.before(profile.name), checkpoint.findings(profile.name))
        yield run


def _survey(pool: Pool, options: Options, deadline: float) -> tuple[list[Worker], Catalog, bool]:
    """The first workers, what they have loaded, and whether the run uses Atheris."""
    workers: list[Worker] = []
    while True:
        workers = workers or pool.wait(deadline)
        try:
            catalog = workers[0].catalog()
            if catalog.problems:
                raise HarnessError("\n".join(catalog.problems))
            atheris = options.engine in ("auto", "atheris") and workers[0].request(is_installed)
        except WorkerLost:
            del workers[0]
            continue
        if options.engine == "atheris" and not atheris:
            raise HarnessError(MISSING)
        return workers, catalog, atheris


def _report(run: TargetRun, session: Session, reported: dict[TargetRun, int]) -> None:
    """Once, and again if it has since turned out to be the cause of another target's failure."""
    run.calls.failures.close()
    news = len(run.calls.findings.sightings) + len(run.calls.warnings) + len(run.calls.warned)
    if reported.get(run) != news:
        reported[run] = news
        session(run.result())


def fuzz(
    options: Options,
    emit: Emit,
    stopping: threading.Event | None = None,
    worker: Worker | None = None,
    first: Sequence[Call] = (),
) -> Summary:
    """Setting `stopping` ends the run early, with a summary.

    A `worker` is used in place of any of the run's own. The `first` calls come before all that are drawn.
    """
    session, names = Session(emit, stopping, strict=options.strict), list[str]()
    started, stopping = session.started, session.stopping
    with session.running(), contextlib.ExitStack() as stack:
        Corpus(options.corpus).require_writable()
        pool = LentPool([worker]) if worker else open_pool(options, stopping, session)
        stack.callback(pool.close)
        if ENGINES[options.engine]:  # while the workers import their frameworks
            warm_up()
        workers, catalog, atheris = _survey(pool, options, started + (options.seconds or math.inf))
        names = catalog.selected
        checkpoint = stack.enter_context(contextlib.closing(Checkpoint(options, names, session, started)))
        options = checkpoint.options
        for profile in filter(None, map(catalog.profiles.get, names)):
            if profile.announcement:
                session(Notice(profile.announcement))
        session(Started(names, options.seed, options.seconds, options.cases))
        for name in (name for name in names if name in catalog.broken):
            session(broken := TargetResult(name=name, status=INCONCLUSIVE, error=catalog.broken[name]))
            checkpoint.note(broken)
        runs = list(_target_runs(catalog, checkpoint, session, started, atheris))
        for run in runs:
            run.begin_with([call for call in first if call.target == run.profile.name])
        report = functools.partial(_report, session=session, reported={})
        schedule = Schedule(runs, started + (options.seconds or math.inf), stopping, report)
        checkpoint.save(runs)
        try:
            serve_all(schedule, pool, workers, stopping, lambda: checkpoint.save_if_due(runs))
        finally:
            checkpoint.save(runs, finished=not stopping.is_set())
            for run in runs:
                report(run)
        unfinished = any(each.finding.unfinished for run in runs for each in run.calls.findings.new)
        if checkpoint.kept and (stopping.is_set() or unfinished):
            going_on = f"--resume goes on with campaign {checkpoint.earlier.id}"
            finishing = f"shrinking was cut short: {going_on}, and without --time finishes it"
            session(Notice(f"stopped: {going_on}" if stopping.is_set() else finishing))
    session.require_a_verdict("stopped before any target ran" if stopping.is_set() else "no target ran")
    return session.finish(names, seed=options.seed)
