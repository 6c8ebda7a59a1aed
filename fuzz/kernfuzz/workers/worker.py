"""A worker as the rest of the engine sees it: calls go in and verdicts come out, whatever the kernel does."""

import math
import select
import signal
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, Self, TypeVar

import attrs
import psutil

from kernfuzz.data.recipe import Call
from kernfuzz.data.verdict import Failure, Outcome, Verdict, failed
from kernfuzz.errors import HarnessError
from kernfuzz.phase import Phase
from kernfuzz.workers.discover import Catalog
from kernfuzz.workers.process import WorkerProcess
from kernfuzz.workers.serve import Batch, Done, Request
from kernfuzz.workers.settings import WorkerSettings

T = TypeVar("T")
POLL_SECONDS = 0.1
# Waking this process for every verdict slows the worker too, so they gather until a batch is nearly done.
NAP_CALLS, NAP_SHARE, NAP_SECONDS = 4, 0.6, 0.008
# The truth, in float64 on one thread, may take this many kernel timeouts, and at least the seconds below.
TRUTH_TIMEOUTS, MIN_TRUTH_SECONDS = 2, 10.0
# An import or a setup may build a C++ extension.
IMPORT_SECONDS = 1800.0
# A failure that depends on history is reproduced by running the log again, so the log has a bound.
MAX_LOG = 10_000
# From this length on a new process is near, and its imports begin.
PRELOAD_LOG = 6_000
# Recycling at this share of the way from a new worker's memory to the limit leaves the rest for a case.
# Many workers on one machine have less: each its share of the machine's memory.
RECYCLE_SHARE = 0.5
# SIGKILL is put down to the system's out-of-memory killer if the worker held this share of free memory.
KILLED_FOR_MEMORY_SHARE = 0.5
LOG_LINES = 12


class Interrupted(Exception):
    """The run was asked to stop."""


class WorkerLost(Interrupted):
    """The machine that held a worker is gone. The run goes on without it."""


class _Lost(Exception):
    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


def _readable(connection: Connection, seconds: float = 0) -> bool:
    """As `connection.poll`, which builds a selector in Python for every verdict."""
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(1000 * seconds))


def _tail(output: str) -> str:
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


def ended_from_outside(verdict: Verdict) -> bool:
    """Whether the process died of a signal that a person or a job scheduler sends, and a kernel seldom."""
    text = verdict.failure.message if verdict.failure else verdict.reason
    return verdict.spoiled and text.startswith(("the process died of SIGKILL", "the process died of SIGTERM"))


class Worker:
    def __init__(self, settings: WorkerSettings, stopping: threading.Event | None = None) -> None:
        self.settings = settings
        self.log: list[Call] = []  # the calls that the latest process has run
        self._stopping = stopping or threading.Event()
        self._process = WorkerProcess(settings)
        self._preload: list[str] = []
        self._preloaded = False
        self._environment: dict[str, str] = {}
        self._recycle_bytes = math.inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        self._process.close()

    def restart(self) -> None:
        """Have the next call run in a fresh process."""
        self._process.stop()

    def recycle_if_due(self) -> None:
        if len(self.log) >= MAX_LOG or (self._process.memory() or 0) > self._recycle_bytes:
            self.restart()
        elif len(self.log) >= PRELOAD_LOG and not self._preloaded:
            self._preloaded = True
            self._process.preload(self._preload, self._environment)

    def catalog(self) -> Catalog:
        catalog: Catalog = self._ask(Request(None))
        return catalog

    def request(self, function: Callable[..., T], *arguments: Any) -> T:
        """`function(runner, *arguments)`, run in the worker. Raises HarnessError if it fails or crashes."""
        value: T = self._ask(Request(function, arguments))
        return value

    def run(
        self,
        calls: Sequence[Call],
        *,
        detail: bool = False,
        seconds: float = math.inf,
        until_failure: bool = False,
        timeout: float | None = None,
        meanwhile: Callable[[], None] | None = None,
    ) -> list[Verdict]:
        """Verdicts for the first of `calls`: at least one, and none after a call that ends the process.

        `meanwhile` is called once the worker is busy with them.
        """
        connection = self._connection()
        self._process.clear_output()
        verdicts: list[Verdict] = []
        try:
            self._send(connection, Batch(list(calls), detail, seconds, until_failure, self._recycle_bytes))
            start = time.monotonic()
            if meanwhile:
                meanwhile()
            while isinstance(message := self._receive(connection, timeout or self.settings.timeout), Verdict):
                verdicts.append(message)
                left = len(calls) - len(verdicts)
                if min(left, len(verdicts)) >= NAP_CALLS and not _readable(connection):
                    time.sleep(
                        min(NAP_SHARE * left * (time.monotonic() - start) / len(verdicts), NAP_SECONDS)
                    )
            self._finish(message)
        except _Lost as lost:
            # A death between two calls is the doing of the one before.
            verdicts[len(calls) - 1 :] = []
            verdicts.append(lost.verdict)
        self.log += calls[: len(verdicts)]
        failure = verdicts[-1].failure
        if failure and not failure.log and (printed := _tail(self._process.output())) and len(calls) == 1:
            verdicts[-1] = attrs.evolve(verdicts[-1], failure=attrs.evolve(failure, log=printed))
        if verdicts[-1].spoiled:
            self.restart()
        return verdicts

    def _ask(self, request: Request) -> Any:
        connection = self._connection()
        try:
            self._send(connection, request)
            return self._finish(self._receive(connection, self.settings.timeout))
        except _Lost as lost:
            verdict = lost.verdict
            raise HarnessError(
                verdict.failure.message if verdict.failure else verdict.reason or verdict.outcome
            ) from None

    def _connection(self) -> Connection:
        if self._process.connection is not None and self._process.memory() is not None:
            return self._process.connection
        self._process.stop()
        self.log = []
        connection = self._process.start(self._preload, self._environment)
        try:
            self._environment |= self._finish(self._receive(connection, self.settings.timeout))
        except _Lost as lost:
            names = ", ".join(spec for spec in self.settings.specs if isinstance(spec, str))
            raise HarnessError(
                f"cannot import {names}: {lost.verdict.reason or lost.verdict.outcome}"
            ) from None
        floor = self._process.memory() or 0
        share = max(psutil.virtual_memory().total / self.settings.neighbours, 2 * floor)
        self._recycle_bytes = floor + RECYCLE_SHARE * (min(self.settings.memory_limit, share) - floor)
        return connection

    def _finish(self, done: Done) -> Any:
        self._preload += [module for module in done.modules if module not in self._preload]
        if done.error is not None:
            raise HarnessError(done.error)
        return done.value

    def _send(self, connection: Connection, message: Batch | Request) -> None:
        self._process.clock.set(Phase.HARNESS)
        try:
            connection.send(message)
        except OSError:
            raise _Lost(self._died(0)) from None

    def _receive(self, connection: Connection, timeout: float) -> Any:
        memory = 0
        while True:
            if self._stopping.is_set():
                self._process.stop()
                raise Interrupted
            try:
                if _readable(connection, POLL_SECONDS):
                    return connection.recv()
            except (EOFError, OSError):
                raise _Lost(self._died(memory)) from None
            if (resident := self._process.memory()) is None:
                if _readable(connection):
                    continue
                raise _Lost(self._died(memory))
            memory = resident
            self._process.trim_output()
            if verdict := self._overdue(timeout, memory):
                self._process.stop()
                raise _Lost(verdict)

    def _overdue(self, timeout: float, memory: int) -> Verdict | None:
        phase, seconds = self._process.clock.read()
        if memory > self.settings.memory_limit:
            return Verdict(Outcome.OUT_OF_MEMORY, "the worker passed the memory limit")
        if phase is Phase.KERNEL:
            message = f"the kernel did not return within {timeout:.3g} s"
            return (
                failed(Failure("hang", "hang", message, log=_tail(self._process.output())), spoiled=True)
                if seconds > timeout
                else None
            )
        limit = (
            IMPORT_SECONDS
            if phase is Phase.IMPORT
            else max(TRUTH_TIMEOUTS * self.settings.timeout, MIN_TRUTH_SECONDS)
        )
        doing = {Phase.IMPORT: "an import or setup", Phase.TRUTH: "the truth"}.get(
            phase, "checking the result"
        )
        return Verdict(Outcome.TOO_SLOW, f"{doing} took over {limit:.3g} s") if seconds > limit else None

    def _died(self, memory: int) -> Verdict:
        phase, _ = self._process.clock.read()
        code = self._process.stop(dying=True)
        # A job scheduler signals every process of the job, in any order.
        if code == -signal.SIGTERM and self._stopping.wait(POLL_SECONDS):
            raise Interrupted
        if code == -signal.SIGKILL and memory > KILLED_FOR_MEMORY_SHARE * psutil.virtual_memory().available:
            return Verdict(Outcome.OUT_OF_MEMORY, "the system killed the worker")
        names = {number.value: number.name for number in signal.Signals}
        how = f"died of {names.get(-code, f'signal {-code}')}" if code < 0 else f"exited with code {code}"
        log = _tail(self._process.output())
        if phase in (Phase.KERNEL, Phase.CHECKING):
            when = "in the kernel" if phase is Phase.KERNEL else "just after the kernel returned"
            return failed(Failure("crash", "crash", f"the process {how} {when}", log=log), spoiled=True)
        doing = {Phase.IMPORT: "during an import or setup", Phase.TRUTH: "in the truth"}.get(
            phase, "between calls"
        )
        return Verdict(Outcome.BROKEN, f"the process {how} {doing}\n{log}".strip(), spoiled=True)
