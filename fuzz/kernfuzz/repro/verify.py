"""Finding a script that fails when it is run as its reader will: where kernfuzz cannot be imported."""

import contextlib
import itertools
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs

from kernfuzz.data.finding import Finding
from kernfuzz.data.rates import CONFIDENCE
from kernfuzz.data.verdict import CRASH, EXHAUSTS_MEMORY, HANG, Outcome
from kernfuzz.errors import HarnessError
from kernfuzz.repro.modules import PACKAGES
from kernfuzz.repro.script import Draft, Order, draft, observed_outputs
from kernfuzz.triage.rerun import rerun
from kernfuzz.wording import counted
from kernfuzz.workers.worker import POLL_SECONDS, Interrupted, Worker

# Beyond the kernel's own timeout, for imports, compilation and repeats.
SPARE_SECONDS = 300.0
SHOWN_LINES = 3
# That a flaky failure shows, in the worker and in the script. A reader who sees it pass once gives up.
SCRIPT_CONFIDENCE = 1 - 1e-6


def run_to_end(
    command: Sequence[str], environment: Mapping[str, str], seconds: float, stopping: threading.Event
) -> tuple[int | None, str]:
    """The exit code, or None after `seconds`; and the output. Nothing that the command started is left."""
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            command,
            env=os.environ | dict(environment),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            while (code := process.poll()) is None and time.monotonic() < deadline:
                if stopping.wait(POLL_SECONDS / 4):
                    raise Interrupted
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        return code, output.read().decode(errors="replace")


def _run_alone(candidate: Draft, order: Order, stopping: threading.Event) -> tuple[int | None, str]:
    with tempfile.TemporaryDirectory() as scratch:
        for package in PACKAGES:
            Path(scratch, f"{package}.py").write_text(
                f"raise ModuleNotFoundError('{package} is not installed')"
            )
        script = Path(scratch, "kernfuzz_repro.py")
        script.write_text(candidate.text, encoding="utf-8")
        path = os.pathsep.join(filter(None, [scratch, str(order.folder), os.environ.get("PYTHONPATH")]))
        command = ["sh", "-c", 'ulimit -c 0; exec "$@"', "sh", sys.executable, "-B", str(script)]
        return run_to_end(command, {"PYTHONPATH": path}, order.timeout + SPARE_SECONDS, stopping)


def _fails_alike(candidate: Draft, symptom: str, code: int | None, output: str) -> bool:
    if not code:
        return False
    if symptom == HANG:
        return "Timeout (" in output
    if symptom == CRASH:  # by a signal, by a call of exit, or by spoiling the device's context
        return "FAILED (" not in output and (
            "Traceback (" not in output or code < 0 or "CUDA error" in output
        )
    if candidate.sign:
        # A slice may lack something that the kernel needs, and then be wrong for that reason.
        return (
            candidate.sign if candidate.whole_modules else candidate.exact_sign or candidate.sign
        ) in output
    words = " ".join(re.findall(r"\b[A-Za-z_]\w*\b", output.rpartition("Traceback (")[2]))
    if symptom == EXHAUSTS_MEMORY:  # each framework has words of its own for that
        return "memory" in words.lower()
    return re.search(r"\b.*?\b".join(symptom.split()), words) is not None


def _repeats(finding: Finding) -> int:
    """As many as reach SCRIPT_CONFIDENCE, where the finding's own reach that of replay."""
    factor = math.log1p(-SCRIPT_CONFIDENCE) / math.log1p(-CONFIDENCE)
    return round(factor * finding.repeats) if finding.repeats > 1 else 1


def _order(worker: Worker, finding: Finding, folder: Path) -> Order:
    verdicts = rerun(worker, finding)
    verdict, failure = verdicts[-1], verdicts[-1].failure
    if verdict.outcome is Outcome.PASSED:
        raise HarnessError(
            f"it passes here, in {counted(len(verdicts), 'run')}; it was found on {finding.where}"
        )
    if failure is None:
        raise HarnessError(f"it cannot run here: {verdict.reason or verdict.outcome}")
    if failure.symptom != finding.symptom:
        raise HarnessError(f"it now fails differently, as {failure.kind}: {failure.message}")
    seen = worker.request(observed_outputs, finding.victim)
    return Order(finding, failure, seen, verdict.where or finding.where, worker.settings.timeout, folder)


def failing_script(worker: Worker, finding: Finding, folder: Path, stopping: threading.Event) -> Draft:
    """The plainest script that fails as the finding does. Raises HarnessError if none does."""
    finding = attrs.evolve(finding, repeats=_repeats(finding))
    order, ends = _order(worker, finding, folder), list[tuple[int | None, str]]()
    for whole_modules, careful in itertools.product((False, True), repeat=2):
        worker.restart()  # a kernel's state is copied as it is before any call
        candidate = worker.request(draft, order, whole_modules, careful)
        worker.restart()  # the script needs the device's memory
        if candidate is not None:
            ends.append(_run_alone(candidate, order, stopping))
            if _fails_alike(candidate, finding.symptom, *ends[-1]):
                return candidate
    if any(code == 0 for code, _ in ends):
        raise HarnessError(
            "the same calls pass in a plain process, so the failure needs something of kernfuzz's workers, "
            "such as their allocator settings or a side stream"
        )
    code, output = ends[-1]
    tail = "".join(f"\n  | {line[:300]}" for line in output.strip().splitlines()[-SHOWN_LINES:])
    raise HarnessError(
        f"without kernfuzz it {'does not end' if code is None else 'fails in another way'}{tail}"
    )
