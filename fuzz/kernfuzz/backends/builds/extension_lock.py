"""The lock on a torch extension's build folder, which a killed build leaves behind.

torch's lock is an empty file, and it waits for as long as that exists. Here it is removed only on proof that
its holder is gone. A worker marks its lock and holds an flock on it, which ends with the process. Any other
program keeps its lock open, and Linux grants a lease only on a file that nobody else has open.
"""

import contextlib
import fcntl
import os
import signal
import sys
import time
from pathlib import Path
from types import ModuleType

import psutil

from kernfuzz.backends.interpreters.imports import when_imported

MARK = b"kernfuzz holds an flock on this file while it builds\n"
POLL_SECONDS = 0.1
# torch closes its lock before it removes it. One that outlasts this was not caught between the two.
RELEASE_SECONDS = 0.5
# A lease knows only of this machine's processes, so it proves nothing on a network's file system.
LOCAL_FILE_SYSTEMS = frozenset({"btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"})


def _is_local(path: str) -> bool:
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return (
        next((kinds[top] for top in Path(path).resolve().parents if top in kinds), "") in LOCAL_FILE_SYSTEMS
    )


def _open_nowhere_else(descriptor: int, path: str) -> bool:
    if sys.platform != "linux" or not _is_local(path):
        return False
    # Whoever opens the file during the lease sends us a signal, and the usual one would end the process.
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except OSError:
        return False
    fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    time.sleep(RELEASE_SECONDS)
    return True


def remove_if_abandoned(path: str) -> None:
    # An error means that the lock is held, is gone, or is not ours to judge.
    with contextlib.suppress(OSError), open(path, "r+b", buffering=0) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # so no other waiter removes it meanwhile
        abandoned = lock.read() == MARK or _open_nowhere_else(lock.fileno(), path)
        if abandoned and os.path.samestat(os.fstat(lock.fileno()), os.stat(path)):
            os.remove(path)


class BuildLock:
    """Stands in for torch's `FileBaton`, on the same file."""

    def __init__(self, path: str) -> None:
        self._path, self._descriptor = path, -1

    def try_acquire(self) -> bool:
        """Waits its turn and never fails: after a failure, torch would load what may not have been built."""
        while self._descriptor < 0:
            try:
                self._descriptor = os.open(self._path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666)
            except FileExistsError:
                remove_if_abandoned(self._path)
                time.sleep(POLL_SECONDS)
        with contextlib.suppress(OSError):  # a file system without flock gets no mark
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            os.write(self._descriptor, MARK)
        return True

    def release(self) -> None:
        try:
            os.remove(self._path)  # first: marked and without its flock, it would count as abandoned
        finally:
            os.close(self._descriptor)
            self._descriptor = -1


def _hook(cpp_extension: ModuleType) -> None:
    vars(cpp_extension)["FileBaton"] = BuildLock


def install() -> None:
    when_imported("torch.utils.cpp_extension", _hook)
