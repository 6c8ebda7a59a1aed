"""Running a saved case under NVIDIA's compute-sanitizer."""

import os
import re
import shutil
import sys
import tempfile
import threading
from pathlib import Path

from kernfuzz.backends.sharing import VISIBLE
from kernfuzz.checks.runner import Runner
from kernfuzz.data.finding import Finding
from kernfuzz.errors import HarnessError
from kernfuzz.repro.embedding import Installed
from kernfuzz.repro.script import bare_calls
from kernfuzz.repro.verify import SPARE_SECONDS, run_to_end
from kernfuzz.workers.settings import WorkerSettings
from kernfuzz.workers.worker import Worker

PROGRAM = "compute-sanitizer"
TOOLS = ("memcheck", "initcheck", "racecheck", "synccheck")
# An instrumented kernel can be this many times slower.
SLOWDOWN = 10
SHOWN_LINES = 8
_PREFIX = "========= "
_SUMMARY = re.compile(r"^=+ (?:ERROR|RACECHECK) SUMMARY: ((\d+) .*)$", re.MULTILINE)
# Libraries probe the driver with calls that may fail, and those reports would use up the print limit.
_OPTIONS = ("--report-api-errors", "no", "--print-limit", "5")
# The tool counts its own refusal among the errors.
_REFUSAL = re.compile(r"^=+ Error: (Device not supported)", re.MULTILINE)
_FINISHED = "kernfuzz: every call returned"
# A framework's pool would make an overrun land in memory that the tool takes for valid.
_UNPOOLED = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}


def _executable() -> str:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    places = [os.environ.get("PATH", os.defpath), os.path.join(home, "bin")]
    if found := shutil.which(PROGRAM, path=os.pathsep.join(places)):
        return found
    raise HarnessError(f"--sanitizer needs {PROGRAM}, from the CUDA toolkit, on PATH or in $CUDA_HOME/bin")


def _choosing(backend: str, device: str) -> str:
    """The script sees every GPU, and "cuda" in the user's imports must mean the case's own."""
    if backend == "torch" and ":" in device:
        return f"import torch\ntorch.cuda.set_device({device!r})\n"
    if backend == "numpy" and VISIBLE in os.environ:
        return f"import os\nos.environ[{VISIBLE!r}] = {os.environ[VISIBLE]!r}\n"
    return ""


def _script(runner: Runner, settings: WorkerSettings, finding: Finding) -> str:
    target = runner.targets[finding.target]
    # A kernel that takes numpy arrays may launch on the device by itself.
    device = runner.backend_of(target).device if target.backend != "numpy" else settings.device or "cpu"
    if not device.startswith("cuda"):
        raise HarnessError(f"--sanitizer needs a CUDA device, and {finding.target} runs on {device}")
    calls = bare_calls(runner, finding, Installed(settings))
    return f"{_choosing(target.backend, device)}{calls}print({_FINISHED!r})\n"


def _report(tool: str, code: int | None, output: str) -> list[str]:
    """Only a run that got through every call can be called clean."""
    summary, lines = _SUMMARY.search(output), [line for line in output.splitlines() if line.strip()]
    if refusal := _REFUSAL.search(output):
        verdict, lines = f"no verdict, as it says: {refusal[1]}", []
    elif summary and int(summary[2]):
        own = [line.removeprefix(_PREFIX) for line in lines if line.startswith(_PREFIX)]
        shown = [
            line for line in own if not re.search(r"COMPUTE-SANITIZER|SUMMARY|Host Frame|Saved host", line)
        ]
        verdict, lines = summary[1], shown[:SHOWN_LINES]
    elif summary and _FINISHED in output:
        verdict, lines = summary[1], []
    else:
        verdict = (
            f"no verdict, as it {'ran out of time' if code is None else f'ended early, with code {code}'}"
        )
        lines = lines[-SHOWN_LINES:]
    return [f"{PROGRAM} {tool}: {verdict}", *(f"  | {line[:300]}" for line in lines)]


def sanitize(
    settings: WorkerSettings, finding: Finding, stopping: threading.Event | None = None
) -> list[str]:
    """What each tool says. Raises HarnessError without the program or a CUDA device."""
    stopping, lines = stopping or threading.Event(), list[str]()
    with Worker(settings, stopping) as worker:
        script = worker.request(_script, settings, finding)
    executable = _executable()
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "kernfuzz_calls.py")
        file.write_text(script, encoding="utf-8")
        for tool in TOOLS:
            command = [executable, "--tool", tool, *_OPTIONS, sys.executable, str(file)]
            seconds = SLOWDOWN * settings.timeout + SPARE_SECONDS
            lines += _report(tool, *run_to_end(command, _UNPOOLED | settings.environment, seconds, stopping))
    return lines
