"""The one stream of events behind the terminal and every report."""

import enum
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs

from kernfuzz.data.finding import Finding
from kernfuzz.data.trace import Covered
from kernfuzz.data.verdict import Outcome

PASSED, FAILED, SKIPPED, INCONCLUSIVE = "passed", "failed", "skipped", "inconclusive"
# A saved case may also be one of these.
KNOWN, FIXED, ERROR = "known", "fixed", "error"
# Errors below this power of two of their budget are counted together.
LEAST_RATIO_EXPONENT = -12


class CandidateVerdict(enum.StrEnum):
    RIGHT = "right"
    FRAGILE = "fragile"  # right on the task's own kind of input, and wrong beyond it
    WRONG = "wrong"
    NO_KERNEL = "no-kernel"
    BROKEN = "broken"  # it does not import, build or run
    UNKNOWN = "unknown"


@attrs.define(eq=False)
class Sighting:
    """A finding as one run met it."""

    finding: Finding
    found_at: int  # the number of the first failing case
    seconds: float = 0.0  # from the start of the run
    folder: Path | None = None  # None if it could not be saved
    duplicates: int = 0  # later failures that were put down to it


@attrs.frozen
class LeftOut:
    """Why cases did not count."""

    outcome: Outcome
    reason: str = ""

    def __str__(self) -> str:
        return f"{self.outcome}: {self.reason}" if self.reason else str(self.outcome)


@attrs.frozen
class Unexamined:
    """Something that a pass says nothing about, as `what: why`."""

    text: str
    lasting: bool = False  # no longer run could lift it, so it does not fail --strict


@attrs.frozen
class SweepReport:
    name: str
    line: str  # what follows the status
    table: list[str]
    figures: dict[str, Any]  # as JSON


@attrs.frozen(kw_only=True)
class TargetResult:
    name: str
    status: str
    reason: str = ""  # why it was skipped or is inconclusive
    error: str = ""  # a fault of the truth, the declaration or the corpus
    cases: int = 0
    unjudged: int = 0
    findings: list[Sighting] = attrs.field(factory=list)
    known: list[Sighting] = attrs.field(factory=list)
    seconds: float = 0.0
    where: dict[str, int] = attrs.field(factory=dict)  # cases by device or interpreter
    judged_share: float | None = None  # the mean, over cases, of the share of elements that were judged
    sampled: int = 0  # the cases that the judged share, the slack and the ratios were measured on
    allowances: dict[str, int] = attrs.field(factory=dict)  # by name: the passing cases that needed it
    slack: dict[str, float] = attrs.field(factory=dict)  # by dtype: the median budget over the value
    loosest: str = ""  # of several outputs, the one that most often set the slack
    left_out: dict[LeftOut, int] = attrs.field(factory=dict)
    refused: dict[str, int] = attrs.field(factory=dict)
    unexamined: list[Unexamined] = attrs.field(factory=list)
    warnings: list[str] = attrs.field(factory=list)  # what may be a fault, but could not be shown to be one
    notes: list[str] = attrs.field(factory=list)
    ratios: dict[int, int] = attrs.field(
        factory=dict
    )  # passing cases, by the power of two above error/budget
    classes_met: list[str] = attrs.field(factory=list)
    classes_missed: list[str] = attrs.field(factory=list)
    pairs: tuple[int, int] = (0, 0)  # pairs of classes: met, and conceivable
    coverage: list[Covered] = attrs.field(factory=list)  # of the functions that were simulated
    sweep: SweepReport | None = None
    verdict: CandidateVerdict | None = None  # only from `check`


@attrs.frozen
class Replayed:
    """One saved case, run again."""

    id: str
    target: str
    status: str  # passed, failed, known, fixed (known, and now passing), skipped or error
    detail: str = ""
    finding: Finding | None = None
    runs: int = 0
    seconds: float = 0.0
    where: str = ""
    unguarded: bool = False  # it is skipped because its target has changed, and not for want of hardware
    unexamined: tuple[Unexamined, ...] = ()
    warnings: tuple[str, ...] = ()
    coverage: tuple[Covered, ...] = ()


@attrs.frozen
class Started:
    targets: list[str]
    seed: int | None  # None for a replay or a sweep
    seconds: float | None = None
    cases: int | None = None
    candidates: bool = False  # the targets are those of `check`


@attrs.frozen
class Progress:
    target: str
    cases: int
    findings: int


@attrs.frozen
class Examining:
    """A failure that is being reproduced and shrunk."""

    target: str
    case: int
    kind: str
    saved: bool = True  # it is already in the corpus, unless that cannot be written


@attrs.frozen
class Found:
    sighting: Sighting


@attrs.frozen
class Notice:
    """Worth telling, but no fault."""

    message: str


@attrs.frozen
class Problem:
    message: str


@attrs.frozen(kw_only=True)
class Summary:
    targets: list[TargetResult]
    problems: list[str]
    seed: int | None = None
    seconds: float = 0.0
    interrupted: bool = False
    strict: bool = False
    replayed: list[Replayed] | None = None  # None for a run
    notes: list[str] = attrs.field(factory=list)

    @property
    def exit_code(self) -> int:
        statuses = {target.status for target in self.targets}
        if self.problems or any(target.error for target in self.targets):
            return 2
        if FAILED in statuses:
            return 1
        return 2 if INCONCLUSIVE in statuses or (self.strict and SKIPPED in statuses) else 0


Event = Started | Progress | Examining | Found | Notice | Problem | TargetResult | Replayed | Summary
Emit = Callable[[Event], None]
