"""The benchmark's figures, as Markdown."""

import collections
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence

from .planting import FAMILIES, TRIGGERS, Kernel
from .results import FIRST, ONWARD, Trial


def _share(flags: Iterable[bool]) -> str:
    flags = list(flags)
    return f"{sum(flags) / len(flags):.1%} ({sum(flags)}/{len(flags)})" if flags else "-"


def _median(values: Iterable[float]) -> str:
    values = list(values)
    return f"{round(statistics.median(values), 2):,g}" if values else "-"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    yield from (f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
    yield ""


def _rightly_named(trial: Trial, kernel: Kernel) -> bool:
    """One finding of another kind sends its reader the wrong way, whatever the others say."""
    return kernel.kinds[0] in trial.kinds and set(trial.kinds) <= set(kernel.kinds)


def _column(
    trials: Sequence[Trial], sized: Sequence[Trial], kernels: Mapping[str, Kernel], seconds: float
) -> dict[str, str]:
    def in_time(trial: Trial) -> bool:
        return trial.found_seconds is not None and trial.found_seconds <= seconds

    faulty = [trial for trial in trials if kernels[trial.kernel].twin]
    correct = [trial for trial in trials if not kernels[trial.kernel].twin]
    found = [trial for trial in faulty if trial.found_at]
    excess = [size / kernels[t.kernel].smallest for t in sized if kernels[t.kernel].twin for size in t.sizes]
    return {
        f"faults found in {seconds:g} s": _share(map(in_time, faulty)),
        "faults found by the trial's end": _share(bool(trial.found_at) for trial in faulty),
        "faults rightly named": _share(
            _rightly_named(t, kernels[t.kernel])
            for t in sized
            if t.test == ONWARD and kernels[t.kernel].kinds
        ),
        "correct kernels failed": _share(bool(trial.found_at) for trial in correct),
        "cases on correct kernels": f"{sum(trial.cases for trial in correct):,}",
        "median cases to a finding": _median(trial.found_at for trial in found),
        "median seconds to a finding": _median(trial.found_seconds for trial in found),
        "median size over the smallest": _median(excess),
        "within twice the smallest": _share(ratio <= 2 for ratio in excess),
    } | {
        f"found in time: {trigger}": _share(
            in_time(t) for t in faulty if trigger in kernels[t.kernel].triggers
        )
        for trigger in TRIGGERS
    }


def _shortfall(trial: Trial, kernel: Kernel) -> str:
    if not kernel.twin:
        return "false alarm" if trial.found_at else ""
    if not trial.found_at:
        return "missed"
    if kernel.kinds and trial.test == ONWARD and not _rightly_named(trial, kernel):
        return f"named {trial.kinds}, and not {kernel.kinds[0]}"
    # A finding below the recorded size shows that the record is wrong.
    near = all(kernel.smallest <= size <= 2 * kernel.smallest for size in trial.sizes)
    return "" if near and len(trial.sizes) <= 1 else f"sizes {trial.sizes}, smallest {kernel.smallest}"


def report(trials: Sequence[Trial], kernels: Mapping[str, Kernel], seconds: float) -> Iterator[str]:
    by_test = collections.defaultdict(list)
    for trial in trials:
        by_test[", ".join(filter(None, [trial.test, kernels[trial.kernel].family]))].append(trial)
    kinds = ["", *(f", {family}" for family in FAMILIES)]
    sized = {FIRST + kind: by_test.pop(ONWARD + kind, []) for kind in kinds}
    onward = [trial for own in sized.values() for trial in own]
    columns = {test: _column(own, sized.get(test, own), kernels, seconds) for test, own in by_test.items()}
    labels = next(iter(columns.values()), {})
    yield from _table(["", *columns], ([label, *(c[label] for c in columns.values())] for label in labels))
    if counts := [len(trial.sizes) for trial in onward if trial.sizes]:
        yield f"Findings a fault: {statistics.mean(counts):.2f} in {len(counts)} trials\n"
        stated, partial = sum(t.needs for t in onward), sum(t.only_with for t in onward)
        false = [f"- {t.kernel}, seed {t.seed}: {claim}" for t in onward for claim in t.false_needs]
        yield f"Needs: {stated} stated, {partial} given as not enough, {len(false)} false\n"
        yield from false
    for trial in (*(trial for test in sized for trial in by_test.get(test, ())), *onward):
        if shortfall := _shortfall(trial, kernels[trial.kernel]):
            yield f"- {trial.kernel}, seed {trial.seed}: {shortfall}"
            yield from (f"  - {note}" for note in trial.notes)
