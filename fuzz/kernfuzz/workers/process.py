"""The main process's hold on one worker process: start it, listen to it, end it."""

import contextlib
import fcntl
import os
import socket
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import IO

import psutil

from kernfuzz.backends import JOURNAL_VARIABLE, SIMULATED
from kernfuzz.backends.poison import WORKER_ENVIRONMENT
from kernfuzz.errors import HarnessError
from kernfuzz.phase import SIZE, Phase, PhaseClock
from kernfuzz.workers.settings import WorkerSettings
from kernfuzz.workers.verdicts import VerdictFile

OUTPUT_TAIL_BYTES, MAX_OUTPUT_BYTES = 16 * 2**10, 2**24
# The launcher ends as soon as it reads that its pipe has closed, unless it is in the middle of an import.
LAUNCHER_EXIT_SECONDS = 5
# Under -O, the asserts of the user's checks would be gone, and every check would pass. A run that is started
# under `kernfuzz simulate` has its own device, and its own findings.
_UNSET = {"PYTHONOPTIMIZE": "", JOURNAL_VARIABLE: ""}
# Waking an OpenMP thread costs more than a small kernel, and one that never sleeps takes a core from other
# work. So an idle one spins for about a millisecond, in GNU's runtime and in LLVM's or Intel's.
_BRIEF_SPIN = {"GOMP_SPINCOUNT": "30000", "KMP_BLOCKTIME": "1"}


def _pipe() -> tuple[Connection, socket.socket]:
    ours, theirs = socket.socketpair()
    return Connection(ours.detach()), theirs


def _scratch_file() -> IO[bytes]:
    """In memory where that is possible: on a full disk, a kernel that prints would raise."""
    if hasattr(os, "memfd_create"):  # not on macOS, nor in conda's Python
        file: IO[bytes] = open(os.memfd_create("kernfuzz"), "a+b", buffering=0)  # noqa: SIM115
    else:
        file = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
    fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)  # neither is opened with it, whatever the mode says
    return file


class WorkerProcess:
    def __init__(self, settings: WorkerSettings) -> None:
        self._files = contextlib.ExitStack()
        self._output = self._files.enter_context(_scratch_file())
        shared = self._files.enter_context(_scratch_file())
        shared.write(bytes(SIZE))
        self.clock = PhaseClock(shared.fileno())
        verdicts = self._files.enter_context(_scratch_file())
        self.verdicts = VerdictFile(verdicts.fileno())
        self._to_launcher, theirs = _pipe()
        descriptors = (theirs.fileno(), shared.fileno(), verdicts.fileno())
        environment = WORKER_ENVIRONMENT | {
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "PYTHONUNBUFFERED": "1",
        }
        if "OMP_WAIT_POLICY" not in os.environ:
            environment |= _BRIEF_SPIN
        if settings.device in ("cpu", SIMULATED):
            environment["JAX_PLATFORMS"] = "cpu"
        with theirs:
            self._launcher = subprocess.Popen(
                [sys.executable, "-P", "-m", "kernfuzz.workers.launcher", *map(str, descriptors)],
                env=environment | dict(os.environ) | settings.environment | _UNSET,
                cwd=settings.directory,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for the main process to handle
            )
        self._to_launcher.send(settings)
        self.connection: Connection | None = None
        self._process: psutil.Process | None = None

    def start(self, modules: list[str], environment: dict[str, str]) -> Connection:
        self.clear_output()
        self.clock.set(Phase.IMPORT)
        connection, theirs = _pipe()
        try:
            with theirs:
                self._to_launcher.send((modules, environment))
                send_handle(self._to_launcher, theirs.fileno(), self._launcher.pid)
            self._process = psutil.Process(self._to_launcher.recv())
        except (EOFError, OSError, psutil.Error) as error:
            raise HarnessError(f"cannot start a worker: {self.output() or error!r}") from error
        self.connection = connection
        return connection

    def preload(self, modules: list[str], environment: dict[str, str]) -> None:
        """Have the launcher import what the next worker needs, while this one runs."""
        if self.connection is not None:
            with contextlib.suppress(OSError):  # stopping the worker will report it
                self._to_launcher.send((modules, environment))

    def memory(self) -> int | None:
        """Resident bytes, or None if the worker has died."""
        with contextlib.suppress(psutil.Error):
            if self._process is not None:
                return int(self._process.memory_info().rss) or None  # a zombie has none
        return None

    def stop(self, *, dying: bool = False) -> int:
        """End the worker, or with `dying` let it end. Gives its exit code, or minus its signal."""
        connection, self.connection, self._process = self.connection, None, None
        if connection is None:
            return 0
        with connection:
            try:
                self._to_launcher.send(dying)
                return int(self._to_launcher.recv())
            except (EOFError, OSError) as error:
                raise HarnessError("the process that starts workers was killed") from error

    def output(self) -> str:
        """The end of what the worker has printed."""
        size = os.fstat(self._output.fileno()).st_size
        tail = os.pread(self._output.fileno(), OUTPUT_TAIL_BYTES, max(size - OUTPUT_TAIL_BYTES, 0))
        return tail.decode(errors="replace").strip()

    def trim_output(self) -> None:
        if os.fstat(self._output.fileno()).st_size > MAX_OUTPUT_BYTES:
            tail = self.output()
            self.clear_output()
            self._output.write(f"{tail}\n".encode())

    def clear_output(self) -> None:
        self._output.truncate(0)
        self._output.seek(0)

    def close(self) -> None:
        self._to_launcher.close()
        if self.connection is not None:
            self.connection.close()
        try:
            self._launcher.wait(LAUNCHER_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._launcher.kill()
            self._launcher.wait()
        self._files.close()
