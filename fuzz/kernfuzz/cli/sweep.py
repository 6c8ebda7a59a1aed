"""`kernfuzz sweep`."""

import collections
import json as json_format
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from kernfuzz import config
from kernfuzz.cli import flags
from kernfuzz.corpus.store import Corpus
from kernfuzz.data.events import FAILED, INCONCLUSIVE, PASSED, SKIPPED
from kernfuzz.declare.arguments import unknown
from kernfuzz.declare.sweep import DEFAULT_NAME
from kernfuzz.errors import HarnessError, short_path
from kernfuzz.generate.profile import Profile
from kernfuzz.options import Options
from kernfuzz.reports.terminal import LOG_INTERVAL_SECONDS, complain, say, show_finding
from kernfuzz.sweep import report
from kernfuzz.sweep.plan import Overrides, Plan, plan_sweep, sweep_names
from kernfuzz.sweep.result import SweepResult
from kernfuzz.sweep.run import SweepRun
from kernfuzz.wording import counted
from kernfuzz.workers.discover import Catalog
from kernfuzz.workers.worker import Worker
from kernfuzz_oracles import FLOAT_DTYPES

_STYLES = {PASSED: "green", FAILED: "bold red", INCONCLUSIVE: "yellow", SKIPPED: "dim"}


def _grid(texts: Sequence[str]) -> dict[str, tuple[str, ...]]:
    grid = {}
    for text in texts:
        axis, _, listed = (part.strip() for part in text.partition("="))
        grid[axis] = tuple(value.strip() for value in listed.split(","))
        if not axis or not all(grid[axis]) or "=" in listed:
            raise HarnessError(f"each --grid takes one axis and its values, such as rows=1,8, not {text!r}")
    return grid


def _scales(text: str | None) -> tuple[float, ...]:
    try:
        scales = () if text is None else tuple(dict.fromkeys(map(float, text.split(","))))
    except ValueError:
        scales = (math.nan,)
    if not all(map(math.isfinite, scales)):
        raise HarnessError(f"--scales takes finite numbers such as 100,1e-3,0, not {text!r}")
    return scales


def _chosen(
    worker: Worker, catalog: Catalog, options: Options, names: Sequence[str]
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
        say(f"left out: {counted(passed_over, 'target')} without a sweep; name one to sweep it anyway", "dim")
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


def _progress() -> Callable[[SweepResult], None]:
    shown = time.monotonic()

    def progress(result: SweepResult) -> None:
        nonlocal shown
        if time.monotonic() - shown > LOG_INTERVAL_SECONDS:
            shown, total = time.monotonic(), len(result.plan.configurations) * len(result.plan.criteria)
            say(f"{result.target}  {result.plan.name}: {result.runs:,} of {total:,} runs", "dim")

    return progress


def _run(run: SweepRun, stopping: threading.Event, repeated: str) -> bool:
    """Run, save and show one sweep. False if it was interrupted."""
    result = run.result
    run.run(_progress())
    interrupted = stopping.is_set()
    stopping.clear()  # what has failed so far is still saved
    try:
        run.save_breaches()
    except HarnessError as error:
        result.error = result.error or str(error)
    say(report.headline(result), _STYLES[result.status])
    for line in report.body(result, run.profile.space):
        say(f"  {line}")
    for sighting in result.sightings:
        show_finding(sighting.finding, repeated, [f"saved in {short_path(sighting.folder or '')}"])
    if result.error:
        complain(f"{result.target}, sweep {result.plan.name}: {result.error}")
    return not interrupted


def sweep(
    targets: flags.Targets = None,
    names: Annotated[
        list[str] | None, typer.Option("--name", metavar="SWEEP", help="Only this sweep. May be repeated.")
    ] = None,
    grid: Annotated[
        list[str] | None,
        typer.Option(metavar="AXIS=A,B,...", help="Replace a dim's or a Choice's values. May be repeated."),
    ] = None,
    seeds: Annotated[int | None, typer.Option(metavar="N", min=1, help="For each point of the grid.")] = None,
    dtypes: Annotated[
        list[str] | None, typer.Option("--dtype", metavar="NAME", help="Only this dtype. May be repeated.")
    ] = None,
    scales: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="Multiply the inputs by each of these in turn.")
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="The whole grid, even on a CPU.")] = False,
    timeout: flags.Timeout = None,
    device: flags.Device = None,
    memory_limit: flags.MemoryLimit = None,
    corpus: flags.CorpusFolder = None,
    json: flags.JsonFile = None,
) -> None:
    """Measure errors over a grid of sizes and seeds, check criteria between paths, and save what fails."""
    for dtype in (dtype for dtype in dtypes or () if dtype not in FLOAT_DTYPES):
        raise HarnessError(f"--dtype has an {unknown('dtype', dtype, FLOAT_DTYPES)}")
    given = Overrides(
        grid=_grid(grid or ()), seeds=seeds, dtypes=tuple(dtypes or ()), scales=_scales(scales), full=full
    )
    options = flags.needing_targets(
        config.resolve(
            targets=targets, timeout=timeout, device=device, memory_limit=memory_limit, corpus=corpus
        )
    )
    flags.require_writable(json)
    store, runs = Corpus(options.corpus), list[SweepRun]()
    store.require_writable()
    with flags.stopping_on_signals() as stopping, Worker(options.worker_settings(), stopping) as worker:
        chosen = _chosen(worker, worker.catalog(), options, names or ())
        for (profile, _), plan in zip(chosen, _plans(worker, chosen, given), strict=True):
            runs.append(SweepRun(worker, profile, store, SweepResult(profile.name, plan)))
            if not _run(runs[-1], stopping, flags.repeated_flags(corpus, device)):
                break
    statuses = collections.Counter(run.result.status for run in runs)
    counts = ", ".join(f"{statuses[status]} {status}" for status in _STYLES if statuses[status])
    say(f"{counted(len(runs), 'sweep')}: {counts}", "bold")
    errors = [run.result.error for run in runs if run.result.error]
    if statuses.keys() <= {SKIPPED}:
        errors.append("no sweep ran")
        complain(errors[-1])
    code = 2 if errors else 1 if statuses[FAILED] else 2 if statuses[INCONCLUSIVE] else 0
    if json:
        sweeps = [report.as_json(run.result, run.profile.space) for run in runs]
        document = {"format": 1, "exit_code": code, "errors": errors, "sweeps": sweeps}
        flags.write_report(json, json_format.dumps(document, indent=1, allow_nan=False) + "\n")
    raise typer.Exit(code)
