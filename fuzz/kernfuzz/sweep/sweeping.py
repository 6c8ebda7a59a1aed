"""`kernfuzz sweep` from start to summary."""

import contextlib
import math
import threading
from collections.abc import Sequence

from kernfuzz.campaign.calls import TargetCalls
from kernfuzz.campaign.findings import Findings, saved_findings
from kernfuzz.campaign.session import Session
from kernfuzz.corpus.store import Corpus
from kernfuzz.data.events import Emit, Notice, Problem, Started, Summary
from kernfuzz.declare.arguments import unknown
from kernfuzz.declare.sweep import DEFAULT_NAME
from kernfuzz.errors import HarnessError
from kernfuzz.generate.profile import Profile
from kernfuzz.options import Options
from kernfuzz.sweep.plan import Overrides, Plan, plan_sweep, sweep_names
from kernfuzz.sweep.run import SweepRun
from kernfuzz.wording import counted
from kernfuzz.workers.discover import Catalog
from kernfuzz.workers.routing import RoutingWorker
from kernfuzz.workers.worker import Worker


def _chosen(
    worker: Worker, catalog: Catalog, options: Options, names: Sequence[str], emit: Emit
) -> list[tuple[Profile, str]]:
    """Declared sweeps. A target without one gets the default if it was named, or if no other has one."""
    problems = catalog.problems + [
        f"{n}: {catalog.broken[n]}" for n in catalog.selected if n in catalog.broken
    ]
    if problems:
        raise HarnessError("\n".join(problems))
    declared = worker.request(sweep_names, catalog.selected)
    named = (
        [str(spec).rpartition("::")[2] for spec in options.specs]
        if any(declared.values())
        else list(declared)
    )
    sweeps = {target: own or [DEFAULT_NAME] * (target in named) for target, own in declared.items()}
    known = list(dict.fromkeys(name for own in sweeps.values() for name in own))
    for name in (name for name in names if name not in known):
        raise HarnessError(unknown("sweep", name, known))
    if passed_over := sum(not own for own in sweeps.values()):
        emit(
            Notice(f"left out: {counted(passed_over, 'target')} without a sweep; name one to sweep it anyway")
        )
    return [
        (catalog.profiles[t], name) for t, own in sweeps.items() for name in own if name in (names or known)
    ]


def _plans(worker: Worker, chosen: Sequence[tuple[Profile, str]], given: Overrides) -> list[Plan]:
    """All of them before any runs, so that a slip in a grid costs no time."""
    axes = list(dict.fromkeys(axis for p, _ in chosen for axis in (*p.space.dims, *p.space.choices)))
    for axis in (axis for axis in given.grid if axis not in axes):
        raise HarnessError(f"--grid has an {unknown('axis', axis, axes)}")
    plans = []
    for profile, name in chosen:
        try:
            plans.append(worker.request(plan_sweep, profile, name, given, worker.settings.memory_limit))
        except HarnessError as error:
            raise HarnessError(f"{profile.name}, sweep {name}: {error}") from None
    return plans


def sweep(
    options: Options,
    names: Sequence[str],
    given: Overrides,
    emit: Emit,
    stopping: threading.Event | None = None,
) -> Summary:
    """`names` are those of the sweeps to run; with none, all run."""
    session, corpus = Session(emit, stopping, strict=options.strict), Corpus(options.corpus)
    with session.running(), contextlib.ExitStack() as stack:
        corpus.require_writable()
        worker = stack.enter_context(RoutingWorker(options.worker_settings(), session.stopping))
        catalog = worker.catalog()
        chosen = _chosen(worker, catalog, options, names, session)
        plans = _plans(worker, chosen, given)
        session(Started(list(dict.fromkeys(profile.name for profile, _ in chosen)), None))
        for (profile, _), plan in zip(chosen, plans, strict=True):
            saved = list(saved_findings(corpus, profile, session))
            findings = Findings(profile, catalog.profiles, corpus, session, session.started, saved)
            run = SweepRun(worker, TargetCalls(findings, math.inf, {}), plan)
            run.measure()
            stopped = session.stopping.is_set()
            session.stopping.clear()  # what has failed so far is still saved
            run.save_breaches()
            session(run.result())
            if findings.damages_memory:
                worker.restart()
            if stopped:
                session.stopping.set()
                break
    if session.stopping.is_set():
        session(Problem("the sweep was interrupted"))
    session.require_a_verdict("no sweep ran")
    return session.finish([])
