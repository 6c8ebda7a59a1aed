"""A fuzzing run from start to summary."""

import concurrent.futures
import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from kernfuzz.campaign.events import (
    INCONCLUSIVE,
    SKIPPED,
    Emit,
    Problem,
    Recorder,
    Started,
    Summary,
    TargetResult,
)
from kernfuzz.campaign.keeper import Keeper
from kernfuzz.campaign.ledger import Ledger
from kernfuzz.campaign.options import ENGINES, Options
from kernfuzz.campaign.schedule import Schedule
from kernfuzz.campaign.target_run import TargetRun
from kernfuzz.corpus.finding import Finding
from kernfuzz.corpus.store import Corpus
from kernfuzz.errors import HarnessError
from kernfuzz.generate.profile import Profile
from kernfuzz.generate.sampler import Sampler
from kernfuzz.workers.discover import Catalog
from kernfuzz.workers.worker import Interrupted, Worker

TICK_SECONDS = 0.5


def _saved(corpus: Corpus, profile: Profile, emit: Emit) -> Iterator[Finding]:
    for folder in corpus.folders(profile.name):
        try:
            finding = corpus.load(folder)
        except HarnessError as error:
            if folder.exists():  # another run may just have replaced it
                emit(Problem(str(error)))
        else:
            if finding.signature == profile.signature and not profile.space.objection(
                finding.victim.case.recipe
            ):
                yield finding


def _target_runs(catalog: Catalog, keeper: Keeper, emit: Emit, started: float) -> Iterator[TargetRun]:
    options, corpus = keeper.options, Corpus(keeper.options.corpus)
    # Each run of a campaign draws from streams of its own, so that a resumed one repeats nothing.
    seed = options.seed + 2**64 * keeper.earlier.runs
    profiles = [catalog.profiles[name] for name in catalog.selected if name in catalog.profiles]
    for profile in profiles:
        saved = list(_saved(corpus, profile, emit))
        # A bystander from another framework would only cost its import.
        others = [other for other in profiles if other is not profile and other.backend == profile.backend]
        sampler = Sampler(
            profile,
            seed,
            hypothesis_share=ENGINES[options.engine],
            neighbours=[other for other in others if other.op == profile.op] or others,
            saved=[finding.victim.case.recipe for finding in saved],
        )
        run = TargetRun(
            Ledger(profile, catalog.profiles, corpus, emit, started, saved), sampler, options, emit
        )
        run.resume(keeper.before(profile.name))
        yield run


def _serve(
    schedule: Schedule, workers: Sequence[Worker], stopping: threading.Event, tick: Callable[[], None]
) -> None:
    def serve(worker: Worker) -> None:
        with contextlib.suppress(Interrupted):
            schedule.serve(worker)

    with concurrent.futures.ThreadPoolExecutor(len(workers)) as pool:
        try:
            serving = {pool.submit(serve, worker) for worker in workers}
            while serving:
                ended, serving = concurrent.futures.wait(serving, TICK_SECONDS)
                for future in ended:
                    future.result()
                tick()
        except BaseException:
            stopping.set()
            raise


def fuzz(options: Options, emit: Emit, stopping: threading.Event | None = None) -> Summary:
    """Setting `stopping` ends the run early, with a summary."""
    started, stopping, record = time.monotonic(), stopping or threading.Event(), Recorder(emit)
    names: list[str] = []
    with contextlib.ExitStack() as stack:
        try:
            Corpus(options.corpus).require_writable()
            workers = [
                stack.enter_context(Worker(options.worker_settings(i), stopping))
                for i in range(options.workers)
            ]
            catalog = workers[0].catalog()
            if catalog.problems:
                raise HarnessError("\n".join(catalog.problems))
            names = catalog.selected
            keeper = stack.enter_context(contextlib.closing(Keeper(options, names, record, started)))
            options = keeper.options
            record(Started(names, options.seed, options.seconds, options.cases))
            for name in (name for name in names if name in catalog.broken):
                record(broken := TargetResult(name=name, status=INCONCLUSIVE, error=catalog.broken[name]))
                keeper.note(broken)
            runs = list(_target_runs(catalog, keeper, record, started))
            deadline = started + (math.inf if options.seconds is None else options.seconds)
            schedule = Schedule(runs, deadline, stopping, lambda run: record(run.result()))
            keeper.save(runs)
            _serve(schedule, workers, stopping, lambda: keeper.save_if_due(runs))
            schedule.finish()
            keeper.save(runs, finished=not stopping.is_set())
        except HarnessError as error:
            record(Problem(str(error)))
        except Interrupted:
            pass
    results = [record.results[name] for name in names if name in record.results]
    if not record.problems and all(result.status == SKIPPED for result in results):
        record(Problem("no target ran"))
    summary = Summary(
        targets=results,
        problems=record.problems,
        seed=options.seed,
        seconds=time.monotonic() - started,
        interrupted=stopping.is_set(),
    )
    record(summary)
    return summary
