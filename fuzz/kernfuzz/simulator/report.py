"""What a simulated launch is told by its caller, and what it tells in return."""

from typing import NamedTuple

import attrs

from kernfuzz.data.verdict import Failure
from kernfuzz.errors import short_path
from kernfuzz.simulator.probes import Readings

# It starts the only hints that name no undefined value.
RAN_AS_PTX = "the kernel ran from its PTX, after the compiler's later passes"


class Line(NamedTuple):
    """A place in a kernel's source."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{short_path(self.file)}:{self.number}"


class Terms(NamedTuple):
    """What the case says of a launch."""

    schedule: int = 0
    any_order: bool = False  # plain stores to one element are no race
    threads: bool = False  # a Triton kernel also runs from its PTX


class NotModelled(Exception):
    """The launch needs something that the simulator lacks, or passes one of its limits. Never a finding."""


class Stopped(RuntimeError):
    """The launch could not end: a device assertion failed, or there is a fault in the report."""


@attrs.define
class Report:
    faults: list[Failure] = attrs.field(factory=list)  # in the order in which they happened
    # Sentences that name a line and no figure of the case, so that they are the same in every case.
    warnings: set[str] = attrs.field(factory=set)
    # Undefined values that a thread came by. One explains a wrong result, and is no fault without one.
    hints: list[str] = attrs.field(factory=list)
    limits: set[str] = attrs.field(factory=set)  # each reads on from "not examined: "
    vast: bool = False  # some tensor spans more elements than a 32-bit offset reaches
    readings: Readings = attrs.field(factory=Readings)
    # The lines of the ops that some program ran, with the lines of the calls that led to them.
    ran: frozenset[Line] = frozenset()
    # The ways that some program went: at an `if`, True is into its body; at a loop, True is into a round.
    branches: frozenset[tuple[Line, bool]] = frozenset()
