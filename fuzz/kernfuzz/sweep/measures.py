"""What a sweep has measured so far."""

import collections
import math

import attrs
import numpy as np

from kernfuzz.data.events import FAILED, KNOWN, PASSED, SKIPPED
from kernfuzz.data.verdict import Measured, Pairing
from kernfuzz.declare.criteria import KERNEL, Criterion
from kernfuzz.sweep.plan import Configuration, Plan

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
class Standing:
    """One criterion in one dtype. Without a criterion, the checks of `kernfuzz run`."""

    dtype: str
    criterion: Criterion | None
    measured: int = 0
    breaches: list[Reading] = attrs.field(factory=list)
    worst: Reading | None = None
    known: bool = False

    @property
    def text(self) -> str:
        return self.criterion.text if self.criterion else f"{KERNEL} must pass the checks of kernfuzz run"

    @property
    def required(self) -> bool:
        return self.criterion is None or self.criterion.required

    @property
    def status(self) -> str:
        if self.breaches:
            return KNOWN if self.known else FAILED
        return PASSED if self.measured else SKIPPED

    def add(self, reading: Reading, holds: bool) -> None:
        self.measured += 1
        if not holds:
            self.breaches.append(reading)
        if self.worst is None or reading.share > self.worst.share:
            self.worst = reading


@attrs.define
class Measures:
    plan: Plan
    errors: list[Errors] = attrs.field(factory=list)
    standings: list[Standing] = attrs.field(factory=list)
    largest: dict[tuple[str, float], dict[str, float]] = attrs.field(factory=dict)  # by dtype and scale
    where: dict[str, str] = attrs.field(factory=dict)  # by path
    absent_paths: collections.Counter[str] = attrs.field(factory=collections.Counter)  # each with its reason
    runs: int = 0

    def __attrs_post_init__(self) -> None:
        for dtype, criteria in self.plan.criteria.items():
            self.errors += [Errors(dtype, pairing) for pairing in self.plan.pairings[dtype]]
            self.standings += [Standing(dtype, criterion) for criterion in criteria]
            if not any(criterion.required for criterion in criteria):  # or a pass would have checked nothing
                self.standings.append(Standing(dtype, None))

    def add(self, dtype: str, configuration: Configuration, measured: Measured) -> None:
        self.where |= measured.where
        self.absent_paths.update(f"without the path {path}: {why}" for path, why in measured.skipped.items())
        largest = self.largest.setdefault((dtype, configuration.scale), {})
        largest |= {path: max(size, largest.get(path, 0.0)) for path, size in measured.largest.items()}
        for errors in self.errors:
            if errors.dtype == dtype and errors.pairing in measured.errors:
                errors.values.append((measured.errors[errors.pairing], configuration))
        for standing in self.standings:
            if (
                standing.dtype == dtype
                and standing.criterion
                and (measure := standing.criterion.measure(measured))
            ):
                standing.add(Reading(*measure, configuration, self.runs), standing.criterion.holds(*measure))
