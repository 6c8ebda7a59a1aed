"""The verdict on a call whose process died, stalled or grew too large. The phase says whose fault it is."""

import signal

import psutil

from kernfuzz.data.verdict import CRASH, EXHAUSTS_MEMORY, HANG, Failure, Kind, Outcome, Verdict, failed
from kernfuzz.phase import Phase

# The truth, in float64 on one thread, may take this many kernel timeouts, and at least the seconds below.
TRUTH_TIMEOUTS, MIN_TRUTH_SECONDS = 2, 10.0
# An import, a setup or a first launch may build a C++ extension.
BUILD_SECONDS = 1800.0
# SIGKILL is put down to the system's out-of-memory killer if the worker held this share of free memory.
KILLED_FOR_MEMORY_SHARE = 0.5
# A tiny case that takes this much on its way to the memory limit is at fault, and not the limit.
GREEDY_BYTES = 2**28
LOG_LINES = 12
_DOING = {
    Phase.IMPORT: "an import or setup",
    Phase.BUILD: "compiling or autotuning",
    Phase.TRUTH: "the truth",
}


def log_tail(output: str) -> str:
    """The last lines, or the lines around the start of Python's report of a fatal error."""
    lines = [
        line for line in output.splitlines() if line.strip() and not line.startswith("Extension modules")
    ]
    fatal = [index for index, line in enumerate(lines) if line.startswith("Fatal Python error")]
    if fatal:
        lines = lines[max(fatal[-1] - 4, 0) :]
        ours = (index for index, line in enumerate(lines) if "/kernfuzz/" in line)
        lines = lines[: min(next(ours, LOG_LINES), LOG_LINES)]
    return "\n".join(line[:300] for line in lines[-LOG_LINES:])


def hung(timeout: float, output: str) -> Verdict:
    message = f"the kernel did not return within {timeout:.3g} s"
    return failed(Failure(Kind.HANG, HANG, message, log=log_tail(output)), spoiled=True)


def stalled(phase: Phase, seconds: float, timeout: float) -> Verdict | None:
    """Of any phase but the kernel's own."""
    building = phase in (Phase.IMPORT, Phase.BUILD)
    limit = BUILD_SECONDS if building else max(TRUTH_TIMEOUTS * timeout, MIN_TRUTH_SECONDS)
    if seconds <= limit:
        return None
    return Verdict(
        Outcome.TOO_SLOW, f"{_DOING.get(phase, 'checking the result')} took over {limit:.4g} s", spoiled=True
    )


def outgrown(phase: Phase, tiny: bool, growth: float) -> Verdict:
    """`growth` is the least by which the call itself has grown the process."""
    if phase is Phase.KERNEL and tiny and growth >= GREEDY_BYTES:
        message = "it runs out of memory on a tiny case: the process passed the memory limit in the kernel"
        return failed(Failure(Kind.CRASH, EXHAUSTS_MEMORY, message), spoiled=True)
    # The truth and the judge need as much for any case of that size.
    ours = phase is Phase.TRUTH or (phase is Phase.CHECKING and not tiny)
    return Verdict(Outcome.OUT_OF_MEMORY, "the worker passed the memory limit", spoiled=True, too_large=ours)


def died(phase: Phase, code: int, memory: int, output: str) -> Verdict:
    """`code` is the exit code, or minus the signal."""
    if code == -signal.SIGKILL and memory > KILLED_FOR_MEMORY_SHARE * psutil.virtual_memory().available:
        return Verdict(Outcome.OUT_OF_MEMORY, "the system killed the worker", spoiled=True)
    names, log = {number.value: number.name for number in signal.Signals}, log_tail(output)
    how = f"died of {names.get(-code, f'signal {-code}')}" if code < 0 else f"exited with code {code}"
    if phase in (Phase.KERNEL, Phase.BUILD, Phase.CHECKING):
        when = "just after the kernel returned" if phase is Phase.CHECKING else "in the kernel"
        verdict = failed(Failure(Kind.CRASH, CRASH, f"the process {how} {when}", log=log))
    else:
        doing = f"in {_DOING[phase]}" if phase in _DOING else "between calls"
        verdict = Verdict(Outcome.BROKEN, f"the process {how} {doing}\n{log}".strip())
    verdict.spoiled, verdict.signal = True, max(-code, 0)
    return verdict
