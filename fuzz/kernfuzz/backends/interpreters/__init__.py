"""Running accelerator kernels without their accelerator. Each interpreter is one module, listed here."""

import importlib
from typing import TYPE_CHECKING, Self

import attrs

from kernfuzz.backends import builds
from kernfuzz.backends.watching import watches
from kernfuzz.data.trace import Trace
from kernfuzz.data.tuning import AS_A_PROGRAM, Tuned, Tuning
from kernfuzz.data.verdict import Failure, ThreadRisk

if TYPE_CHECKING:
    from kernfuzz.backends.builds.autotuning import Tuner

# Each has `prepare(device)`, `begin(watch)`, `end(watch)` and `kind_of(error)`.
# Only the last may raise in `end`.
_MODULES = ("triton_simulator", "cuda_simulator", "triton_interpreter", "pallas_interpreter")
_INTERPRETERS = [importlib.import_module(f"kernfuzz.backends.interpreters.{name}") for name in _MODULES]


@attrs.define(eq=False)
class Watch:
    """Surrounds a case's calls, and keeps what the interpreters saw.

    An interpreter calls `kf.skip` where its own defects would show.
    """

    device: str
    stress: bool
    target: str = attrs.field(default="", kw_only=True)
    schedule: int = 0  # seeds the order in which the simulator runs programs
    tuning: Tuning = AS_A_PROGRAM
    position: int = 0  # if not 0, each autotuned kernel's choice in its list, for want of names
    threads: bool = False  # Triton's kernels also run from their PTX
    any_order: bool = False  # plain stores to one element are no race
    trial: str = ""  # the kernel and configuration that an autotuner is trying just now
    interpreter: str | None = None  # the one that ran a kernel, such as "Triton interpreter"
    uncompiled: tuple[str, str] | None = None  # where a kernel failed to compile, and its name
    race: str | None = None  # a race that it detected, in words
    faults: list[Failure] = attrs.field(factory=list)  # that the simulator saw, the earliest first
    warnings: set[str] = attrs.field(factory=set)  # the simulator's, each a sentence
    hints: list[str] = attrs.field(factory=list)  # undefined values, which may explain a wrong result
    thread_risk: ThreadRisk = ThreadRisk.LOW
    broken: str | None = None  # a fault of the simulator itself
    # What this way of running cannot show, each as a sentence. No longer run would lift these.
    limits: set[str] = attrs.field(factory=set)
    vast: bool = False  # a simulated launch was given a vast array
    tuned: set[Tuned] = attrs.field(factory=set)
    tuners: dict[tuple[str, ...], "Tuner"] = attrs.field(factory=dict)  # by name and configurations
    trace: Trace = attrs.field(factory=Trace)  # what ran of the simulated kernels

    def __enter__(self) -> Self:
        builds.install()
        watches.append(self)
        for interpreter in _INTERPRETERS:
            interpreter.begin(self)
        return self

    def __exit__(self, *details: object) -> None:
        try:
            for interpreter in _INTERPRETERS:
                interpreter.end(self)
        finally:
            watches.pop()


def prepare(device: str | None) -> None:
    """Set the environment of a new worker, before the user's code or any framework is imported."""
    builds.install()
    for interpreter in _INTERPRETERS:
        interpreter.prepare(device)


def kind_of(error: BaseException) -> str:
    """The kind of finding that an exception from a kernel is: "out-of-bounds", "lowering" or "exception"."""
    return next(filter(None, (interpreter.kind_of(error) for interpreter in _INTERPRETERS)), "exception")
