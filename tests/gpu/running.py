"""One check: its commands in a folder of their own, each ended by the deadline at the latest."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path

import judging
from plan import Check

PASSED, FAILED, SKIPPED, REHEARSED = "passed", "failed", "skipped", "rehearsed"
# So that a few checks that are stuck leave time for the others.
CHECK_SECONDS = 240.0
# After SIGTERM, kernfuzz writes its summary and ends its workers.
GRACE_SECONDS, POLL_SECONDS = 10.0, 0.1
REHEARSED_CASES, KEPT_CHARACTERS = 12, 8000


@dataclass(frozen=True)
class Bench:
    scratch: Path
    environment: dict[str, str]
    facts: dict[str, str | None]
    rehearsal: bool
    deadline: float  # by time.monotonic
    stopping: threading.Event


@dataclass
class Result:
    name: str
    status: str = FAILED
    seconds: float = 0.0
    problems: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    commands: list[dict] = field(default_factory=list)
    summary: dict = field(default_factory=dict)  # kernfuzz's own


def run_until(command: list[str], folder: Path, bench: Bench, deadline: float) -> tuple[int | None, str]:
    """The exit code, or None if it had to be stopped; and the output."""
    with open(folder / "output.txt", "w+", errors="replace") as output:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=bench.environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        while (code := process.poll()) is None and time.monotonic() < deadline:
            if bench.stopping.wait(POLL_SECONDS):
                break
        # The waits are bounded, since a process that is stuck in the driver outlasts even SIGKILL.
        for number in (signal.SIGTERM, signal.SIGKILL):
            if process.poll() is None:
                os.killpg(process.pid, number)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(GRACE_SECONDS)
        output.seek(0)
        return code, output.read()


def _reason_to_skip(check: Check, bench: Bench) -> str | None:
    if bench.rehearsal:
        return None
    if check.program and not shutil.which(check.program, path=bench.environment["PATH"]):
        return f"{check.program} is not installed"
    if check.release:
        library, version = check.release
        if not str(bench.facts[library]).startswith(f"{version}."):
            return f"the fault is known in {library} {version}, and this is {bench.facts[library]}"
    if check.hopper and not re.search(r"H[1-8]00|H20", str(bench.facts["gpu"])):
        return f"it is about Hopper's arithmetic, and this is {bench.facts['gpu']}"
    return None


def _first_command(check: Check, bench: Bench) -> list[str]:
    arguments = [check.command, *check.targets, *check.flags, "--json", "summary.json"]
    if check.command == "run":
        cases = min(check.cases, REHEARSED_CASES) if bench.rehearsal else check.cases
        arguments += [
            "--cases",
            str(cases),
            "--time",
            f"{check.seconds}s",
            "--seed",
            "1",
            "--max-findings",
            "1",
        ]
    return arguments


def _unprinted(patterns: tuple[str, ...], output: str) -> list[str]:
    return [f"nothing printed matches {text!r}" for text in patterns if not re.search(text, output)]


def _carry_out(check: Check, bench: Bench, result: Result) -> None:
    deadline, folder = (
        min(bench.deadline, time.monotonic() + CHECK_SECONDS),
        bench.scratch / "runs" / check.name,
    )
    folder.mkdir(parents=True)
    for name in ("kernels", "examples"):
        (folder / name).symlink_to(bench.scratch / name)
    # A rehearsal expects nothing of the kernels, so there it only shows what a GPU's run would fail on.
    unmet = result.remarks if bench.rehearsal else result.problems

    def kernfuzz(arguments: list[str]) -> tuple[int | None, str]:
        arguments = [*arguments, "--device", check.stand_in if bench.rehearsal else check.device]
        code, output = run_until([sys.executable, "-m", "kernfuzz", *arguments], folder, bench, deadline)
        result.commands.append({"arguments": arguments, "code": code, "output": output[-KEPT_CHARACTERS:]})
        if code is None:
            result.problems.append(f"kernfuzz {arguments[0]} was stopped before it ended")
        return code, output

    code, output = kernfuzz(_first_command(check, bench))
    if not (folder / "summary.json").exists():
        result.problems.append(f"no summary, and exit code {code}: {output[-500:]}")
        return
    result.summary = json.loads((folder / "summary.json").read_text())
    result.problems += judging.errors(result.summary)
    if not result.problems:
        unmet += judging.disappointments(check, result.summary)
    unmet += _unprinted(check.prints, output)
    for pattern, count in check.leaves.items():
        if (left := len(list(folder.glob(pattern)))) < count:
            unmet.append(f"the kernels left {left} of the {count} files named {pattern}")
    found = [finding["id"] for entry in judging.entries(result.summary) for finding in entry["findings"]]
    for sequel in check.sequels if found and code is not None else ():
        code, output = kernfuzz([found[0] if word == "ID" else word for word in sequel.arguments])
        if code != sequel.code:
            unmet.append(f"{sequel.arguments[0]} ended with {code}, not {sequel.code}: {output[-500:]}")
        unmet += _unprinted(sequel.prints, output)


def run_check(check: Check, bench: Bench) -> Result:
    result, start = Result(check.name), time.monotonic()
    if reason := _reason_to_skip(check, bench):
        return Result(check.name, SKIPPED, remarks=[reason])
    if start >= bench.deadline or bench.stopping.is_set():
        return Result(check.name, problems=["the suite ended before this check could start"])
    try:
        _carry_out(check, bench, result)
    except Exception:  # the other checks' results are worth keeping
        result.problems.append(f"the suite itself failed:\n{traceback.format_exc()}")
    if not result.problems:
        result.status = REHEARSED if bench.rehearsal else PASSED
    result.seconds = round(time.monotonic() - start, 1)
    return result
