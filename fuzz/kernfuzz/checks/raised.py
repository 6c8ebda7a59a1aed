"""What it means that a kernel raised: a finding, a refused layout, a lack of memory, or its contract."""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path

import attrs

from kernfuzz.backends import interpreters
from kernfuzz.backends.interpreters.pallas_interpreter import another_way
from kernfuzz.backends.launch_errors import LaunchError
from kernfuzz.checks.call import KernelRaised, Malformed
from kernfuzz.checks.caller import Caller
from kernfuzz.data.recipe import DENSE, Case
from kernfuzz.data.verdict import CRASH, EXHAUSTS_MEMORY, Failure, Kind, Outcome, Verdict, failed
from kernfuzz.declare.options import skip
from kernfuzz.declare.target import Target
from kernfuzz.errors import HarnessError, describe, foreign_frames
from kernfuzz.phase import Phase
from kernfuzz_oracles import Discard

# Enough of a message to tell two exceptions apart; later words tend to describe the case.
SYMPTOM_WORDS = 3
# With less than this free on its device, a kernel that finds no memory has a greedy neighbour.
ROOM_BYTES = 2**29
# On a cluster, this variable names the folder below which the project's files were unpacked.
SENT_FILES = "KERNFUZZ_SENT_FILES"

Attempt = Callable[[Case], Verdict]


def _was_not_sent(error: BaseException) -> bool:
    if not (isinstance(error, FileNotFoundError) and error.filename and SENT_FILES in os.environ):
        return False
    return Path(str(error.filename)).absolute().is_relative_to(os.environ[SENT_FILES])


def _verdict_on(error: BaseException, caller: Caller, target: Target, case: Case) -> Verdict:
    backend, log = caller.backend_of(target), foreign_frames(error)
    if case.raises in [kind.__name__ for kind in type(error).__mro__]:
        return Verdict(Outcome.PASSED, asserted=True)
    if backend.is_out_of_memory(error):
        if not (caller.clock.tiny and backend.has_room(ROOM_BYTES)):
            raise MemoryError from error
        message = f"it runs out of memory on a tiny case: {describe(error)}"
        # What it holds on to would starve the next call too.
        return failed(Failure(Kind.EXCEPTION, EXHAUSTS_MEMORY, message, log=log), spoiled=True)
    if isinstance(error, Discard):
        raise error
    if excuse := backend.excuse(error):
        skip(excuse)
    if isinstance(error, ImportError):
        raise HarnessError(f"the kernel could not import what it needs: {describe(error)}")
    if _was_not_sent(error):
        raise HarnessError(f"the kernel opens a file that was not sent to the cluster: {describe(error)}")
    try:
        with caller.clock.during(Phase.KERNEL, then=Phase.CHECKING), contextlib.suppress(LaunchError):
            backend.wait()
    except Exception:
        message = f"the device's context is spoiled after {describe(error)}"
        return failed(Failure(Kind.CRASH, CRASH, message, log=log), spoiled=True)
    # Without its numbers or its line, which change with the case and with every edit.
    words = re.findall(r"\b[A-Za-z_]{2,}\b", str(error))[:SYMPTOM_WORDS]
    symptom = " ".join([type(error).__name__, *words])
    return failed(Failure(Kind(interpreters.kind_of(error)), symptom, describe(error), log=log))


def caught(attempt: Attempt, caller: Caller, target: Target, case: Case) -> Verdict:
    """The attempt's verdict, or the one on what the kernel raised."""
    verdict = _once(attempt, caller, target, case)
    # A lack of memory that does not come back was a bad moment, and no fault of the kernel.
    return _once(attempt, caller, target, case) if verdict.shows(EXHAUSTS_MEMORY) else verdict


def _in_some_way(attempt: Attempt, case: Case) -> Verdict:
    try:
        return attempt(case)
    except KernelRaised as raised:
        if (way := another_way(raised.error)) is None:
            raise
    with way:
        return attempt(case)


def _once(attempt: Attempt, caller: Caller, target: Target, case: Case) -> Verdict:
    try:
        return _in_some_way(attempt, case)
    except Malformed as malformed:
        return failed(Failure(Kind.MISMATCH, "form", str(malformed)))
    except KernelRaised as raised:
        return _verdict_on(raised.error, caller, target, case)


def allowing_refusal(attempt: Attempt, case: Case) -> Verdict:
    """A kernel may raise on strides that it does not take. It is then judged on the same values, dense."""
    verdict = attempt(case)
    if verdict.spoiled or not (verdict.failure and verdict.failure.kind in (Kind.EXCEPTION, Kind.LOWERING)):
        return verdict
    strided = tuple(f"{name} {a.layout}" for name, a in case.recipe.arrays.items() if a.layout != DENSE)
    if not strided:
        return verdict
    twin = attempt(case.dense())
    if twin.outcome is not Outcome.PASSED:
        return twin
    # An exception that does not come back was no refusal, but a fault that shows now and then.
    if not attempt(case).shows(verdict.failure.symptom):
        return verdict
    return attrs.evolve(twin, refused=strided)
