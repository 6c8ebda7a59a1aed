"""Hooks change a library for good, so each scenario here has a process of its own."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import contextlib, json, os, sys
from kernfuzz.backends import interpreters
from kernfuzz.declare.options import Skip
from kernfuzz.phase import Phase, PhaseClock

clock, seen = PhaseClock(), {}

def phase():
    return clock.read()[0].name

@contextlib.contextmanager
def kernel_call(device="cpu"):
    with interpreters.Watch(device, False) as watch, clock.during(Phase.KERNEL):
        yield watch
"""


@pytest.fixture(scope="module")
def observe(tmp_path_factory):
    """Runs a script as a worker for `device` would, and gives what it put into `seen`."""

    def run(source, device="cpu", **variables):
        folder = tmp_path_factory.mktemp("scenario")
        ending = "\nopen('seen.json', 'w').write(json.dumps(seen))\n"
        script = f"{PRELUDE}\ninterpreters.prepare({device!r})\n{textwrap.dedent(source)}{ending}"
        (folder / "scenario.py").write_text(script)
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        environment |= {"JAX_PLATFORMS": "cpu", "TRITON_CACHE_DIR": str(folder / "triton")} | variables
        done = subprocess.run(
            [sys.executable, "scenario.py"], cwd=folder, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return json.loads((folder / "seen.json").read_text())

    return run
