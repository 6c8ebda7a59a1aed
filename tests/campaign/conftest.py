"""Runs in the background, for tests that interfere with them."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
import time
import uuid

import psutil
import pytest

# Only a broken product waits this long.
PATIENCE_SECONDS = 240
OP = """
import os, pathlib, signal, time, zlib

@kf.op(x=kf.Tensor(kf.Dim("n", 1, 512), kf.Dim("d", 1, 128)))
def double(x):
    return x * 2

def log(name, *words):
    with open(os.path.join(os.environ.get("LOGS", "."), name), "a") as file:
        print(*words, file=file)

@kf.target(double, backend="numpy", max_elements=2**14)
def good(x):
    log("good.log", x.shape, x.strides, zlib.crc32(x.tobytes()))
    return x * 2

@kf.target(double, backend="numpy", max_elements=2**14)
def bad(x):
    y = x * 2
    y[:, 64:] = 0
    return y
"""


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


class Background:
    """A command, and every process that descends from it, orphans too."""

    def __init__(self, command, folder, env=None):
        self._mark = uuid.uuid4().hex
        self._log = folder / f"{self._mark}.out"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", *map(str, command)],
                cwd=folder,
                stdout=log,
                stderr=log,
                env=os.environ | {"TEST_MARK": self._mark} | (env or {}),
            )
        self.summary = folder / "summary.json"

    @property
    def output(self):
        return self._log.read_text()

    def until(self, condition):
        """A text in the output, or a function."""

        def met():
            ended = self.process.poll() is not None
            value = condition in self.output if isinstance(condition, str) else condition()
            assert value or not ended, self.output
            return value

        return wait_until(met)

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_MARK") == self._mark:
                    found.append(process)
        return found

    def finish(self):
        """The exit code and the summary."""
        code = self.process.wait(PATIENCE_SECONDS)
        assert "Traceback" not in self.output
        return code, json.loads(self.summary.read_text())

    def kill(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()


@pytest.fixture
def until():
    return wait_until


@pytest.fixture
def background():
    started = []

    def start(command, folder, env=None):
        started.append(Background(command, folder, env))
        return started[-1]

    yield start
    for each in started:
        each.kill()


@pytest.fixture
def start(kernfuzz, background):
    """`kernfuzz run ARGUMENTS` in the background."""
    return lambda *arguments: background(
        ["kernfuzz", "run", "--seed", 1, "--json", "summary.json", *arguments], kernfuzz.path
    )


@pytest.fixture
def declare(kernfuzz):
    """Write kernels.py: the op `double`, the targets `good` and `bad`, and more."""
    return lambda source="": kernfuzz.write(OP + textwrap.dedent(source))


@pytest.fixture
def logged(kernfuzz):
    """The lines that a kernel has logged."""

    def read(name="good.log", *, clear=False):
        path = kernfuzz.path / name
        lines = path.read_text().splitlines() if path.exists() else []
        if clear:
            path.unlink()
        return lines

    return read
