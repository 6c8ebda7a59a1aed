"""What a sweep has measured so far."""

import collections
import math

import attrs
import numpy as np

from kernfuzz.data.events import FAILED, INCONCLUSIVE, PASSED, SKIPPED, Sighting
from kernfuzz.data.verdict import Measured, Pairing
from kernfuzz.declare.criteria import Criterion
from kernfuzz.sweep.plan import Configuration, Plan

KNOWN = "known"
STATISTICS = ("max", "mean", "p50", "p99", "std")


@attrs.define
class Errors:
    """One pairing's rel_max in one dtype, over the configurations."""

    dtype: str
    pairing: Pairing
    values: list[tuple[float, Configuration]] = attrs.field(factory=list)

    @property
    def worst(self) -> Configuration:
        return max(self.values, key=lambda entry: entry[0])[1]

    def statistics(self) -> dict[str, float]:
        errors = np.array([error for error, _ in self.values])
        with np.errstate(all="ignore"):
            figures = errors.max(), errors.mean(), *np.percentile(errors, [50, 99]), errors.std()
        return {
            name: math.inf if np.isnan(x) else float(x) for name, x in zip(STATISTICS, figures, strict=True)
        }


@attrs.frozen
class Reading:
    value: float
    limit: float
    configuration: Configuration
    number: int

    @property
    def share(self) -> float:
        """Of its limit; for Finite, whose limit is infinite, the largest output ranks the readings."""
        if self.limit == math.inf:
            return self.value
        return self.value / self.limit if self.limit else math.inf if self.value else 0.0


@attrs.define
class Tally:
    """One criterion in one dtype. Without a criterion, the checks of `kernfuzz run`."""

    dtype: str
    criterion: Criterion | None
    measured: int = 0
    failures: int = 0
    worst: Reading | None = None
    known: bool = False

    @property
    def required(self) -> bool:
        return self.criterion is None or self.criterion.required

    @property
    def status(self) -> str:
        if self.failures:
            return KNOWN if self.known else FAILED
        return PASSED if self.measured else SKIPPED

    def add(self, reading: Reading, holds: bool) -> None:
        self.measured += 1
        self.failures += not holds
        if self.worst is None or reading.share > self.worst.share:
            self.worst = reading


@attrs.define
class SweepResult:
    target: str
    plan: Plan
    errors: list[Errors] = attrs.field(factory=list)
    tallies: list[Tally] = attrs.field(factory=list)
    largest: dict[tuple[str, float], dict[str, float]] = attrs.field(factory=dict)  # by dtype and scale
    where: dict[str, str] = attrs.field(factory=dict)  # by path
    left_out: collections.Counter[str] = attrs.field(factory=collections.Counter)
    sightings: list[Sighting] = attrs.field(factory=list)
    runs: int = 0
    unfinished: bool = False  # some configuration gave no answer, for want of time or memory
    error: str = ""
    seconds: float = 0.0

    def __attrs_post_init__(self) -> None:
        for dtype, criteria in self.plan.criteria.items():
            self.errors += [Errors(dtype, pairing) for pairing in self.plan.pairings[dtype]]
            self.tallies += [Tally(dtype, criterion) for criterion in criteria]
            if not any(criterion.required for criterion in criteria):  # or a pass would have checked nothing
                self.tallies.append(Tally(dtype, None))

    def add(self, dtype: str, configuration: Configuration, measured: Measured) -> None:
        self.where |= measured.where
        self.left_out.update(f"without the path {path}: {why}" for path, why in measured.skipped.items())
        largest = self.largest.setdefault((dtype, configuration.scale), {})
        largest |= {path: max(size, largest.get(path, 0.0)) for path, size in measured.largest.items()}
        for errors in self.errors:
            if errors.dtype == dtype and errors.pairing in measured.errors:
                errors.values.append((measured.errors[errors.pairing], configuration))
        for tally in self.tallies:
            if tally.dtype == dtype and tally.criterion and (measure := tally.criterion.measure(measured)):
                tally.add(Reading(*measure, configuration, self.runs), tally.criterion.holds(*measure))

    @property
    def status(self) -> str:
        statuses = {tally.status for tally in self.tallies if tally.required}
        if FAILED in statuses or any(sighting.finding.known is None for sighting in self.sightings):
            return FAILED
        if self.error or self.unfinished:
            return INCONCLUSIVE
        if statuses - {SKIPPED}:
            return PASSED
        return SKIPPED if self.plan.skipped or self.left_out else INCONCLUSIVE

    @property
    def reason(self) -> str:
        if self.status in (PASSED, FAILED) or self.error:
            return ""
        return self.plan.skipped or "; ".join(self.left_out) or "no element was judged"
