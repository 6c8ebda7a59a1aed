"""Where a run's workers come from, and keeping each of them at work."""

import concurrent.futures
import contextlib
import importlib.util
import sys
import threading
from collections.abc import Callable
from typing import Protocol

import psutil

from kernfuzz.data.events import Emit
from kernfuzz.errors import HarnessError
from kernfuzz.options import Options
from kernfuzz.workers.routing import RoutingWorker
from kernfuzz.workers.worker import Interrupted, Worker

# What a worker and its launcher take before they import any framework.
LEAST_WORKER_BYTES = 2**27
TICK_SECONDS = 0.5
# Threads are made only as workers arrive.
MAX_WORKERS = 4096
# While one thread draws cases, another waits this long for each verdict. Python's default is 5 ms.
SWITCH_SECONDS = 1e-4


class Pool(Protocol):
    def arrivals(self) -> list[Worker]:
        """The workers that have not been handed out yet."""

    def wait(self, deadline: float) -> list[Worker]:
        """The same, but at least one. Raises HarnessError if none comes in time, or Interrupted."""

    def admit(self, worker: Worker) -> None:
        """Before a worker's first turn. Raises WorkerLost if the run is better off without it."""

    def close(self) -> None: ...


class OwnPool(Pool, Protocol):
    """One that starts its workers itself."""

    def replaced(self, worker: Worker, options: Options) -> Worker:
        """End the worker, and give one in its place for other TARGETS. They share no process."""


class Work(Protocol):
    deadline: float

    @property
    def over(self) -> bool: ...

    def serve(self, worker: Worker) -> None: ...


class LentPool:
    """Workers that someone else started, and will end."""

    def __init__(self, workers: list[Worker]) -> None:
        self._waiting = workers

    def arrivals(self) -> list[Worker]:
        workers, self._waiting = self._waiting, []
        return workers

    def wait(self, deadline: float) -> list[Worker]:
        if not self._waiting:
            raise Interrupted
        return self.arrivals()

    def admit(self, worker: Worker) -> None:
        pass

    def close(self) -> None:
        pass


class LocalPool(LentPool):
    def __init__(self, options: Options, stopping: threading.Event) -> None:
        if options.workers > (most := psutil.virtual_memory().total // LEAST_WORKER_BYTES):
            raise HarnessError(f"--workers {options.workers} is too many: this machine's memory holds {most}")
        self._stopping = stopping
        with contextlib.ExitStack() as stack:
            self._workers: list[Worker] = [
                stack.enter_context(RoutingWorker(options.worker_settings(index), stopping))
                for index in range(options.workers)
            ]
            stack.pop_all()
        super().__init__(list(self._workers))

    def replaced(self, worker: Worker, options: Options) -> Worker:
        worker.close()
        index = self._workers.index(worker)
        self._workers[index] = RoutingWorker(options.worker_settings(index), self._stopping)
        return self._workers[index]

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for worker in self._workers:
                stack.callback(worker.close)


def open_pool(options: Options, stopping: threading.Event, emit: Emit) -> OwnPool:
    if options.scheduler is None:
        return LocalPool(options, stopping)
    if importlib.util.find_spec("distributed") is None:
        raise HarnessError("--scheduler needs dask.distributed: pip install 'kernfuzz[dask]'")
    from kernfuzz.cluster.pool import ClusterPool

    return ClusterPool(options, stopping, emit)


def serve_all(
    work: Work, pool: Pool, workers: list[Worker], stopping: threading.Event, tick: Callable[[], None]
) -> None:
    """Each worker is served by a thread, and this one takes in those that arrive."""

    def serve(worker: Worker) -> None:
        with contextlib.suppress(Interrupted):
            pool.admit(worker)
            work.serve(worker)

    serving: set[concurrent.futures.Future[None]] = set()
    with contextlib.ExitStack() as stack:
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(SWITCH_SECONDS)
        threads = stack.enter_context(concurrent.futures.ThreadPoolExecutor(MAX_WORKERS))
        try:
            while True:
                serving |= {threads.submit(serve, worker) for worker in workers}
                ended, serving = concurrent.futures.wait(serving, TICK_SECONDS)
                for future in ended:
                    future.result()
                tick()
                if not work.over:
                    workers = pool.arrivals() if serving else pool.wait(work.deadline)
                elif serving:
                    workers = []
                else:
                    return
        except BaseException:
            stopping.set()
            raise
