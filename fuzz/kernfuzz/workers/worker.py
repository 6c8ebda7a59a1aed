"""A worker as the rest of the engine sees it: calls go in and verdicts come out, whatever the kernel does."""

import math
import signal
import threading
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, Self, TypeVar

import attrs
import psutil

from kernfuzz.data.recipe import Call
from kernfuzz.data.verdict import HANG, Verdict
from kernfuzz.errors import HarnessError
from kernfuzz.phase import Phase
from kernfuzz.workers import losses
from kernfuzz.workers.discover import Catalog
from kernfuzz.workers.process import WorkerProcess
from kernfuzz.workers.serve import Batch, Done, Request
from kernfuzz.workers.settings import WorkerSettings

T = TypeVar("T")
POLL_SECONDS = 0.1
# While verdicts keep coming, an eager reader fetches them this often.
EAGER_SECONDS = 0.003
# A failure that depends on history is reproduced by running the log again, so the log has a bound.
MAX_LOG = 10_000
# From this length on a new process is near, and its imports begin.
PRELOAD_LOG = 6_000
# Recycling at this share of the way from a new worker's memory to the limit leaves the rest for a case.
# Many workers on one machine have less: each its share of the machine's memory.
RECYCLE_SHARE = 0.5
# A target's first call may compile or tune where kernfuzz cannot see it, and gets this many timeouts.
FIRST_CALL_TIMEOUTS = 10
# When the run is stopped, the call in flight may go on until it is this old, to show that it returns.
STOP_GRACE_SECONDS = 2.0


class Interrupted(Exception):
    """The run was asked to stop."""

    def __init__(self, verdicts: Sequence[Verdict] = (), waited: float | None = None) -> None:
        super().__init__(verdicts, waited)
        self.verdicts = list(verdicts)  # on the first calls of the batch in hand
        self.waited = waited  # for how long the kernel had been running in the next, if that never returned


class WorkerLost(Interrupted):
    """The machine that held a worker is gone. The run goes on without it."""


class _Lost(Exception):
    def __init__(self, verdict: Verdict, *, died: bool = True) -> None:
        """If it has not `died`, it was ended, in the call after the last verdict that was taken."""
        self.verdict, self.died = verdict, died


@attrs.frozen
class Meanwhile:
    """The main process's work while a worker runs a batch, which the worker would otherwise wait for."""

    begun: Callable[[], None]
    # Given the verdicts so far that are final. The newest is not: a crash just after it is that call's.
    arrived: Callable[[Sequence[Verdict]], None]
    eager: bool = False


class Worker:
    lost = False  # its machine is gone

    def __init__(self, settings: WorkerSettings, stopping: threading.Event | None = None) -> None:
        self.settings = settings
        self.log: list[Call] = []  # the calls that the latest process has run
        self._stopping = stopping or threading.Event()
        self._process = WorkerProcess(settings)
        self._preload: list[str] = []
        self._preloaded = False
        self._environment: dict[str, str] = {}
        self._recycle_bytes = math.inf
        self._first_seconds: dict[str, float] = {}  # what each target's first call took
        self._warm: set[str] = set()  # the targets that the latest process has called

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
        meanwhile: Meanwhile | None = None,
    ) -> list[Verdict]:
        """Verdicts for the first of `calls`: at least one, and none after a call that ends the process."""
        connection = self._connection()
        self._process.clear_output()
        self._process.verdicts.clear()
        verdicts: list[Verdict] = []

        def gather() -> bool:
            new = self._process.verdicts.take()
            for call, verdict in zip(calls[len(verdicts) :], new, strict=False):
                if verdict.seconds:
                    self._first_seconds.setdefault(call.target, verdict.seconds)
                    self._warm.add(call.target)
            verdicts.extend(new)
            return bool(new)

        def progressed() -> bool:
            if (more := gather()) and meanwhile:
                meanwhile.arrived(verdicts[:-1])
            return more

        def present_timeout() -> float:
            target = calls[min(len(verdicts), len(calls) - 1)].target
            return self._timeout_of(target, timeout or self.settings.timeout)

        try:
            self._send(connection, Batch(list(calls), detail, seconds, until_failure, self._recycle_bytes))
            if meanwhile:
                meanwhile.begun()
            soon = EAGER_SECONDS if meanwhile and meanwhile.eager else POLL_SECONDS
            self._finish(self._receive(connection, present_timeout, progressed, soon))
            gather()
        except _Lost as lost:
            if lost.died:
                gather()
            # A death between two calls is the doing of the one before.
            verdicts[len(calls) - 1 :] = []
            if lost.verdict.shows(HANG):  # the allowance for a first call is spent
                self._first_seconds.setdefault(calls[len(verdicts)].target, 0.0)
            verdicts.append(lost.verdict)
        except Interrupted:
            gather()
            raise self._cut_off(verdicts) from None
        self.log += calls[: len(verdicts)]
        failure = verdicts[-1].failure
        if (
            failure
            and not failure.log
            and (printed := losses.log_tail(self._process.output()))
            and len(calls) == 1
        ):
            verdicts[-1] = attrs.evolve(verdicts[-1], failure=attrs.evolve(failure, log=printed))
        if verdicts[-1].spoiled:
            self.restart()
        return verdicts

    def _timeout_of(self, target: str, timeout: float) -> float:
        if target in self._warm:
            return timeout
        if target in self._first_seconds:  # a new process may have to do the same work again
            return timeout + 2 * self._first_seconds[target]
        return max(timeout, FIRST_CALL_TIMEOUTS * self.settings.timeout)

    def _cut_off(self, verdicts: list[Verdict]) -> Interrupted:
        """End the process, with the verdicts that it has left, and the age of a call that does not return."""
        connection, later = self._process.connection, list[Verdict]()
        phase, age = self._process.clock.read()
        while connection and phase is Phase.KERNEL and age < STOP_GRACE_SECONDS and not later:
            if connection.poll(POLL_SECONDS):  # the batch or the process has ended
                break
            later = self._process.verdicts.take()
            phase, age = self._process.clock.read()
        self._process.stop()
        later += self._process.verdicts.take()
        # Time in a compiler is not the kernel's.
        waited = None if later else {Phase.KERNEL: age, Phase.BUILD: 0.0}.get(phase)
        return Interrupted([*verdicts, *later], waited)

    def _ask(self, request: Request) -> Any:
        connection = self._connection()
        try:
            self._send(connection, request)
            return self._finish(self._receive(connection))
        except _Lost as lost:
            verdict = lost.verdict
            if verdict.signal and self.log:  # an earlier kernel may have damaged the heap
                return self._ask(request)
            raise HarnessError(
                verdict.failure.message if verdict.failure else verdict.reason or verdict.outcome
            ) from None
        except Interrupted:
            self._process.stop()
            raise

    def _connection(self) -> Connection:
        if self._stopping.is_set():
            raise Interrupted
        if self._process.connection is not None and self._process.memory() is not None:
            return self._process.connection
        self._process.stop()
        self.log, self._warm = [], set()
        connection = self._process.start(self._preload, self._environment)
        try:
            self._environment |= self._finish(self._receive(connection))
        except _Lost as lost:
            names = ", ".join(spec for spec in self.settings.specs if isinstance(spec, str))
            raise HarnessError(
                f"cannot import {names}: {lost.verdict.reason or lost.verdict.outcome}"
            ) from None
        except Interrupted:
            self._process.stop()
            raise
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

    def _receive(
        self,
        connection: Connection,
        timeout: Callable[[], float] | None = None,
        progressed: Callable[[], bool] = bool,
        soon: float = POLL_SECONDS,
    ) -> Any:
        """A process that has `progressed` since the last look is not examined, and the next is `soon`."""
        memory, wait = 0, soon
        while True:
            if self._stopping.is_set():
                raise Interrupted
            try:
                if connection.poll(wait):
                    return connection.recv()
            except (EOFError, OSError):
                raise _Lost(self._died(memory)) from None
            if progressed():
                wait = soon
                continue
            wait = min(2 * wait, POLL_SECONDS)
            if (resident := self._process.memory()) is None:
                if connection.poll():
                    continue
                raise _Lost(self._died(memory))
            memory = resident
            self._process.trim_output()
            if verdict := self._overdue(timeout() if timeout else self.settings.timeout, memory):
                self._process.stop()
                raise _Lost(verdict, died=False)

    def _overdue(self, timeout: float, memory: int) -> Verdict | None:
        phase, seconds = self._process.clock.read()
        if memory > self.settings.memory_limit:
            # Before this call the process was below the size at which it is recycled.
            return losses.outgrown(phase, self._process.clock.tiny, memory - self._recycle_bytes)
        if phase is not Phase.KERNEL:
            return losses.stalled(phase, seconds, self.settings.timeout)
        return losses.hung(timeout, self._process.output()) if seconds > timeout else None

    def _died(self, memory: int) -> Verdict:
        phase, _ = self._process.clock.read()
        code = self._process.stop(dying=True)
        # A job scheduler signals every process of the job, in any order.
        if code == -signal.SIGTERM and self._stopping.wait(POLL_SECONDS):
            raise Interrupted
        return losses.died(phase, code, memory, self._process.output())
