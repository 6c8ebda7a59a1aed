"""A build's lock is taken over once its holder is dead, and never before."""

import contextlib
import os
import subprocess
import sys
import types

import pytest

from kernfuzz.backends.builds import extension_lock
from kernfuzz.backends.builds.extension_lock import BuildLock, remove_if_abandoned

HOLDERS = {
    "worker": "from kernfuzz.backends.builds.extension_lock import BuildLock; BuildLock(path).try_acquire()",
    "plain torch": "os.open(path, os.O_CREAT | os.O_EXCL)",
}


@contextlib.contextmanager
def held_and_killed(holder, path):
    code = f"import os, sys; path = sys.argv[1]; {HOLDERS[holder]}; print('held', flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, path], **pipes) as process:
        try:
            assert process.stdout.readline() == b"held\n"
            yield
        finally:
            process.kill()


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "lock")


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_lock_stays_while_its_holder_lives_and_goes_once_it_is_killed(holder, path):
    if holder == "plain torch" and not extension_lock._is_local(path):
        pytest.skip("needs a local file system")
    with held_and_killed(holder, path):
        remove_if_abandoned(path)
        assert os.path.exists(path)
    remove_if_abandoned(path)
    assert not os.path.exists(path)


@pytest.mark.parametrize(("holder", "stays"), [("worker", False), ("plain torch", True)])
def test_on_a_network_only_a_workers_lock_can_be_proved_abandoned(holder, stays, path, monkeypatch):
    mounts = [
        types.SimpleNamespace(mountpoint=top, fstype=kind)
        for top, kind in [("/", "ext4"), (os.path.dirname(path), "nfs4")]
    ]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    with held_and_killed(holder, path):
        pass
    remove_if_abandoned(path)
    assert os.path.exists(path) == stays


def test_a_second_build_waits_for_the_first_and_then_has_its_own_turn(path, monkeypatch):
    first, second, naps = BuildLock(path), BuildLock(path), []

    def nap(seconds):
        naps.append(seconds)
        if len(naps) == 3:
            first.release()

    monkeypatch.setattr(extension_lock, "time", types.SimpleNamespace(sleep=nap))
    assert first.try_acquire() and second.try_acquire()
    assert len(naps) == 3
    second.release()
    assert not os.path.exists(path)
