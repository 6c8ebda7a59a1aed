"""kernfuzz's trials: the engine behind `kernfuzz run`, with its events timed."""

import contextlib
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from kernfuzz.campaign.events import Event, Examining, Sighting, TargetResult
from kernfuzz.campaign.fuzz import fuzz
from kernfuzz.campaign.options import DEFAULT_MAX_FINDINGS, Options

from .planting import Kernel, size_of
from .results import FIRST, Trial


def _cpu_seconds() -> float:
    """Of this process, the launcher and the workers, living or ended."""
    total, own = 0.0, psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def _described(sighting: Sighting) -> str:
    finding = sighting.finding
    needs = "; ".join(need.text for trigger in finding.triggers[:1] for need in trigger.needs)
    return f"{finding.kind} {finding.dims}, needs {needs or 'nothing'}: {finding.message[:200]}"


def run(test: str, kernels: Sequence[Kernel], seed: int, cases: int, done: Callable[[Trial], None]) -> None:
    """Kernels of one file, one after the other in one run. The clock starts once they are imported."""
    start, first = None, None

    def note(event: Event) -> None:
        nonlocal start, first
        if isinstance(event, Examining) and first is None:
            first = _cpu_seconds() - start
        elif isinstance(event, TargetResult):
            if event.status not in ("passed", "failed") or event.error:
                raise RuntimeError(f"{event.name} is {event.status}: {event.error or event.reason}")
            trial = Trial(
                test=test,
                kernel=event.name,
                seed=seed,
                cases=event.cases,
                seconds=round(_cpu_seconds() - start, 3),
                found_at=min((sighting.found_at for sighting in event.findings), default=None),
                found_seconds=round(first, 3) if event.findings else None,
                sizes=[size_of(sighting.finding.dims) for sighting in event.findings],
                notes=[_described(sighting) for sighting in event.findings],
            )
            done(trial)
            start, first = _cpu_seconds(), None
        elif start is None:
            start = _cpu_seconds()

    with tempfile.TemporaryDirectory() as corpus:
        options = Options(
            specs=tuple(f"{kernel.target.file}::{kernel.target.name}" for kernel in kernels),
            corpus=Path(corpus),
            devices=("cpu",),
            cases=cases,
            seed=seed,
            max_findings=1 if test == FIRST else DEFAULT_MAX_FINDINGS,
        )
        if problems := fuzz(options, note).problems:
            raise RuntimeError("\n".join(problems))
