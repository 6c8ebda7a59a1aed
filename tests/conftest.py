"""Most tests drive the real command in a scratch project."""

import json
import os
import shutil
import subprocess
import sys
import textwrap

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


class Project:
    """Calling it runs `kernfuzz ARGUMENTS` in its folder. `run` and `replay` also give their JSON summary."""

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
        done = subprocess.run(
            [sys.executable, "-m", "kernfuzz", *arguments],
            cwd=self.path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
            env=env,
        )
        return Result(
            done.returncode, done.stdout, json.loads(summary.read_text()) if summary.exists() else {}
        )


@pytest.fixture
def kernfuzz(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="module")
def shared_kernfuzz(tmp_path_factory):
    """One project for a whole module, where several tests read the same run."""
    return Project(tmp_path_factory.mktemp("project"))
