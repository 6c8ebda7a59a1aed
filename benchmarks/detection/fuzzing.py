"""kernfuzz's trials: the engine behind `kernfuzz run`, with its events timed."""

import contextlib
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from kernfuzz.campaign.fuzz import fuzz
from kernfuzz.checks.support import needs_simulator
from kernfuzz.data.events import Event, Examining, Progress, Sighting, Started, TargetResult
from kernfuzz.errors import HarnessError
from kernfuzz.options import Options

from .claims import false_claims
from .planting import Kernel, size_of
from .results import FIRST, ONWARD, Trial


def _cpu_seconds() -> float:
    """Of this process, the launcher and the workers, living or ended."""
    total, own = 0.0, psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def _described(sighting: Sighting) -> str:
    finding = sighting.finding
    needs = [f"needs {t.stated}, only with {t.only_with}" for t in finding.triggers[:1]]
    return f"{finding.kind} {finding.dims}, {''.join(needs)}: {finding.message[:200]}"


def run(
    kernels: Sequence[Kernel],
    seed: int,
    cases: int,
    onward: int | None,
    done: Callable[[Trial], None],
    gpu: bool = False,
) -> None:
    """Kernels of one file, one after the other in one run, whose start is not timed.

    A trial ends at its first failing case, or with `onward` that many cases later, shrinking what fails.
    """
    start, first, over = 0.0, None, False
    by_name = {kernel.target.name: kernel for kernel in kernels}

    def end() -> None:
        """Raised from an event, this ends one target and lets the run go on to the next."""
        nonlocal over
        over = True
        raise HarnessError("the trial is over")

    def note(event: Event) -> None:
        nonlocal start, first, over
        if isinstance(event, Started):
            start = _cpu_seconds()
        elif isinstance(event, Examining) and first is None:
            first = (event.case, round(_cpu_seconds() - start, 3))
            if onward is None:
                end()
        elif isinstance(event, Progress) and first and event.cases >= first[0] + (onward or 0):
            end()
        elif isinstance(event, TargetResult):
            if not over and (event.error or event.status not in ("passed", "failed")):
                raise RuntimeError(f"{event.name} is {event.status}: {event.error or event.reason}")
            trial = Trial(
                test=FIRST if onward is None else ONWARD,
                kernel=event.name,
                seed=seed,
                cases=event.cases,
                seconds=round(_cpu_seconds() - start, 3),
                sizes=[size_of(sighting.finding.dims) for sighting in event.findings],
                kinds=[str(sighting.finding.kind) for sighting in event.findings],
                notes=[_described(sighting) for sighting in event.findings],
            )
            trial.found_at, trial.found_seconds = first or (None, None)
            for finding in (each.finding for each in event.findings if each.finding.triggers):
                trial.needs += len(finding.triggers[0].stated)
                trial.only_with += len(finding.triggers[0].only_with)
                if by_name[event.name].twin:
                    trial.false_needs += false_claims(by_name[event.name], finding)
            done(trial)
            start, first, over = _cpu_seconds(), None, False

    with tempfile.TemporaryDirectory() as corpus:
        specs = tuple(f"{kernel.target.file}::{kernel.target.name}" for kernel in kernels)
        device = "cuda" if gpu else "sim" if needs_simulator(kernels[0].target) else "cpu"
        options = Options(specs=specs, corpus=Path(corpus), devices=(device,), cases=cases, seed=seed)
        if problems := fuzz(options, note).problems:
            raise RuntimeError("\n".join(problems))
