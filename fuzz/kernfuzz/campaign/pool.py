"""Where a run's workers come from."""

import contextlib
import threading
from typing import Protocol

import psutil

from kernfuzz.errors import HarnessError
from kernfuzz.options import Options
from kernfuzz.workers.paired import PairedWorker
from kernfuzz.workers.worker import Interrupted, Worker

# What a worker and its launcher take before they import any framework.
LEAST_WORKER_BYTES = 2**27


class Pool(Protocol):
    def arrivals(self) -> list[Worker]:
        """The workers that have not been handed out yet."""

    def wait(self, deadline: float) -> list[Worker]:
        """The same, but at least one. Raises HarnessError if none comes in time, or Interrupted."""

    def admit(self, worker: Worker) -> None:
        """Before a worker's first turn. Raises WorkerLost if the run is better off without it."""

    def close(self) -> None: ...


class LocalPool:
    def __init__(self, options: Options, stopping: threading.Event) -> None:
        if options.workers > (most := psutil.virtual_memory().total // LEAST_WORKER_BYTES):
            raise HarnessError(f"--workers {options.workers} is too many: this machine's memory holds {most}")
        with contextlib.ExitStack() as stack:
            self._waiting: list[Worker] = [
                stack.enter_context(PairedWorker(options.worker_settings(index), stopping))
                for index in range(options.workers)
            ]
            self._stack = stack.pop_all()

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
        self._stack.close()
