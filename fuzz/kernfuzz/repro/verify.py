"""Running a script as its reader will: in a new process, where kernfuzz cannot be imported."""

import contextlib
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

from kernfuzz.errors import HarnessError
from kernfuzz.repro.modules import PACKAGES
from kernfuzz.repro.script import Draft, Order
from kernfuzz.workers.worker import POLL_SECONDS, Interrupted

# Beyond the kernel's own timeout, for imports, compilation and repeats.
SPARE_SECONDS = 300.0
SHOWN_LINES = 3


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


def _run_alone(draft: Draft, order: Order, stopping: threading.Event) -> tuple[int | None, str]:
    with tempfile.TemporaryDirectory() as scratch:
        for package in PACKAGES:
            Path(scratch, f"{package}.py").write_text(
                f"raise ModuleNotFoundError('{package} is not installed')"
            )
        script = Path(scratch, "kernfuzz_repro.py")
        script.write_text(draft.text, encoding="utf-8")
        path = os.pathsep.join(filter(None, [scratch, str(order.folder), os.environ.get("PYTHONPATH")]))
        command = ["sh", "-c", 'ulimit -c 0; exec "$@"', "sh", sys.executable, "-B", str(script)]
        return run_to_end(command, {"PYTHONPATH": path}, order.timeout + SPARE_SECONDS, stopping)


def _fails_alike(draft: Draft, code: int | None, output: str) -> bool:
    if not code:
        return False
    if draft.sign == "hang":
        return "Timeout (" in output
    if draft.sign == "crash":  # by a signal, by a call of exit, or by spoiling the device's context
        return "FAILED (" not in output and (
            "Traceback (" not in output or code < 0 or "CUDA error" in output
        )
    if draft.sign.startswith("FAILED"):
        # A slice may lack something that the kernel needs, and then be wrong for that reason.
        return (draft.sign if draft.whole_modules else draft.exact_sign or draft.sign) in output
    words = " ".join(re.findall(r"\b[A-Za-z_]\w*\b", output.rpartition("Traceback (")[2]))
    return re.search(r"\b.*?\b".join(draft.sign.split()), words) is not None


def first_that_fails(drafts: Sequence[Draft], order: Order, stopping: threading.Event) -> Draft:
    """The first script that fails as the finding does. Raises HarnessError if none does."""
    code, output = None, ""
    for draft in drafts:
        for _ in range(1 + (order.finding.repeats > 1)):  # its repeats miss the failure once in a hundred
            code, output = _run_alone(draft, order, stopping)
            if _fails_alike(draft, code, output):
                return draft
    if code == 0:
        raise HarnessError(
            "the same calls pass in a plain process, so the failure needs something of kernfuzz's workers, "
            "such as their allocator settings or a side stream"
        )
    tail = "".join(f"\n  | {line[:300]}" for line in output.strip().splitlines()[-SHOWN_LINES:])
    raise HarnessError(
        f"without kernfuzz it {'does not end' if code is None else 'fails in another way'}{tail}"
    )
