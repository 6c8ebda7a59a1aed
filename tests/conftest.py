"""Most tests drive the real command in a scratch project."""

import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import attrs
import pytest

PRELUDE = "import numpy as np\nimport kernfuzz as kf\n"

# Test processes share the cores, so a thread that spins for work would take another's time.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@attrs.frozen
class Result:
    code: int
    output: str
    json: dict

    def target(self, name):
        return next(target for target in self.json["targets"] if target["name"] == name)

    def finding(self, name):
        """The target's only finding."""
        findings = self.target(name)["findings"]
        assert len(findings) == 1, self.output
        return findings[0]


@functools.cache
def forker(*settings):
    """One for each value of the variables that Python reads as it starts. It ends when this process does."""
    command = [sys.executable, Path(__file__).with_name("forking.py")]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def forked(arguments, folder, timeout):
    server = forker(
        *sorted(item for item in os.environ.items() if item[0].startswith(("PYTHON", "LC_", "LANG")))
    )
    with tempfile.NamedTemporaryFile("r") as output:
        request = {"arguments": arguments, "cwd": str(folder), "env": {**os.environ}, "timeout": timeout}
        print(json.dumps(request | {"output": output.name}), file=server.stdin, flush=True)
        if (code := json.loads(server.stdout.readline())) is None:
            raise subprocess.TimeoutExpired(arguments, timeout, output.read())
        return code, output.read()


class Project:
    """Calling it runs `kernfuzz ARGUMENTS` in its folder. `run` and `replay` also give their JSON summary.

    With `env=`, the command starts in a new interpreter, with a hash seed of its own.
    """

    def __init__(self, path):
        self.path = path

    def write(self, source, name="kernels.py"):
        """A target file; numpy and kernfuzz are imported for it."""
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(PRELUDE + textwrap.dedent(source))
        # Cached bytecode is trusted for a file of the same size that was written within the same second.
        shutil.rmtree((self.path / name).parent / "__pycache__", ignore_errors=True)
        return name

    def files(self, folder):
        """Every file under a folder, with its bytes."""
        return {path: path.read_bytes() for path in (self.path / folder).rglob("*") if path.is_file()}

    def __call__(self, *arguments, timeout=600, env=None):
        arguments = [str(argument) for argument in arguments]
        summary = self.path / "summary.json"
        summary.unlink(missing_ok=True)
        if arguments[0] in ("run", "check") and "--seed" not in arguments:
            arguments += ["--seed", "1"]
        if arguments[0] in ("run", "replay", "check") and "--json" not in arguments:
            arguments += ["--json", summary.name]
        if env is None:
            code, output = forked(arguments, self.path, timeout)
        else:
            command = [sys.executable, "-m", "kernfuzz", *arguments]
            done = subprocess.run(
                command,
                cwd=self.path,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                timeout=timeout,
                env=env,
            )
            code, output = done.returncode, done.stdout
        return Result(code, output, json.loads(summary.read_text()) if summary.exists() else {})


@pytest.fixture
def kernfuzz(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="module")
def shared_kernfuzz(tmp_path_factory):
    """One project for a whole module, where several tests read the same run."""
    return Project(tmp_path_factory.mktemp("project"))
