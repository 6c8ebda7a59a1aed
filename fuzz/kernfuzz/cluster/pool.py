"""A run's workers on a Dask cluster, as they come and go."""

import collections
import logging
import math
import pickle
import threading
import time
import warnings

import dask
import distributed

from kernfuzz.cluster.bundle import pack
from kernfuzz.cluster.remote import RemoteWorker
from kernfuzz.data.events import Emit, Notice
from kernfuzz.errors import HarnessError
from kernfuzz.options import Options
from kernfuzz.workers.worker import Interrupted, Worker, WorkerLost

CONNECT_SECONDS = 10
# How old the list of Dask workers may be.
ROLL_SECONDS = 1.0
# A run without --time waits this long for a worker; one with it, until the time is up.
WAIT_SECONDS = 600
# A Dask worker that stays, but keeps dropping its workers, is left alone after this many.
MAX_LOSSES = 3
# Which of these reports a broken line depends on what the client was doing as it broke.
DASK_LOGS = ("distributed", "distributed.client", "tornado.application")


def _is_news(record: logging.LogRecord) -> bool:
    """A wait for a result that timed out leaves a task in Dask's client, which fails once nobody listens."""
    return not (record.exc_info and type(record.exc_info[1]).__name__ == "AllExit")


class ClusterPool:
    def __init__(self, options: Options, stopping: threading.Event, emit: Emit) -> None:
        self._options, self._stopping, self._emit = options, stopping, emit
        self._bundle = pickle.dumps(pack(options))
        # The run says in a line what Dask would say in pages.
        for name in DASK_LOGS:
            logging.getLogger(name).setLevel(logging.CRITICAL + 1)
        logging.getLogger("asyncio").addFilter(_is_news)
        warnings.filterwarnings("ignore", "Sending large graph")
        try:
            timeout = dask.utils.parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
            self._client = distributed.Client(
                options.scheduler,
                timeout=min(timeout, CONNECT_SECONDS),
                set_as_default=False,
                name="kernfuzz",
            )
        except Exception as error:
            raise HarnessError(f"cannot reach a Dask scheduler at {options.scheduler}: {error}") from error
        self._workers: dict[tuple[str, int], RemoteWorker] = {}
        self._losses: collections.Counter[tuple[str, int]] = collections.Counter()
        self._changing = threading.Lock()  # a worker that is being replaced is not a lost one
        self._unfit: set[str] = set()
        self._threads: dict[str, int] = {}
        self._called, self._cut_off, self._lock = -math.inf, False, threading.Lock()

    def _roll(self) -> dict[str, int]:
        """The Dask workers, and the threads of each."""
        with self._lock:
            if time.monotonic() > self._called + ROLL_SECONDS and not self._cut_off:
                try:
                    self._threads = self._client.nthreads() if self._client.status == "running" else {}
                except (
                    OSError,
                    RuntimeError,
                    AttributeError,
                ):  # the last, as the client lets the scheduler go
                    self._threads = {}
                self._called, self._cut_off = time.monotonic(), self._client.status != "running"
            return self._threads

    def _start(self, address: str, index: int, options: Options, bundle: bytes) -> RemoteWorker:
        worker = self._workers[address, index] = RemoteWorker(
            self._client,
            address,
            options.worker_settings(index),
            bundle,
            index,
            self._stopping,
            lambda address: address in self._roll(),
        )
        return worker

    def replaced(self, worker: Worker, options: Options) -> Worker:
        bundle = pickle.dumps(pack(options))
        with self._changing:
            address, index = next(place for place, each in self._workers.items() if each is worker)
            worker.close()
            return self._start(address, index, options, bundle)

    def arrivals(self) -> list[Worker]:
        with self._changing:
            return self._arrivals()

    def _arrivals(self) -> list[Worker]:
        for place, worker in list(self._workers.items()):
            if worker.lost:
                del self._workers[place]
                self._losses[place] += 1
                self._called = -math.inf
                if worker.address not in self._unfit:
                    self._emit(Notice(f"lost a worker at {worker.address}"))
        arrived: list[Worker] = []
        for address, threads in self._roll().items():
            # Each keeps one of the Dask worker's threads busy.
            for index in range(0 if address in self._unfit else min(self._options.workers, threads)):
                if (address, index) not in self._workers and self._losses[address, index] < MAX_LOSSES:
                    arrived.append(self._start(address, index, self._options, self._bundle))
        return arrived

    def wait(self, deadline: float) -> list[Worker]:
        deadline, told = deadline if deadline < math.inf else time.monotonic() + WAIT_SECONDS, False
        while not (arrived := self.arrivals()):
            if self._cut_off:
                raise HarnessError(f"lost the Dask scheduler at {self._options.scheduler}")
            if self._threads and self._threads.keys() <= self._unfit:
                raise HarnessError("no Dask worker that is left can load the targets")
            if time.monotonic() > deadline:
                raise HarnessError(f"the Dask scheduler at {self._options.scheduler} has no worker")
            if not told:
                self._emit(Notice(f"waiting for a worker to join {self._options.scheduler}"))
                told = True
            if self._stopping.wait(ROLL_SECONDS):
                raise Interrupted
        return arrived

    def admit(self, worker: Worker) -> None:
        """A machine that cannot load the targets must not make them inconclusive."""
        assert isinstance(worker, RemoteWorker)
        try:
            problems = worker.catalog().problems
        except HarnessError as error:
            problems = [str(error)]
        if problems:
            self._unfit.add(worker.address)
            worker.close()
            self._emit(Notice(f"going on without the Dask worker {worker.address}: {problems[0]}"))
            raise WorkerLost

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()
        self._client.close(CONNECT_SECONDS)
