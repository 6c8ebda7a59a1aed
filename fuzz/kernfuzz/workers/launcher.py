"""A process that forks workers, so that replacing one does not import the frameworks again.

It never imports the user's code or opens a device, and when its parent dies it takes the worker with it.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import resource
import signal
import sys
import time
import traceback
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

import numpy as np
import threadpoolctl

from kernfuzz.backends import interpreters, sharing
from kernfuzz.backends.simulated import illusion
from kernfuzz.phase import PhaseClock
from kernfuzz.workers.discover import entry_modules
from kernfuzz.workers.serve import serve
from kernfuzz.workers.settings import WorkerSettings
from kernfuzz.workers.verdicts import VerdictFile

_PR_SET_PDEATHSIG = 1
# A worker that has closed its pipe is about to die, and how it dies is the finding.
DYING_SECONDS = 2.0


def _become_worker(descriptor: int, settings: WorkerSettings, clock: PhaseClock) -> None:
    try:
        os.setpgid(0, 0)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # Forks inherit their generators' state, and a flaky kernel would behave the same in every one.
        np.random.seed()
        if "torch" in sys.modules:
            sys.modules["torch"].default_generator.seed()
        serve(Connection(descriptor), settings, clock, VerdictFile(int(sys.argv[3])))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _reap(pid: int, patience: float) -> int:
    """End a worker and whatever it started. Gives its exit code, or minus its signal."""
    deadline, ended, status = time.monotonic() + patience, 0, 0
    while not ended and time.monotonic() < deadline:
        ended, status = os.waitpid(pid, os.WNOHANG)
        time.sleep(0 if ended else 0.002)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    if not ended:
        os.kill(pid, signal.SIGKILL)
        status = os.waitpid(pid, 0)[1]
    return os.waitstatus_to_exitcode(status)


def _preload(modules: list[str], environment: dict[str, str]) -> None:
    os.environ.update(environment)
    for module in modules if sys.platform == "linux" else ():
        with contextlib.suppress(Exception):  # the worker will meet the same error, and report it
            importlib.import_module(module)
    if modules:
        entry_modules()  # so that each worker need not read every package's metadata


def main() -> None:
    connection, clock = Connection(int(sys.argv[1])), PhaseClock(int(sys.argv[2]))
    # A job scheduler signals every process of the job, and the main process decides how the run ends.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # Shrinking a crash would write a core file for every attempt.
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    # Only numpy's BLAS is loaded yet: the truth gets one thread, and the frameworks keep theirs.
    threadpoolctl.threadpool_limits(1, "blas")
    pid = None
    try:
        settings: WorkerSettings = connection.recv()
        interpreters.prepare(settings.device)
        illusion.prepare(settings.device)
        sharing.prepare(settings.device)
        while True:
            modules, environment = connection.recv()
            descriptor = recv_handle(connection)
            _preload(modules, environment)
            gc.freeze()  # or each worker's collections walk, and so copy, every object of the frameworks
            pid = os.fork()
            if pid == 0:
                connection.close()
                _become_worker(descriptor, settings, clock)
            os.close(descriptor)
            connection.send(pid)
            while isinstance(order := connection.recv(), tuple):
                _preload(*order)
            code, pid = _reap(pid, DYING_SECONDS if order else 0), None
            connection.send(code)
    except (EOFError, OSError):
        if pid:
            _reap(pid, 0)
    os._exit(0)


if __name__ == "__main__":
    main()
