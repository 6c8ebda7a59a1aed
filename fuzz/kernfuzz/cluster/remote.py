"""A worker on another machine, which the engine cannot tell from its own."""

import contextlib
import importlib.metadata
import pickle
import threading
import uuid
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import distributed

from kernfuzz.cluster import host
from kernfuzz.data.recipe import Call
from kernfuzz.data.verdict import Verdict
from kernfuzz.errors import HarnessError
from kernfuzz.workers.discover import Catalog
from kernfuzz.workers.settings import WorkerSettings
from kernfuzz.workers.worker import (
    POLL_SECONDS,
    STOP_GRACE_SECONDS,
    Interrupted,
    Meanwhile,
    Worker,
    WorkerLost,
)

T = TypeVar("T")
# Dask's ways to say that a task's worker, or the scheduler, is gone. A closed client raises RuntimeError.
_LOSSES = (distributed.KilledWorker, distributed.CancelledError, OSError, RuntimeError)
# How long a run that is stopped waits to hear which call a worker was in.
STOP_SECONDS = STOP_GRACE_SECONDS + 3


class RemoteWorker(Worker):
    """It overrides every public method, and has no process of its own."""

    def __init__(
        self,
        client: Any,
        address: str,
        settings: WorkerSettings,
        bundle: bytes,
        index: int,
        stopping: threading.Event,
        is_there: Callable[[str], bool],
    ) -> None:
        self.settings, self.address, self.log, self.lost = settings, address, [], False
        self._client, self._stopping, self._is_there = client, stopping, is_there
        self._name, self._begun = uuid.uuid4().hex, False
        self._first: set[str] = set()
        self._simulating, self._other_log = False, list[Call]()  # the worker's process that was not used last
        self._lease = self._submit(host.begin, importlib.metadata.version("kernfuzz"), bundle, index)

    def close(self) -> None:
        self.lost = True
        self._lease.release()

    def restart(self) -> None:
        self._first.add("restart")

    def recycle_if_due(self) -> None:
        self._first.add("recycle_if_due")

    def catalog(self) -> Catalog:
        catalog: Catalog = self._forward("catalog", (), {})
        return catalog

    def request(self, function: Callable[..., T], *arguments: Any) -> T:
        value: T = self._forward("request", (function, *arguments), {})
        return value

    def run(
        self, calls: Sequence[Call], *, meanwhile: Meanwhile | None = None, **keywords: Any
    ) -> list[Verdict]:
        if meanwhile:
            meanwhile.begun()
        verdicts: list[Verdict] = self._forward("run", (list(calls),), keywords)
        return verdicts

    def _submit(self, function: Callable[..., Any], *arguments: Any) -> Any:
        key = f"kernfuzz-{uuid.uuid4().hex}"
        return self._client.submit(function, self._name, *arguments, key=key, workers=[self.address])

    def _wait(self, future: Any) -> BaseException | None:
        """Dask would keep a task waiting for ever for a worker that is gone."""
        while not self._stopping.is_set():
            with contextlib.suppress(TimeoutError):
                error: BaseException | None = future.exception(POLL_SECONDS)
                return error
            if not self._is_there(self.address):
                raise ConnectionError
        raise Interrupted

    def _exchange(self, order: host.Order) -> host.Answer | None:
        if not self._begun and (error := self._wait(self._lease)) is not None:
            if isinstance(error, distributed.KilledWorker | distributed.CancelledError):
                raise error
            raise HarnessError(f"the Dask worker {self.address} cannot run kernfuzz: {error}")
        self._begun, future = True, self._submit(host.obey, pickle.dumps(order))
        try:
            while self._wait(future) is None:
                with contextlib.suppress(TimeoutError):  # it may die with the answer in its hands
                    answer: host.Answer | None = pickle.loads(future.result(10 * POLL_SECONDS))
                    return answer
        except Interrupted:
            raise self._cut_off_remotely(future) from None
        raise future.exception()

    def _cut_off_remotely(self, future: Any) -> Interrupted:
        with contextlib.suppress(TimeoutError, *_LOSSES):
            self._client.run(host.stop, self._name, workers=[self.address], callback_timeout=STOP_SECONDS)
            answer: host.Answer | None = pickle.loads(future.result(STOP_SECONDS))
            if answer is not None and answer.stopped is not None:
                return answer.stopped
        return Interrupted()

    def _forward(self, method: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        order, self._first = host.Order(method, arguments, keywords, tuple(self._first)), set()
        try:
            answer = self._exchange(order)
        except _LOSSES:
            answer = None
        if answer is None or answer.stopped is not None:
            self.close()
            raise WorkerLost
        if answer.simulating != self._simulating:
            self.log, self._other_log, self._simulating = self._other_log, self.log, answer.simulating
        if method == "run" and answer.error is None:
            self.log += arguments[0][: len(answer.value)]
        if len(self.log) > answer.logged:  # the process was replaced
            self.log = self.log[len(self.log) - answer.logged :]
        if answer.error is not None:
            raise HarnessError(answer.error)
        return answer.value
