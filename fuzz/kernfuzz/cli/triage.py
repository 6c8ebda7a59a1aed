"""`kernfuzz triage`."""

import math
from typing import Annotated

import attrs
import typer

from kernfuzz import config
from kernfuzz.cli import flags
from kernfuzz.corpus.store import Corpus
from kernfuzz.data.finding import Finding
from kernfuzz.data.verdict import Outcome
from kernfuzz.errors import HarnessError, short_path
from kernfuzz.reports import text
from kernfuzz.reports.terminal import say, show_finding
from kernfuzz.triage.fitting import fitted_alone
from kernfuzz.triage.hangs import OnlySlow, SlowOnce
from kernfuzz.triage.investigate import Investigation
from kernfuzz.triage.rerun import rerun
from kernfuzz.triage.spared import SPREAD
from kernfuzz.workers.discover import Catalog
from kernfuzz.workers.routing import RoutingWorker
from kernfuzz.workers.worker import Worker

DEFAULT_TIME = "3m"


def _investigated(worker: Worker, catalog: Catalog, finding: Finding, seconds: float) -> Finding | str:
    """The finding as it shows today, or why there is none."""
    verdicts = rerun(worker, finding)
    verdict = verdicts[-1]
    if verdict.outcome is Outcome.PASSED:
        return (
            f"{finding.id} passes here, in {text.counted(len(verdicts), 'run')}: there is nothing to triage"
        )
    if verdict.failure is None:
        raise HarnessError(f"{finding.id} cannot run here: {verdict.reason or verdict.outcome}")
    try:
        outcome = Investigation(
            profiles=catalog.profiles,
            log=finding.calls[:-1],
            victim=finding.victim,
            failure=verdict.failure,
            seconds=seconds,
            shrinks=SPREAD not in finding.explanation.lines,
        ).run(worker)
        assert outcome is not None  # it has no deadline
        return outcome
    except (OnlySlow, SlowOnce):
        return f"{finding.id} does not hang here, but is slow: raise --timeout"


def triage(
    case: flags.CaseId,
    targets: flags.Targets = None,
    time: Annotated[str, typer.Option("--time", metavar="TIME", help="For the experiments.")] = DEFAULT_TIME,
    sanitizer: Annotated[
        bool, typer.Option("--sanitizer", help="On CUDA, also run the case under compute-sanitizer.")
    ] = False,
    device: flags.Device = None,
    timeout: flags.Timeout = None,
    corpus: flags.CorpusFolder = None,
) -> None:
    """Run the experiments on a saved case again, and explain it. One that is not fully shrunk is replaced."""
    options = config.resolve(targets=targets, time=time, device=device, timeout=timeout, corpus=corpus)
    store, settings = Corpus(options.corpus), flags.with_installed(options).worker_settings()
    saved = store.load(folder := store.find(case))
    with flags.stopping_on_signals() as stopping, RoutingWorker(settings, stopping) as worker:
        catalog = worker.catalog()
        finding = fitted_alone(saved, catalog, "triage", flags.repeated_flags(corpus, device))
        space, recipe = catalog.profiles[finding.target].space, finding.victim.case.recipe
        if not finding.victim.case.pinned and (objection := space.objection(recipe)):
            raise HarnessError(f"{finding.target} no longer takes the case {finding.id}: {objection}")
        if sanitizer:
            from kernfuzz.repro.sanitizer import sanitize

            say("\n".join(sanitize(settings, finding, stopping)))
        outcome = _investigated(worker, catalog, finding, options.seconds or math.inf)
    if isinstance(outcome, str):
        say(outcome)
        raise typer.Exit(0)
    if not saved.unfinished:  # the saved case is under version control, and stays as it is
        outcome, place = attrs.evolve(outcome, id=saved.id), []
    else:
        if (home := store.save(outcome)) != folder:
            if saved.known is not None:
                store.mark_known(home, saved.known)
            store.remove(folder)
        saved = store.load(home)  # it may have shrunk to a case that is known
        place = [f"shrunk, and saved in {short_path(home)}"]
    show_finding(attrs.evolve(outcome, known=saved.known), flags.repeated_flags(corpus, device), place)
    raise typer.Exit(1 if saved.known is None else 0)
