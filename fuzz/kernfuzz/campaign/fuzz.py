"""A fuzzing run from start to summary."""

import concurrent.futures
import contextlib
import functools
import importlib.util
import math
import sys
import threading
from collections.abc import Callable, Iterator

from kernfuzz.atheris.driver import AtherisDriver
from kernfuzz.atheris.session import MISSING, is_installed
from kernfuzz.campaign.calls import TargetCalls
from kernfuzz.campaign.checkpoint import Checkpoint
from kernfuzz.campaign.findings import Findings, saved_findings
from kernfuzz.campaign.pool import LocalPool, Pool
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
from kernfuzz.errors import HarnessError
from kernfuzz.generate.sampler import Sampler
from kernfuzz.generate.strategy import warm_up
from kernfuzz.options import ENGINES, Options
from kernfuzz.workers.discover import Catalog
from kernfuzz.workers.worker import Interrupted, Worker, WorkerLost

TICK_SECONDS = 0.5
# Threads are made only as workers arrive.
MAX_WORKERS = 4096
# While one thread draws cases, another waits this long for each verdict. Python's default is 5 ms.
SWITCH_SECONDS = 1e-4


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
            run.resume(checkpoint.before(profile.name))
        yield run


def _open_pool(options: Options, stopping: threading.Event, emit: Emit) -> Pool:
    if options.scheduler is None:
        return LocalPool(options, stopping)
    if importlib.util.find_spec("distributed") is None:
        raise HarnessError("--scheduler needs dask.distributed: pip install 'kernfuzz[dask]'")
    from kernfuzz.cluster.pool import ClusterPool

    return ClusterPool(options, stopping, emit)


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


def _serve(
    schedule: Schedule, pool: Pool, workers: list[Worker], stopping: threading.Event, tick: Callable[[], None]
) -> None:
    """Each worker is served by a thread, and this one takes in those that arrive."""

    def serve(worker: Worker) -> None:
        with contextlib.suppress(Interrupted):
            pool.admit(worker)
            schedule.serve(worker)

    serving: set[concurrent.futures.Future[None]] = set()
    with contextlib.ExitStack() as stack:
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(SWITCH_SECONDS)
        threads = stack.enter_context(concurrent.futures.ThreadPoolExecutor(MAX_WORKERS))
        try:
            while True:
                serving |= {threads.submit(serve, worker) for worker in workers}
                ended, serving = concurrent.futures.wait(serving, TICK_SECONDS)
                for future in ended:
                    future.result()
                tick()
                if not schedule.over:
                    workers = pool.arrivals() if serving else pool.wait(schedule.deadline)
                elif serving:
                    workers = []
                else:
                    return
        except BaseException:
            stopping.set()
            raise


def _report(run: TargetRun, session: Session, reported: dict[TargetRun, int]) -> None:
    """Once, and again if it has since turned out to be the cause of another target's failure."""
    run.calls.failures.close()
    news = len(run.calls.findings.sightings) + len(run.calls.warnings) + len(run.calls.warned)
    if reported.get(run) != news:
        reported[run] = news
        session(run.result())


def fuzz(options: Options, emit: Emit, stopping: threading.Event | None = None) -> Summary:
    """Setting `stopping` ends the run early, with a summary."""
    session, names = Session(emit, stopping, strict=options.strict), list[str]()
    started, stopping = session.started, session.stopping
    with session.running(), contextlib.ExitStack() as stack:
        Corpus(options.corpus).require_writable()
        pool = stack.enter_context(contextlib.closing(_open_pool(options, stopping, session)))
        if ENGINES[options.engine]:  # while the workers import their frameworks
            stack.enter_context(concurrent.futures.ThreadPoolExecutor(1)).submit(warm_up)
        workers, catalog, atheris = _survey(pool, options, started + (options.seconds or math.inf))
        names = catalog.selected
        checkpoint = stack.enter_context(contextlib.closing(Checkpoint(options, names, session, started)))
        options = checkpoint.options
        session(Started(names, options.seed, options.seconds, options.cases))
        for name in (name for name in names if name in catalog.broken):
            session(broken := TargetResult(name=name, status=INCONCLUSIVE, error=catalog.broken[name]))
            checkpoint.note(broken)
        runs = list(_target_runs(catalog, checkpoint, session, started, atheris))
        report = functools.partial(_report, session=session, reported={})
        schedule = Schedule(runs, started + (options.seconds or math.inf), stopping, report)
        checkpoint.save(runs)
        try:
            _serve(schedule, pool, workers, stopping, lambda: checkpoint.save_if_due(runs))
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
