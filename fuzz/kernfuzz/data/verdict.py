"""What a worker says about one call."""

import enum
from collections.abc import Mapping
from typing import NamedTuple

import attrs

from kernfuzz.data.trace import Trace
from kernfuzz.data.tuning import Tuned

# Symptoms with a meaning elsewhere: wrong elements forward or backward, and legal repeats that differ.
VALUES, GRADIENTS, VARIES = "values", "gradients", "varies"
# These two cost a process each time that they show.
CRASH, HANG = "crash", "hang"
EXHAUSTS_MEMORY = "out of memory"


def wrong_in(output: str) -> str:
    """As a recipe names the wrong elements of one output or gradient, among what it overlooks."""
    return f"{VALUES} of {output}"


class ThreadRisk(enum.IntEnum):
    """How likely a Triton launch is to hold a fault that shows only when it runs thread by thread."""

    LOW = 0
    SOME = 1  # it gives the compiler hints, or two of its instructions meet on a tensor that it writes
    HIGH = 2  # it both loads and stores some tensor


class Kind(enum.StrEnum):
    MISMATCH = "mismatch"
    NONFINITE = "nonfinite"
    GRADIENT = "gradient"
    NONDETERMINISTIC = "nondeterministic"
    STALE_STATE = "stale-state"
    UNINITIALIZED = "uninitialized"
    OUT_OF_BOUNDS = "out-of-bounds"
    INPUT_MUTATED = "input-mutated"
    RACE = "race"
    LOWERING = "lowering"
    EXCEPTION = "exception"
    CRASH = "crash"
    HANG = "hang"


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
    kind: Kind
    # What stays the same while a case shrinks. It is coarser than the kind: one fault gives NaN in one
    # case and a wrong number in the next.
    symptom: str
    message: str
    outputs: tuple[str, ...] = ()
    log: str = ""  # the end of what the worker printed, or the traceback
    advice: str = ""  # the end of the message, if that is about the declaration and not the kernel
    place: str = ""  # the line of the kernel at which the simulator saw it, and kept it from doing harm
    hint: str = ""  # the end of the message, if that names an undefined value, which may not be the cause

    @property
    def may_damage_memory(self) -> bool:
        return (self.kind is Kind.OUT_OF_BOUNDS and not self.place) or self.symptom == CRASH


Pairing = tuple[str, str]  # a path, and the reference that its error is measured against


@attrs.frozen
class Measured:
    """One configuration. A path that could not run is in `skipped`, and in nothing else."""

    errors: Mapping[Pairing, float]  # rel_max, where there was an element to compare
    largest: Mapping[str, float]  # by path: the largest magnitude in its outputs, infinite for NaN too
    skipped: Mapping[str, str]
    where: Mapping[str, str]


class Judged(NamedTuple):
    """How much of one output a call's verdict rests on."""

    judged: int
    elements: int
    specified: int  # the elements that are not `kf.unspecified`
    telling: bool  # something was judged that inputs of zero do not explain
    whole: tuple[int, ...]  # for each axis, a length up to which every position has had a judged element
    # Where the output goes beyond that, two masks for each axis, with a bit for each position: some element
    # there was judged; some was not.
    positions: tuple[tuple[int, int], ...] = ()


class Latent(NamedTuple):
    """An allowance that would let a typical element of an output be off by far more than its budget."""

    output: str
    allowance: str
    slack: float  # over the value


@attrs.define(slots=False)
class Verdict:
    """Not frozen, and without slots: copying and pickling would each cost a twentieth of a small case."""

    outcome: Outcome
    reason: str = ""
    failure: Failure | None = None
    where: str = ""  # the device, or the interpreter
    interpreted: bool = False
    thread_risk: ThreadRisk = ThreadRisk.LOW  # the greatest of its Triton launches
    limits: frozenset[str] = frozenset()  # what this way of running cannot show
    tuned: frozenset[Tuned] = frozenset()
    has_flags: bool = False  # an output holds booleans or integers, which may be flags too
    vast: bool = False  # a simulated launch was given the case's vast array, and no dense copy of it
    warnings: tuple[str, ...] = ()  # the simulator's, each the same sentence in every case
    trace: Trace | None = None  # if a kernel was simulated
    judged: dict[str, Judged] = attrs.field(factory=dict)  # by output
    undecided_at: str = ""  # the place in the truth where rounding could take either branch
    asserted: bool = False  # something other than the budget could have failed, and held
    covered: tuple[str, ...] = ()  # outputs that a check or a relation is known to look at
    ratio: float = 0.0  # the largest error over its budget
    close: bool = False  # every output passes under any budget
    sampled: bool = True  # `judged`, `ratio` and `slack` were measured, and count towards the averages
    allowances: frozenset[str] = frozenset()  # by name, those that some element needed
    slack: float | None = None  # the typical budget over the value
    loosest: str = ""  # of several outputs, the one that has that slack
    latent: tuple[Latent, ...] = ()
    bias: float | None = None  # the common factor in the error, in roundoffs of the output
    refused: tuple[str, ...] = ()  # the layouts that the kernel raised on
    varied: tuple[str, ...] = ()  # the outputs that differ from those of the same call just before
    seconds: float = 0.0  # in the kernel
    spoiled: bool = False  # the worker cannot go on
    too_large: bool = False  # the truth or its judging does not fit, whatever else the machine is doing
    put_off: bool = False  # the call could wait, and its truth is slow
    effort: int = 0  # of judging a long sum: the elements in all the steps of its truth
    signal: int = 0  # that the worker died of
    # Only when asked for: a hash of the outputs, a coarse one of their wrong elements that rounding does
    # not change, and the update that won each contested row.
    digest: str = ""
    damage: str = ""
    winners: dict[int, int] = attrs.field(factory=dict)
    measured: Measured | None = None  # of a sweep's configuration

    def __copy__(self) -> "Verdict":
        twin = object.__new__(Verdict)
        vars(twin).update(vars(self))
        return twin

    @property
    def checked_something(self) -> bool:
        return self.asserted or any(output.judged for output in self.judged.values())

    def shows(self, symptom: str) -> bool:
        return self.failure is not None and self.failure.symptom == symptom


def failed(failure: Failure, *, spoiled: bool = False) -> Verdict:
    return Verdict(Outcome.FAILED, failure=failure, spoiled=spoiled)
