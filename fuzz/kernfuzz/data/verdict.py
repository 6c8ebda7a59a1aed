"""What a worker says about one call."""

import enum
from collections.abc import Mapping

import attrs

KINDS = (
    "mismatch",
    "nonfinite",
    "gradient",
    "nondeterministic",
    "stale-state",
    "uninitialized",
    "out-of-bounds",
    "input-mutated",
    "race",
    "lowering",
    "exception",
    "crash",
    "hang",
)
# Symptoms with a meaning elsewhere: wrong elements forward or backward, and legal repeats that differ.
VALUES, GRADIENTS, VARIES = "values", "gradients", "varies"


class Outcome(enum.StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    DISCARDED = "discarded"  # by kf.assume
    SKIPPED = "skipped"
    OUT_OF_MEMORY = "out of memory"
    TOO_SLOW = "too slow"
    NOT_RUN = "not run"
    BROKEN = "broken"  # the truth, the declaration or the harness


@attrs.frozen
class Failure:
    kind: str
    # What stays the same while a case shrinks. It is coarser than the kind: one fault gives NaN in one
    # case and a wrong number in the next.
    symptom: str
    message: str
    outputs: tuple[str, ...] = ()
    log: str = ""  # the end of what the worker printed, or the traceback


Pairing = tuple[str, str]  # a path, and the reference that its error is measured against


@attrs.frozen
class Measured:
    """One configuration. A path that could not run is in `skipped`, and in nothing else."""

    errors: Mapping[Pairing, float]  # rel_max, where there was an element to compare
    largest: Mapping[str, float]  # by path: the largest magnitude in its outputs, infinite for NaN too
    skipped: Mapping[str, str]
    where: Mapping[str, str]


@attrs.frozen
class Tuned:
    """The configuration whose result an autotuned kernel gave."""

    kernel: str
    configuration: str
    choices: int  # how many it has


@attrs.define(slots=False)
class Verdict:
    """Not frozen, and without slots: copying and pickling would each cost a twentieth of a small case."""

    outcome: Outcome
    reason: str = ""
    failure: Failure | None = None
    where: str = ""  # the device, or the interpreter
    # By output: how many elements were judged, and how many there are.
    judged: dict[str, tuple[int, int]] = attrs.field(factory=dict)
    doubt: str = ""  # the place in the truth that left nothing judged
    asserted: bool = False  # a check or a relation held
    ratio: float = 0.0  # the largest error over its budget
    slack: float | None = None  # the typical budget over the value
    bias: float | None = None  # the common factor in the error, in roundoffs of the output
    refused: tuple[str, ...] = ()  # the layouts that the kernel raised on
    varied: tuple[str, ...] = ()  # the outputs that differ from those of the same call just before
    seconds: float = 0.0  # in the kernel
    spoiled: bool = False  # the worker cannot go on
    # Only when asked for: a hash of the outputs, a coarse one of their wrong elements that rounding does
    # not change, and the update that won each contested row.
    digest: str = ""
    damage: str = ""
    winners: dict[int, int] = attrs.field(factory=dict)
    measured: Measured | None = None  # of a sweep's configuration

    @property
    def checked_something(self) -> bool:
        return self.asserted or any(judged for judged, _ in self.judged.values())

    def shows(self, symptom: str) -> bool:
        return self.failure is not None and self.failure.symptom == symptom


def failed(failure: Failure, *, spoiled: bool = False) -> Verdict:
    return Verdict(Outcome.FAILED, failure=failure, spoiled=spoiled)
